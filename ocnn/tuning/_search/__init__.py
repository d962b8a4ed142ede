"""The full search, and the convolutions that it is run on."""

from ocnn.tuning._search.full_search import ERROR_LIMITS, Tuned, format_table, tune_calls
from ocnn.tuning._search.workloads import (
    Shape,
    StockModel,
    calls_of,
    check_gpu,
    finish_compiling,
    tune_model,
    tune_precisions,
    tune_shapes,
)
