"""The rule for how precisely values are added."""

import torch


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are added: float64 for itself, else float32."""
    return torch.promote_types(dtype, torch.float32)
