"""Sparse convolution on tensors and neighbour tables. Nothing here knows octrees or autograd."""

from ocnn.nn.kernels import autotuner, config
from ocnn.nn.kernels._neighbor_api import (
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
