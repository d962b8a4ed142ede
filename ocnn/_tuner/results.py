"""The user's own tuning results."""

import ast
import copy
import functools
import hashlib
import threading
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ocnn import _runtime
from ocnn._operands import Config, Problem
from ocnn._runtime import Gpu
from ocnn._tuner import cache_file
from ocnn._tuner.cache_file import DamagedError, Devices, NewerFormatError
from ocnn._tuner.candidates import is_feasible

_KERNELS = Path(__file__).parents[1] / "_kernels"
# The code that tuning times. An edit to the norm or the row kernels leaves tuning results valid.
TIMED_FOLDERS = (_KERNELS / "common", _KERNELS / "conv")
# These sources launch the same kernels as a release does, and its choices suit them. They keep that
# release's digest, so that its users' results stay in use.
_RELEASED_DIGESTS = {"3532c154ea43": "1aec3063d8f3"}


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
    import triton

    digest = source_digest(path for folder in TIMED_FOLDERS for path in folder.rglob("*.py"))
    return f"triton={triton.__version__} kernels={_RELEASED_DIGESTS.get(digest, digest)}"


def source_digest(paths: Iterable[Path]) -> str:
    """A hash of the files' code. Comments, docstrings and formatting do not enter it."""
    digest = hashlib.sha256()
    for path in sorted(paths):
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value = ast.Constant(None)
        digest.update(ast.unparse(tree).encode())
    return digest.hexdigest()[:12]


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
        # The entries that this process made or was given. The others came from the file, and
        # another process may have replaced them since.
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
        if _runtime.flag("OCNN_AUTOSAVE_AUTOTUNE") and _runtime.cache_path() not in self._failing:
            self.save()

    def refresh(self) -> None:
        """Takes in what other processes have saved, so that ranks share their searches."""
        with self._lock:
            mine, path = self._entries(), _runtime.cache_path()
            try:
                saved = cache_file.read_cache_file(path)["devices"] if path.is_file() else {}
            except DamagedError:
                saved = {}  # The next save says so, and sets the file aside if it is ours.
            except (OSError, NewerFormatError) as error:
                self._report(path, error)
                return
            for device, entries in saved.items():
                theirs = {k: e for k, e in entries.items() if (device, k) not in self._own}
                mine.setdefault(device, {}).update(theirs)

    def save(self, path: Path | None = None) -> None:
        """Merges into a file. A failure costs one warning, and never stops the caller."""
        path = path or _runtime.cache_path()
        with self._lock:
            self._entries()
            try:
                cache_file.update(path, self._merge_into)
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
                "OCNN_AUTOTUNE_CACHE_PATH to a new, writable file to keep them.",
                stacklevel=2,
            )


def _search_of(entry: Any) -> Any:
    return entry.get("search") if isinstance(entry, dict) else None


user_cache = UserCache()
