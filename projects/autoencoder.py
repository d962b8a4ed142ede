"""python projects/autoencoder.py CONFIG data.root=FOLDER [key=value ...]"""

from typing import Any

from shape_task import SIGNAL, SIGNAL_CHANNELS, ShapeTask

from ocnn.models import AutoEncoder
from ocnn.octree import Octree
from ocnn.train import Config, main


class Autoencoding(ShapeTask):
    """Rebuilds a shape from its code at `octree.full_depth`."""

    name = "autoencoder"
    input_features = SIGNAL

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        depths = config.octree.depth, config.octree.full_depth
        self.model = AutoEncoder(SIGNAL_CHANNELS, SIGNAL_CHANNELS, *depths, SIGNAL)

    def decode(self, source: Octree, target: Octree | None) -> dict[str, Any]:
        # The target has the nodes of the source, whose tables the encoder has already built.
        return self.model(source, update_octree=target is None)


if __name__ == "__main__":
    main(Autoencoding)
