"""Reading a point file as the config says, and deciding which of its rows a network may see."""

import functools
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch

import ocnn.io
from ocnn._conventions import (
    HUGE,
    NORMALS,
    RGB,
    XYZ,
    canonical,
    is_las,
    is_mesh_format,
    takes_columns,
    usual_label_field,
)
from ocnn.octree import Points
from ocnn.train._config import Config, DataConfig
from ocnn.train._data.cube import takes_normals
from ocnn.train._data.labels import NO_LABEL, Kinds, combinations, distinct
from ocnn.train._data.scales import (
    Scales,
    check_convertible,
    convert_fields,
    declared,
    factors,
    scales_of,
)

_BATCH_ROWS, _CACHED_ROWS = 500_000, 2**16

Batch = dict[str, np.ndarray]
Labels = Literal["none", "required", "any"]

_NEVER_LABELS = {*XYZ, *RGB, *NORMALS, "intensity"}


class Area(NamedTuple):
    """The part of a file on one side of a line, in the model's units."""

    axis: int
    limit: float
    is_above: bool

    def holds(self, xyz: Sequence[np.ndarray]) -> np.ndarray:
        return (xyz[self.axis] >= self.limit) == self.is_above


class BadLabelsError(ValueError):
    """A `field` that was taken for labels has values that are not whole numbers."""

    field: str


class Rows(NamedTuple):
    """One batch of a file."""

    columns: dict[str, list[np.ndarray]]
    """Those of "xyz" in the model's units, and of "normals" and "features" if it takes any."""
    kind: np.ndarray
    kinds: Kinds
    lacking: int
    """The number of rows that are not kept for lack of a value."""
    faulty: list[str]
    """The columns in which they lack it."""

    def where(self, of_kind: torch.Tensor) -> np.ndarray:
        """The rows whose kind is in that mask."""
        return np.flatnonzero(of_kind.numpy().take(self.kind))

    def records(self, rows: np.ndarray, **integers: np.ndarray) -> np.ndarray:
        """Those rows, with the `columns` and with any `integers` that are given for all rows."""
        layout = [(n, "f8" if n == "xyz" else "f4", (len(c),)) for n, c in self.columns.items()]
        records = np.empty(
            len(rows), layout + [(name, v.dtype, ()) for name, v in integers.items()]
        )
        # Each column is written across all records, so they are made as many as fit the cache.
        for start in range(0, len(rows), _CACHED_ROWS):
            block, chosen = (
                records[start : start + _CACHED_ROWS],
                rows[start : start + _CACHED_ROWS],
            )
            for name, columns in self.columns.items():
                for position, values in enumerate(columns):
                    block[name][:, position] = values.take(chosen)
            for name, values in integers.items():
                block[name] = values.take(chosen)
        return records


