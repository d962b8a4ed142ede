"""A class for every point."""

from collections.abc import Callable
from typing import Any

import torch

from ocnn.octree import Points
from ocnn.train._config import Config
from ocnn.train._datasets import Clouds, Crops
from ocnn.train._files import check_splits, find_files
from ocnn.train._labelling import Labelling, survey
from ocnn.train._labels import IGNORED
from ocnn.train._models import build_segmenter
from ocnn.train._tiles import tiles


class Segmentation(Labelling):
    """Trains on random crops of labelled files, and validates on whole files, tile by tile."""

    name = "segmentation"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model = build_segmenter(config)
        self.val_batch_size = 1

    def forward(self, batch: Points) -> torch.Tensor:
        """(points, classes) logits for merged clouds in the cube."""
        assert batch.batch_id is not None
        return self.model(*self._inputs(batch), torch.cat([batch.points, batch.batch_id], 1))

    def datasets(self) -> tuple[Any, Any]:
        files = [find_files(self.config.data, split) for split in ("train", "val")]
        check_splits(*files)
        train, val = (Clouds(split, self.config, labelled=True) for split in files)
        self._weigh_classes(self._count_labels(train))
        self._measure_features(train)
        if len(val) and not self._count_labels(val).any():
            raise ValueError("No validation point has a label of data.classes. Check that map.")
        return Crops(train), val

    def loss(self, batch: Points) -> torch.Tensor:
        assert batch.labels is not None
        return self._cross_entropy(self(batch), batch.labels.squeeze(1))

    def evaluate(self, batch: Points) -> None:
        assert batch.labels is not None
        self.confusion.add(self.predict(batch), batch.labels)

    @torch.no_grad()
    def predict(
        self, cloud: Points, votes: int = 1, progress: Callable[[int], object] | None = None
    ) -> torch.Tensor:
        """The class index of each point of a finite cloud on the CPU, in its file's units.

        `progress` is called with the number of points that each tile has labelled.
        """
        inputs = Points(cloud.points, cloud.normals, cloud.features)
        predicted = torch.empty(cloud.npt, dtype=torch.int64)
        for rows, core in tiles(cloud.points, self.config):
            total = torch.zeros(len(rows), len(self.class_weights), device=self.device)
            for probabilities, inside in self._votes(inputs[rows], votes):
                total[inside] += probabilities
            predicted[rows[core]] = total.argmax(1).cpu()[core]
            if progress:
                progress(int(core.sum()))
        return predicted

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        # A validation scene goes to the device one tile at a time.
        if not self.trainer.training:
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def _count_labels(self, scenes: Clouds) -> torch.Tensor:
        counts = torch.zeros(len(self.class_weights), dtype=torch.int64)
        for scene in survey(scenes):
            assert scene.labels is not None
            counts += scene.labels[scene.labels != IGNORED].bincount(minlength=len(counts))
        return counts
