"""Segmenting the files of a job tile by tile, in the same way for prediction and for evaluation."""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ocnn._conventions import is_mesh_format, usual_label_field
from ocnn._support import map_ahead, read_ahead
from ocnn.octree import Points
from ocnn.train._data import BadLabelsError, Grid, Kinds, Scan, as_points, is_unclassified
from ocnn.train._prediction.labelled import Labelled
from ocnn.train._prediction.labeller import Labeller
from ocnn.train._prediction.progress import Progress
from ocnn.train._survey import Factors, Neighbours, Site, Survey, Tiled, Window

# Small files share each tile with many others, so its results are kept for them.
_REMEMBERED_BYTES = 160_000_000


class Segmenter:
    """Labels `sources`, among all the files that `neighbours` knows.

    Args:
        adapt: May choose other fields of a file than those of training, before it is read.
    """

    def __init__(
        self,
        labeller: Labeller,
        sources: Sequence[Path],
        neighbours: Neighbours,
        progress: Progress,
        adapt: Callable[[Scan], None],
    ) -> None:
        self._labeller, self._progress, self._adapt = labeller, progress, adapt
        self._survey = Survey(sources, neighbours, self._read)
        self._remembered: dict[Hashable, tuple[np.ndarray, np.ndarray]] = {}
        self.bad_labels: dict[Path, BadLabelsError] = {}
        """For each file whose labels had to be passed over, the reason."""

    def begin(self, source: Path) -> tuple[Labelled, Iterator[int]]:
        """Reads a file and its neighbours. Returns its results, and the steps that fill them in."""
        try:
            site = self._survey.site(source)
        finally:
            self.skip(source)
        scan, keep, config = site.own.scan, self._labeller.keep, self._labeller.config
        if keep and scan.label_field is None:
            field = config.data.label_field or usual_label_field(source)
            warnings.warn(f"{source} has no labels in {field!r}, so none are kept.", stacklevel=2)
        labels = site.own.tally.kept.labels
        if is_scored := scan.has_truth and labels is not None:
            others = labels[~torch.isin(labels, labels.new_tensor(keep))]
            is_scored = not (len(others) and is_unclassified(source, others, config))
        labelled = Labelled(site.own, is_scored, self._labeller.probabilities)
        return labelled, self._steps(site, labelled)

    def skip(self, source: Path) -> None:
        """Says that `begin` will not be called for this file."""
        self._survey.release(source)

    def _read(self, path: Path, factors: Factors | None) -> Tiled:
        labeller, config = self._labeller, self._labeller.config
        scan = Scan(path, config, "any", labeller.task.scales, sample=False)
        scan.factors = factors or scan.factors
        self._adapt(scan)
        self._progress.expect(path, scan.file.stated_count)
        surface = None
        if config.data.mesh_samples and is_mesh_format(path):
            # The network has learnt surfaces, so the vertices are labelled among points on them.
            surface = Scan(path, config, "none", labeller.task.scales)
            surface.factors = scan.factors
        context = surface if surface and surface.is_sampled else None
        on_rows = functools.partial(self._progress.read, path)
        while True:
            try:
                file = Tiled(scan, Grid.of(config), self._sees, context, on_rows)
                break
            except BadLabelsError as error:
                if error.field == scan.code_field:
                    scan.code_field = None
                if error.field == scan.label_field:
                    if scan.has_truth:
                        self.bad_labels[path] = error.with_traceback(None)
                    scan.label_field, scan.has_truth = None, False
        if file.tiles:
            _, sample, patch, _ = file.specimen()
            labeller.check_likeness(path, sample, file.scales, patch)
        return file

    def _sees(self, kinds: Kinds) -> Tensor:
        labeller, seen = self._labeller, kinds.kept
        if not labeller.relabel_all:
            seen = seen & ~kinds.noise(labeller.config)
        return seen & ~labeller.keeps_label(kinds)

    def _steps(self, site: Site, labelled: Labelled) -> Iterator[int]:
        """Yields the number of the file's tiles that are done. Other threads move the data."""

        def prepared(window: Window) -> tuple[Window, Points]:
            return window, as_points(window.records, pinned=self._labeller.task.on_gpu)

        def stored(item: tuple[Window, tuple[np.ndarray, np.ndarray]]) -> int:
            window, results = item
            own = np.flatnonzero(window.own)
            labelled.add(window.records["row"].take(own), *(part.take(own, 0) for part in results))
            self._progress.label(site.own.scan.path, len(own))
            return window.tiles_done

        windows = map_ahead(prepared, read_ahead(site.windows()), 2)
        results = ((window, self._label(window, cloud)) for window, cloud in windows)
        return map_ahead(stored, results, 1)

    def _label(self, window: Window, cloud: Points) -> tuple[np.ndarray, np.ndarray]:
        """Each point's class, and the probability of that class or of all."""
        if window.shared_as in self._remembered:
            return self._remembered[window.shared_as]
        labeller = self._labeller
        if labeller.probabilities:
            probabilities = labeller.task.probabilities(cloud, labeller.votes)
            classes = probabilities.argmax(1)
        else:
            classes, probabilities = labeller.task.predict_with_confidence(cloud, labeller.votes)
        if window.shared_as is None:
            return classes.numpy(), probabilities.numpy()
        found = self._remembered[window.shared_as] = classes.int().numpy(), probabilities.numpy()
        while sum(a.nbytes + b.nbytes for a, b in self._remembered.values()) > _REMEMBERED_BYTES:
            del self._remembered[next(iter(self._remembered))]
        return found
