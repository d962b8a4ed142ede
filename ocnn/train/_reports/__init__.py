"""What a user is shown of a model's results: scores and pictures."""

from ocnn.train._reports.charts import save_curves
from ocnn.train._reports.evaluation import Evaluation, report_files, save_evaluation, summarise
from ocnn.train._reports.maps import save_error_map, save_preview
from ocnn.train._reports.scores import (
    Confusion,
    Pairs,
    confusion_matrix,
    count_pairs,
    format_scores,
    summary_scores,
)
