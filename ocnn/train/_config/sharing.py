"""Keeping absolute paths out of the files that people share, since they name users and clients."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

_ELSEWHERE = "..."


def shareable(value: Any) -> Any:
    """Settings in which each absolute path has only its last name, as in ".../scans"."""
    if isinstance(value, dict):
        return {key: shareable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(shareable, value))
    if isinstance(value, str) and Path(value).is_absolute() and Path(value).name:
        return f"{_ELSEWHERE}/{Path(value).name}"
    return value


def shareable_name(name: str) -> str:
    """A file's name that stays its own: the folder of an absolute path gives way to a digest."""
    path = Path(name)
    if not path.is_absolute():
        return name
    return f"{_ELSEWHERE}/{hashlib.sha256(os.fsencode(path.parent)).hexdigest()[:12]}/{path.name}"


def is_stored_form(stored: Any, value: Any) -> bool:
    """Whether `stored` is `value`, as far as can be told if its paths are not restored."""
    return stored in (value, shareable(value))


def with_paths_restored(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Undoes `shareable`, as far as a config in the run's `folder` still has the paths."""
    numbered = sorted(folder.glob("config.[0-9]*.yaml"), key=lambda p: (len(p.name), p.name))
    for path in (*reversed(numbered), folder / "config.yaml"):
        with contextlib.suppress(OSError, yaml.YAMLError):
            settings = _restored(settings, yaml.safe_load(path.read_bytes()))
    return settings


def _restored(value: Any, original: Any) -> Any:
    if isinstance(value, dict) and isinstance(original, dict):
        return {key: _restored(item, original.get(key)) for key, item in value.items()}
    return original if value != original and value == shareable(original) else value


def path_hider(paths: Iterable[Path]) -> Callable[[str], str]:
    """A function that rewrites those of `paths` that are absolute, wherever a text has them.

    They start at the working directory if they lie below it, and else at what they have in common.
    """
    here = Path.cwd()
    outside = [p.parent for p in paths if p.is_absolute() and not p.is_relative_to(here)]
    starts = {here: ""}
    for anchor in {folder.anchor for folder in outside}:
        common = Path(os.path.commonpath([p for p in outside if p.anchor == anchor]))
        # Where they share only the root, their own folders would show whole.
        for folder in [common] if common.name else outside:
            starts.setdefault(folder, _ELSEWHERE + os.sep)
    names = {f"{folder}{os.sep}": name for folder, name in starts.items() if folder.name}
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w./\\])(?:{longest_first})")
    return lambda text: pattern.sub(lambda found: names[found[0]], text) if names else text