class FileReader:
    """An opened file, and which of its fields the model reads.

    With `labels="any"`, a file that has none is read without them. With `sample` and
    `data.mesh_samples`, the rows of a mesh are points on its surface instead of its vertices.

    Attributes:
        label_field: The field with the labels, if they are read.
        has_truth: Whether that is the field of training.
        code_field: The field with the LAS classes.
        left_out: An area whose rows are not kept.
        scored: An area outside of which rows have no label.
    """

    left_out: Area | None = None
    scored: Area | None = None

    def __init__(
        self, path: Path, config: Config, labels: Labels, scales: Scales, *, sample: bool = True
    ) -> None:
        data, has_normals = config.data, takes_normals(config)
        self.path, self.config, self.scales = path, config, scales
        samples = data.mesh_samples if sample and is_mesh_format(path) else None
        columns = columns_for(path, data)
        file = ocnn.io.open_points(path, columns=columns, faces=bool(samples or has_normals))
        self.is_sampled = bool(samples) and file.faces is not None
        if samples and self.is_sampled:
            file = file.sampled(samples, blended=data.fields)
        self.file = file = file.with_normals() if has_normals else file
        self._features = [file.numeric_field(name) for name in data.fields]
        self._normals = [file.numeric_field(name) for name in NORMALS if has_normals]
        self._label_name = data.label_field or usual_label_field(path)
        self.label_field = None if labels == "none" else self.labels_in(self._label_name)
        self.has_truth = self.label_field is not None
        self.code_field = "classification" if is_las(path) else None
        if labels == "required":
            self.require_labels("data.label_field=")
        if columns not in (None, data.columns) and self._features and data.classes:
            self._check_no_field_is_the_label()
        self.metadata = declared(file.metadata, data)
        check_convertible(path, self.metadata, config, scales.unit)

    @functools.cached_property
    def factors(self) -> tuple[float, ...]:
        """What x, y and z are multiplied by."""
        return factors(self.file, self.config.data, self.scales.unit)

    def labels_in(self, name: str) -> str | None:
        """The usual name of that field, if the file has numbers in it."""
        try:
            return self.file.numeric_field(name) if name in self.file else None
        except ValueError:
            return None

    def require_labels(self, option: str) -> None:
        """Raises the reason why the file has no labels. `option` is how a user names a field."""
        try:
            self.file.numeric_field(self._label_name)
        except ValueError as error:
            if self._label_name in self.file:
                raise
            pattern = re.compile("class|label|segment|semantic|category")
            likely = next(filter(pattern.search, self.file.fields), "NAME")
            hint = f"Name the field that holds the labels: {option}{likely}"
            raise ValueError(f"{error} {hint}") from error

    def batches(self) -> Iterator[Batch]:
        """The fields that `rows` needs. It may run in other threads meanwhile."""
        names = [*XYZ, *self._normals, *self._features, *["withheld"] * is_las(self.path)]
        names += [self.code_field] if self.code_field else []
        return self.file.batches(names, size=_BATCH_ROWS, labels=self.label_field)

    def rows(self, batch: Batch) -> Rows:
        inputs = self._inputs(batch)
        has_values, faulty = self._rows_with_values(batch)
        is_there = batch["withheld"] == 0 if is_las(self.path) else True
        kept, lacking = has_values & is_there, int(np.count_nonzero(~has_values & is_there))
        if self.left_out:
            kept = kept & ~self.left_out.holds(inputs["xyz"])
        names = list(dict.fromkeys(filter(None, [self.label_field, self.code_field])))
        found = {name: self._whole_numbers(batch, name) for name in names}
        columns = [(index, len(values)) for values, index in found.values()]
        is_scored = self.scored.holds(inputs["xyz"]) if self.scored else kept
        flags = kept.view(np.uint8) + 2 * is_scored.view(np.uint8)
        (flag, *indices), kind, counts = combinations([(flags, 4), *columns])
        values = {name: found[name][0][index] for name, index in zip(names, indices, strict=True)}
        labels, codes = (values[n] if n else None for n in (self.label_field, self.code_field))
        if self.scored and labels is not None:
            labels = labels.where(flag > 1, NO_LABEL)
        kind = kind.astype(np.min_scalar_type(len(counts)))
        return Rows(inputs, kind, Kinds(counts, flag % 2 == 1, labels, codes), lacking, faulty)

    def own_scales(self, records: np.ndarray) -> Scales:
        """The scales of the file, judged from some of its kept rows."""
        features = records["features"] if self._features else np.empty((0, 0), np.float32)
        return scales_of(self.path, features, self.config.data.fields, self.metadata)

    def convert(self, records: np.ndarray, own: Scales) -> np.ndarray:
        """Brings the fields from the file's `own` scales to the model's, in place."""
        if self._features:
            convert_fields(records["features"], self.config.data.fields, own, self.scales)
        return records

    def _inputs(self, batch: Batch) -> dict[str, list[np.ndarray]]:
        groups = {"normals": self._normals, "features": self._features}
        with np.errstate(over="ignore", invalid="ignore"):
            xyz = [batch[axis].astype(np.float64, copy=False) for axis in XYZ]
            xyz = [
                v if factor == 1 else v * factor
                for v, factor in zip(xyz, self.factors, strict=True)
            ]
        return {"xyz": xyz} | {
            g: [batch[name] for name in names] for g, names in groups.items() if names
        }

    def _rows_with_values(self, batch: Batch) -> tuple[np.ndarray, list[str]]:
        """The mask of the rows that have every value, and the columns that lack some."""
        has_values = ~self.file.no_returns(batch)
        faulty = [] if has_values.all() else ["'x', 'y' and 'z'"]
        columns = [(name, name, HUGE) for name in (*XYZ, *self._normals)]
        named = zip(self._features, self.config.data.fields, strict=True)
        columns += [(*pair, float(np.finfo(np.float32).max)) for pair in named]
        for column, name, limit in columns:
            values, end = batch[column], np.float64(limit)
            may_lack = values.dtype.kind == "f" and len(values)
            if may_lack and not -end <= values.min() <= values.max() <= end:
                has_values &= abs(values) <= end
                faulty.append(repr(name))
        return has_values, faulty

    def _whole_numbers(self, batch: Batch, name: str) -> tuple[torch.Tensor, np.ndarray]:
        """The distinct labels in a field, and each row's position among them."""
        values, index, _ = distinct(batch[name])
        with np.errstate(invalid="ignore"):
            labels, is_missing = values.astype(np.int64), ~np.isfinite(values)
        if len(bad := values[(labels != values) & ~is_missing]):
            error = BadLabelsError(
                f"{self.path}: labels are whole numbers, but a point has {bad[0]} in {name!r}. "
                "Correct it, or choose another field."
            )
            error.field = name
            raise error
        return torch.from_numpy(np.where(is_missing, NO_LABEL, labels)), index

    def _check_no_field_is_the_label(self) -> None:
        """A table that is one column short is taken to lack its labels, but may lack a field."""
        data = self.config.data
        listed = [*data.ignore, *(label for group in data.classes.values() for label in group)]
        for name, column in zip(data.fields, self._features, strict=True):
            batches = self.file.batches([column])
            if not self.has_truth and all(np.isin(b[column], listed).all() for b in batches):
                raise ValueError(
                    f"{self.path} has one column fewer than data.columns. It may lack its labels, "
                    f"but {name!r} would then hold only label values. Add the column that it "
                    "lacks, or a header that names those it has."
                )


