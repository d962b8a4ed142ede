"""From a checkpoint and point files to labelled files, and to scores."""

from ocnn.train._prediction.evaluate import evaluate
from ocnn.train._prediction.predict import Report, predict
from ocnn.train._prediction.team import is_first_process
