"""The rules that turn what was measured into settings, and those as the text of a YAML file.

The lengths of a segmentation config follow from lengths in the data, so that any unit will do.
"""

import itertools
import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
import yaml

import ocnn.io
from ocnn._conventions import RGB, is_mesh_format
from ocnn._support import printable
from ocnn.train._config import CONFIG_VERSION, DataConfig, TilesConfig
from ocnn.train._data import find_files
from ocnn.train._inspection.classes import choose_classes
from ocnn.train._inspection.cloud import Cloud, crops, height_of_things, spread
from ocnn.train._inspection.dataset import Dataset
from ocnn.train._inspection.findings import (
    PROJECT,
    by_unfit_coordinates,
    choose_fields,
    have_normals,
    some,
)
from ocnn.train._inspection.summary import MOST_LABELS, Summary

_MEASURED_FILES = 6
_ROUND = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10)
# Rounding changes a length by less than this factor.
_ROUNDING = 1.16
# Lengths are counted in the voxels of the network's second level. In those, somewhat smaller than
# the spacing, most points have their own and still have neighbours. The leaves are half as wide,
# and resolve what is thin or densely scanned.
_VOXELS_PER_SPACING = 1.5
# The network sees about this far, so finer voxels would hide the shape of a whole thing.
_VOXELS_PER_HEIGHT = 150
# A crop has the first of these widths, in voxels, that holds this many occupied voxels and is
# wider than things are tall.
_CROP_WIDTHS, _CROP_VOXELS = range(128, 513, 32), 12_000
# The widest window must reach past a roof. It is this many voxels, unless things are taller.
_WIDEST_WINDOW, _WINDOW_SHARES = 80, (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1)
_DEPTHS = range(6, 16)

_WIDTH = 100

_EPOCHS, _EPOCHS_BETWEEN_SCORES = 20, 4
# An epoch goes over the data once. Little data is repeated until it makes the usual number of
# steps, but no more often than `_MOST_REPEATS` unless that makes fewer than the fewest.
_FEWEST_STEPS, _USUAL_STEPS, _MOST_STEPS, _MOST_REPEATS = 20, 100, 2000, 50
# It is the same for all data, so that any run can be fine-tuned with any other's config.
_SCENE_CHANNELS = [32, 32, 32, 64, 128, 256]
_AVERAGED_SHARE = 0.05
_BATCH_POINTS = 1_000_000
# From here on, an object has enough points to fill the surfaces of an octree of depth 6.
_DENSE_OBJECT = 4000
_MESH_SAMPLES = 8000

VAL_SHARE = 0.2
_FEWEST_POINTS_TO_DIVIDE = 100
_SEMANTIC_KITTI_VAL = "08"


@dataclass(frozen=True)
class Lengths:
    """The settings, and the measurements that they come from."""

    spacing: float
    height: float
    voxel_size: float
    is_limited_by_height: bool
    windows: list[float]
    depth: int
    crop: float
    crop_points: int
    tile: float
    margin: float


def rounded(length: float) -> float:
    """The nearest number that is easy to read."""
    power = math.floor(math.log10(length))
    nearest = min(_ROUND, key=lambda digits: abs(math.log(digits * 10.0**power / length)))
    return float(f"{nearest}e{power}")


