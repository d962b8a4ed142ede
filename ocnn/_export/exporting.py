"""Exporting a user's own model, and the steps that every export takes."""

import copy
import inspect
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ocnn._export.octree import SymbolicOctree, filling_cube, in_box, on_lattice, query_points
from ocnn._export.pipeline import Pipeline, inputs_of, usable_rows
from ocnn._runtime import private
from ocnn._support import is_same_size, replacing, require
from ocnn._version import __version__
from ocnn.octree import Octree, Points
from ocnn.octree._cells import Box, as_box, as_depth
from ocnn.octree._levels import row_count

_OUTSIDE = "a point lies outside the box of the octree: scale the cloud as in training"
# The version of the file's inputs, output and metadata.
FORMAT_VERSION = 1
# A protocol buffer holds 2 GiB, of which the graph takes a few megabytes.
_MAX_WEIGHT_BYTES = 2 * 10**9


def export_onnx(
    model: nn.Module,
    path: str | os.PathLike[str],
    example: Points | Tensor,
    *,
    depth: int,
    voxel_size: float | None = None,
    box: tuple[Any, Any] | None = None,
    full_depth: int = 2,
    feature: str = "L",
    nempty: bool = False,
    softmax: bool = True,
    metadata: Mapping[str, Any] | None = None,
) -> float:
    """Writes a model as one ONNX file, which builds the octree of any cloud and runs the model.

    The file computes this, in eval mode and in float32:

    ```python
    octree = Octree.from_points(cloud, voxel_size=voxel_size, depth=depth, full_depth=full_depth)
    data = octree.get_input_feature(feature, nempty)
    model(data, octree, depth, octree.query_points).softmax(1)
    ```

    A point with a NaN or an infinity is left out, and its result is NaN. A cloud that does not fit
    into the cube makes the runtime raise an error. Needs the `export` extra.

    Args:
        model: A module whose `forward` takes `(data, octree, depth, query_pts)`, the first three or
            two of those, or the octree alone. It returns one tensor, with a row for each point, a
            row for each leaf, which the leaf's points then get, or a single row. It is not changed.
        path: The file to create or replace.
        example: One typical cloud, on which the file is checked against PyTorch. The file takes
            `points`, float64 (N, 3), and also `features` and `normals`, float32, if this has them.
        depth: The depth of the octree.
        voxel_size: The side of a leaf. Without it or `box`, each cloud is scaled to span the cube.
        box: `(bbmin, bbmax)`, such as `(-1, 1)`, for a model whose octrees come from
            `Octree.build_octree`. The points are then taken as they are.
        full_depth: Levels up to this depth hold every cell.
        feature: The letters of `Octree.get_input_feature`.
        nempty: If True, `data` has a row for each non-empty leaf only.
        softmax: If True, the file's output is `probabilities`. If False, it is the model's own
            result, named `output`.
        metadata: Further entries for the file's metadata, each of which is stored as JSON.

    Returns:
        The largest difference between the results of onnxruntime and PyTorch in the check.

    Raises:
        ValueError: A layer cannot be exported, or the check failed. Nothing is written then.

    Example:
        ```python
        model = ocnn.models.UNet(3, 6, nempty=True)
        cloud = ocnn.io.read_points("scan.laz")
        ocnn.export_onnx(model, "unet.onnx", cloud, depth=9, voxel_size=0.2, nempty=True)
        ```
    """
    require_onnx()
    if not isinstance(model, nn.Module):
        raise TypeError(f"export_onnx takes a torch.nn.Module, not {type(model).__name__}.")
    if box is not None and voxel_size is not None:
        raise ValueError("Give voxel_size or box, not both: each of them places the cube.")
    cube = None if box is None else as_box(*box)
    size = None if voxel_size is None else float(voxel_size)
    settings = _Settings(as_depth(depth), full_depth, size, cube, feature, nempty, softmax)
    pipeline, cloud = _ModelPipeline(_copy_of(model), settings), _usable_part(example)
    # A model that does not suit the settings fails here, with its own error.
    with torch.no_grad():
        pipeline.expected(cloud)
    described = {"max_extent": settings.max_extent, **(metadata or {})}
    return write_onnx(pipeline, Path(path), cloud, described)


def require_onnx() -> None:
    for module in ("onnx", "onnx_ir", "onnxscript", "onnxruntime"):
        require(module, "export")


@torch.no_grad()
def write_onnx(pipeline: Pipeline, path: Path, cloud: Points, metadata: Mapping[str, Any]) -> float:
    """Writes the file if it agrees with PyTorch on `cloud`, and returns the largest difference.

    The cloud's values must be finite, and its fields are the file's inputs. The trace sees none of
    its values. The graph is converted, described and checked before anything is written.
    """
    import onnx_ir

    from ocnn._export.checking import check
    from ocnn._export.conversion import convert

    entries = {**metadata, "format_version": FORMAT_VERSION}
    texts = {key: json.dumps(value) for key, value in entries.items()}
    if (size := sum(weights.nbytes for weights in pipeline.parameters())) > _MAX_WEIGHT_BYTES:
        raise ValueError(
            f"The model has {size / 1e9:.1f} GB of weights, and one ONNX file holds "
            f"{_MAX_WEIGHT_BYTES / 1e9:g} GB. Export a smaller model."
        )
    model = convert(pipeline, inputs_of(cloud))
    model.producer_name, model.producer_version = "ocnn", __version__
    model.metadata_props.update(texts)
    content = onnx_ir.to_proto(model).SerializeToString()
    has_ties = any(node.op_type in ("ArgMax", "ArgMin") for node in model.graph)
    difference = check(content, pipeline, cloud, has_ties)
    with replacing(path) as file:
        file.write(content)
    return difference


