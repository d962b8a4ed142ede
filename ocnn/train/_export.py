"""What `predict` does with one tile or one object, as a graph that can be exported."""

import functools
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ocnn._export import Pipeline, SymbolicOctree, in_box, require_onnx, write_onnx
from ocnn._support import check_replaceable, sparing_others
from ocnn.octree import Octree, Points, merge_points
from ocnn.octree._cells import UNIT_BOX
from ocnn.train._config import Config
from ocnn.train._data import Grid, clip_to_cube, to_cube
from ocnn.train._tasks import (
    Classification,
    NetworkType,
    Segmentation,
    TaskType,
    find_checkpoint,
    invented_cloud,
    load_labelling_task,
)


def export(
    checkpoint: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    task_type: TaskType = None,
    network: NetworkType = None,
) -> float:
    """Writes a trained model as one ONNX file, which takes a cloud in the units of training.

    The file takes `points`, float64 (N, 3), and if the model needs them, `features`, float32 with
    a column for each of `data.fields`, and `normals`. It gives `probabilities`, (N, classes) or
    (1, classes). A segmenter with a voxel size also takes an optional `slab`, the least and the
    greatest z to label. Needs the `export` extra.

    Args:
        checkpoint: A checkpoint, or a run's folder for its `best.ckpt` or else its `last.ckpt`.
        output: The file to create. An earlier export is replaced, unless it was changed since.
        overwrite: Whether to replace any other file too, apart from a checkpoint.
        task_type: As for `load_task`.
        network: As for `load_task`.

    Returns:
        The largest difference between the probabilities of onnxruntime and PyTorch, on invented
        clouds.

    Raises:
        ValueError: The checkpoint cannot be loaded, or the two disagree. Nothing is written then.
        FileExistsError: Another file is at `output`. It is left as it is.

    Example:
        ```python
        export("runs/site", "site.onnx")
        ```
    """
    require_onnx()
    path, checkpoint = Path(output), find_checkpoint(checkpoint)
    if path.suffix == ".ckpt" or path.is_dir() or (path.exists() and path.samefile(checkpoint)):
        raise ValueError(f"{path} is a checkpoint or a folder. Name a file, such as model.onnx.")
    if not overwrite:
        check_replaceable(path)
    task = load_labelling_task(checkpoint, "cpu", task_type, network)
    if library := getattr(task.model, "library", ""):
        raise ValueError(
            f"{checkpoint} holds a network of {library}, whose layers have no form in ONNX. Label "
            "files with `ocnn predict`, or write the network with ocnn.nn."
        )
    metadata = _metadata(task.config) | task.scales._asdict()
    with sparing_others(overwrite):
        return write_onnx(_TaskPipeline(task), path, invented_cloud(task), metadata)


class _TaskPipeline(Pipeline):
    def __init__(self, task: Classification | Segmentation) -> None:
        super().__init__()
        self.task, self.model, self.config = task, task.model, task.config
        self.takes_slab = isinstance(task, Segmentation) and bool(self.config.octree.voxel_size)

    def traced(self, cloud: Points, slab: Tensor | None = None) -> Tensor:
        cloud = to_cube(cloud, self.config, slab)
        if self.config.octree.orient_normals:
            cloud.orient_normal(self.config.octree.orient_normals)
        cloud.batch_id = torch.zeros_like(cloud.points[:, :1])
        build = functools.partial(self._build_octree, cloud.points)
        cloud.points = cloud.points.clamp(-1, 1)
        # The task runs as ever, a subclass too, but with an octree that can be traced.
        self.task.build_octree = build  # type: ignore[method-assign]
        try:
            return self.task(cloud)
        finally:
            del self.task.build_octree

    def expected(self, cloud: Points) -> Tensor:
        view, _ = clip_to_cube(to_cube(cloud, self.config), self.config)
        return self.task(merge_points([view]))

    def _build_octree(self, unclamped: Tensor, cloud: Points) -> Octree:
        settings = self.config.octree
        reason = f"the cloud is more than {settings.side:g} wide or high: cut it into tiles"
        placed = in_box(unclamped, settings.depth, UNIT_BOX, reason)
        return SymbolicOctree(cloud, placed, settings.depth, settings.full_depth, torch.float32)


def _metadata(config: Config) -> dict[str, Any]:
    data, side = config.data, None if config.octree.voxel_size is None else config.octree.side
    metadata = {
        "task": config.task,
        "classes": list(data.classes),
        "labels": [labels[0] for labels in data.classes.values()],
        "class_labels": list(data.classes.values()),
        "fields": data.fields,
        "max_extent": side,
    }
    if config.task == "segmentation":
        grid = Grid.of(config)
        metadata |= {
            "tile_size": side and grid.size,
            "tile_margin": grid.margin,
            "tile_origin": grid.origin,
            "max_points": config.tiles.max_points,
        }
    return metadata
