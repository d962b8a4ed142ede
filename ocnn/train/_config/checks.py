"""What the keys of a config must satisfy together, checked before any work starts."""

import dataclasses
from collections import Counter

from ocnn._conventions import RGB, parse_unit, parse_units
from ocnn.train._config.imports import is_import_path
from ocnn.train._config.schema import Config, validated


def check_config(config: Config) -> None:
    """Raises a ValueError that names the key at fault. A config may have been edited in Python."""
    validated(dataclasses.asdict(config), Config)
    _check_units(config)
    _check_geometry(config)
    _check_inputs(config)
    _check_classes(config)
    _require(
        config.optimizer.schedule != "step" or config.optimizer.milestones,
        "optimizer.schedule 'step' needs optimizer.milestones, a list of epochs.",
    )
    _require(
        is_import_path(config.model.name) or not config.model.args,
        "model.args is for a network of your own. Name it in model.name, as in nets.py:MyNet.",
    )


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _check_units(config: Config) -> None:
    if config.data.unit:
        parse_unit(config.data.unit, "data.unit")
    if config.data.file_unit:
        parse_units(config.data.file_unit, "data.file_unit")


def _check_geometry(config: Config) -> None:
    octree, tiles, augment = config.octree, config.tiles, config.augment
    _require(
        octree.full_depth <= octree.depth <= 16,
        f"octree.depth must lie between octree.full_depth ({octree.full_depth}) and 16, "
        f"not {octree.depth}.",
    )
    _require(octree.fill <= 1, f"octree.fill must be at most 1, not {octree.fill}.")
    _require(
        octree.voxel_size or not (tiles.crop or tiles.size or tiles.margin),
        "tiles.crop, tiles.size and tiles.margin need octree.voxel_size: without it every "
        "cloud is scaled to fit the octree, and pieces would be seen at another scale.",
    )
    widest = max(tiles.crop or 0, (tiles.size or octree.voxel_size or 0) + 2 * tiles.margin)
    _require(
        widest <= octree.side,
        f"A crop, or a tile with its margins, is {widest:g} wide, but the octree spans only "
        f"{octree.side:g} (octree.voxel_size * 2^octree.depth). Raise octree.depth, or lower "
        "tiles.crop, tiles.size or tiles.margin.",
    )
    _require(
        len(augment.rotate) == 3,
        "augment.rotate takes three angles in degrees, about x, y and z, such as [0, 0, 180].",
    )
    _require(
        all(len(pair) == 2 and pair[0] >= 0.01 and pair[1] >= 0 for pair in augment.elastic),
        "augment.elastic takes [spacing, magnitude] pairs with a spacing of at least 0.01, "
        "such as [[0.1, 0.2], [0.4, 0.8]].",
    )


def _check_inputs(config: Config) -> None:
    data, augment, letters = config.data, config.augment, set(config.octree.features)
    if data.fields or data.height_windows:
        _require(
            "F" in letters,
            "data.fields and data.height_windows reach the network only through the letter F. "
            "Add it to octree.features.",
        )
    else:
        _require(
            letters - {"F"},
            "The network has no input. Add L to octree.features, or name some data.fields.",
        )
    _require(
        set(RGB) <= set(data.fields)
        or not (augment.color_contrast or augment.color_shift or augment.color_noise),
        "The augment.color_* keys need red, green and blue among data.fields.",
    )


def _check_classes(config: Config) -> None:
    data = config.data
    for name, labels in data.classes.items():
        _require(labels, f"data.classes gives no label for {name!r}.")
    uses = Counter(label for labels in (*data.classes.values(), data.ignore) for label in labels)
    for label, count in uses.items():
        _require(count == 1, f"Label {label} is listed twice in data.classes and data.ignore.")
