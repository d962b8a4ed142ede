"""Without names, id x y z and x y z v must be told apart, or else refused."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ocnn.io import read_fields, read_points, write_labels

ASKS_FOR_COLUMNS = r"point numbers.*columns="
IDS = {
    "counted": lambda rng, n: np.arange(n) + 1,
    "with gaps": lambda rng, n: 1000 + rng.integers(1, 40, n).cumsum(),
    "shuffled": lambda rng, n: rng.permutation(n),
    "shuffled with gaps": lambda rng, n: rng.choice(5 * n, n, replace=False),
    "far apart": lambda rng, n: rng.choice(100_000, n, replace=False),
    "starting again": lambda rng, n: np.arange(n) % 25,
}


def save(path, table, separator=" "):
    if path.suffix == ".npy":
        np.save(path, table)
    elif path.suffix == ".npz":
        np.savez(path, points=table)
    else:
        np.savetxt(path, table, "%.12g", separator)
    return path


def survey(rng, count, decimals=2):
    return (rng.random((count, 3)) * [900, 700, 30] + [431_000, 5_412_000, 90]).round(decimals)


@hypothesis.seed(0)
@hypothesis.settings(max_examples=150)
@hypothesis.given(
    seed=st.integers(0, 999),
    ids=st.sampled_from(list(IDS)),
    count=st.sampled_from([1, 2, 3, 9, 10, 40, 400]),
    decimals=st.sampled_from([0, 2]),
    codes=st.integers(0, 3),
    suffix=st.sampled_from([".txt", ".pts", ".npy", ".npz"]),
    separator=st.sampled_from(" ,;\t|"),
)
def test_point_numbers_are_never_read_as_x(
    tmp_path_factory, seed, ids, count, decimals, codes, suffix, separator
):
    rng = np.random.default_rng(seed)
    xyz = survey(rng, count, decimals)
    table = np.c_[IDS[ids](rng, count), xyz, rng.integers(0, 4, (count, codes))]
    path = save(tmp_path_factory.mktemp("ids") / f"a{suffix}", table, separator)
    with pytest.raises(ValueError, match=ASKS_FOR_COLUMNS):
        read_points(path)
    assert_array_equal(read_points(path, columns=["id", *"xyz", *"uvw"[:codes]]).points, xyz)


@pytest.mark.parametrize("suffix", [".txt", ".npy", ".npz"])
def test_a_numbered_table_is_copied_once_its_columns_are_named(tmp_path, suffix):
    xyz, columns = survey(np.random.default_rng(0), 3), ["id", "x", "y", "z"]
    source, copy = save(tmp_path / f"a{suffix}", np.c_[[7, 3, 12], xyz]), tmp_path / f"b{suffix}"
    with pytest.raises(ValueError, match=ASKS_FOR_COLUMNS):
        write_labels(source, copy, [4, 5, 6])
    write_labels(source, copy, [4, 5, 6], columns=columns)
    fields = read_fields(copy, columns=columns if suffix == ".npz" else None)
    assert list(fields) == [*columns, "label"]
    assert_array_equal(np.stack(list(fields.values()), 1), np.c_[[7, 3, 12], xyz, [4, 5, 6]])


@pytest.mark.parametrize("ids", [("1", "2", "3"), ("1", "CP2", "3"), ("1", "", "3")])
def test_point_numbers_beside_text(file, ids):
    path = file("a.csv", "".join(f"{name},{i}.5,2.5,3.5,old kerb\n" for i, name in enumerate(ids)))
    with pytest.raises(ValueError, match=ASKS_FOR_COLUMNS):
        read_points(path)
    assert read_fields(path, columns=["id", *"xyz", "code"])["x"].tolist() == [0.5, 1.5, 2.5]


def test_point_numbers_that_repeat(tmp_path):
    table = np.c_[np.arange(60) // 3, survey(np.random.default_rng(0), 60)]
    with pytest.raises(ValueError, match=ASKS_FOR_COLUMNS):
        read_points(save(tmp_path / "a.txt", table))


def grid(x, y, order):
    x, y = (values.ravel() for values in np.meshgrid(x, y, indexing=order))
    return np.c_[x, y, np.sin(x + y).round(2)]


def millimetres(count, size):
    return np.random.default_rng(count).integers(0, size, (count, 3)) - 2000


ORDINARY = {
    "rows of a grid": grid(np.arange(20), np.arange(15), "xy"),
    "columns of a grid": grid(np.arange(20), np.arange(15) / 2, "ij"),
    "smallest grid": grid([0, 1], [0.5, 1.5], "xy"),
    "sorted voxels": np.unique(millimetres(500, 40), axis=0),
    **{f"room of {n}": millimetres(n, [8000, 5000, 3000]) for n in (12, 50, 300, 1500, 9000)},
    **{f"road of {n}": millimetres(n, [200_000, 20_000, 900]) for n in (50, 300, 9000)},
    "map": millimetres(300, [90_000, 90_000, 9000]) + np.array([431e6, 5412e6, 9e4]),
}


@pytest.mark.parametrize("suffix", [".xyz", ".npy"])
@pytest.mark.parametrize("name", ORDINARY)
def test_a_whole_x_is_read(tmp_path, name, suffix):
    xyz = ORDINARY[name]
    path = save(tmp_path / f"a{suffix}", np.c_[xyz, np.arange(len(xyz)) % 200])
    assert_array_equal(read_points(path).points, xyz)


def test_coordinates_are_not_guessed_around_a_column_of_text(file):
    path = file("a.txt", "0.1 kerb 1.5 2.5 3.5\n0.2 wall 4.5 5.5 6.5\n")
    with pytest.raises(ValueError, match=r"1, 3, 4, are not next to each other.*columns="):
        read_points(path)
    assert read_fields(path, columns=["time", "code", *"xyz"])["z"].tolist() == [3.5, 6.5]
