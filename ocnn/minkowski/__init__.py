"""The API of MinkowskiEngine 0.5 on ocnn's kernels: `import ocnn.minkowski as ME`.

Names, arguments and the layouts of parameters are the original's.
"""

# ruff: noqa: F403, F405
from ocnn.minkowski import functional, resnet_block, utils
from ocnn.minkowski._aliases import install
from ocnn.minkowski.convolution import *
from ocnn.minkowski.kernel import *
from ocnn.minkowski.manager import *
from ocnn.minkowski.ops import *
from ocnn.minkowski.pointwise import *
from ocnn.minkowski.pooling import *
from ocnn.minkowski.tensor import *

__all__ = ["functional", "install", "resnet_block", "utils"]
__all__ += ["ConvolutionMode", "CoordinateManager", "CoordinateMapKey", "KernelGenerator", "cat"]
__all__ += ["RegionType", "TensorField", "clear_global_coordinate_manager"]
__all__ += [name for name in dir() if name.startswith(("Minkowski", "SparseTensor", "set_"))]
