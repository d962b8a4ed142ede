"""All that an exported file computes, from a cloud as it is in its file to the result."""

import abc

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ocnn._runtime import private
from ocnn._support import is_same_size
from ocnn.octree import Points

# Programs that cannot write NaN mark a missing coordinate with the largest float32, 3.4e38.
_LIMITS = {"points": 1e30, "normals": 1e30, "features": torch.inf}

SLAB = "slab"


class Pipeline(nn.Module, abc.ABC):
    """The module that is traced. It leaves out the rows that are not finite, which get NaN.

    Attributes:
        model: The network. Errors name its layers.
        softmax: Whether the file gives the softmax of the result.
        takes_slab: Whether the file has the optional input "slab", the least and the greatest z of
            the points that are to be labelled. `traced` then gets all of the points.
    """

    model: nn.Module
    softmax = True
    takes_slab = False

    @abc.abstractmethod
    def traced(self, cloud: Points, slab: Tensor | None = None) -> Tensor:
        """The network's result for one or more finite points: a row for each, or one for all.

        With `takes_slab`, it may be for the rows `slab` alone, of which there is at least one.
        """

    @abc.abstractmethod
    def expected(self, cloud: Points) -> Tensor:
        """The same result from the library's usual code, which the file is checked against."""

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        inputs = dict(inputs)
        heights = inputs.pop(SLAB, None)
        # A last row of zeros keeps every tensor from being empty, which runtimes handle badly. The
        # network gets it only if there is no usable point, and its result is dropped.
        inputs = {name: pad(values, (0, 0, 0, 1)) for name, values in inputs.items()}
        usable = usable_rows(inputs)
        has_points = usable.sum() > 1
        rows = torch.cat([usable[:-1], ~has_points[None]]).nonzero()[:, 0]
        private.check(rows.shape[0] >= 1)
        kept = {name: values.index_select(0, rows) for name, values in inputs.items()}
        cloud = Points(kept["points"], kept.get("normals"), kept.get("features"))
        if heights is None:
            result = self.traced(cloud)
        else:
            is_inside = (cloud.points[:, 2] >= heights[0]) & (cloud.points[:, 2] <= heights[1])
            # In place of an empty slab, the network gets one point, whose result is dropped.
            is_empty = ~is_inside.any()
            slab = torch.cat([is_inside[:1] | is_empty, is_inside[1:]]).nonzero()[:, 0]
            private.check(slab.shape[0] >= 1)
            result = self.traced(cloud, slab)
            rows = rows.index_select(0, slab).where(~is_empty, usable.shape[0] - 1)
        result = result.softmax(1) if self.softmax else result

        if is_same_size(result.shape[0], 1):
            return result.where(has_points, torch.nan)
        if not is_same_size(result.shape[0], rows.shape[0]):
            raise ValueError("its result must have a row for each point or leaf, or a single row")
        every_row = result.new_full((usable.shape[0], *result.shape[1:]), torch.nan)
        return every_row.index_copy(0, rows, result)[:-1]


def inputs_of(cloud: Points) -> dict[str, Tensor]:
    """The file's inputs by name, in their order and with their dtypes."""
    fields = {"features": cloud.features, "normals": cloud.normals}
    others = {name: values.float() for name, values in fields.items() if values is not None}
    return {"points": cloud.points.double(), **others}


def usable_rows(inputs: dict[str, Tensor]) -> Tensor:
    """The mask of the points whose values are all finite."""
    return torch.cat([values.abs() < _LIMITS[name] for name, values in inputs.items()], 1).all(1)
