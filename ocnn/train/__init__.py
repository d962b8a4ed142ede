"""Training and prediction from point files. Needs the `train` extra."""
# ruff: noqa: E402

from ocnn._extras import require as _require

for _module in ("lightning", "torchmetrics", "omegaconf", "tensorboard", "tqdm"):
    _require(_module, "train")

from ocnn.train._builtin import load_task
from ocnn.train._classification import Classification
from ocnn.train._config import Config
from ocnn.train._config_file import load_config
from ocnn.train._datasets import Clouds, prepare
from ocnn.train._files import find_files
from ocnn.train._loop import train
from ocnn.train._predict import predict
from ocnn.train._script import main
from ocnn.train._segmentation import Segmentation
from ocnn.train._task import Task

__all__ = [
    "Classification",
    "Clouds",
    "Config",
    "Segmentation",
    "Task",
    "find_files",
    "load_config",
    "load_task",
    "main",
    "predict",
    "prepare",
    "train",
]
