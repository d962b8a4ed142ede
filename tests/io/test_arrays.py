"""No array that belongs to the points is left out of an archive's fields."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ocnn.io import read_fields, read_points

XYZ = np.arange(18).reshape(6, 3) / 4


@pytest.fixture
def archive(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "a.npz", **arrays)
        return tmp_path / "a.npz"

    return save


@pytest.mark.parametrize(
    ("key", "shape"), [("labels", (5,)), ("labels", (1, 6)), ("colors", (3, 6)), ("normal", (7, 3))]
)
def test_an_array_with_other_rows_than_the_points_is_refused(archive, key, shape):
    with pytest.raises(ValueError, match=f"6 points, but its array '{key}'.*row for each point"):
        read_points(archive(points=XYZ, **{key: np.zeros(shape)}))


@pytest.mark.parametrize(
    "others",
    [
        {"label": 3, "color": [9, 9, 9]},
        {"labels": list("abcdefgh")},
        {"faces": np.zeros((8, 3), int), "normals": np.ones((8, 3))},
        {"settings": {"scanner": "A"}},
    ],
)
@pytest.mark.filterwarnings("error")
def test_arrays_that_describe_something_else_are_no_fields(archive, others):
    assert list(read_fields(archive(points=XYZ, **others))) == ["x", "y", "z"]


def test_a_pickled_field_is_refused_where_it_is_needed(archive):
    path = archive(points=XYZ, labels=np.arange(6).astype(object))
    assert_array_equal(read_points(path).points, XYZ)
    for read in (read_fields, lambda path: read_points(path, labels="label")):
        with pytest.raises(ValueError, match=r"'labels' holds pickled.*astype"):
            read(path)


@pytest.mark.parametrize("coordinates", [{"points": XYZ}, dict(zip("xyz", XYZ.T, strict=True))])
def test_an_elevation_beside_the_coordinates_is_a_field_of_its_own(archive, coordinates):
    fields = read_fields(archive(elevation=np.full(6, 90), **coordinates))
    assert_array_equal(fields["z"], XYZ[:, 2])
    assert fields["elevation"].tolist() == [90] * 6


def test_nothing_stands_in_for_coordinates_that_are_pickled_or_absent(archive):
    with pytest.raises(ValueError, match="'points' holds pickled"):
        read_points(archive(points=XYZ.astype(object), features=XYZ))
    with pytest.raises(ValueError, match="clearly the coordinates"):
        read_points(archive(normals=XYZ))
