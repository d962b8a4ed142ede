"""Which files of a job lend each other their points, and an order that reads each only once."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ocnn._support import map_ahead
from ocnn.train._config import Config
from ocnn.train._data import Grid
from ocnn.train._survey.outlines import Outline, boxes_overlap, cover_the_same_ground, outline_of

# More boxes than this over one file are a stack, such as sweeps in a sensor's frame.
_MOST_OVERLAPS = 32
_THREADS = 2

Share = Callable[[Callable[[Path], Any], Sequence[Path]], dict[Path, Any]]
"""Runs a function on each path, perhaps in other processes, and gives all the results."""


def share_with_threads(function: Callable[[Path], Any], paths: Sequence[Path]) -> dict[Path, Any]:
    return dict(zip(paths, map_ahead(function, paths, _THREADS), strict=True))


class Block(NamedTuple):
    """A file with those that lend to it, in the order of the job."""

    files: list[Path]
    is_one_tile: bool = False
    """Whether they are so small together that the network sees them at once."""


class Neighbours:
    """The places of the files of a job. Without `lends`, each file stands alone.

    Attributes:
        outlines: Those of the files that can be read, if any were needed.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        config: Config,
        unit: float | None,
        lends: bool = True,
        share: Share = share_with_threads,
    ) -> None:
        self._grid, self._voxel_size = Grid.of(config), config.octree.voxel_size or 0.0
        self._blocks: dict[Path, Block | None] = {}
        self.outlines: dict[Path, Outline] = {}
        if not (lends and self._voxel_size and len(paths) > 1):
            return

        def find(paths: Sequence[Path], measure: bool) -> None:
            read = functools.partial(outline_of, data=config.data, unit=unit, measure=measure)
            found = self.outlines | share(read, paths)
            self.outlines = {path: found[path] for path in order if found[path] is not None}
            self._paths, self._all = list(self.outlines), list(self.outlines.values())
            self._boxes = np.array([outline.box for outline in self._all]).reshape(-1, 2, 2)

        order = list(paths)
        find(paths, measure=False)
        order = self._paths
        # Boxes may overlap where the points do not, and a header may be stale.
        stated = (i for i, outline in enumerate(self._all) if outline.cells is None)
        find([self._paths[i] for i in stated if self._overlapping_boxes(i)], measure=True)
        self._overlaps = functools.cache(self._find_overlaps)
        self._blocks = {path: self._find_block(i) for i, path in enumerate(self._paths)}

    def block(self, path: Path) -> Block:
        return self._blocks.get(path) or Block([path])

    def lenders(self, path: Path) -> list[Path]:
        return [other for other in self.block(path).files if other != path]

    def runs(self, paths: Sequence[Path], count: int) -> list[list[Path]]:
        """The `paths` in lists that are best kept together. Those that adjoin make `count`."""
        linked = [path for path in paths if self.lenders(path)]
        boxes = {p: self.outlines[p].box * self.outlines[p].factors[:2] for p in linked}
        widths = [box[1, 0] - box[0, 0] for box in boxes.values()]
        band = max(float(np.median(widths or [0])), self._grid.size)
        linked.sort(key=lambda p: (boxes[p][:, 0].mean() // band, boxes[p][:, 1].mean()))
        ends = [len(linked) * part // count for part in range(count + 1)]
        runs = [linked[start:end] for start, end in itertools.pairwise(ends) if end > start]
        return [[path] for path in paths if path not in boxes] + runs

    def _of_its_system(self, index: int, mask: np.ndarray, most: int | None = None) -> list[int]:
        metadata = self._all[index].metadata
        others = (int(i) for i in np.flatnonzero(mask) if i != index)
        same = (i for i in others if self._all[i].metadata.has_system_of(metadata))
        return list(itertools.islice(same, most))

    def _overlapping_boxes(self, index: int) -> list[int]:
        tolerance = self._voxel_size / self._all[index].factors[0]
        mask = boxes_overlap(self._boxes[index], self._boxes, tolerance)
        return self._of_its_system(index, mask, _MOST_OVERLAPS + 1)

    def _find_overlaps(self, index: int) -> set[int] | None:
        """The files that cover the same ground, or None in a stack."""
        if len(others := self._overlapping_boxes(index)) > _MOST_OVERLAPS:
            return None
        return {i for i in others if cover_the_same_ground(self._all[index], self._all[i])}

    def _find_block(self, index: int) -> Block | None:
        if (own_overlaps := self._overlaps(index)) is None:
            return None
        grid, boxes = self._grid, self._boxes * self._all[index].factors[:2]

        def meeting(low: np.ndarray, high: np.ndarray) -> np.ndarray:
            return ((boxes[:, 1] >= low) & (boxes[:, 0] <= high)).all(1)

        low, high = boxes[index]
        near = self._of_its_system(index, meeting(low - grid.width, high + grid.width))
        folder, rivals = self._paths[index].parent, {index, *near}

        def lends(other: int) -> bool:
            """Of rivals for the same ground, such as two epochs, only one from this folder does."""
            if other in own_overlaps or (overlaps := self._overlaps(other)) is None:
                return False
            is_local = self._paths[other].parent == folder
            return all(is_local and self._paths[i].parent != folder for i in overlaps & rivals)

        chosen = sorted([index, *filter(lends, near)])
        extents = boxes[chosen, 1].max(0) - boxes[chosen, 0].min(0)
        if not (is_one_tile := grid.holds(extents.tolist())):
            first, last = grid.origin + grid.size * grid.tile_at(boxes[index])
            is_seen = meeting(first - grid.margin, last + grid.size + grid.margin)
            chosen = [i for i in chosen if is_seen[i]]
        return Block([self._paths[i] for i in chosen], is_one_tile)