@dataclass
class Tally:
    """What the batches of a file add up to."""

    path: Path
    kinds: list[Kinds] = field(default_factory=list)
    """Those of each batch."""
    rows: int = 0
    lacking: int = 0
    faulty: dict[str, None] = field(default_factory=dict)

    def add(self, rows: Rows) -> None:
        self.kinds.append(rows.kinds)
        self.rows, self.lacking = self.rows + len(rows.kind), self.lacking + rows.lacking
        self.faulty |= dict.fromkeys(rows.faulty)

    @property
    def kept(self) -> Kinds:
        kinds = Kinds.joined(self.kinds)
        return kinds.take(kinds.kept)

    @property
    def notice(self) -> str | None:
        """Says how many rows were left out for lack of a value, and for which fields."""
        where = " or ".join(self.faulty)
        text = f"{self.path}: {self.lacking:,} of {self.rows:,} rows have no value in {where}"
        return text if self.lacking else None

    def check(self) -> None:
        if not len(self.kept.counts):
            is_lacking = self.lacking == self.rows
            cause = "has finite coordinates and fields" if is_lacking else "is not withheld"
            where = f" Check {', '.join(self.faulty)}." if self.faulty else ""
            raise ValueError(f"{self.path} holds no point that {cause}.{where}")


def warn_of_lacking_rows(notice: str) -> None:
    """In some data sets every file has such rows, so the `Tally.notice` of one has to do."""
    warnings.warn(f"{notice}. Such rows are left out of every file.", stacklevel=3)


