"""A convolution as every layer hands it over, to be run at once, fused or deferred."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import linear

from ocnn._backends import ConvOptions
from ocnn._ops.conv import convolve
from ocnn._runtime import NotDeferrable, Route, RowsOfCall, choose_route, compute_dtype, deferrable
from ocnn._support import cast_to
from ocnn._voxels import VoxelMap
from ocnn.octree._core import LevelMap


class MappedConv(NamedTuple):
    """A layer's own parameters, and which rows meet.

    Attributes:
        rows: None if each row meets only itself. The weights are then a matrix.
        arrange: From the weights and `options` to a view of them in the kernels' layout. It is
            applied late, so that a graph reads a parameter where it lies.
    """

    weights: Tensor
    bias: Tensor | None
    rows: LevelMap | VoxelMap | None
    options: ConvOptions
    arrange: Callable[[Tensor, ConvOptions], Tensor] | None = None

    def operands(self) -> tuple[Tensor, Tensor | None, Any]:
        """The weights, the bias and the kernel map, as `convolve` takes them."""
        weights, bias, rows, options, arrange = self
        return (
            weights if arrange is None else arrange(weights, options),
            bias if bias is None or bias.dim() == 1 else bias.view(-1),
            None if rows is None else rows.built(),
        )


def rows_through(x: Tensor, convs: Sequence[MappedConv]) -> RowsOfCall:
    """The rows that some convolutions read and write, one after another."""
    ends: list[Any] = []
    for _, _, rows, options, _ in convs:
        if rows is None:
            continue
        route = choose_route(x.device, compute_dtype(x), options.use_triton)
        if x.is_cuda and route is not Route.TRITON:
            raise NotDeferrable("a convolution runs on PyTorch, which waits for the GPU")
        ends += rows.ends()[:: -1 if options.transposed else 1]
    return ([(x, ends[0])], ends[-1:]) if ends else ([], [x])


@deferrable(lambda x, conv: rows_through(x, [conv]), role="conv")
def convolve_mapped(x: Tensor, conv: MappedConv) -> Tensor:
    """Convolves `x`, whose shape the caller has checked."""
    weights, bias, kernel_map = conv.operands()
    if kernel_map is not None:
        return convolve(x, weights, bias, kernel_map, conv.options)
    weights = cast_to(weights if conv.options.transposed else weights.t(), x.dtype)
    return linear(x, weights, None if bias is None else cast_to(bias, x.dtype))
