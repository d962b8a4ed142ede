"""What other packages are told of each suffix is what `ocnn.io` does."""

from pathlib import Path

import pytest

from ocnn._conventions import WRITABLE_SUFFIXES, labelled_path
from ocnn.io import SUFFIXES
from ocnn.io._formats import format_of


def test_the_writable_suffixes_have_a_writer():
    assert all(format_of(Path(f"a{suffix}")).write for suffix in WRITABLE_SUFFIXES)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_labelled_copy_changes_its_format_only_if_it_must(suffix):
    is_only_read = suffix in (".e57", ".pts", ".off", ".obj", ".stl")
    assert labelled_path(Path(f"a{suffix}")).name == f"a{suffix}" + ".ply" * is_only_read
