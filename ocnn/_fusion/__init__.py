"""Runs convolutions, their norms, residuals and activations as one op, on the Triton route.

Fusing changes the time that a block takes, and not its result.
"""

from ocnn._fusion.matching import ChainLayers, MappedConv, StageLayers, fuse
from ocnn._fusion.padded_norm import padded_batch_norm
from ocnn._fusion.plain import NotFusable, check_no_global_hooks, fusable, plain_state

__all__ = [
    "ChainLayers",
    "MappedConv",
    "NotFusable",
    "StageLayers",
    "check_no_global_hooks",
    "fusable",
    "fuse",
    "padded_batch_norm",
    "plain_state",
]
