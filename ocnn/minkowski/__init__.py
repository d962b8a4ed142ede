"""The API of MinkowskiEngine 0.5 on ocnn's kernels: `import ocnn.minkowski as ME`.

Names, arguments and the layouts of parameters are the original's.
"""

# ruff: noqa: F403, F405
import sys

from ocnn._support import alias_package, is_aliased
from ocnn.minkowski import functional, resnet_block, utils
from ocnn.minkowski.convolution import *
from ocnn.minkowski.kernel import *
from ocnn.minkowski.layers import *
from ocnn.minkowski.manager import *
from ocnn.minkowski.pooling import *
from ocnn.minkowski.tensor import *

__all__ = ["functional", "install", "resnet_block", "utils"]
__all__ += ["ConvolutionMode", "CoordinateManager", "CoordinateMapKey", "KernelGenerator", "cat"]
__all__ += ["RegionType", "TensorField", "clear_global_coordinate_manager"]
__all__ += [name for name in dir() if name.startswith(("Minkowski", "SparseTensor", "set_"))]

# The original spreads its names over these modules. Here, each has them all.
_PARTS = (
    *("Broadcast", "ChannelwiseConvolution", "Common", "Convolution", "CoordinateManager"),
    *("Interpolation", "KernelGenerator", "Network", "Nonlinearity", "Normalization", "Ops"),
    *("Pooling", "Pruning", "SparseTensor", "Tensor", "TensorField", "Union"),
)


def install() -> None:
    """Makes `import MinkowskiEngine` and its submodules give ours, for the rest of this process.

    Call it before anything imports MinkowskiEngine, and also in a process that is spawned.

    Raises:
        RuntimeError: The real MinkowskiEngine has already been imported.
    """
    if is_aliased("MinkowskiEngine", "ocnn.minkowski"):
        return
    ours = sys.modules["ocnn.minkowski"]
    children = {f"Minkowski{part}": ours for part in _PARTS}
    children |= {"MinkowskiFunctional": functional, "utils": utils}
    blocks = {"resnet_block": resnet_block}
    children["modules"] = alias_package("MinkowskiEngine.modules", blocks)
    names = {name: getattr(ours, name) for name in __all__}
    # Programs choose their code path by the version.
    names |= {"__front_end__": "ocnn.minkowski", "__version__": "0.5.4"}
    alias_package("MinkowskiEngine", children, **names)
