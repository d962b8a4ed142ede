"""The tiles of each file of a job, with what its neighbours hold of them."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ocnn.train._data import Tile, scatter
from ocnn.train._survey.buckets import Buckets, concatenated
from ocnn.train._survey.neighbours import Neighbours
from ocnn.train._survey.tiled import MARGIN, Tiled

# Files that will lend again are kept up to these limits, and are otherwise read again.
_KEPT_BYTES, _KEPT_FILES = 16 * 2**30, 256
_WINDOW_ROWS = 2_000_000

Factors = tuple[float, ...]


class Window(NamedTuple):
    """What the network is given at once: a tile with its margin, or a share of a very full one."""

    records: np.ndarray
    own: np.ndarray
    """The mask of the rows of the file that is being labelled."""
    tiles_done: int
    """How many of that file's tiles are complete after this."""
    shared_as: Hashable | None
    """If other files will need this very window too, a name for it."""


class Site(NamedTuple):
    """A file, among those that lend to it."""

    own: Tiled
    files: list[Tiled]
    is_one_tile: bool

    def windows(self) -> Iterator[Window]:
        if self.is_one_tile:
            parts = [(file, tile) for file in self.files for tile in file.tiles]
            yield from self._windows(None, parts, 0, len(self.own.tiles))
            return
        for done, tile in enumerate(self.own.tiles):
            parts = [(file, tile) for file in self.files if file.count(tile)]
            yield from self._windows(tile, parts, done, done + 1)

    def _windows(
        self, tile: Tile | None, parts: list[tuple[Tiled, Tile]], before: int, after: int
    ) -> Iterator[Window]:
        files = list(dict.fromkeys(file for file, _ in parts))
        name = tile, self.own.reader.factors, *(file.reader.path for file in files)
        is_shared = sum(tile is None or tile in file.tiles for file in files) > 1
        pieces = (
            (file, piece if tile else piece[piece["row"] != MARGIN])
            for file, key in parts
            for piece in file.pieces(key, _WINDOW_ROWS)
        )
        most = max(_WINDOW_ROWS, self.own.reader.config.tiles.max_points)
        if tile:
            rows = sum(file.count(tile) for file in files)
        else:
            rows = sum(file.seen_rows for file in files)
        count = max(math.ceil(rows / most), 1)
        for number, share in enumerate(_shares(pieces, files, count)):
            if tile is None:
                share = [(file, part[part["row"].argsort(kind="stable")]) for file, part in share]
            own = [(part["row"] >= 0) & (file is self.own) for file, part in share]
            if any(mask.any() for mask in own):
                records = concatenated([part for _, part in share])
                done = after if number == count - 1 else before
                shared_as = (*name, number) if is_shared else None
                yield Window(records, np.concatenate(own), done, shared_as)


def _shares(
    pieces: Iterator[tuple[Tiled, np.ndarray]], files: list[Tiled], count: int
) -> Iterator[list[tuple[Tiled, np.ndarray]]]:
    """Deals the points into `count` shares by their places, and yields each file's part of each."""
    if count == 1:
        parts: dict[Tiled, list[np.ndarray]] = {file: [] for file in files}
        for file, piece in pieces:
            parts[file].append(piece)
        yield [(file, concatenated(parts.pop(file))) for file in files]
        return
    buckets = Buckets()
    for file, piece in pieces:
        numbers = (scatter(piece["xyz"]) * count).astype(np.int64)
        segment = buckets.store(piece.take(numbers.argsort(kind="stable")))
        keys = ((file, number) for number in range(count))
        buckets.assign(segment, keys, np.bincount(numbers, minlength=count).tolist())
    for number in range(count):
        yield [(file, buckets.read((file, number), file.dtype)) for file in files]


class Survey:
    """Reads the files that `paths` need, each once as far as the scratch space allows.

    Args:
        paths: The files that `site` will be asked for.
        read: Reads a file, perhaps with other factors than its own: in Web Mercator, they change
            with the latitude.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        neighbours: Neighbours,
        read: Callable[[Path, Factors | None], Tiled],
    ) -> None:
        self._neighbours, self._read = neighbours, read
        self._uses = Counter(key for path in paths for key in self._keys(path))
        self._kept: dict[tuple[Path, Factors | None], Tiled | Exception] = {}

    def site(self, path: Path) -> Site:
        """A lender that cannot be read is left out. Its own turn reports why."""
        keys, block = self._keys(path), self._neighbours.block(path)
        own = self._get(keys[block.files.index(path)])
        if isinstance(own, Exception):
            raise own
        borrows = len(keys) > 1 and self._is_as_stated(own)
        found = [self._get(key) for key in keys] if borrows else [own]
        files = [f for f in found if f is own or (isinstance(f, Tiled) and self._is_as_stated(f))]
        bounds = np.array([file.bounds for file in files])
        extents = bounds[:, 1].max(0) - bounds[:, 0].min(0)
        is_one_tile = own.grid.holds(extents.tolist()) and (block.is_one_tile or not files[1:])
        return Site(own, files, is_one_tile)

    def release(self, path: Path) -> None:
        """Says that the site of `path` will not be asked for any more."""
        self._uses.subtract(self._keys(path))
        self._kept = {key: found for key, found in self._kept.items() if self._uses[key] > 0}
        sizes = {key: getattr(found, "nbytes", 0) for key, found in self._kept.items()}
        while (
            len(self._kept) > _KEPT_FILES or sum(map(sizes.__getitem__, self._kept)) > _KEPT_BYTES
        ):
            del self._kept[next(iter(self._kept))]

    def _keys(self, path: Path) -> list[tuple[Path, Factors | None]]:
        outline = self._neighbours.outlines.get(path)
        return [(file, outline and outline.factors) for file in self._neighbours.block(path).files]

    def _get(self, key: tuple[Path, Factors | None]) -> Tiled | Exception:
        found = self._kept.pop(key, None)
        try:
            found = found or self._read(*key)
        except (ValueError, ModuleNotFoundError, FileNotFoundError, PermissionError) as error:
            # Other errors, such as a full scratch disk, are no fault of a lender's. Going on
            # without it would leave a seam.
            found = error.with_traceback(None)
        self._kept[key] = found
        return found

    def _is_as_stated(self, file: Tiled) -> bool:
        """A file that is not where its header says may lie on top of its supposed neighbours."""
        box = self._neighbours.outlines[file.reader.path].box * file.reader.factors[:2]
        beyond = np.maximum(box[0] - file.bounds[0, :2], file.bounds[1, :2] - box[1]).max()
        if beyond > file.grid.margin:
            warnings.warn(
                f"{file.reader.path} has points far outside the bounds in its header, so it is "
                "labelled without its neighbours. Export it again to correct the header.",
                stacklevel=2,
            )
        return bool(beyond <= file.grid.margin)
