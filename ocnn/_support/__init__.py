"""Small helpers that know nothing of octrees: errors, files, tensors and the terminal."""

from ocnn._support.aliases import alias_package, is_aliased
from ocnn._support.errors import (
    ShapeError,
    check_floating,
    check_tensors,
    positive_int,
    require,
    suggest,
)
from ocnn._support.files import (
    NO_ROOM,
    check_replaceable,
    digest_of,
    is_replaceable,
    replacing,
    source_of,
    sparing_others,
    writing,
)
from ocnn._support.tensors import (
    as_tensor,
    cast_to,
    find_true,
    find_true_by_rank,
    float64_device,
    float_dtype,
    is_exporting,
    is_same_size,
    resolve_device,
    sum_dtype,
    upload,
    widened,
)
from ocnn._support.terminal import exit_on_error, is_screen, override, printable, table
from ocnn._support.threads import map_ahead, read_ahead, return_free_memory
