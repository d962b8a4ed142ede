"""An operator that makes an exported graph fail, which neither PyTorch nor ONNX has."""

import torch
from torch import Tensor


@torch.library.custom_op("ocnn::refusing", mutates_args=())
def refusing(value: Tensor, condition: Tensor, reason: str) -> Tensor:
    """`value`, unless the scalar `condition` is true. Then it raises an error with the `reason`."""
    if condition:
        raise ValueError(reason)
    return value.clone()


@refusing.register_fake
def _(value: Tensor, condition: Tensor, reason: str) -> Tensor:
    return torch.empty_like(value)
