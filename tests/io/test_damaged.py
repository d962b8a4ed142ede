"""A damaged file either reads or raises a ValueError that names it, and never takes much memory."""

import os
import random
import re
import struct
import tracemalloc

import numpy as np
import pytest

from ocnn.io import read_fields, read_points, write_labels
from tests.io.samples import FILES, MESHES, XYZ, saved

MUTATIONS = int(os.environ.get("OCNN_TEST_MUTATIONS", "100"))
WORDS = [b"", b"0", b"-1", b"4294967295", b"99999999999999", b"1e999", b"nan", b"\xff", b'"', b"\n"]
# These formats state no count, so a file cut between two rows is a valid shorter one.
UNCOUNTED = ("csv", "xyz", "obj", "bin")

# Our own warnings start with the file's path. Any other is NumPy's, and tells the user nothing.
pytestmark = pytest.mark.filterwarnings("error", r"ignore:.+\.\w+\x3a :UserWarning")


def mutated(data, rng):
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randrange(len(data) + 1)
        words = list(re.finditer(rb"[\w.]+", data))
        kind = rng.randrange(5)
        if kind == 0 and words:
            start, end = rng.choice(words).span()
            new = rng.choice([*WORDS, rng.choice(words)[0]])
        elif kind == 1:
            end, new = start + 4, rng.choice([b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4)])
        elif kind == 2:
            end, new = start + rng.randrange(30), data[rng.randrange(start + 1) : start][:40]
        else:
            end, new = start + 1, rng.randbytes(1)
        data = data[:start] + new + data[end:]
    return data


def outcome(function, path, *args, **kwargs):
    """The result, or None after an error that names the file."""
    try:
        return function(path, *args, **kwargs)
    except ValueError as error:
        assert str(error).startswith(f"{path}: ")
        cause = error.__cause__.__traceback__
        while cause.tb_next:
            cause = cause.tb_next
        # Otherwise it is NumPy's or Python's, and tells the user nothing.
        assert str(error).endswith((".", "?")) and "ocnn" in cause.tb_frame.f_globals["__name__"]
        return None


@pytest.mark.parametrize("name", FILES)
def test_mutated_files(file, tmp_path, name):
    rng = random.Random(name)
    refused = copied = 0
    for attempt in range(MUTATIONS):
        path = file(name, mutated(FILES[name], rng) if attempt else FILES[name])
        cloud = outcome(read_points, path)
        if cloud is None:
            refused += 1
            continue
        assert cloud.points.shape == (cloud.npt, 3)
        outcome(read_fields, path)
        if name in MESHES:
            outcome(read_points, path, samples=3)
        labels = np.arange(cloud.npt) % 30
        copy = outcome(write_labels, path, tmp_path / "out" / name, labels, "label")
        if copy:  # No error is excused from here on, since the file is our own.
            copied += 1
            labelled = read_points(copy, labels="label")
            assert labelled.labels.ravel().tolist() == labels.tolist()
            np.testing.assert_array_equal(labelled.points, cloud.points)
    assert refused and copied


@pytest.mark.parametrize("name", [name for name in FILES if not name.endswith(UNCOUNTED)])
def test_a_truncated_file_never_reads_short(file, name):
    whole = read_points(file(name)).points
    for size in range(0, len(FILES[name]), 1 + len(FILES[name]) // 150):
        cloud = outcome(read_points, file(name, FILES[name][:size]))
        # Text that is cut within its last line may still have every row.
        assert cloud is None or (cloud.points.equal(whole) and size > len(FILES[name]) - 12)


def with_count(name, offset, layout):
    data = bytearray(FILES[name])
    struct.pack_into(layout, data, offset, 4_000_000_000)
    return bytes(data)


HUGE = b"4000000000"
OVERSIZED = {
    "little.ply": FILES["little.ply"].replace(b"vertex 5", b"vertex " + HUGE),
    "ascii.ply": FILES["ascii.ply"].replace(b"vertex 5", b"vertex " + HUGE),
    "binary.pcd": FILES["binary.pcd"].replace(b" 5\n", b" %s\n" % HUGE),
    "compressed.pcd": FILES["compressed.pcd"].replace(b" 5\n", b" %s\n" % HUGE),
    "mesh.off": FILES["mesh.off"].replace(b"5 5 0", HUGE + b" 0 0"),
    "counted.pts": HUGE + FILES["counted.pts"][1:],
    "plain.npy": saved(np.save, XYZ).replace(b"(5, 3), }" + b" " * 9, b"(%s, 1), }" % HUGE),
    "binary.stl": with_count("binary.stl", 80, "<I"),
    "old.las": with_count("old.las", 107, "<I"),
    "old.laz": with_count("old.laz", 107, "<I"),
    "new.laz": with_count("new.laz", 247, "<Q"),
    "vlrs.las": with_count("old.las", 100, "<I"),
    "evlrs.las": with_count("new.las", 243, "<I"),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_a_count_in_a_header_is_not_trusted(file, name):
    path = file(name, OVERSIZED[name])
    count = "NumPy cannot load" if name.endswith("npy") else r"4,000,000,00\d"
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=rf"{name}: .*{count}.*truncated or damaged"):
            read_points(path)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("little.ply", b"face 6", b"face 5"),
        ("ascii.ply", b"vertex 5", b"vertex 4"),
        ("binary.pcd", b" 5\n", b" 4\n"),
        ("ascii.pcd", b" 5\n", b" 4\n"),
        ("old.las", b"\x05\0\0\0", b"\x04\0\0\0"),
        ("new.laz", b"\x05" + bytes(7), b"\x04" + bytes(7)),
        ("binary.stl", b"\x06\0\0\0", b"\x05\0\0\0"),
    ],
)
def test_rows_beyond_the_count_are_not_dropped_silently(file, name, old, new):
    with pytest.raises(ValueError, match="truncated or damaged"):
        read_points(file(name, FILES[name].replace(old, new)))
