"""The ways to compute a convolution, each with its own config, plans, limits and launcher.

Importing this package does not import Triton.
"""

from ocnn._designs.design import Config, Design, SummingLauncher
from ocnn._designs.plain.design import TABLE_TAPS, pair_plan
from ocnn._designs.registry import (
    PLAIN,
    Designs,
    accepting,
    design_named,
    launcher_for,
    load_launchers,
)
