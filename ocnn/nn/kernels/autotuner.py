"""Reads and writes the results of tuning. These functions need neither a GPU nor Triton.

Results are a mapping `{device name: {key: entry}}`. An entry under the name "*" applies to every
device that has no entry of its own for that key. Entries that this release does not understand are
kept.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ocnn._tuner import Devices, parse_cache, read_cache_file, user_cache

__all__ = ["get_autotune_cache", "load_autotune_cache", "save_autotune_cache"]


def get_autotune_cache() -> dict[str, dict[str, Any]]:
    """Returns a copy of the tuning results that this process knows, including the cache file's.

    Returns:
        A mapping `{device name: {key: entry}}`, which `load_autotune_cache` accepts.
    """
    return user_cache.snapshot()


def save_autotune_cache(path: str | os.PathLike | None = None) -> None:
    """Merges the tuning results into a file, and keeps the other results that it holds.

    If the file cannot be written, this warns, and the results stay in memory.

    Args:
        path: The JSON file to write. By default, the cache file.
    """
    user_cache.save(None if path is None else Path(path).expanduser())


def load_autotune_cache(path_or_mapping: str | os.PathLike | Mapping | None = None) -> None:
    """Adds tuning results to those of this process. They apply from the next convolution on.

    Args:
        path_or_mapping: A file written by `save_autotune_cache`, or a mapping like that of
            `get_autotune_cache`. By default, the cache file is read again.

    Raises:
        ValueError: If the given file or mapping does not hold valid tuning results.
    """
    if path_or_mapping is None:
        user_cache.reload()
    elif isinstance(path_or_mapping, Mapping):
        user_cache.load(_devices_in(path_or_mapping))
    elif isinstance(path_or_mapping, str | os.PathLike):
        try:
            document = read_cache_file(Path(path_or_mapping).expanduser())
        except ValueError as error:
            raise ValueError(f"Cannot load the tuning cache {path_or_mapping}: {error}.") from error
        user_cache.load(document["devices"])
    else:
        raise TypeError(
            "load_autotune_cache takes a path or a mapping like that of get_autotune_cache(), "
            f"not {type(path_or_mapping).__name__}."
        )


def _devices_in(mapping: Mapping) -> Devices:
    try:
        # A round trip through JSON rejects an entry that cannot be saved now, and not later in the
        # middle of training.
        content = json.loads(json.dumps(mapping, default=dict))
        document = content if "format" in content else {"devices": content}
        return parse_cache(document)["devices"]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot load these tuning results: {error}. "
            "Give plain data shaped like that of get_autotune_cache()."
        ) from error
