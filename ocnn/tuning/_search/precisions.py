"""Prepares a machine for shapes and a stock model, in one precision after another."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ocnn import models
from ocnn._operands import PRECISION_DTYPES
from ocnn._ops import ConvCall
from ocnn.nn.kernels import config
from ocnn.octree import Octree, merge_octrees
from ocnn.octree._levels import row_count
from ocnn.tuning._search.workloads import Shape, calls_of_model, calls_of_shapes, surface_octree


class StockModel(NamedTuple):
    """Describes a "unet" or a "resnet", and the numbers of non-empty leaves to tune it for."""

    name: str
    in_channels: int
    nempty: bool
    rows: Sequence[int]

    def build(self) -> torch.nn.Module:
        if self.name == "resnet":
            return models.ResNet(self.in_channels, 2, resblock_num=2, stages=4, nempty=self.nempty)
        return models.UNet(self.in_channels, 2, nempty=self.nempty)

    def inputs(self, octree: Octree) -> tuple[torch.Tensor, Octree, int]:
        rows = row_count(octree, octree.depth, self.nempty)
        return torch.zeros(rows, self.in_channels, device=octree.device), octree, octree.depth


def tune_precisions(
    precisions: Sequence[str],
    shapes: Sequence[Shape],
    stock: StockModel | None,
    device: str,
    search: Callable[[list[ConvCall]], None],
) -> None:
    """Hands each precision's convolutions to `search`, and then runs the model on the winners.

    TF32 is a global setting, so each precision is a search of its own. The setting is not restored.
    """
    for precision in precisions:
        config.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        dtype = PRECISION_DTYPES[precision]
        calls = list(calls_of_shapes(shapes, dtype, device))
        if stock is None:
            search(calls)
            continue
        model = stock.build().to(device).eval()
        with _autocast(dtype):
            for rows in stock.rows:
                calls += calls_of_model(model, *stock.inputs(surface_octree(rows, device)))
        search(calls)
        # A classifier's norms need two samples in training.
        inputs = stock.inputs(merge_octrees([surface_octree(min(stock.rows), device)] * 2))
        _run_in_both_modes(model, inputs, dtype)
        if precision == "tf32":
            # Most programs leave this off, and their 1x1x1 layers then need other kernels.
            torch.backends.cuda.matmul.allow_tf32 = False
            _run_in_both_modes(model, inputs, dtype)


def _run_in_both_modes(model: torch.nn.Module, inputs: tuple, dtype: torch.dtype) -> None:
    with _autocast(dtype):
        loss = model.train()(*inputs).sum()
    loss.backward()
    with _autocast(dtype), torch.no_grad():
        model.eval()(*inputs)


def _autocast(dtype: torch.dtype) -> torch.autocast:
    return torch.autocast("cuda", dtype, enabled=dtype != torch.float32)
