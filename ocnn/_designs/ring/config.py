"""The launch settings of the ring design."""

import dataclasses
from typing import ClassVar

from ocnn._designs.design import Config


@dataclasses.dataclass(frozen=True)
class RingConfig(Config):
    """Each field is an upper limit, which `Ring.fit` lowers to suit the layer.

    Attributes:
        block_rows: Output rows of a job, half for each of the two multiplying partitions.
        block_in: Input channels of a stage.
        block_out: Output channels of a job.
        stages: Stages of the ring.
    """

    design = "ring"
    allowed: ClassVar = {
        "block_rows": (128, 256),
        "block_in": (32, 64, 96),
        "block_out": (32, 64, 96, 128, 160, 192, 256),
        "stages": range(3, 13),
    }

    block_rows: int = 256
    block_in: int = 96
    block_out: int = 256
    stages: int = 12
