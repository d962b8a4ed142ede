"""The API of spconv 2.x on ocnn's kernels: `import ocnn.spconv as spconv`."""

import importlib.util
import sys

import torch

from ocnn._support import alias_package, is_aliased
from ocnn.spconv import conv, core, functional, modules, ops, pool, tables, utils
from ocnn.spconv.conv import (
    SparseConv1d,
    SparseConv2d,
    SparseConv3d,
    SparseConv4d,
    SparseConvolution,
    SparseConvTranspose1d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseConvTranspose4d,
    SparseInverseConv1d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SparseInverseConv4d,
    SubMConv1d,
    SubMConv2d,
    SubMConv3d,
    SubMConv4d,
)
from ocnn.spconv.core import ConvAlgo, SparseConvTensor
from ocnn.spconv.modules import (
    Identity,
    RemoveGrid,
    SparseBatchNorm,
    SparseIdentity,
    SparseModule,
    SparseReLU,
    SparseSequential,
    SparseSyncBatchNorm,
    ToDense,
    assign_name_for_sparse_modules,
)
from ocnn.spconv.pool import (
    SparseAvgPool1d,
    SparseAvgPool2d,
    SparseAvgPool3d,
    SparseAvgPool4d,
    SparseGlobalAvgPool,
    SparseGlobalMaxPool,
    SparseMaxPool1d,
    SparseMaxPool2d,
    SparseMaxPool3d,
    SparseMaxPool4d,
)
from ocnn.spconv.tables import AddTable, ConcatTable, JoinTable

__all__ = [
    "AddTable",
    "ConcatTable",
    "ConvAlgo",
    "Identity",
    "JoinTable",
    "RemoveGrid",
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseAvgPool4d",
    "SparseBatchNorm",
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTensor",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseConvolution",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseIdentity",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SparseSyncBatchNorm",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
    "ToDense",
    "assign_name_for_sparse_modules",
    "conv",
    "core",
    "functional",
    "install",
    "modules",
    "ops",
    "pool",
    "tables",
    "utils",
]

# The release whose API and behaviour we follow. Programs choose their code path by it.
_VERSION = "2.3.8"
_SUBMODULES = ("conv", "core", "functional", "modules", "ops", "pool", "tables", "utils")


def install() -> None:
    """Makes `import spconv` and its submodules give ours, for the rest of this process.

    Call it before anything imports spconv, and also in a process that is spawned. If cumm is not
    installed, `cumm.tensorview.from_numpy` is provided too, for `utils.Point2VoxelCPU3d`.

    Raises:
        RuntimeError: The real spconv has already been imported.

    Example:
        ```python
        import ocnn

        ocnn.spconv.install()

        import spconv.pytorch as spconv
        ```
    """
    if is_aliased("spconv", "ocnn.spconv"):
        return
    ours = sys.modules["ocnn.spconv"]
    for name in _SUBMODULES:
        sys.modules[f"spconv.pytorch.{name}"] = getattr(ours, name)
    children = {"pytorch": ours, "core": core, "utils": utils}
    # Programs set switches in `constants`, and none of them means anything here.
    children["constants"] = alias_package("spconv.constants", {})
    names = {"__front_end__": "ocnn.spconv", "__version__": _VERSION, "ConvAlgo": ConvAlgo}
    alias_package("spconv", children, **names)
    if importlib.util.find_spec("cumm") is None:
        tensorview = alias_package("cumm.tensorview", {}, from_numpy=torch.from_numpy)
        alias_package("cumm", {"tensorview": tensorview})
