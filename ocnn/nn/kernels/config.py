"""Settings of the kernels that a program may change while it runs."""

from ocnn import _backend

allow_tf32: bool = _backend.flag("OCNN_ALLOW_TF32")
"""Whether float32 products on a GPU may round their operands to TF32's 10-bit mantissa.

It is read on every call and is independent of `torch.backends.cuda.matmul.allow_tf32`.
"""
