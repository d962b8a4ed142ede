"""The Triton kernels and their launchers. Only these modules import Triton.

A launcher allocates and launches with the config that it is given. Its tensors are contiguous,
16-byte aligned and on one device. Sums are float32, in an order that the config and the row
count fix, so results repeat bit for bit.
"""