def choose_lengths(train: Sequence[Summary], reading: DataConfig) -> Lengths:
    spaced = [(file, file.spacing) for file in train if file.spacing]
    if not spaced:
        raise ValueError("The training files have too few distinct points to choose a voxel size.")
    spacing = median(spacing for _, spacing in spaced)
    spaced = list(spread(spaced, _MEASURED_FILES))
    # The files are read again for each measurement, so that only one is in memory at a time.
    height = median(
        height_of_things(patch.xyz, own)
        for file, own in spaced
        for patch in Cloud(file.path, reading).patches(file.squares)
    )
    by_spacing, by_height = spacing / _VOXELS_PER_SPACING, height / _VOXELS_PER_HEIGHT
    voxel_size = rounded(max(by_spacing, by_height))
    widths = _CROP_WIDTHS[sum(width * voxel_size < height for width in _CROP_WIDTHS) :]
    reach = voxel_size * _CROP_WIDTHS.stop
    found = [
        replace(crop, points=round(crop.points / patch.share))
        for file, _ in spaced
        for patch in Cloud(file.path, reading).patches(file.squares, least_reach=reach)
        for crop in crops(patch.xyz, voxel_size, _CROP_VOXELS, widths)
    ]
    widest = max(float((file.high - file.low)[:2].max()) for file in train)
    crop = rounded(max(min(median(crop.width for crop in found), widest), 16 * voxel_size))
    points = round(fmean(crop.points for crop in found))
    # The cube holds a crop however it is turned and stretched, and a tile of twice its width.
    side = max(3 * crop, 1.5 * max(crop.height for crop in found))
    depth = next((depth for depth in _DEPTHS if voxel_size * 2**depth >= side), _DEPTHS[-1])
    margin = rounded(crop / 3)
    # A tile with more points than this would be thinned, and so look unlike the crops.
    fullest = crop * math.sqrt(TilesConfig().max_points / points)
    tile = max(min(voxel_size * 2**depth, fullest) - 2 * margin, crop)
    window = max(_WIDEST_WINDOW * voxel_size, height)
    return Lengths(
        spacing=spacing,
        height=height,
        voxel_size=voxel_size / 2,
        is_limited_by_height=by_height > by_spacing,
        windows=[rounded(share * window) for share in _WINDOW_SHARES],
        depth=depth + 1,
        crop=crop,
        crop_points=points,
        tile=rounded(tile / _ROUNDING),
        margin=margin,
    )


class Setting(NamedTuple):
    """A key such as "data.root", its value, and a comment to put above it."""

    key: str
    value: Any
    reason: str = ""


def config_text(heading: str, settings: Sequence[Setting]) -> str:
    """The settings of one section must follow each other."""
    lines = list(_comment(heading, ""))
    for section, group in itertools.groupby(settings, lambda item: item.key.rpartition(".")[0]):
        lines += ["", f"{section}:"] if section else []
        indent = "  " if section else ""
        for key, value, reason in group:
            lines += _comment(reason, indent)
            lines += _entry(key.rpartition(".")[2], value, indent)
    return "\n".join(lines) + "\n"


def _comment(text: str, indent: str) -> list[str]:
    # A line break in a file's name would otherwise end the comment and start a key.
    return [f"{indent}# {line}" for line in textwrap.wrap(printable(text), _WIDTH - 4)]


def _entry(key: str, value: Any, indent: str) -> Iterator[str]:
    if isinstance(value, dict):
        yield f"{indent}{key}:"
        for name, item in value.items():
            yield f"{indent}  {_inline(name)}: {_inline(item)}"
    elif len(line := f"{indent}{key}: {_inline(value)}") > _WIDTH and isinstance(value, list):
        yield f"{indent}{key}:"
        yield from (f"{indent}  - {_inline(item)}" for item in value)
    else:
        yield line


