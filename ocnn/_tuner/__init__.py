"""Chooses the config of each launch: from the cache, a preset, a search or the default.

Importing this package does not import Triton.
"""

from ocnn._tuner.cache_file import Devices, check_savable, read_cache_file
from ocnn._tuner.cache_file import parse as parse_cache
from ocnn._tuner.candidates import list_candidates
from ocnn._tuner.choices import save_presets
from ocnn._tuner.results import Result, user_cache
from ocnn._tuner.search import candidate_kernels, search_configs
from ocnn._tuner.tuner import shared_tuner
