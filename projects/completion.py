"""python projects/completion.py CONFIG data.root=FOLDER [key=value ...]"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from shape_task import SIGNAL_CHANNELS, ShapeTask

from ocnn.models import OUNet
from ocnn.octree import Octree, Points
from ocnn.train import Config, main


@dataclass
class ScanConfig:
    """The scan that is simulated from each shape."""

    points: int = 3000
    noise: float = 0.0095
    """A standard deviation, in the cube [-1, 1]."""


@dataclass
class CompletionConfig(Config):
    scan: ScanConfig = field(default_factory=ScanConfig)


class Completion(ShapeTask):
    """Makes a dense surface with normals from a few noisy points without them."""

    name = "completion"
    schema = CompletionConfig
    input_features = "L"

    def __init__(self, config: CompletionConfig) -> None:
        super().__init__(config)
        if config.scan.points < 1 or not 0 <= config.scan.noise < math.inf:
            raise ValueError("scan.points must be more than 0, and scan.noise 0 or more.")
        depths = config.octree.depth, config.octree.full_depth
        self.model = OUNet(3, SIGNAL_CHANNELS, *depths, self.input_features)

    @staticmethod
    def observe(shape: Points, config: CompletionConfig) -> Points:
        xyz = shape.points[torch.randint(shape.npt, (config.scan.points,))]
        return Points((xyz + config.scan.noise * torch.randn_like(xyz)).clamp(-1, 1))

    def decode(self, source: Octree, target: Octree | None) -> dict[str, Any]:
        return self.model(source, target)


if __name__ == "__main__":
    main(Completion)