class Whole(NamedTuple):
    """The kept rows of a file, all in memory."""

    cloud: Points
    """On the model's scales, and with the file's own labels."""
    is_noise: torch.Tensor
    tally: Tally
    scales: Scales
    """The file's own."""

    def without_noise(self) -> Points:
        """Where all rows have the code of noise, it means something else."""
        is_noise = self.is_noise
        return self.cloud[~is_noise] if is_noise.any() and not is_noise.all() else self.cloud


def read_whole(reader: FileReader) -> Whole:
    tally, parts, kinds, is_single = Tally(reader.path), [], [], True
    for batch in reader.batches():
        tally.add(rows := reader.rows(batch))
        parts.append(rows.records(kept := rows.where(rows.kinds.kept)))
        kinds.append(rows.kinds.take(torch.from_numpy(rows.kind[kept].astype(np.int64))))
        is_single &= np.result_type(np.float32, *(batch[axis] for axis in XYZ)) == np.float32
    tally.check()
    records, of_rows = np.concatenate(parts), Kinds.joined(kinds)
    own = reader.own_scales(records)
    cloud = as_points(reader.convert(records, own), of_rows.labels)
    if is_single and reader.factors == (1, 1, 1):
        cloud.points = cloud.points.float()
    return Whole(cloud, of_rows.noise(reader.config), tally, own)


def as_points(
    records: np.ndarray, labels: torch.Tensor | None = None, pinned: bool = False
) -> Points:
    def column(name: str) -> torch.Tensor:
        # NumPy copies, since PyTorch would start a thread on each core for every thread of ours.
        dtype = torch.float64 if name == "xyz" else torch.float32
        values = torch.empty(records[name].shape, dtype=dtype, device="cpu", pin_memory=pinned)
        values.numpy()[:] = records[name]
        return values

    names = records.dtype.names or ()
    normals, features = (
        column(name) if name in names else None for name in ("normals", "features")
    )
    return Points(column("xyz"), normals, features, None if labels is None else labels[:, None])


def columns_for(path: Path, data: DataConfig) -> list[str] | None:
    """The value of `columns=` for a file. None leaves the naming to the file.

    A table that is one column short of `data.columns` is taken to lack its labels.
    """
    if not data.columns or not takes_columns(path):
        return None
    label, names = canonical(data.label_field or "label"), list(map(canonical, data.columns))
    unlabelled = [name for name in data.columns if canonical(name) != label]
    suffix = path.suffix.lower()
    if suffix == ".bin":
        return unlabelled if label in names and _lacks_labels(path, names, label) else data.columns
    width, header = ocnn.io.read_header(path)
    if header and not any(name.startswith("column_") for name in header):
        if _renames(header, names, label):
            return data.columns
        if len(header) == len(names):
            warnings.warn(
                f"{path} is read by its header, {header}, which contradicts data.columns. "
                "If the header is wrong, correct or delete it.",
                stacklevel=2,
            )
        return None
    if width in (None, len(names)):
        return data.columns
    if width == len(unlabelled):
        return unlabelled
    # Named arrays need no columns, and a plain one starts with x, y and z either way.
    return None if suffix in (".npy", ".npz") and names[:3] == [*XYZ] else data.columns


def _lacks_labels(path: Path, names: list[str], label: str) -> bool:
    """A `.bin` scan does not store its width, which shows in its size and in whole labels."""
    values = path.stat().st_size / 4
    if not values or values % (len(names) - 1):
        return False
    if values % len(names):
        return True
    labels = np.memmap(path, "<f4", "r")[names.index(label) :: len(names)]
    return not np.array_equal(labels, labels.round(), equal_nan=True)


def _renames(header: list[str], names: list[str], label: str) -> bool:
    """Whether `names` are the header's own columns, in place, though some under other names."""
    return len(header) == len(names) and all(
        old == new or not (old in names or new in header or (new == label and old in _NEVER_LABELS))
        for old, new in zip(header, names, strict=True)
    )
