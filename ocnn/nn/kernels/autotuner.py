"""Reads and writes the results of tuning. These functions need neither a GPU nor Triton.

Results are a mapping `{device name: {key: entry}}`. The device "*" serves every device that has
no entry of its own for a key. Entries that this release does not understand are kept.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ocnn.nn.kernels import _cache_file
from ocnn.nn.kernels._results import user_cache

__all__ = ["get_autotune_cache", "load_autotune_cache", "save_autotune_cache"]


def get_autotune_cache() -> dict[str, dict[str, Any]]:
    """A copy of the results that this process knows, those of the cache file included."""
    return user_cache.snapshot()


def save_autotune_cache(path: str | os.PathLike | None = None) -> None:
    """Merges the results into a file, by default the cache file, keeping what is in it.

    If the file cannot be written, that is a warning and the results stay in memory.
    """
    user_cache.save(None if path is None else Path(path).expanduser())


def load_autotune_cache(path_or_mapping: str | os.PathLike | Mapping | None = None) -> None:
    """Adds results from a file or from a mapping; by default reads the cache file again.

    They apply from the next convolution on. A named file that is damaged is a ValueError.
    """
    if path_or_mapping is None:
        user_cache.reload()
    elif isinstance(path_or_mapping, Mapping):
        user_cache.load(_devices_in(path_or_mapping))
    elif isinstance(path_or_mapping, str | os.PathLike):
        try:
            document = _cache_file.read(Path(path_or_mapping).expanduser())
        except ValueError as error:
            raise ValueError(f"Cannot load the tuning cache {path_or_mapping}: {error}.") from error
        user_cache.load(document["devices"])
    else:
        raise TypeError(
            "load_autotune_cache takes a path or a mapping like that of get_autotune_cache(), "
            f"not {type(path_or_mapping).__name__}."
        )


def _devices_in(mapping: Mapping) -> _cache_file.Devices:
    try:
        # Through JSON, so that an entry which cannot be saved is refused now and not in training.
        content = json.loads(json.dumps(mapping, default=dict))
        document = content if "format" in content else {"devices": content}
        return _cache_file.parse(document)["devices"]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Cannot load these tuning results: {error}. "
            "Give plain data shaped like that of get_autotune_cache()."
        ) from error
