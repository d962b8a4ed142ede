"""The tuning cache never loses a result and never stops a run."""

import json
import multiprocessing
import os
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest

import ocnn
from ocnn._tuner import cache_file
from ocnn._tuner.results import UserCache
from ocnn.cli import _tune, main
from ocnn.nn.kernels import autotuner
from ocnn.nn.kernels.autotuner import get_autotune_cache, load_autotune_cache, save_autotune_cache


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("OCNN_AUTOTUNE_CACHE_PATH", str(tmp_path / "cache.json"))
    monkeypatch.setattr(autotuner, "user_cache", UserCache())
    return tmp_path / "cache.json"


def saved(path):
    return json.loads(path.read_text())["devices"]


def save(devices):
    load_autotune_cache(devices)
    save_autotune_cache()


def test_round_trip_through_paths_and_mappings(path, tmp_path, monkeypatch):
    entries = {"GPU é": {"a": {"config": {}}}, "*": {"b": [1, 2]}}
    save(entries)
    assert json.loads(path.read_text()) == {"format": 1, "devices": entries}
    save_autotune_cache(tmp_path / "new folder" / "copy.json")
    monkeypatch.setenv("OCNN_AUTOTUNE_CACHE_PATH", str(tmp_path / "other.json"))
    for source in (tmp_path / "new folder" / "copy.json", str(path), json.loads(path.read_text())):
        monkeypatch.setattr(autotuner, "user_cache", UserCache())
        assert get_autotune_cache() == {}
        load_autotune_cache(source)
        get_autotune_cache()["*"].clear()  # a copy
        assert get_autotune_cache() == entries


def test_what_is_not_understood_is_kept(path):
    foreign = {"NVIDIA A100": {"ocnn.nn.kernels.fwd": {"(1, 2)": {"B1": 64}}}}
    path.write_text(json.dumps(foreign | {"format": 1, "devices": {}}))
    save({"GPU": {"odd": "entry"}})
    save({"GPU": {"new": 1}})
    devices = {"GPU": {"odd": "entry", "new": 1}}
    assert json.loads(path.read_text()) == foreign | {"format": 1, "devices": devices}


def test_a_save_undoes_nobody_elses_better_result(path):
    path.write_text(json.dumps({"format": 1, "devices": {"GPU": {"read": "old"}}}))
    load_autotune_cache({"GPU": {"both": {"search": "quick"}}})
    theirs = {"GPU": {"read": "newer", "both": {"search": "full"}}}
    path.write_text(json.dumps({"format": 1, "devices": theirs}))
    save_autotune_cache()
    assert saved(path) == theirs
    load_autotune_cache()
    assert get_autotune_cache()["GPU"]["read"] == "newer"


@pytest.mark.parametrize(
    "content",
    [b"notes", b"\xff\xfe\x00", b"[1]", b"[" * 10**5, b'{"A100": {}}', b'{"devices": ["cam"]}'],
    ids=["text", "binary", "list", "nested", "ocnn 2.x", "settings"],
)
def test_somebody_elses_file_is_left_as_it_is(content, path, tmp_path, monkeypatch):
    path.write_bytes(content)
    with pytest.warns(UserWarning, match="did not write this file"):
        save({"GPU": {"a": 1}})
    assert get_autotune_cache() == {"GPU": {"a": 1}}
    monkeypatch.setattr(_tune, "check_gpu", lambda device: None)
    with pytest.raises(SystemExit, match=r"did not write .* with OCNN_AUTOTUNE_CACHE_PATH"):
        main(["tune"])
    with pytest.raises(SystemExit, match=r"did not write .* with --presets"):
        main(["tune", "--presets", str(path)])
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == content


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[:5],
        lambda whole: whole[:-9],
        lambda whole: bytes(len(whole)),
        lambda whole: b'{"format": 1, "devices": {"GPU": 3}}',
    ],
    ids=["empty", "barely begun", "truncated", "zeros", "misshapen"],
)
def test_a_damaged_file_is_set_aside(damage, path):
    cache_file.update(path, lambda devices: devices.update(GPU={"old": 1}))
    path.write_bytes(content := damage(path.read_bytes()))
    assert get_autotune_cache() == {}
    with pytest.raises(ValueError, match=r"cache\.json"):
        load_autotune_cache(path)
    with pytest.warns(UserWarning, match="Moved the tuning cache"):
        save({"GPU": {"a": 1}})
    assert saved(path) == {"GPU": {"a": 1}}
    assert [aside.read_bytes() for aside in path.parent.glob("*.damaged-*")] == [content]


