"""Chooses the config of each launch: from the cache, a preset, a search or the default.

Importing this package does not import Triton.
"""

from ocnn.nn.kernels._tuner.cache_file import check_savable, read_cache_file
from ocnn.nn.kernels._tuner.presets import save_presets
from ocnn.nn.kernels._tuner.results import Result, user_cache
from ocnn.nn.kernels._tuner.search import candidate_kernels, search_configs
from ocnn.nn.kernels._tuner.tuner import shared_tuner

__all__ = [
    "Result",
    "candidate_kernels",
    "check_savable",
    "read_cache_file",
    "save_presets",
    "search_configs",
    "shared_tuner",
    "user_cache",
]
