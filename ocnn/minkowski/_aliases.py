"""Makes this package answer to MinkowskiEngine's import names."""

import sys

from ocnn._support import alias_package, is_aliased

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
    children |= {"MinkowskiFunctional": ours.functional, "utils": ours.utils}
    blocks = {"resnet_block": ours.resnet_block}
    children["modules"] = alias_package("MinkowskiEngine.modules", blocks)
    names = {name: getattr(ours, name) for name in ours.__all__}
    # Programs choose their code path by the version.
    names |= {"__front_end__": "ocnn.minkowski", "__version__": "0.5.4"}
    alias_package("MinkowskiEngine", children, **names)
