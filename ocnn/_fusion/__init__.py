"""Runs convolutions, their norms, residuals and activations as one op, on the Triton route.

Fusing changes the time that a block takes, and not its result.
"""

from ocnn._fusion.head import run_head
from ocnn._fusion.layers import ChainLayers, StageLayers, fuse
from ocnn._fusion.matching import AS_LINEAR, ChainOperands, StageOperands, run_chains
from ocnn._fusion.norm import Norm, normalize
from ocnn._fusion.plain import (
    NotFusable,
    are_classes_unpatched,
    check_no_global_hooks,
    fusable,
    hooks_of,
    plain_state,
)
