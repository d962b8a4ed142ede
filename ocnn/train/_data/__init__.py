"""From point files to batches in the cube [-1, 1]. Nothing here knows a network."""

from ocnn.train._data.cube import (
    clip_to_cube,
    feature_names,
    input_channels,
    input_names,
    random_transform,
    takes_normals,
    to_cube,
)
from ocnn.train._data.datasets import (
    Census,
    Clouds,
    Crops,
    Objects,
    SampledFiles,
    Specimen,
    TrainingFiles,
    choose_scales,
    prepare,
    sample_indices,
    training_sample,
)
from ocnn.train._data.labels import (
    IGNORED,
    NO_LABEL,
    UNCLASSIFIED,
    Kinds,
    add_up,
    check_labels_are_not_input,
    combinations,
    describe_unlisted,
    distinct,
    is_unclassified,
    to_indices,
    to_labels,
    unlisted_labels,
)
from ocnn.train._data.loaders import derive_seed, train_loader, val_loader
from ocnn.train._data.reading import (
    Area,
    BadLabelsError,
    FileReader,
    Rows,
    Tally,
    as_points,
    columns_for,
    read_whole,
    warn_of_lacking_rows,
)
from ocnn.train._data.scales import (
    Scales,
    UnsuitableError,
    common_unit,
    declared,
    depends_on_units,
    factors,
    intensity_of,
    white_above,
)
from ocnn.train._data.splits import (
    check_splits,
    class_folders,
    data_root,
    e57_among_others,
    find_files,
    find_named,
    find_objects,
    find_scenes,
    identity,
    name_in_root,
    point_files,
)
from ocnn.train._data.tiling import (
    Grid,
    Tile,
    crop_box,
    in_column,
    scatter,
    slabs,
    thinned_column,
    tiles,
)
