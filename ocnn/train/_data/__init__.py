"""From point files to batches in the cube [-1, 1]. Nothing here knows a network."""

from ocnn.train._data.augment import random_transform
from ocnn.train._data.columns import column_choices
from ocnn.train._data.cube import clip_to_cube, feature_names, input_channels, input_names, to_cube
from ocnn.train._data.datasets import (
    Clouds,
    Crops,
    Objects,
    choose_scales,
    count_labels,
    prepare,
    sample_files,
    sample_indices,
)
from ocnn.train._data.files import data_root, e57_among_others, identity, point_files, subfolders
from ocnn.train._data.labels import (
    IGNORED,
    NO_LABEL,
    UNCLASSIFIED,
    describe_unlisted,
    is_unclassified,
    to_indices,
    to_labels,
    unlisted_labels,
)
from ocnn.train._data.loaders import derive_seed, train_loader, val_loader
from ocnn.train._data.reading import Labels, Scan, is_mesh_format, read_scan
from ocnn.train._data.scales import Scales, intensity_of, white_above
from ocnn.train._data.splits import (
    check_splits,
    class_folders,
    find_files,
    find_objects,
    name_in_root,
)
from ocnn.train._data.tiling import random_crop, tiles
from ocnn.train._data.units import (
    UnsuitableError,
    common_unit,
    declared,
    depends_on_units,
    factors,
)

__all__ = [
    "IGNORED",
    "NO_LABEL",
    "UNCLASSIFIED",
    "Clouds",
    "Crops",
    "Labels",
    "Objects",
    "Scales",
    "Scan",
    "UnsuitableError",
    "check_splits",
    "choose_scales",
    "class_folders",
    "clip_to_cube",
    "column_choices",
    "common_unit",
    "count_labels",
    "data_root",
    "declared",
    "depends_on_units",
    "derive_seed",
    "describe_unlisted",
    "e57_among_others",
    "factors",
    "feature_names",
    "find_files",
    "find_objects",
    "identity",
    "input_channels",
    "input_names",
    "intensity_of",
    "is_mesh_format",
    "is_unclassified",
    "name_in_root",
    "point_files",
    "prepare",
    "random_crop",
    "random_transform",
    "read_scan",
    "sample_files",
    "sample_indices",
    "subfolders",
    "tiles",
    "to_cube",
    "to_indices",
    "to_labels",
    "train_loader",
    "unlisted_labels",
    "val_loader",
    "white_above",
]
