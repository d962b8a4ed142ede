"""Compiling in the background and beside other processes. It is real, and needs no GPU."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import torch

from ocnn._runtime import Backlog, Kernel, Wait, compiling, quiet_waits, writable_cache
from tests.kernels.test_candidates import HOPPER

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it looks at /proc")

from ocnn._designs.plain._triton.implicit_gemm import _transpose_kernel

OWNER = """
import os, signal, sys, time
from ocnn._runtime import Backlog
from tests.kernels.test_compiling import HOPPER, kernel

# A shell's background job inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
backlog = Backlog()
backlog.order([kernel(16)], HOPPER)
backlog.start()
if os.fork() == 0:
    sys.exit()
os.wait()
print(backlog._helper._process.pid, flush=True)
time.sleep(600)
"""


def kernel(block):
    """A new object each time, which knows nothing of earlier compilations."""
    return Kernel(_transpose_kernel, (torch.float32,) * 2, (), {"BLOCK": block})


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    monkeypatch.setenv("TMPDIR", tempfile.tempdir)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    with triton.knobs.cache.scope():
        yield tmp_path / "triton"


def leftovers():
    return list(Path(tempfile.gettempdir()).glob("ocnn-compile-*"))


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_a_helper_compiles_what_it_can_and_leaves_nothing(cache):
    backlog, good, bad = Backlog(), [kernel(16), kernel(32)], kernel(24)
    assert backlog.missing([*good, bad], HOPPER) == [*good, bad]
    backlog.order([bad, *good], HOPPER)
    backlog.finish()
    assert not backlog and not backlog.missing([*good, bad], HOPPER) and not leftovers()
    assert [kernel(block).is_compiled(HOPPER) for block in (16, 32, 24)] == [True, True, False]
    with pytest.raises(triton.CompilationError, match="power of 2"):
        bad.compile(HOPPER)


@pytest.mark.parametrize("executable", ["", "/no/such/python", "/bin/false"])
def test_a_helper_that_fails_leaves_the_work_to_its_owner(executable, monkeypatch):
    monkeypatch.setattr(sys, "executable", executable)
    backlog, wanted = Backlog(), kernel(16)
    backlog.order([wanted], HOPPER)
    backlog.finish()
    assert not backlog.missing([wanted], HOPPER) and not leftovers()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_helper_outlives_a_fork_but_not_its_owner(ending, cache, pytestconfig):
    from ocnn._runtime.triton_cache import taking_turns

    command = [sys.executable, "-c", OWNER]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    # Holding the helpers' lock keeps this one from ending by itself.
    with (
        taking_turns(f"helper-{os.uname().nodename}", 1),
        subprocess.Popen(command, cwd=pytestconfig.rootpath, **pipes) as owner,
    ):
        helper = int(owner.stdout.readline())
        survived = is_alive(helper) and bool(leftovers())
        owner.send_signal(ending)
        assert owner.wait() == -ending
        deadline = time.monotonic() + 120
        while is_alive(helper) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert survived and not is_alive(helper) and not leftovers()


def test_those_who_want_one_kernel_compile_it_once(monkeypatch):
    hits = []
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
        threads = [threading.Thread(target=kernel(16).compile, args=[HOPPER]) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(hits) == [False, True, True, True]


def test_a_read_only_cache_is_read_and_never_written(cache, monkeypatch):
    kernel(16).compile(HOPPER)
    copy = cache.with_name("read-only")
    copy.symlink_to(cache)  # Under another name, since whether a folder is writable is asked once.
    before, open_temporary = sorted(cache.rglob("*")), tempfile.TemporaryFile

    def refuse(*args, dir=None, **kwargs):  # Permissions would not stop root.
        if dir == str(copy):
            raise PermissionError
        return open_temporary(*args, dir=dir, **kwargs)

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(copy))
    assert kernel(16).is_compiled(HOPPER) and not kernel(32).is_compiled(HOPPER)
    kernel(32).compile(HOPPER)
    assert kernel(32).is_compiled(HOPPER)
    assert writable_cache() != copy and sorted(cache.rglob("*")) == before


@pytest.mark.parametrize("quota, expected", [("max 100000", 8), ("250000 100000", 3), (None, 8)])
def test_compilers_keep_within_a_containers_quota(quota, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    monkeypatch.setattr(compiling, "_CPU_QUOTA", tmp_path / "cpu.max")
    if quota:
        (tmp_path / "cpu.max").write_text(quota + "\n")
    assert compiling.compiler_count() == expected


def test_short_waits_add_up_to_a_line_that_can_be_silenced(monkeypatch, capsys):
    clock = [time.monotonic() + 100]
    monkeypatch.setattr(compiling, "monotonic", lambda: clock[0])
    monkeypatch.setattr(Wait, "_last_update", 0.0)
    # As in a program that has not set up logging.
    monkeypatch.setattr(logging.getLogger("ocnn.progress"), "propagate", False)

    def lines(waits, pause):
        clock[0] += 100
        for _ in range(waits):
            clock[0] += pause
            wait = Wait("compiling", 2)
            for done in 1, 2:
                clock[0] += 0.7
                wait.update(done)
        out, err = capsys.readouterr()
        assert not out
        return err.splitlines()

    assert lines(3, pause=0.1) == ["ocnn: compiling, 5 of 6 so far (OCNN_PROGRESS=0 hides this)"]
    assert lines(9, pause=60) == []
    with quiet_waits():
        assert lines(9, pause=0.1) == []
    monkeypatch.setenv("OCNN_PROGRESS", "0")
    assert lines(9, pause=0.1) == []
