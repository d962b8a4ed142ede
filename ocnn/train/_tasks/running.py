"""Running a task's network: as CUDA graphs, and on an invented cloud if no file is at hand."""

import contextlib
from collections.abc import Iterator

import torch

from ocnn._graphs import graphed, is_graphed
from ocnn.octree import Points
from ocnn.train._config import describe_failure, find_processes, is_import_path
from ocnn.train._data import input_channels, takes_normals
from ocnn.train._tasks.classification import Classification
from ocnn.train._tasks.divergence import NotFiniteError
from ocnn.train._tasks.labelling import LabellingTask
from ocnn.train._tasks.models import in_eval_mode
from ocnn.train._tasks.network import ContractError
from ocnn.train._tasks.segmentation import Segmentation
from ocnn.train._tasks.task import Task

_POINTS = 4000
# At most so many leaves wide, so that the leaves have neighbours.
_LEAVES = 40
_MAP_ORIGIN = (500_000.0, 5_000_000.0, 100.0)
_NO_DATA = -1e20


@contextlib.contextmanager
def graphed_network(task: Task, enabled: bool, deterministic: bool) -> Iterator[None]:
    """Graphs `task.model` within the block, and then gives the graphs' memory back.

    Other tasks, and networks whose `forward` was already replaced, are left as they are. So is any
    network if the run is `deterministic`: a graph's sizes, and so its rounding, depend on the
    batches that came before, which a resumed run has not seen.
    """
    is_wanted = enabled and not deterministic and isinstance(task, Classification | Segmentation)
    model = task.get_submodule("model") if is_wanted else None
    if model is None or is_graphed(model) or "forward" in vars(model):
        yield
        return
    graphed(model)
    try:
        yield
    finally:
        del model.forward


def check_network(task: Task) -> None:
    """Runs a network of the user's once, so that a fault shows before the files are read."""
    settings, path = task.config.train, task.config.model.name
    if not (isinstance(task, Classification | Segmentation) and is_import_path(path)):
        return
    device = find_processes(settings).device
    cloud = invented_cloud(task)
    if cloud.features is not None:
        cloud.features = cloud.features.where(cloud.features != _NO_DATA, 0)
    try:
        with in_eval_mode(task.to(device).modules()), torch.random.fork_rng(devices=[]):
            task.predict(cloud)
    except NotFiniteError:
        pass  # Without the statistics of its norms, a deep network can overflow float16.
    except ContractError:
        raise
    except Exception as error:
        raise ContractError(
            f"model.name: {path} fails on a cloud with {input_channels(task.config)} input "
            f"channels, in an octree of depth {task.config.octree.depth}. {describe_failure(error)}"
        ) from error


def invented_cloud(task: LabellingTask) -> Points:
    """Rolling ground with things above it, in map coordinates, and fields like those of training.

    It has a few points below the ground, and a few no-data values.
    """
    config, generator = task.config, torch.Generator().manual_seed(0)
    x, y, above = torch.rand(3, _POINTS, generator=generator, dtype=torch.float64)
    z = 0.1 * (5 * x).sin() * (3 * y).cos() + 0.5 * (2 * above - 1).clamp(min=0)
    z[1::1000] = -0.3
    if config.octree.voxel_size is None:
        width = 2 * max(config.data.height_windows, default=1.0)
    else:
        width = min(0.9 * config.octree.side, _LEAVES * config.octree.voxel_size)
    xyz = torch.stack([x, y, z], 1) * width + torch.tensor(_MAP_ORIGIN, dtype=torch.float64)

    normals = features = None
    if takes_normals(config):
        normals = torch.nn.functional.normalize(torch.randn(_POINTS, 3, generator=generator))
    if count := len(config.data.fields):
        noise = torch.randn(_POINTS, count, generator=generator)
        features = task.feature_mean[:count].cpu() + task.feature_std[:count].cpu() * noise
        features[2::100] = _NO_DATA
    return Points(xyz, normals, features)
