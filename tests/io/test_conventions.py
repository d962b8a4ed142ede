"""What other packages are told of each suffix is what `ocnn.io` does."""

from pathlib import Path

import pytest

from ocnn._conventions import WRITABLE_SUFFIXES, labelled_path
from ocnn.io._formats import FORMATS


def test_the_writable_suffixes_are_those_with_a_writer():
    assert list(WRITABLE_SUFFIXES) == [suffix for suffix in FORMATS if FORMATS[suffix].write]


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_labelled_copy_changes_its_format_only_if_it_must(suffix):
    expected = f"a{suffix}" if FORMATS[suffix].write else f"a{suffix}.ply"
    assert labelled_path(Path(f"a{suffix}")).name == expected
