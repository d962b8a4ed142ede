"""A run's folder: whether what it holds is the run's own, its lock, and its config.yaml."""

import contextlib
import dataclasses
import errno
import itertools
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from ocnn._support import override, printable, replacing, writing
from ocnn.train._config import Config, config_to_yaml, is_stored_form, with_paths_restored
from ocnn.train._tasks import BEST_NAME, read_checkpoint

# These settings may differ when a run is resumed, perhaps on another machine.
_KEYS_THAT_MAY_CHANGE = {
    *("output", "data.root", "data.cache_mb", "train.device", "train.workers"),
    *("train.validate_every", "train.checkpoint_every", "train.progress_bar"),
    *("train.precision", "train.sync_batchnorm", "train.deterministic", "train.cuda_graphs"),
    "data.trust_unclassified",
}

# Lustre, NFS and FUSE file systems that have no flock each say so in their own way.
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)
_LEASE_SECONDS = 20.0


class Best(NamedTuple):
    """The epoch that best.ckpt holds, counted from 1, and its score."""

    epoch: int
    score: float


def stored_run(checkpoint: Path) -> dict[str, Any] | None:
    """The "ocnn" entry of the checkpoint, or None if the run has none yet."""
    if not checkpoint.exists():
        return None
    stored = read_checkpoint(checkpoint)["ocnn"]
    if "best" in stored:
        raise ValueError(
            f"{checkpoint} is a copy of a {BEST_NAME}, which has no state of the optimiser to "
            f"resume with. Start a new run from it: {override('train.init', checkpoint)} "
            "output=FOLDER"
        )
    return stored | {"config": with_paths_restored(stored["config"], checkpoint.parent)}


def stored_best(folder: Path, config: Config) -> Best | None:
    """What the folder's best.ckpt holds, if a run with these settings has written it."""
    try:
        stored = read_checkpoint(folder / BEST_NAME)["ocnn"]
    except (FileNotFoundError, ValueError):
        return None
    is_own = "best" in stored and not _changes(stored, config)
    return Best(stored["epochs_done"], stored["best"]) if is_own else None


def set_best_aside(folder: Path) -> None:
    """Renames a best.ckpt of another run, which would be overwritten or taken for this run's."""
    path = folder / BEST_NAME
    if path.exists():
        names = (path.with_suffix(f".{number}.ckpt") for number in itertools.count(1))
        with writing(path):
            kept = path.rename(next(name for name in names if not name.exists()))
        warnings.warn(f"{path} is not of this run, and is now {kept}.", stacklevel=2)


def with_open_settings_filled(
    config: Config, stored: dict[str, Any] | None, base: dict[str, Any] | None
) -> Config:
    """Settles the keys that are not set, as the `stored` run or the weights of its `base` need."""
    robust, draw, learnt = config.data.robust_heights, config.tiles.draw, base or stored
    if robust is None:
        robust = learnt is None or learnt["config"]["data"]["robust_heights"] is not False
    draw = draw or (stored and stored["config"]["tiles"].get("draw")) or "labels"
    return dataclasses.replace(
        config,
        data=dataclasses.replace(config.data, robust_heights=robust),
        tiles=dataclasses.replace(config.tiles, draw=draw),
    )


def check_same_run(checkpoint: Path, stored: dict[str, Any], config: Config) -> None:
    """Refuses a checkpoint that was trained with other settings."""
    if changes := _changes(stored, config):
        remedy = "Restore them to resume it, or start a new run with output=FOLDER."
        stored_init = stored["config"]["train"].get("init")
        if not config.train.init or is_stored_form(stored_init, config.train.init):
            init = override("train.init", checkpoint)
            remedy += f" To train it for longer or on other data, also add {init}"
        raise ValueError(
            f"{checkpoint} belongs to a run with other settings ({'; '.join(changes)}). {remedy}"
        )


def _changes(stored: dict[str, Any], config: Config) -> list[str]:
    # A run that was started before a key existed went by that key's default.
    before = _flatten(dataclasses.asdict(Config())) | _flatten(stored["config"])
    now = _flatten(dataclasses.asdict(config))
    return [
        f"{key} was {_shown(before[key])}, is {_shown(now[key])}"
        for key in before
        if key in now and key not in _KEYS_THAT_MAY_CHANGE and _differ(before[key], now[key])
    ]


def _shown(value: Any) -> str:
    return "not set" if value == "" else str(value)


def write_config(folder: Path, config: Config) -> Path:
    """Writes config.yaml, or config.2.yaml and so on if a file of that name may be the user's."""
    names = itertools.chain(["config.yaml"], (f"config.{i}.yaml" for i in itertools.count(2)))
    path = next(folder / name for name in names if _is_replaceable(folder / name))
    body = config_to_yaml(config).encode()
    with replacing(path, locked=True) as stream:
        stream.write(_first_line(body) + body)
    return path


def _first_line(body: bytes) -> bytes:
    return b"# ocnn train replaces this file unless it was edited (CRC %08x).\n" % zlib.crc32(body)


def _is_replaceable(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return not (path.is_symlink() or path.exists())
    first, newline, body = path.read_bytes().partition(b"\n")
    return first + newline == _first_line(body)


def _differ(before: Any, now: Any) -> bool:
    # Equal dicts may differ in order, and the order of the classes is that of the outputs.
    return not is_stored_form(before, now) or (
        isinstance(before, dict) and list(before) != list(now)
    )


def _flatten(settings: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        is_section = isinstance(value, dict)
        flat |= {f"{name}.{key}": value[key] for key in value} if is_section else {name: value}
    return flat


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Creates the folder and keeps other runs out of it. A killed process leaves it free."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = _acquire(folder)
    if lock is None:
        raise OSError(f"Another run is writing to {folder}. Choose another: output=FOLDER")
    try:
        yield
    finally:
        lock.release()


def _acquire(folder: Path) -> filelock.BaseFileLock | None:
    """Returns the held lock, or None if another run holds it."""
    # The library's own fallback is a marker file, which outlives a job killed on another host.
    lock = filelock.FileLock(folder / ".lock", fallback_to_soft=False)
    try:
        return lock if _obtain(lock, 0) else None
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    # A lease is renewed by its holder, so it expires soon after the holder has died.
    lease = filelock.SoftFileLease(folder / ".lease", lease_duration=_LEASE_SECONDS)
    if _obtain(lease, 0):
        return lease
    wait = 1.5 * _LEASE_SECONDS
    print(f"Waiting up to {wait:g} s to see whether another run still uses {printable(folder)}")
    return lease if _obtain(lease, wait) else None


def _obtain(lock: filelock.BaseFileLock, seconds: float) -> bool:
    try:
        lock.acquire(timeout=seconds)
    except filelock.Timeout:
        return False
    return True
