"""The same layers and networks on each library. A process can load only one of the two `ocnn`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from benchmarks.cases import OCNN_2, OURS, PACKAGES, Case
from benchmarks.scenes import Batch

DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "tf32": torch.float32,
    "float32": torch.float32,
}


class Widths(NamedTuple):
    """A UNet's architecture, under the names of `ocnn.models.UNet.config_network`."""

    encoder_channel: list[int]
    decoder_channel: list[int]
    encoder_blocks: list[int]
    decoder_blocks: list[int]
    head_channel: int


UNET = Widths([32, 32, 64, 128, 256], [256, 256, 128, 96, 96], [2, 3, 4, 6], [2, 2, 2, 2], 64)
# No preset covers its layers.
OTHER_UNET = Widths([24, 40, 72, 112, 208], [208, 176, 112, 88, 56], [2, 3, 4, 6], [2, 2, 2, 2], 40)
TINY_UNET = Widths([32, 32], [32, 32], [1], [1], 16)


@dataclass
class Layer:
    """A convolution with random operands. Calling it gives the output and both gradients."""

    forward: Callable[[Tensor], Tensor]
    weights: Tensor
    x: Tensor
    structure: Any = None  # The octree, or the indices of the voxels.

    def __post_init__(self) -> None:
        self.grad_y = torch.randn_like(self.forward(self.x.requires_grad_()))

    def __call__(self) -> list[Tensor]:
        y = self.forward(self.x)
        return [y, *torch.autograd.grad(y, (self.x, self.weights), self.grad_y)]


class Library(Protocol):
    def layer(self, case: Case, batch: Batch) -> Layer:
        """The layer of a case, on a structure that is built once."""

    def network(self, case: Case, batch: Batch, widths: Widths) -> nn.Module:
        """A module from a `Batch` to logits, which builds its structure anew on each call."""


def load(name: str) -> tuple[Library, str]:
    """A library and its version. Raises if another package of that name was found instead."""
    package = importlib.import_module(PACKAGES[name])
    folder = Path(str(package.__file__)).resolve().parent
    is_ours = folder == Path(__file__).resolve().parents[2] / "ocnn"
    if is_ours != (name == OURS) or (name == OCNN_2 and package.__version__ != "2.3.3"):
        raise ImportError(f"{folder} is not {name}; give its folder with --peer {name}=DIR")
    if name in (OURS, OCNN_2):
        from benchmarks.libraries.octrees import OctreeLibrary

        return OctreeLibrary(), package.__version__
    from benchmarks.libraries.voxels import VoxelLibrary

    constants: Any = importlib.import_module(f"{PACKAGES[name]}.constants")
    constants.SPCONV_ALLOW_TF32 = True
    return VoxelLibrary(importlib.import_module(f"{PACKAGES[name]}.pytorch")), package.__version__
