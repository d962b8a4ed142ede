"""The octree's Triton kernels. Importing a module here imports Triton, so callers ask
`_modes.runs_kernels` first, and otherwise use the PyTorch code that defines each result.

Depths, counts, batch sizes and options are run-time arguments: only a new dtype compiles again.
"""
