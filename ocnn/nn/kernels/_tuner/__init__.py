"""Chooses the config of each launch: from the cache, a preset, a search or the default.

Importing this package does not import Triton.
"""

from ocnn.nn.kernels._tuner.cache_file import read_cache_file
from ocnn.nn.kernels._tuner.candidates import list_candidates
from ocnn.nn.kernels._tuner.presets import save_presets
from ocnn.nn.kernels._tuner.results import Result, user_cache
from ocnn.nn.kernels._tuner.search import is_recording, search_configs
from ocnn.nn.kernels._tuner.tuner import shared_tuner

__all__ = [
    "Result",
    "is_recording",
    "list_candidates",
    "read_cache_file",
    "save_presets",
    "search_configs",
    "shared_tuner",
    "user_cache",
]
