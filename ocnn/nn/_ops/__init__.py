"""The differentiable operations behind the layers. Each picks its route and owns its gradient."""

from ocnn.nn._ops.conv import ConvCall, convolve, convolve_rows, general_backend, noted_calls
from ocnn.nn._ops.copies import cast_together, copier_of
from ocnn.nn._ops.locate import trilinear_stencil
from ocnn.nn._ops.maps import MapRecipe, check_parents, octree_map
from ocnn.nn._ops.masked_norm import masked_batch_norm
from ocnn.nn._ops.pool import TritonMaxPool, TritonRunMeans
from ocnn.nn._ops.queries import as_query, check_queries, host_can_check, lost_queries
from ocnn.nn._ops.release import releases_context
from ocnn.nn._ops.rows import blend_rows, gather_rows, scatter_rows, suits_row_kernels
from ocnn.nn._ops.samples import check_one_id_per_row, samples_of, sorted_keys

__all__ = [
    "ConvCall",
    "MapRecipe",
    "TritonMaxPool",
    "TritonRunMeans",
    "as_query",
    "blend_rows",
    "cast_together",
    "check_one_id_per_row",
    "check_parents",
    "check_queries",
    "convolve",
    "convolve_rows",
    "copier_of",
    "gather_rows",
    "general_backend",
    "host_can_check",
    "lost_queries",
    "masked_batch_norm",
    "noted_calls",
    "octree_map",
    "releases_context",
    "samples_of",
    "scatter_rows",
    "sorted_keys",
    "suits_row_kernels",
    "trilinear_stencil",
]
