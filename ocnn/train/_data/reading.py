"""Reading a point file as the config says, and deciding which of its rows a network may see."""

import re
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

import ocnn.io
from ocnn._conventions import HUGE, is_las, no_returns, usual_label_field
from ocnn.octree import Points
from ocnn.train._config import Config, DataConfig
from ocnn.train._data.columns import column_choices
from ocnn.train._data.labels import NO_LABEL, noise_codes
from ocnn.train._data.scales import Scales, convert_fields
from ocnn.train._data.units import check_convertible, declared, factors

# Up to here, float32 holds every whole number.
_EXACT_IN_FLOAT32 = 2**24
_MESHES = (".ply", ".off", ".obj", ".stl")

Labels = Literal["none", "required", "any"]


@dataclass
class Scan:
    """The rows of a file that a network may see, and what is known of the others."""

    cloud: Points
    """Those rows, on the model's scales. A row whose label is NaN has `NO_LABEL`."""
    kept: Tensor
    """Their mask among all rows. The others lack a value, or are withheld and so as deleted."""
    columns: list[str] | None
    """The names that the file's columns were given."""
    notice: str | None
    """Says how many rows were left out for lack of a value, and for which fields."""
    labels: Tensor | None
    """The (N,) labels of all rows."""
    codes: Tensor | None
    """The (N,) LAS classes of all rows, whatever field the labels are in."""
    is_sampled: bool
    """Whether the rows were drawn from the surface of a mesh."""
    scales: Scales
    """The file's own."""
    factors: list[float]
    """What its x, y and z were multiplied by."""

    def noise(self, config: Config) -> Tensor:
        """The mask of the rows that LAS calls noise, unless the model has such a label."""
        if self.codes is None:
            return torch.zeros_like(self.kept)
        return torch.isin(self.codes, self.codes.new_tensor(noise_codes(config)))

    def without_noise(self, config: Config) -> Points:
        """`cloud` without its noise. Where all rows have that code, it means something else."""
        is_noise = self.noise(config)[self.kept]
        return self.cloud[~is_noise] if is_noise.any() and not is_noise.all() else self.cloud


def read_scan(
    path: Path, config: Config, labels: Labels, scales: Scales, *, sample: bool = True
) -> Scan:
    """Reads a file with the fields and normals that the network needs, on the model's `scales`.

    With `labels="any"`, a file that has none is read without them. With `sample` and
    `data.mesh_samples`, the rows of a mesh are points on its surface instead of its vertices.
    """
    data = config.data
    samples = data.mesh_samples if sample and is_mesh_format(path) else None
    try:
        cloud, columns = _read_any_layout(path, config, labels, samples)
    except ValueError as error:
        if samples and "it has no faces" in str(error):
            return read_scan(path, config, labels, scales, sample=False)
        if labels == "required" and (hint := _label_field_hint(path, data, error)):
            raise ValueError(f"{error} {hint}") from error
        raise
    withheld, codes = torch.zeros(cloud.npt, dtype=torch.bool), None
    if is_las(path):
        assert cloud.features is not None
        withheld, codes = cloud.features[:, -2] != 0, cloud.features[:, -1].long()
        cloud.features = cloud.features[:, :-2].contiguous() if data.fields else None
    finite, faulty = _rows_with_values(cloud, data.fields)
    kept = finite & ~withheld
    if not kept.any():
        cause = "is not withheld" if finite.any() else "has finite coordinates and fields"
        where = f" Check {', '.join(faulty)}." if faulty else ""
        raise ValueError(f"{path} holds no point that {cause}.{where}")
    notice = None
    if count := int((~finite & ~withheld).sum()):
        notice = f"{path}: {count:,} of {cloud.npt:,} rows have no value in {' or '.join(faulty)}"
    seen = cloud if kept.all() else cloud[kept]

    metadata = declared(path, data, columns)
    check_convertible(path, metadata, config, scales.unit)
    stretch = factors(metadata, scales.unit, float(seen.points[:, 1].mean()))
    if stretch != [1, 1, 1]:
        seen.points = seen.points.double() * torch.tensor(stretch, dtype=torch.float64)
    own = Scales(metadata.unit)
    if seen.features is not None:
        own = convert_fields(path, seen.features, data.fields, metadata, scales)
    all_labels = None if cloud.labels is None else cloud.labels[:, 0]
    return Scan(seen, kept, columns, notice, all_labels, codes, bool(samples), own, stretch)