@dataclass
class _Settings:
    depth: int
    full_depth: int
    voxel_size: float | None
    box: Box | None
    feature: str
    nempty: bool
    softmax: bool
    # The `nempty` of a result that has a row for each leaf. Only the trace can tell, since one
    # cloud may have as many leaves as points.
    result_nempty: bool | None = None

    @property
    def max_extent(self) -> float | None:
        if self.box is not None:
            return self.box[3]
        # The lowest point may lie at the top of its cell.
        return None if self.voxel_size is None else self.voxel_size * (2**self.depth - 1)


class _ModelPipeline(Pipeline):
    def __init__(self, model: nn.Module, settings: _Settings) -> None:
        super().__init__()
        self.model, self.settings, self.arguments = model, settings, argument_count(model)
        self.softmax = settings.softmax

    def traced(self, cloud: Points, slab: Tensor | None = None) -> Tensor:
        settings, xyz, depth = self.settings, cloud.points, self.settings.depth
        if settings.box is not None:
            placed = in_box(xyz, depth, settings.box, _OUTSIDE)
        elif settings.voxel_size is not None:
            placed = on_lattice(xyz, depth, settings.voxel_size)
        else:
            placed = filling_cube(xyz, depth)
        octree = SymbolicOctree(cloud, placed, depth, settings.full_depth, torch.float64)
        octree.query_points = query_points(placed.position, depth)
        result = self._call_model(octree)
        for nempty in (True, False):
            if is_same_size(result.shape[0], row_count(octree, depth, nempty)):
                settings.result_nempty = nempty
        return self._at_points(result, octree)

    def expected(self, cloud: Points) -> Tensor:
        settings, depth = self.settings, self.settings.depth
        if settings.box is None:
            octree = Octree.from_points(
                cloud, voxel_size=settings.voxel_size, depth=depth, full_depth=settings.full_depth
            )
        else:
            *corner, side = settings.box
            position = in_box(cloud.points, depth, settings.box, _OUTSIDE).position
            octree = Octree(depth, settings.full_depth)
            octree.leaf_of_point = octree.build_octree(cloud, corner, [c + side for c in corner])
            octree.query_points = query_points(position, depth)
        return self._at_points(self._call_model(octree), octree)

    def _call_model(self, octree: Octree) -> Tensor:
        if self.arguments == 1:
            result = self.model(octree)
        else:
            data = octree.get_input_feature(self.settings.feature, self.settings.nempty)
            arguments = data, octree, octree.depth, octree.query_points
            result = self.model(*arguments[: self.arguments])
        if not isinstance(result, Tensor) or not result.is_floating_point() or result.dim() < 2:
            found = type(result).__name__
            if isinstance(result, Tensor):
                found = f"{result.dtype} of shape {tuple(result.shape)}"
            raise ValueError(
                f"The model must return one floating-point tensor (rows, channels), not {found}. "
                "Wrap it in a module that does."
            )
        return result

    def _at_points(self, result: Tensor, octree: Octree) -> Tensor:
        if self.settings.result_nempty is not None:
            assert octree.leaf_of_point is not None
            rows = octree.leaf_of_point
            if not self.settings.result_nempty:
                rows = octree.nempty_index(octree.depth).index_select(0, rows)
            result = result.index_select(0, rows)
        return result


def _copy_of(model: nn.Module) -> nn.Module:
    """The model without the wrapper of DDP or `torch.compile`, ready for inference on the CPU."""
    model = getattr(model, private.COMPILED_ORIGINAL, model)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _copy_of(model.module)
    # `deepcopy` refuses a tensor with a history, such as one that a layer kept from its last call.
    kept = (value for layer in model.modules() for value in vars(layer).values())
    copies = {
        id(value): value.detach().cpu().clone() for value in kept if isinstance(value, Tensor)
    }
    return copy.deepcopy(model, copies).to("cpu", torch.float32).eval()


def argument_count(model: nn.Module) -> int:
    """How many of `(data, octree, depth, query_pts)` the model takes."""
    parameters = list(inspect.signature(model.forward).parameters.values())
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    count = sum(p.default is p.empty or p.name in ("depth", "query_pts") for p in positional)
    return max(count, 3) if any(p.kind is p.VAR_POSITIONAL for p in parameters) else count


def _usable_part(example: Points | Tensor) -> Points:
    """The finite points of the example, on the CPU and with the dtypes of the file's inputs."""
    cloud = example if isinstance(example, Points) else Points(example)
    if cloud.batch_size != 1:
        raise ValueError(
            f"The example is a batch of {cloud.batch_size} clouds, and the file takes one at a "
            "time. Pass one cloud."
        )
    inputs = {name: values.detach() for name, values in inputs_of(cloud.cpu()).items()}
    if not (usable := usable_rows(inputs)).any():
        raise ValueError("The example has no point whose values are all finite. Pass a real cloud.")
    return Points(inputs["points"], inputs.get("normals"), inputs.get("features"))[usable]
