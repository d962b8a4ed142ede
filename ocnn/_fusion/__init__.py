"""Runs convolutions, their norms, residuals and activations as one op, on the Triton route.

Fusing changes the time that a block takes, and not its result.
"""

from ocnn._fusion.head import run_head
from ocnn._fusion.layers import (
    ChainLayers,
    StageLayers,
    are_classes_unpatched,
    check_no_global_hooks,
    fusable,
    fuse,
    hooks_of,
    plain_state,
)
from ocnn._fusion.matching import AS_LINEAR, ChainOperands, NotFusable, StageOperands, run_chains
from ocnn._fusion.stages import Norm, normalize
