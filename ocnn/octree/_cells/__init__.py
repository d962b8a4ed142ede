"""Cells without an octree around them: their Morton keys, their grid, and the limits on both."""

from ocnn.octree._cells.checks import (
    FORMAT_VERSION,
    MAX_BATCH_SIZE,
    MAX_DEPTH,
    as_batch_size,
    as_depth,
    as_int,
    batch_id_error,
    check_format,
    check_full_level,
    check_level_size,
    invalid_batch_ids,
    max_batch_size,
)
from ocnn.octree._cells.grid import (
    CELL_UNITS,
    UNIT_BOX,
    Box,
    Grid,
    as_box,
    from_cells,
    grid_of,
    in_cells,
    kept_in_cell,
    report_strays,
    would_be_flattened,
)
from ocnn.octree._cells.keys import (
    BATCH_SHIFT,
    Z_BITS,
    Grouping,
    LevelData,
    child_keys,
    decode,
    find_keys,
    full_keys,
    sample_bits,
    spread,
)
