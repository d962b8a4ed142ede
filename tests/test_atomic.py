import contextlib
import errno
import os
import stat
import sys

import pytest
import torch

from ocnn._support import replacing

either_way = pytest.mark.parametrize("locked", [False, True])


def write(path, content, locked=False):
    with replacing(path, locked=locked) as stream:
        stream.write(content)


@contextlib.contextmanager
def full_disk(room):
    """Every write past `room` bytes of a file fails."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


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


def test_the_draft_of_a_killed_writer_does_not_outlast_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr("ocnn._support.files._open_nameless", lambda folder: None)
    with replacing(tmp_path / "a", locked=True):
        (draft,) = tmp_path.iterdir()
    draft.write_bytes(b"left behind")
    write(tmp_path / "a", b"new", locked=True)
    assert contents(tmp_path) == {"a": b"new"}


def test_a_kill_would_find_no_draft(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_RDWR))
    except (AttributeError, OSError):
        pytest.skip("needs a file system with nameless files")
    with replacing(tmp_path / "a") as stream:
        stream.write(bytes(10**5))
        assert contents(tmp_path) == {}
    assert contents(tmp_path) == {"a": bytes(10**5)}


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


def swallow_the_error(stream):
    with contextlib.suppress(OSError):
        stream.write(bytes(2**20))


@pytest.mark.parametrize(
    "fill",
    [
        lambda stream: stream.write(bytes(200)),
        lambda stream: stream.write(bytes(2**20)),
        lambda stream: torch.save(torch.ones(2**16), stream),
        swallow_the_error,
    ],
    ids=["buffered", "direct", "torch.save", "swallowed"],
)
def test_a_full_disk_is_reported_with_the_file_and_the_cause(tmp_path, fill):
    write(tmp_path / "a", b"old")
    with pytest.raises(OSError) as caught, full_disk(100), replacing(tmp_path / "a") as stream:
        fill(stream)
    assert str(caught.value).startswith(f"{tmp_path / 'a'} cannot be written: File too large. Free")
    assert caught.value.errno == errno.EFBIG
    assert contents(tmp_path) == {"a": b"old"}


def test_a_place_that_cannot_take_the_file_is_named_and_not_its_draft(tmp_path):
    write(tmp_path / "folder" / "a", b"old")
    with pytest.raises(OSError, match="b cannot be written: A file is in the place"):
        write(tmp_path / "folder" / "a" / "b", b"new")
    with pytest.raises(OSError, match="folder cannot be written"):
        write(tmp_path / "folder", b"new")
    assert [path.name for path in tmp_path.rglob("*")] == ["folder", "a"]


def test_a_failed_read_is_not_blamed_on_the_file_that_is_written(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"^\[Errno 2].*absent"), replacing(tmp_path / "a"):
        (tmp_path / "absent").read_bytes()
