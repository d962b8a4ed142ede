"""The user's own tuning results."""

import contextlib
import copy
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ocnn import _runtime
from ocnn._designs import PLAIN, Config, Designs, design_named
from ocnn._operands import Problem
from ocnn._runtime import Gpu
from ocnn._tuner import cache_file
from ocnn._tuner.cache_file import DamagedError, Devices, NewerFormatError

# Keys with this ending come from releases that had only the plain design, in its version 1.
_RELEASED_ENDING = " kernels=1aec3063d8f3"


class Result(NamedTuple):
    """The outcome of a search.

    Attributes:
        search: "quick" or "full".
        searched: The version of each design that took part. Empty if the entry does not say, in
            which case it was version 1 of the plain design alone.
        plain: The best config of the plain design, which runs where the winner's design does not.
    """

    config: Config
    search: str
    ms: float
    default_ms: float | None
    searched: dict[str, int]
    plain: Config | None

    @classmethod
    def from_entry(cls, entry: Any) -> "Result | None":
        """None if the entry cannot be read, or if its design has another version now."""
        try:
            fields = {"design": PLAIN.name, "version": 1, "searched": {}} | entry
            design, searched = design_named(fields["design"]), dict(fields["searched"])
            config = design.config_type(**fields["config"])
            has_plain = "plain" in fields and searched.get(PLAIN.name) == PLAIN.version
            plain = PLAIN.config_type(**fields["plain"]) if has_plain else None
        except (TypeError, ValueError, KeyError):
            return None
        if fields["version"] != design.version:
            return None
        search, ms, default_ms = map(entry.get, ("search", "ms", "default_ms"))
        return cls(config, search, ms, default_ms, searched, config if design is PLAIN else plain)

    def to_entry(self) -> dict[str, Any]:
        design = design_named(self.config.design)
        entry = {"design": design.name, "version": design.version} | self._asdict()
        del entry["plain"]
        if self.plain and design is not PLAIN:
            entry["plain"] = self.plain.to_mapping()
        return entry | {"config": self.config.to_mapping()}

    def covers(self, config: Config) -> bool:
        """Whether the config's design, as it is now, took part in the search."""
        searched = self.searched or {PLAIN.name: 1}
        return searched.get(config.design) == design_named(config.design).version


def cache_key(problem: Problem, bucket: int) -> str:
    import triton

    return f"{problem} rows<=4^{bucket} triton={triton.__version__}"


def usable_result(entry: Any, problem: Problem, gpu: Gpu, designs: Designs) -> Result | None:
    """The entry with its best config among `designs`. One that we cannot read or run is a miss."""
    if result := Result.from_entry(entry):
        for config in filter(None, (result.config, result.plain)):
            design = design_named(config.design)
            if design in designs and design.is_feasible(config, problem, gpu):
                return result._replace(config=config)
    return None


class UserCache:
    """The results in memory, read from the cache file on first use. Safe across threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # The entries as they are saved, and those in force by device and by today's form of key.
        self._devices: Devices | None = None
        self._in_force: dict[tuple[str, str], Any] = {}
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

    def find(
        self, problem: Problem, bucket: int, gpu: Gpu, designs: Designs = (PLAIN,)
    ) -> Result | None:
        key = cache_key(problem, bucket)
        with self._lock:
            self._entries()
            entries = [self._in_force.get((device, key)) for device in (gpu.name, "*")]
        return next(filter(None, (usable_result(e, problem, gpu, designs) for e in entries)), None)

    def _add(self, devices: Devices) -> None:
        with self._lock:
            for device, entries in copy.deepcopy(devices).items():
                self._entries().setdefault(device, {}).update(entries)
                self._own.update((device, key) for key in entries)
                self._in_force |= {(device, key): e for key, e in _migrated(entries).items()}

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
                for key, entry in _migrated(theirs).items():
                    if self._own.isdisjoint([(device, key), (device, key + _RELEASED_ENDING)]):
                        self._in_force[device, key] = entry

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
                downgrade = _is_downgrade(theirs.get(key), entry)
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


def _migrated(entries: dict[str, Any]) -> dict[str, Any]:
    """The entries under today's keys. Of two for one key, the newer wins unless it is worse."""
    current = {key: entry for key, entry in entries.items() if not key.endswith(_RELEASED_ENDING)}
    for released in entries.keys() - current.keys():
        key, entry = released.removesuffix(_RELEASED_ENDING), entries[released]
        if not Result.from_entry(current.get(key)) or _is_downgrade(entry, current[key]):
            current[key] = entry
    return current


def _is_downgrade(old: Any, new: Any) -> bool:
    """Whether `new` is a quick result and `old` a full one, whose design has not moved on since."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return False
    with contextlib.suppress(TypeError, ValueError):
        if old.get("version", 1) < design_named(old.get("design", PLAIN.name)).version:
            return False
    return (old.get("search"), new.get("search")) == ("full", "quick")


user_cache = UserCache()
