"""Which rows of an octree's features belong to a sample, or lie around a query point."""

from ocnn.nn._rows.declared import between_modes, to_depth, window_ends
from ocnn.nn._rows.locate import trilinear_stencil
from ocnn.nn._rows.queries import as_query, check_queries, host_can_check, lost_queries
from ocnn.nn._rows.samples import check_one_id_per_row, samples_of, sorted_keys

__all__ = [
    "as_query",
    "between_modes",
    "check_one_id_per_row",
    "check_queries",
    "host_can_check",
    "lost_queries",
    "samples_of",
    "sorted_keys",
    "to_depth",
    "trilinear_stencil",
    "window_ends",
]