@pytest.mark.parametrize("obstacle", ["under a file", "a folder", "locked", "newer format"])
def test_an_unusable_file_costs_one_warning(obstacle, path, monkeypatch):
    newer = json.dumps({"format": 2, "devices": "otherwise"})
    if obstacle == "a folder":
        path.mkdir()
    elif obstacle != "locked":
        path.write_text(newer)
    if obstacle == "under a file":
        monkeypatch.setenv("OCNN_AUTOTUNE_CACHE_PATH", str(path / "cache.json"))
    monkeypatch.setattr(cache_file, "LOCK_WAIT_SECONDS", 0.01)
    lock = filelock.FileLock(f"{path}.{'lock' if obstacle == 'locked' else 'unrelated'}")
    with lock, warnings.catch_warnings(record=True) as seen, ThreadPoolExecutor(1) as other:
        warnings.simplefilter("always")
        list(other.map(save, [{"GPU": {"a": 1}}, {"GPU": {"b": 2}}]))
    assert ["OCNN_AUTOTUNE_CACHE_PATH" in str(warning.message) for warning in seen] == [True]
    assert get_autotune_cache() == {"GPU": {"a": 1, "b": 2}}
    assert not path.is_file() or path.read_text() == newer


def test_a_file_system_without_locks_costs_one_warning(monkeypatch):
    def refuse(*args, **kwargs):
        raise NotImplementedError("no flock")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    with pytest.warns(UserWarning, match="cannot lock"):
        save({"GPU": {"a": 1}})
    assert get_autotune_cache() == {"GPU": {"a": 1}}


def test_a_loop_of_links_costs_one_warning(path):
    path.symlink_to(path)
    with pytest.warns(UserWarning, match="OCNN_AUTOTUNE_CACHE_PATH"):
        save({"GPU": {"a": 1}})
    assert get_autotune_cache() == {"GPU": {"a": 1}}


@pytest.mark.parametrize("source", [3, {"GPU": 3}, {"GPU": {"a": object()}}, {"format": 9}])
def test_bad_results_are_refused(source):
    with pytest.raises((TypeError, ValueError), match="get_autotune_cache"):
        load_autotune_cache(source)


def test_threads_keep_each_others_keys(path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda i: save({"GPU": {str(i): i}}), range(32)))
    assert saved(path) == {"GPU": {str(i): i for i in range(32)}}


def save_in_turn(writer, start, dies_at):
    def die_mid_write(descriptor):
        os.ftruncate(descriptor, 20)
        os.kill(os.getpid(), signal.SIGKILL)

    start.wait()
    for turn in range(6):
        if turn == dies_at:
            os.fsync = die_mid_write
        save({"GPU": {f"{writer}-{turn}": turn}})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_writers_some_killed_mid_write(path):
    context = multiprocessing.get_context("fork")
    start, deaths = context.Barrier(8), [0, 2, 5, 6, 6, 6, 6, 6]
    writers = [
        context.Process(target=save_in_turn, args=(i, start, d)) for i, d in enumerate(deaths)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(60)
    assert [writer.exitcode for writer in writers] == [-signal.SIGKILL] * 3 + [0] * 5
    finished = {f"{i}-{turn}": turn for i, death in enumerate(deaths) for turn in range(death)}
    assert saved(path) == {"GPU": finished}


def test_info_shows_backend_settings_and_cache(path, capsys):
    entry = {"config": {"block_rows": 128}, "ms": 0.25, "search": "full"}
    save({"GPU": {"known": entry, "odd\x1b[2J": 3}})
    main(["info"])
    out = capsys.readouterr().out
    for words in (
        f"ocnn {ocnn.__version__}",
        "cpu: PyTorch (",
        "OCNN_ALLOW_TF32 = 1",
        str(path),
        "0.250 ms",
        "kept",
    ):
        assert words in out
    assert "\x1b" not in out
    path.write_text("{")
    main(["info"])
    assert "cannot be read" in capsys.readouterr().out
