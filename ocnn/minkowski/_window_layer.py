"""What convolution and pooling share: a kernel, and the rules for the rows of the result."""

from typing import Any, ClassVar

from torch import Tensor, nn

from ocnn._support import check_floating
from ocnn._voxels import VoxelMap, reached, reached_by_cross, stride_ratio
from ocnn.minkowski._features import check_input
from ocnn.minkowski.kernel import KernelGenerator
from ocnn.minkowski.manager import CoordinateManager, CoordinateMapKey
from ocnn.minkowski.tensor import SparseTensor

Target = SparseTensor | CoordinateMapKey | Tensor | None


class WindowLayer(nn.Module):
    is_transpose: ClassVar[bool] = False
    _pools: ClassVar[bool] = False

    def __init__(
        self, window: tuple, generator: KernelGenerator | None, expands: bool, dimension: int | None
    ) -> None:
        super().__init__()
        options: dict[str, Any] = {"expand_coordinates": expands, "dimension": dimension}
        generator = generator or KernelGenerator(*window, **options)
        self.kernel_generator, self.dimension = generator, generator.dimension
        self._expands = expands or generator.expand_coordinates

    def extra_repr(self) -> str:
        return repr(self.kernel_generator)

    def _check_input(self, x: Any) -> None:
        check_input(x, self, SparseTensor)
        x._set_features(x._F, len(x._voxels), x._voxels.device)  # Some programs assign `_F`.
        check_floating(x._F, type(self).__name__)
        if self.dimension != x._manager.D:
            raise ValueError(
                f"The layer has dimension={self.dimension}, but the coordinates have {x.D} "
                "columns after that of the sample."
            )

    def _link(
        self, manager: CoordinateManager, key: CoordinateMapKey, target: Target = None
    ) -> tuple[CoordinateMapKey, VoxelMap]:
        """The key of the result, and the map by which the coarser of the two reads the other."""
        out_key = self._output_key(manager, key, target)
        fine, coarse = (out_key, key) if self.is_transpose else (key, out_key)
        if fine._voxels.device != coarse._voxels.device:
            raise ValueError("The manager holds coordinates on two devices. Use one for each.")
        return out_key, self.kernel_generator._map(fine._voxels, coarse._voxels, self._pools)

    def _output_key(
        self, manager: CoordinateManager, key: CoordinateMapKey, target: Target
    ) -> CoordinateMapKey:
        kernel, voxels, transposed = self.kernel_generator, key._voxels, self.is_transpose
        factors = tuple(kernel.kernel_stride[::-1])
        if target is None and not (transposed or self._expands):
            return manager._coarser(key, factors)
        if not (target is None or isinstance(target, Tensor)):
            return manager._own(target._key if isinstance(target, SparseTensor) else target)
        if transposed:
            stride = stride_ratio(voxels.stride, factors)
        else:
            stride = tuple(a * b for a, b in zip(voxels.stride, factors, strict=True))
        if target is not None:
            return manager._insert(target.to(voxels.device), stride[::-1], None)[0]
        known = None if self._expands else manager._find(stride, "")
        reach = reached_by_cross if kernel._is_cross else reached
        geometry = kernel._geometry(factors, self._pools)
        return known or manager._add(reach(voxels, geometry, transposed, stride), "")