def is_mesh_format(path: Path) -> bool:
    return path.suffix.lower() in _MESHES


def _label_field_hint(path: Path, data: DataConfig, error: ValueError) -> str | None:
    """The remedy, if `error` says that the file lacks the label field."""
    field = data.label_field or usual_label_field(path)
    _, is_missing, present = str(error).partition(f"no field {field!r}")
    if not is_missing:
        return None
    likely = re.search(r"\b\w*(class|label|segment|semantic|category)\w*", present)
    return (
        f"Name the field that holds the labels: data.label_field={likely[0] if likely else 'NAME'}"
    )


def _read_any_layout(
    path: Path, config: Config, labels: Labels, samples: int | None
) -> tuple[Points, list[str] | None]:
    data = config.data
    field = data.label_field or usual_label_field(path)
    fields: list[str | None] = [None if labels == "none" else field]
    if labels == "any":
        fields.append(None)
    choices, errors = column_choices(path, data), []
    for columns in choices:
        for label_field in fields:
            try:
                cloud = _read_rows(path, config, label_field, columns, samples)
            except _BadLabelsError as error:
                if labels == "required":
                    raise
                if path.suffix.lower() == ".bin" and columns is not choices[-1]:
                    # Such a file does not store its width, so this shows that it is another.
                    errors.append(ValueError(error))
                    break
                warnings.warn(f"{error} Its labels are not scored.", stacklevel=2)
            except ValueError as error:
                if label_field is fields[-1]:
                    errors.append(error)
            else:
                if columns not in (None, data.columns):
                    _check_no_field_is_the_label(path, cloud, data)
                return cloud, columns
    raise errors[0]


class _BadLabelsError(ValueError):
    """The label field is there, but holds values that are not whole numbers."""


def _read_rows(
    path: Path,
    config: Config,
    label_field: str | None,
    columns: list[str] | None,
    samples: int | None,
) -> Points:
    """Every row. In LAS, the last two features are the withheld flag and the class."""
    features = [*config.data.fields, *(["withheld", "classification"] if is_las(path) else [])]
    normals = bool(set(config.octree.features) & set("ND"))
    read = partial(ocnn.io.read_points, path, normals=normals, columns=columns, samples=samples)
    try:
        return read(features=features, labels=label_field)
    except ValueError as error:
        if label_field is None:
            raise
        # Integer labels cannot be NaN, but a feature can. Any other fault is raised again here.
        cloud = read(features=[*features, label_field])
        assert cloud.features is not None
        values = cloud.features[:, -1:]
        missing = ~values.isfinite()
        is_whole = (values == values.round()) & (values.abs() < _EXACT_IN_FLOAT32)
        if not (missing.any() and (missing | is_whole).all()):
            raise _BadLabelsError(error) from error
    cloud.labels = values.masked_fill(missing, 0).long().masked_fill(missing, NO_LABEL)
    cloud.features = cloud.features[:, :-1].contiguous() if features else None
    return cloud


def _check_no_field_is_the_label(path: Path, cloud: Points, data: DataConfig) -> None:
    """A table that is one column short is taken to lack its labels, but may lack a field."""
    if cloud.features is None or cloud.labels is not None or not data.classes:
        return
    listed = torch.tensor([*data.ignore, *(x for group in data.classes.values() for x in group)])
    for name, values in zip(data.fields, cloud.features.T, strict=True):
        if torch.isin(values, listed.float()).all():
            raise ValueError(
                f"{path} has one column fewer than data.columns. It may lack its labels, but "
                f"{name!r} would then hold only label values. Add the column that it lacks, or a "
                "header that names those it has."
            )


def _rows_with_values(cloud: Points, fields: list[str]) -> tuple[Tensor, list[str]]:
    """The mask of the rows that have every value, and the names of the columns that lack some."""
    finite = torch.from_numpy(~no_returns(*cloud.points.numpy().T))
    faulty = [] if finite.all() else ["'x', 'y' and 'z'"]
    for names, values, limit in (
        (["x", "y", "z"], cloud.points, HUGE),
        (["nx", "ny", "nz"], cloud.normals, HUGE),
        (fields, cloud.features, torch.inf),
    ):
        for name, column in zip(names, () if values is None else values.T, strict=False):
            if not (has_value := column.abs() < limit).all():
                finite &= has_value
                faulty.append(repr(name))
    return finite, faulty
