"""A task is a network with its data, loss and scores. A checkpoint stores a trained one."""

from ocnn.train._tasks.checkpoint import (
    BEST_NAME,
    LAST_NAME,
    check_class,
    describe_class,
    find_checkpoint,
    read_checkpoint,
)
from ocnn.train._tasks.classification import Classification
from ocnn.train._tasks.divergence import check_scores, diverged, has_finite_weights
from ocnn.train._tasks.labelling import LabellingTask
from ocnn.train._tasks.likeness import point_spacing
from ocnn.train._tasks.loading import (
    NetworkType,
    TaskType,
    find_task,
    load_labelling_task,
    load_task,
)
from ocnn.train._tasks.models import in_eval_mode, is_stock_model
from ocnn.train._tasks.running import check_network, graphed_network, invented_cloud
from ocnn.train._tasks.segmentation import Segmentation
from ocnn.train._tasks.task import Task
from ocnn.train._tasks.transfer import start_from
