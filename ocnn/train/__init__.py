"""Training and prediction from point files. Needs the `train` extra."""
# ruff: noqa: E402

from ocnn._support import require as _require

for _module in ("lightning", "torchmetrics", "pydantic", "yaml", "tensorboard", "tqdm"):
    _require(_module, "train")

from ocnn.train._config import Config, load_config
from ocnn.train._data import Clouds, find_files, prepare
from ocnn.train._export import export
from ocnn.train._inspection import Inspection, inspect_data
from ocnn.train._prediction import evaluate, predict
from ocnn.train._reports import Evaluation
from ocnn.train._run import main, train
from ocnn.train._tasks import Classification, Segmentation, Task, load_task

__all__ = [
    "Classification",
    "Clouds",
    "Config",
    "Evaluation",
    "Inspection",
    "Segmentation",
    "Task",
    "evaluate",
    "export",
    "find_files",
    "inspect_data",
    "load_config",
    "load_task",
    "main",
    "predict",
    "prepare",
    "train",
]
