"""The user's own tuning results."""

import copy
import functools
import hashlib
import importlib
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ocnn import _backend
from ocnn._backend import Gpu
from ocnn.nn.kernels import _cache_file
from ocnn.nn.kernels._cache_file import DamagedError, Devices, NewerFormatError
from ocnn.nn.kernels._candidates import is_feasible
from ocnn.nn.kernels._problem import Config, Problem

_HERE = Path(__file__).parent


class Result(NamedTuple):
    config: Config
    search: str  # "quick" or "full"
    ms: float
    default_ms: float | None

    def to_entry(self) -> dict[str, Any]:
        return self._asdict() | {"config": self.config.to_mapping()}


def cache_key(problem: Problem, bucket: int) -> str:
    return f"{problem} rows<=4^{bucket} {_versions()}"


@functools.cache
def _versions() -> str:
    sources = b"".join(path.read_bytes() for path in sorted((_HERE / "_triton").glob("*.py")))
    triton = importlib.import_module("triton")
    return f"triton={triton.__version__} kernels={hashlib.sha256(sources).hexdigest()[:12]}"


def usable_result(entry: Any, problem: Problem, gpu: Gpu) -> Result | None:
    """An entry that we cannot read or run is a miss."""
    try:
        config = Config(**entry["config"])
    except (TypeError, ValueError, KeyError):
        return None
    if not is_feasible(config, problem, gpu):
        return None
    return Result(config, entry.get("search"), entry.get("ms"), entry.get("default_ms"))


class UserCache:
    """The results in memory, read from the cache file on first use. Safe across threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._devices: Devices | None = None
        # What this process learnt, as opposed to what it read and may since have gone stale.
        self._own: set[tuple[str, str]] = set()
        self._failing: set[Path] = set()
        self._listeners: list[Callable[[], None]] = []

    def on_load(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def load(self, devices: Devices) -> None:
        """Adds entries that are to take effect at once, even for problems already decided."""
        self._add(devices)
        for listener in self._listeners:
            listener()

    def reload(self) -> None:
        self.refresh()
        self.load({})

    def snapshot(self) -> Devices:
        with self._lock:
            return copy.deepcopy(self._entries())

    def find(self, problem: Problem, bucket: int, gpu: Gpu) -> Result | None:
        key = cache_key(problem, bucket)
        with self._lock:
            entries = [self._entries().get(device, {}).get(key) for device in (gpu.name, "*")]
        return usable_result(entries[0], problem, gpu) or usable_result(entries[1], problem, gpu)

    def _add(self, devices: Devices) -> None:
        with self._lock:
            for device, entries in copy.deepcopy(devices).items():
                self._entries().setdefault(device, {}).update(entries)
                self._own.update((device, key) for key in entries)

    def record(self, problem: Problem, bucket: int, gpu: Gpu, result: Result) -> None:
        self._add({gpu.name: {cache_key(problem, bucket): result.to_entry()}})
        # After a failure, such as a lock that is never released, training must not wait again.
        if _backend.flag("OCNN_AUTOSAVE_AUTOTUNE") and _backend.cache_path() not in self._failing:
            self.save()

    def refresh(self) -> None:
        """Takes in what other processes have saved, so that ranks share their searches."""
        with self._lock:
            mine, path = self._entries(), _backend.cache_path()
            try:
                saved = _cache_file.read(path)["devices"] if path.is_file() else {}
            except DamagedError:
                saved = {}  # The next save sets the file aside, under the lock, and says so.
            except (OSError, NewerFormatError) as error:
                self._report(path, error)
                return
            for device, entries in saved.items():
                theirs = {k: e for k, e in entries.items() if (device, k) not in self._own}
                mine.setdefault(device, {}).update(theirs)

    def save(self, path: Path | None = None) -> None:
        """Merges into a file. A failure costs one warning, and never stops the caller."""
        path = path or _backend.cache_path()
        with self._lock:
            self._entries()
            try:
                _cache_file.update(path, self._merge_into)
            except (OSError, NewerFormatError) as error:
                self._report(path, error)
            else:
                self._failing.discard(path)

    def _merge_into(self, saved: Devices) -> None:
        for device, entries in self._entries().items():
            theirs = saved.setdefault(device, {})
            for key, entry in entries.items():
                downgrade = _search_of(theirs.get(key)) == "full" and _search_of(entry) == "quick"
                if key not in theirs or ((device, key) in self._own and not downgrade):
                    theirs[key] = entry

    def _entries(self) -> Devices:
        if self._devices is None:
            self._devices = {}
            self.refresh()
        return self._devices

    def _report(self, path: Path, error: Exception) -> None:
        if path not in self._failing:
            self._failing.add(path)
            warnings.warn(
                f"Cannot use the tuning cache {path}: {error}. Results stay in memory; set "
                "OCNN_AUTOTUNE_CACHE_PATH to a writable file to keep them.",
                stacklevel=2,
            )


def _search_of(entry: Any) -> Any:
    return entry.get("search") if isinstance(entry, dict) else None


user_cache = UserCache()
