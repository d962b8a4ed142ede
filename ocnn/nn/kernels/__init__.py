"""Sparse convolution on plain tensors and neighbour tables, without octrees or autograd."""

from ocnn.nn.kernels import autotuner, config
from ocnn.nn.kernels._table_api import (
    conv_bwd_implicit_gemm,
    conv_bwd_implicit_gemm_splitk,
    conv_fwd_implicit_gemm,
    conv_fwd_implicit_gemm_splitk,
)

__all__ = [
    "autotuner",
    "config",
    "conv_bwd_implicit_gemm",
    "conv_bwd_implicit_gemm_splitk",
    "conv_fwd_implicit_gemm",
    "conv_fwd_implicit_gemm_splitk",
]
