"""Settings of the kernels that a program may change while it runs."""

from ocnn import _runtime

allow_tf32: bool = _runtime.flag("OCNN_ALLOW_TF32")
"""Whether the Triton kernels may use TF32, which truncates float32 inputs to a 10-bit mantissa.

It is read on every call, and is independent of `torch.backends.cuda.matmul.allow_tf32`. The 1x1x1
convolutions are linear layers, and follow PyTorch's setting instead.
"""
_runtime.expose_switch(__name__, "allow_tf32")
