import os
import stat
import sys

import pytest

from ocnn._atomic import replacing

either_way = pytest.mark.parametrize("locked", [False, True])


def write(path, content, locked=False):
    with replacing(path, locked=locked) as stream:
        stream.write(content)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@either_way
def test_a_failed_write_leaves_only_the_old_file(tmp_path, locked):
    write(tmp_path / "new" / "a", b"old", locked)
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "new" / "a", locked=locked) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert contents(tmp_path / "new") == {"a": b"old"}


def test_writers_without_a_lock_do_not_mix_their_bytes(tmp_path):
    with replacing(tmp_path / "a") as slow:
        slow.write(b"slow")
        write(tmp_path / "a", b"quick and long")
        assert (tmp_path / "a").read_bytes() == b"quick and long"
    assert contents(tmp_path) == {"a": b"slow"}


def test_the_draft_of_a_killed_writer_does_not_outlast_the_next(tmp_path):
    with replacing(tmp_path / "a", locked=True):
        (draft,) = tmp_path.iterdir()
    draft.write_bytes(b"left behind")
    write(tmp_path / "a", b"new", locked=True)
    assert contents(tmp_path) == {"a": b"new"}


@either_way
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_mode(tmp_path, locked, request):
    umask = os.umask(0o027)
    request.addfinalizer(lambda: os.umask(umask))
    path = tmp_path / "a"
    write(path, b"old", locked)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o664)
    write(path, b"new", locked)
    assert stat.S_IMODE(path.stat().st_mode) == 0o664
