"""A class for every point."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.functional import normalize

from ocnn.octree import Octree, Points
from ocnn.train._config import Config
from ocnn.train._data import (
    Clouds,
    Crops,
    SampledFiles,
    TrainingFiles,
    choose_scales,
    find_named,
    find_scenes,
    name_in_root,
    slabs,
    tiles,
)
from ocnn.train._survey import LabelledCrops, Scenes, choose_area
from ocnn.train._tasks.labelling import LabellingTask
from ocnn.train._tasks.models import build_segmenter, coarsest_depth, in_eval_mode
from ocnn.train._tasks.network import Network
from ocnn.train._tasks.suitability import warn_if_unsuitable


class Segmentation(LabellingTask):
    """The task of giving each point a class.

    It trains on random crops around labelled points, and validates on whole files, tile by tile.

    Args:
        config: The settings, with at least two `data.classes`.

    Attributes:
        model: The network that `config.model` describes.
    """

    name = "segmentation"
    ranked_by = "miou"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model = build_segmenter(self.config)
        self.val_batch_size = 1

    def forward(self, batch: Points) -> torch.Tensor:
        """Runs the network.

        Args:
            batch: Clouds from `prepare`, merged by `merge_points`.

        Returns:
            The logits, of shape (points, classes).
        """
        assert batch.batch_id is not None
        cloud = self._standardised(batch)
        data, octree, depth = self._model_inputs(cloud)
        inputs = data, octree, depth, torch.cat([batch.points, batch.batch_id], 1)
        norms = []
        if self.training and self._has_a_lone_row(batch, octree):
            # One row has no variance, so batch norm takes its running statistics for this step.
            # Skipping the step would leave the other processes waiting for its gradients.
            norms = [m for m in self.model.modules() if isinstance(m, torch.nn.BatchNorm1d)]
        with in_eval_mode(norms):
            return self.model(*inputs, *[cloud] * isinstance(self.model, Network))

    def datasets(self) -> tuple[Any, Any]:
        """Finds the files, and measures the class weights and the input statistics.

        Returns:
            The training set of random crops, and the validation set. That has each small file
            whole, and the tiles of those that are large or adjoin.
        """
        self._check_batch_size()
        config, (train_files, val_files) = self.config, find_scenes(self.config.data)
        is_lone = bool(config.data.val_share) and train_files == val_files
        if self.held_out_area:  # A resumed run keeps its split, even if files were added.
            is_lone = True
            train_files = val_files = find_named(config.data, self.held_out or [])
        if not is_lone:
            train_files, val_files = self._split_as_before(train_files, val_files)
        self.scales = choose_scales(train_files, config, self.scales)
        if is_lone and not self.held_out_area:
            self.held_out = [name_in_root(val_files[0], config.data)]
            self.held_out_area = choose_area(val_files[0], config, self.scales)
        train: Any
        files: TrainingFiles
        # Without a voxel size, a file is scaled to fit and is one sample.
        if is_lone or (config.tiles.draw != "files" and config.octree.voxel_size):
            train = files = LabelledCrops(train_files, config, self.scales, self.held_out_area)
        else:
            train = Crops(Clouds(train_files, config, True, scales=self.scales))
            files = SampledFiles(train.scenes)
        val = Scenes(val_files, config, self.scales, self.held_out_area)
        train_census, val_census = files.census(), val.census()
        train_census.joined(val_census).check()
        self._set_class_weights(train_census.counts)
        self._set_feature_statistics(files)
        warn_if_unsuitable(files, is_cropped=True)
        self._check_validation_files(val.specimens())
        if val_files and not val_census.counts.any():
            raise ValueError("No validation point has a label of data.classes. Check that map.")
        return train, val

    def loss(self, batch: Points) -> torch.Tensor:
        """Computes the weighted cross-entropy, plus `train.lovasz_weight` times the Lovász loss.

        Args:
            batch: Merged crops, whose labels are class indices or -1.

        Returns:
            The mean over the points that are not ignored.
        """
        assert batch.labels is not None
        return self._labelling_loss(self(batch), batch.labels.squeeze(1))

    def evaluate(self, batch: Points) -> None:
        """Labels a validation scene, and adds it to the confusion matrix.

        Args:
            batch: One scene or tile on the CPU, whose labels are class indices or -1.
        """
        assert batch.labels is not None
        self.confusion.add(self.predict(batch), batch.labels)

    @torch.no_grad()
    def predict(
        self, cloud: Points, votes: int = 1, progress: Callable[[int], object] | None = None
    ) -> torch.Tensor:
        """Labels a cloud of any size, one tile at a time.

        Args:
            cloud: Finite points on the CPU and in the model's units, with a feature for each of
                `data.fields`, as `read_points` gives them.
            votes: The number of views that are averaged: the tile itself, and others that are
                flipped, rotated, scaled and shifted as in training.
            progress: Is called after each tile with the number of points that it has labelled.

        Returns:
            Each point's position in `data.classes`, as int64 of shape (points,), on the CPU.

        Raises:
            ValueError: The cloud does not suit the model, or the scores are not finite.
        """
        return self.predict_with_confidence(cloud, votes, progress)[0]

    @torch.no_grad()
    def predict_with_confidence(
        self, cloud: Points, votes: int = 1, progress: Callable[[int], object] | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Labels a cloud as `predict` does, and also says how sure the network is.

        Args:
            cloud: As for `predict`.
            votes: As for `predict`.
            progress: As for `predict`.

        Returns:
            What `predict` returns, and the float32 probability of that class for each point.
        """
        predicted = torch.empty(cloud.npt, dtype=torch.int64)
        confidence = torch.empty(cloud.npt, dtype=torch.float32)
        for rows, probabilities in self._tile_probabilities(cloud, votes, progress):
            highest, indices = probabilities.max(1)
            if isinstance(rows, slice):
                predicted, confidence = indices.cpu(), highest.cpu()
            else:
                predicted[rows], confidence[rows] = indices.cpu(), highest.cpu()
        return predicted, confidence

    @torch.no_grad()
    def probabilities(
        self, cloud: Points, votes: int = 1, progress: Callable[[int], object] | None = None
    ) -> torch.Tensor:
        """Gives each point of a cloud a probability for every class.

        Args:
            cloud: As for `predict`.
            votes: As for `predict`.
            progress: As for `predict`.

        Returns:
            A float32 tensor of shape (points, classes) on the CPU. Each row sums to 1, and is
            greatest at the class that `predict` gives.
        """
        result = torch.empty(cloud.npt, len(self.class_weights), dtype=torch.float32)
        for rows, probabilities in self._tile_probabilities(cloud, votes, progress):
            result[rows] = probabilities.cpu()
        return result

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Lightning's hook: leaves a validation scene on the CPU, to be moved tile by tile."""
        if not self.trainer.training:
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def _tile_probabilities(
        self, cloud: Points, votes: int, progress: Callable[[int], object] | None
    ) -> Iterator[tuple[torch.Tensor | slice, torch.Tensor]]:
        """Yields the rows that each tile labels, and their mean probabilities on the device."""
        inputs = Points(cloud.points, cloud.normals, cloud.features)
        if cloud.npt <= self.config.tiles.max_points:
            inputs = inputs.to(self.device)  # Even checking a tile is slower on the CPU.
        self._check_cloud(inputs, votes)
        for rows, core in tiles(inputs.points, self.config):
            tile = (inputs if isinstance(rows, slice) else inputs[rows]).to(self.device)
            result = tile.points.new_empty(tile.npt, len(self.class_weights), dtype=torch.float32)
            for slab, own in slabs(tile.points, self.config):
                if slab is None:
                    result = self._mean_probabilities(tile, votes, None)
                else:
                    found = self._mean_probabilities(tile, votes, slab)[own]
                    result[slab.nonzero()[own, 0]] = found
            yield (rows, result) if isinstance(rows, slice) else (rows[core], result[core])
            if progress:
                progress(tile.npt if isinstance(core, slice) else int(core.sum()))

    def _mean_probabilities(
        self, tile: Points, votes: int, slab: torch.Tensor | None
    ) -> torch.Tensor:
        views = self._view_probabilities(tile, votes, slab)
        total, _ = next(views)  # The first view is the slab as it is, and has all of its points.
        for probabilities, inside in views:
            total[inside] += probabilities
        # A view may have moved a point out of the cube, so points differ in their votes.
        return normalize(total, p=1)

    def _has_a_lone_row(self, batch: Points, octree: Octree) -> bool:
        nodes = octree.nnum_nempty if self.config.octree.nempty else octree.nnum
        return batch.npt < 2 or int(nodes[coarsest_depth(self.config)]) < 2