def _inline(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    # Only double quotes keep a line break on one line. In a list, YAML also quotes "," and "]".
    style = '"' if isinstance(value, str) and not value.isprintable() else None
    text = yaml.safe_dump(
        [value], default_style=style, default_flow_style=True, allow_unicode=True, width=math.inf
    )
    return text.strip()[1:-1]


class Holdout(NamedTuple):
    """The files of both splits, and whether `data.val_share` is what tells them apart."""

    train: list[Summary]
    val: list[Summary]
    is_share: bool = False


def propose(data: Dataset) -> list[Setting]:
    """The settings, in the order of a config file. A ValueError says why there are none."""
    if data.task is None:
        fields = dict.fromkeys(name for file in data.files for name in file.columns)
        raise ValueError(
            "No config can be written, since no field has two labels and there are no folders of "
            f"classes. The fields are: {', '.join(fields)}. Name the labels with --label-field."
        )
    train, val = data.usable("train"), data.usable("val")
    if not train:
        raise ValueError(
            f"No config can be written, since no file is fit to train {data.task} on. Put labelled "
            "files into train/, or objects into a folder for each class."
        )
    for fault, files in by_unfit_coordinates(train + val).items():
        names = some([data.layout.name(file.path) for file in files])
        raise ValueError(f"No config can be written for {names}: {fault}. {PROJECT}")
    rules = _segmentation if data.task == "segmentation" else _classification
    return [
        Setting("version", CONFIG_VERSION),
        Setting("task", data.task),
        Setting("data.root", str(data.layout.root)),
        *_unit(data),
        *rules(data, train, val),
    ]


def _segmentation(data: Dataset, train: list[Summary], val: list[Summary]) -> Iterator[Setting]:
    split = Holdout(train, val) if val else hold_out(data, train)
    train, val = split.train, split.val
    classes = list(_classes(data, train, val))
    lengths = choose_lengths(train, data.reading)
    yield from _scene_splits(data, split)
    yield from _columns(data)
    if data.label_field:
        yield Setting("data.label_field", data.label_field)
    yield from _fields(data, train + val)
    reason = "Inputs too: the height above the lowest point in squares this wide. z is up."
    yield Setting("data.height_windows", lengths.windows, reason)
    yield from classes
    yield from _octree_and_tiles(lengths, have_normals(train + val))
    reason = "This share of the crops goes evenly to the classes, and to the places that have each."
    yield Setting("tiles.rare_share", 0.7, reason)
    yield from _scene_augmentation(train + val)
    reason = "A narrow UNet, which is quick to train and to label with."
    yield Setting("model.channels", _SCENE_CHANNELS, reason)
    yield Setting("model.blocks", 1)
    yield Setting("model.head", "point", "Each point gets its own label, and not its voxel's.")
    yield from _section("optimizer", lr=0.006, weight_decay=0.2, decay_norms_and_biases=False)
    yield Setting("optimizer.warmup", 0.1)
    batch_size = next((n for n in (8, 4) if n * lengths.crop_points <= _BATCH_POINTS), 2)
    crops = math.ceil(sum(file.points for file in train) / lengths.crop_points)
    yield from _duration(crops, batch_size, f"About {crops:,} crops cover the training files.")
    reason = "Rare classes weigh only a little more in the loss, since they also get more crops."
    yield Setting("train.class_balance", 0.25, reason)
    yield Setting("train.label_smoothing", 0.02)
    yield Setting("train.lovasz_weight", 1, "A loss that aims at the mean IoU.")


def _classification(data: Dataset, train: list[Summary], val: list[Summary]) -> Iterator[Setting]:
    counts = data.class_counts(train)
    if len(counts) < 2:
        raise ValueError(
            "No config can be written, since classification needs two classes. Put the objects "
            "into <class>/, <class>/train/ or train/<class>/."
        )
    folders = [[data.layout.class_folder(file.path) for file in files] for files in (train, val)]
    entries = [sorted({found[1] for found in split if found}) for split in folders]
    if "." in entries[0] and val:
        raise ValueError(
            "No config can be written, since the validation files lie inside the folders of the "
            "training files. Move those into <class>/train/."
        )
    blocking = [data.layout.name(path) for path in _unfit(data) if data.layout.class_folder(path)]
    if blocking:
        raise ValueError(
            f"No config can be written, since training would stop at {some(blocking)}. Mend such "
            "files, or move them out of the folders of the classes."
        )
    yield Setting("data.train", entries[0])
    yield Setting("data.val", entries[1])
    if not val and max(counts.values()) > 1:
        reason = "This share of each class is held out for validation."
        yield Setting("data.val_share", VAL_SHARE, reason)
    yield from _columns(data)
    if are_meshes := any(_is_mesh(file.path) for file in spread(train, 8)):
        yield Setting("data.mesh_samples", _MESH_SAMPLES, "Points drawn from each mesh's surface.")
    yield from _fields(data, train + val)
    sizes = np.array([file.core.max() for file in train])
    # Meshes come in whatever units their makers liked.
    if not are_meshes and _size_tells_class(sizes, [found[0] for found in folders[0] if found]):
        windows = [rounded(np.median(sizes) / 4), rounded(2 * np.quantile(sizes, 0.9))]
        reason = "The classes differ in size. Heights tell it, once objects are scaled. z is up."
        yield Setting("data.height_windows", windows, reason)
    yield Setting("data.classes", {name: i for i, name in enumerate(sorted(counts))})
    points = _MESH_SAMPLES if are_meshes else median(file.points for file in train)
    reason = f"Each object is scaled to fit the octree. The median one has {points:,.0f} points."
    yield Setting("octree.depth", 6 if points >= _DENSE_OBJECT else 5, reason)
    yield Setting("octree.features", "NLPF" if have_normals(train + val) else "LPF")
    yield Setting("model.dropout", 0.3)
    yield from _section("augment", rotate=[0, 0, 180], flip="xy", scale=0.2, shift=0.1, drop=0.4)
    yield from _section("optimizer", lr=0.002, weight_decay=0.05, warmup=0.1)
    batch_size = 32 if len(train) >= 128 else 8
    yield from _duration(len(train), batch_size, f"There are {len(train):,} training objects.")
    if max(counts.values()) > 3 * min(counts.values()):
        yield Setting("train.class_balance", 0.5, "Rare classes weigh more in the loss.")
    yield Setting("train.label_smoothing", 0.1)


def _unfit(data: Dataset) -> list[Path]:
    """The files of both splits that would stop a run."""
    unread = [path for path in data.failed if data.layout.splits[path] in ("train", "val")]
    return [*unread, *data.unusable]


def _is_mesh(path: Path) -> bool:
    try:
        return is_mesh_format(path) and ocnn.io.open_points(path, faces=True).faces is not None
    except ValueError:
        return False  # Its faces are damaged, and its vertices will do.


def _scene_splits(data: Dataset, split: Holdout) -> Iterator[Setting]:
    train, val = ([file.path for file in files] for files in (split.train, split.val))
    left_out = [data.layout.name(path) for path in _unfit(data)]
    reason = f"Left out: {some(left_out)}." if left_out else ""
    yield Setting("data.train", data.layout.entries(train + val * split.is_share), reason)
    unscored = "No file can be spared for validation, so nothing is scored. Add files."
    reason = "" if val or split.is_share else unscored
    yield Setting("data.val", [] if split.is_share else data.layout.entries(val), reason)
    if split.is_share:
        held = (
            some([data.layout.name(path) for path in val]) or "a strip along one side of the file"
        )
        reason = f"Held out for validation: {held}."
        yield Setting("data.val_share", VAL_SHARE, reason)


def _unit(data: Dataset) -> Iterator[Setting]:
    if data.reading.file_unit:
        yield Setting("data.file_unit", data.reading.file_unit, "Whatever the files declare.")
    if data.reading.unit:
        reason = "Of all lengths below. Files that declare another unit are converted."
        yield Setting("data.unit", data.reading.unit, reason)
    else:
        reason = "Lengths below are in the files' unit, which they do not declare. Name it here, "
        yield Setting("data.unit", "", reason + "as in metre, to have other files converted.")


def _columns(data: Dataset) -> Iterator[Setting]:
    if data.columns:
        reason = "The files have no header, so this is a guess." * data.are_columns_guessed
        yield Setting("data.columns", data.columns, reason)


def _fields(data: Dataset, files: Sequence[Summary]) -> Iterator[Setting]:
    fields, _ = choose_fields(files, whole_scenes=data.task == "segmentation")
    reason = "The sensor's measurements that all files have. Files to label need them too."
    if fields := [name for name in fields if name != data.label_field]:
        yield Setting("data.fields", fields, reason)


def _classes(data: Dataset, train: list[Summary], val: list[Summary]) -> Iterator[Setting]:
    classes, ignored = choose_classes(data.counts(train), data.counts(val), data.convention)
    if not 2 <= len(classes) <= MOST_LABELS:
        raise ValueError(
            f"No config can be written, since the training files have {len(classes):,} label(s), "
            f"and not 2 to {MOST_LABELS}. Name the field with the classes with --label-field."
        )
    if val and not data.counts(val).keys() - ignored.keys():
        raise ValueError(
            "No config can be written, since no validation point is of a class of the training "
            "files. Give both splits the same labels."
        )
    reason = "Rename them as you like. A label that means 'not labelled' belongs under ignore."
    if data.convention.title:
        reason = f"Named as in {data.convention.title}. To merge labels, list them: name: [3, 4]."
    short = {name: labels if labels[1:] else labels[0] for name, labels in classes.items()}
    yield Setting("data.classes", short, reason)
    if ignored:
        reasons = "; ".join(f"{label}: {why}" for label, why in ignored.items())
        yield Setting("data.ignore", list(ignored), f"{reasons}.")


def _octree_and_tiles(lengths: Lengths, normals: bool) -> Iterator[Setting]:
    reason = f"The points are about {lengths.spacing:.3g} apart."
    if lengths.is_limited_by_height:
        reason += f" Finer voxels would hide the shape of things {lengths.height:.3g} tall."
    yield Setting("octree.voxel_size", lengths.voxel_size, reason)
    side = lengths.voxel_size * 2**lengths.depth
    yield Setting("octree.depth", lengths.depth, f"The octree spans {side:g}.")
    if normals:
        yield Setting("octree.features", "NLF", "The files' normals are an input too.")
    reason = f"Training takes crops this wide, of about {lengths.crop_points:,} points."
    yield Setting("tiles.crop", lengths.crop, reason)
    yield Setting("tiles.size", lengths.tile, "Files are labelled in tiles, seen with a margin.")
    yield Setting("tiles.margin", lengths.margin)


def _scene_augmentation(files: Sequence[Summary]) -> Iterator[Setting]:
    reason = "Crops are tilted and stretched, since other sites have other slopes and shapes."
    yield Setting("augment.rotate", [3, 3, 180], reason)
    yield from _section("augment", flip="xy", scale=0.3, uniform_scale=False, shift=0.05, drop=0.3)
    if set(RGB) <= set(choose_fields(files, whole_scenes=True)[0]):
        reason = "Colours change with the light and the season, so only contrasts are trusted."
        yield Setting("augment.color_shift", 0.35, reason)


def _section(section: str, **values: object) -> Iterator[Setting]:
    return (Setting(f"{section}.{key}", value) for key, value in values.items())


def _duration(samples: int, batch_size: int, reason: str) -> Iterator[Setting]:
    once = samples / batch_size
    steps = max(once, min(_USUAL_STEPS, _MOST_REPEATS * once), _FEWEST_STEPS)
    steps = math.ceil(min(steps, _MOST_STEPS))
    yield Setting("train.epochs", _EPOCHS, f"{_EPOCHS * steps:,} steps in all.")
    yield Setting("train.samples_per_epoch", steps * batch_size, reason)
    yield Setting("train.batch_size", batch_size)
    if steps <= _USUAL_STEPS:
        reason = "These epochs are short, so only some are scored and saved."
        yield Setting("train.validate_every", _EPOCHS_BETWEEN_SCORES, reason)
        yield Setting("train.checkpoint_every", _EPOCHS_BETWEEN_SCORES)
    decay = 1 - 1 / rounded(_AVERAGED_SHARE * _EPOCHS * steps)
    yield Setting("train.ema_decay", round(decay, 4), "The model is an average of the last steps.")


def _size_tells_class(sizes: np.ndarray, classes: list[str]) -> bool:
    """Whether the class explains half of the variance of sizes that differ noticeably."""
    if not sizes.all():
        return False
    logs, index = np.log(sizes), np.unique(classes, return_inverse=True)[1]
    means = np.bincount(index, logs) / np.bincount(index)
    return bool(logs.std() > 0.1 and means[index].var() > logs.var() / 2)


def hold_out(data: Dataset, files: Sequence[Summary]) -> Holdout:
    """Divides the files of a segmentation data set. Training divides a lone file by area."""
    if len(files) < 2:
        return Holdout(list(files), [], is_share=files[0].points >= _FEWEST_POINTS_TO_DIVIDE)
    drives = sorted({file.path.parent for file in files})
    is_share = len(drives) < 2 or any(file.path.suffix.lower() != ".bin" for file in files)
    if is_share:
        entries = data.layout.entries([file.path for file in files])
        config = DataConfig(str(data.layout.root), entries, [], val_share=VAL_SHARE)
        held = set(find_files(config, "val"))
    else:
        # Successive sweeps of a vehicle show the same things, so whole drives are held out.
        usual = [drive for drive in drives if drive.parent.name == _SEMANTIC_KITTI_VAL]
        chosen = usual or drives[:: -round(1 / VAL_SHARE)]
        held = {file.path for file in files if file.path.parent in chosen}
    train, val = _divided(files, held)
    classes, _ = choose_classes(data.counts(files), Counter(), data.convention)

    def has_every_class(counts: Counter[int]) -> bool:
        return all(any(counts[label] for label in labels) for labels in classes.values())

    if has_every_class(data.counts(train)):
        return Holdout(train, val, is_share)
    # A class would never be learnt, so only files are held out that the others can stand in for.
    counts, spared = data.counts(files), set[Path]()
    for file in reversed(files):
        if len(spared) < len(held) and has_every_class(rest := counts - data.counts([file])):
            counts = rest
            spared.add(file.path)
    return Holdout(*_divided(files, spared))


def _divided(files: Sequence[Summary], val: set[Path]) -> tuple[list[Summary], list[Summary]]:
    return [f for f in files if f.path not in val], [f for f in files if f.path in val]
