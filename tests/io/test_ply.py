"""PLY as scanners, photogrammetry and data sets write it. The oracle is `struct`."""

import itertools
import struct

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ocnn.io import open_points, read_fields, read_points, write_labels
from tests.io import samples
from tests.io.samples import FILES, INTENSITY, XYZ

ENCODINGS = ["ascii", "binary_little_endian", "binary_big_endian"]


def encoded(encoding, declarations, rows):
    """A file of `rows`, each a layout for `struct` and then its values."""
    header = "\n".join(["ply", f"format {encoding} 1.0", *declarations, "end_header\n"]).encode()
    if encoding == "ascii":
        return header + "".join(" ".join(map(str, row[1:])) + "\n" for row in rows).encode()
    order = ">" if "big" in encoding else "<"
    return header + b"".join(struct.pack(order + layout, *values) for layout, *values in rows)


def properties(*names, kind="float"):
    return [f"property {kind} {name}" for name in names]


@pytest.mark.parametrize("name", ["ascii.ply", "big.ply"])
def test_the_element_of_the_points_may_have_any_name(file, tmp_path, name):
    path = file(name, FILES[name].replace(b"element vertex", b"element testing"))
    assert_array_equal(read_points(path).points, XYZ)
    copy = write_labels(path, tmp_path / "b.ply", range(5))
    assert b"element testing 5" in copy.read_bytes()
    assert read_fields(copy)["label"].tolist() == [0, 1, 2, 3, 4]


def test_two_elements_with_coordinates_are_refused_unless_one_is_the_vertices(file):
    xyz = properties(*"xyz")
    declarations = ["element camera 1", *xyz, "element scan 1", *xyz]
    content = encoded("ascii", declarations, [("", 1, 2, 3), ("", 4, 5, 6)])
    with pytest.raises(ValueError, match=r"several of its elements \('camera', 'scan'\)"):
        read_points(file("a.ply", content))
    renamed = file("a.ply", content.replace(b"scan", b"vertex"))
    assert read_points(renamed).points.tolist() == [[4, 5, 6]]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("kind", "letter", "value"),
    [
        ("bool", "B", 1),
        ("half", "e", 1.5),
        ("int64", "q", -(2**60) - 1),
        ("uint64", "Q", 2**64 - 1),
    ],
)
def test_types_beyond_the_standard(file, tmp_path, encoding, kind, letter, value):
    declarations = ["element vertex 1", f"property {kind} a", *properties(*"xyz")]
    path = file("a.ply", encoded(encoding, declarations, [(f"{letter}3f", value, 1, 2, 3)]))
    for source in (path, write_labels(path, tmp_path / "b.ply", [7])):
        fields = read_fields(source)
        assert [fields[name].item() for name in "axyz"] == [value, 1, 2, 3]


def test_an_unknown_type_is_not_called_damage(file):
    path = file("a.ply", FILES["big.ply"].replace(b"uchar scalar", b"string scalar"))
    with pytest.raises(ValueError, match=r"line 8 .* does not define") as error:
        read_points(path)
    assert "damaged" not in str(error.value)


def test_two_properties_of_one_name_are_both_kept(file):
    declarations = ["element vertex 1", *properties(*"xyzaa")]
    fields = read_fields(file("a.ply", encoded("ascii", declarations, [("", 1, 2, 3, 4, 5)])))
    assert (fields["a"].item(), fields["a_5"].item()) == (4, 5)


def test_printed_digits_outlast_a_type_that_is_too_narrow(file):
    declarations = ["element vertex 1", *properties(*"xyz", "gps_time")]
    path = file("a.ply", encoded("ascii", declarations, [("", 1, 2, 3, 245381234.125)]))
    assert read_fields(path)["gps_time"].item() == 245381234.125


def dense_cloud(encoding, views, label=None, score=None):
    """Points that list the photographs they were seen in, before and after their other values."""
    declarations = [f"element vertex {len(views)}", "property list ushort int views"]
    declarations += [*properties(*"xyz"), f"property {'int' if score else 'uchar'} score"]
    declarations += ["property list uchar short weights", *["property int label"] * bool(label)]
    rows = []
    for i, seen in enumerate(views):
        n = len(seen)
        layout = f"H{n}i3f{'i' if score else 'B'}B{n}h{'i' * bool(label)}"
        last = [label[i]] if label else []
        rows.append((layout, n, *seen, i, 0.5, -i, score[i] if score else 9, n, *seen, *last))
    return encoded(encoding, declarations, rows)


@hypothesis.given(
    views=st.lists(st.lists(st.integers(0, 999), max_size=4), min_size=1, max_size=5),
    repeats=st.sampled_from([1, 150]),
    encoding=st.sampled_from(ENCODINGS),
)
def test_points_with_lists_are_read_and_copied(tmp_path_factory, views, repeats, encoding):
    views = [seen for seen in views for _ in range(repeats)]
    folder, labels = tmp_path_factory.mktemp("lists"), list(range(1000, 1000 + len(views)))
    (folder / "a.ply").write_bytes(dense_cloud(encoding, views))
    assert read_points(folder / "a.ply").points.tolist() == [
        [i, 0.5, -i] for i in range(len(views))
    ]
    for field in ("label", "score"):
        copy = write_labels(folder / "a.ply", folder / "b.ply", labels, field)
        assert copy.read_bytes() == dense_cloud(encoding, views, **{field: labels})


def test_lists_that_are_left_out_are_mentioned(file, tmp_path):
    path = file("a.ply", dense_cloud("binary_little_endian", [[1], [2, 3]]))
    with pytest.warns(UserWarning, match=r"\(views, weights\) are left out"):
        write_labels(path, tmp_path / "b.pcd", [1, 2])
    with pytest.raises(ValueError, match="'views' is a list"):
        write_labels(path, tmp_path / "b.ply", [1, 2], "views")


def test_a_surplus_number_after_a_list_is_refused(file):
    with pytest.raises(ValueError, match=r"line 11 .* not the 8 numbers"):
        read_points(file("a.ply", dense_cloud("ascii", [[1]]).rstrip() + b" 5\n"))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_mixed_polygons_become_fans(file, encoding):
    rng = np.random.default_rng(0)
    # Pentagons appear late, after the reader has settled on triangles and quadrilaterals.
    sizes = [*rng.integers(3, 5, 4500), *rng.integers(3, 6, 500)]
    faces = [rng.permutation(5)[:size].tolist() for size in sizes]
    path = file("a.ply", samples.ply(encoding, faces))
    fans = [[face[0], *edge] for face in faces for edge in itertools.pairwise(face[1:])]
    assert open_points(path, faces=True).faces.tolist() == fans
    assert_array_equal(read_points(path, features="intensity").features[:, 0], INTENSITY)


@pytest.mark.parametrize("count", [b"4", b"6"])
def test_a_wrong_count_of_points_is_found_before_faces_that_are_skipped(file, count):
    content = samples.ply("binary_little_endian", samples.FACES * 1000)
    with pytest.raises(ValueError, match="truncated or damaged"):
        read_points(file("a.ply", content.replace(b"vertex 5", b"vertex " + count)))


def test_a_large_mesh_that_was_cut_short(file, tmp_path):
    content = samples.ply("binary_little_endian", samples.FACES * 1000)
    with pytest.raises(ValueError, match="truncated or damaged"):
        read_points(file("a.ply", content[:-8000]))
    with pytest.raises(ValueError, match="truncated or damaged"):
        write_labels(file("a.ply", content[:-3]), tmp_path / "b.ply", range(5))
