"""What a run validates on: the tiles that prediction would label, or a strip of its only file."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset

from ocnn.octree import Points
from ocnn.train._config import Config
from ocnn.train._data import (
    IGNORED,
    Area,
    Census,
    Clouds,
    FileReader,
    Grid,
    SampledFiles,
    Scales,
    Specimen,
    as_points,
    sample_indices,
    to_indices,
    warn_of_lacking_rows,
)
from ocnn.train._survey.buckets import Buckets
from ocnn.train._survey.neighbours import Neighbours, outline_of
from ocnn.train._survey.survey import Factors, Survey
from ocnn.train._survey.tiled import Specimens, Tiled

_WHOLE_ROWS = 2_000_000
_SAMPLED_ROWS = 1_000_000


class Scenes(Dataset[Points]):
    """Each small file that adjoins no other, whole, and then the tiles of all the others.

    In a tile, the points of its margin and of other files have the label -1.
    """

    def __init__(
        self, files: Sequence[Path], config: Config, scales: Scales, scored: Area | None = None
    ) -> None:
        neighbours = Neighbours(files, config, scales.unit)

        def is_tiled(path: Path) -> bool:
            if scored or neighbours.lenders(path):
                return True
            found = neighbours.outlines.get(path)
            # A point takes at least a byte.
            if found is None and path.stat().st_size > _WHOLE_ROWS:
                found = outline_of(path, config.data, scales.unit, measure=False)
            return found is not None and found.rows > _WHOLE_ROWS

        def read(path: Path, factors: Factors | None) -> Tiled:
            reader = FileReader(path, config, "required", scales)
            reader.scored, reader.factors = scored, factors or reader.factors
            return Tiled(reader, Grid.of(config), lambda kinds: kinds.kept & ~kinds.noise(config))

        is_large = {path: is_tiled(path) for path in files}
        whole = [path for path in files if not is_large[path]]
        self._clouds = Clouds(whole, config, True, scales=scales, without_noise=True)
        self._tiles, self._specimens = Buckets(config.data.cache_mb * 2**20), Specimens()
        self._census = Census.empty(config)
        tiled = list(itertools.chain(*neighbours.runs([p for p in files if is_large[p]], 1)))
        survey = Survey(tiled, neighbours, read)
        sampled, notices = sample_indices(tiled), list[str]()
        for number, path in enumerate(tiled):
            site = survey.site(path)
            survey.release(path)
            self._census.add(path, site.own.tally.kept, config)
            notices += filter(None, [site.own.tally.notice])
            if number in sampled:
                self._specimens.add(site.own)
            for window in site.windows():
                window.records["class"][~window.own] = IGNORED
                if (window.records["class"] != IGNORED).any():
                    self._tiles.add(len(self._tiles), window.records)
        if notices:
            warn_of_lacking_rows(notices[0])

    def __len__(self) -> int:
        return len(self._clouds) + len(self._tiles)

    def __getitem__(self, index: int) -> Points:
        index = range(len(self))[index]
        if index < len(self._clouds):
            return self._clouds[index]
        records = self._tiles.read(index - len(self._clouds))
        return as_points(records, torch.from_numpy(records["class"].astype(np.int64)))

    def census(self) -> Census:
        return SampledFiles(self._clouds).census().joined(self._census)

    def specimens(self) -> Iterator[Specimen]:
        return itertools.chain(SampledFiles(self._clouds).specimens(), self._specimens)


def choose_area(path: Path, config: Config, scales: Scales) -> Area:
    """A strip along one side of a file, with `data.val_share` of its labelled points.

    Of the four sides, it takes that whose strip comes nearest to that share of every class. One
    that would leave a class out of training comes last.
    """
    reader, share = FileReader(path, config, "required", scales), config.data.val_share
    step, places, labels = reader.file.stated_count // _SAMPLED_ROWS + 1, [], []
    for rows in map(reader.rows, reader.batches()):
        assert rows.kinds.labels is not None
        indices = to_indices(rows.kinds.labels, config.data).where(rows.kinds.kept, IGNORED).numpy()
        chosen = np.flatnonzero(indices[rows.kind] != IGNORED)[::step]
        places.append(rows.records(chosen)["xyz"])
        labels.append(indices[rows.kind[chosen]])
    xyz, classes = np.concatenate(places), np.concatenate(labels)
    totals, ranked = np.bincount(classes), []
    for axis, is_above in itertools.product((0, 1), (True, False)) if len(xyz) else ():
        limit = float(np.quantile(xyz[:, axis], 1 - share if is_above else share))
        is_held = (area := Area(axis, limit, is_above)).holds(list(xyz.T))
        if is_held.any() and not is_held.all():
            held = np.bincount(classes[is_held], minlength=len(totals))[totals > 0]
            shares = held / totals[totals > 0]
            misfit = (shares == 1).sum(), (shares == 0).sum(), abs(shares - share).mean()
            ranked.append((misfit, area))
    if not ranked:
        raise ValueError(
            f"{path} has too few labelled points to spare some for validation. Check data.classes, "
            "or unset data.val_share and set data.val=[] to train without validation."
        )
    return min(ranked)[1]
