"""What all pictures share."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ocnn._support import printable, replacing, require

_DPI = 130
# Matplotlib's own font has no Chinese, Japanese or Korean. Linux, Windows and macOS have these.
_FURTHER_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Micro Hei", "Droid Sans Fallback"),
    *("Microsoft YaHei", "Yu Gothic", "Malgun Gothic", "Arial Unicode MS", "Hiragino Sans"),
)
_LONGEST_NAME, _LONGEST_TITLE = 32, 80


@contextlib.contextmanager
def picture(path: Path, width: float, height: float) -> Iterator[Any]:
    """Yields a matplotlib figure of that many inches, and then saves what was drawn as PNG."""
    matplotlib, figures = require("matplotlib", "plot"), require("matplotlib.figure", "plot")
    installed = require("matplotlib.font_manager", "plot").get_font_names()
    fonts = [*matplotlib.rcParams["font.family"], *(f for f in _FURTHER_FONTS if f in installed)]
    # Class names are text: `$` must not start a formula, nor a missing glyph raise a warning.
    style = {"text.parse_math": False, "font.family": fonts}
    # This filter stays, since `catch_warnings` is not safe in the thread that writes results.
    warnings.filterwarnings("ignore", "Glyph .* missing", module=r"ocnn\.train\._reports\.")
    with matplotlib.rc_context(style):
        figure = figures.Figure((width, height), dpi=_DPI)
        yield figure
        with replacing(path) as stream:
            figure.savefig(stream, format="png", bbox_inches="tight")


def drawn_box(figure: Any) -> Any:
    """The bounds of what is drawn so far, in shares of the figure's width and height."""
    to_shares = figure.dpi_scale_trans + figure.transFigure.inverted()
    return figure.get_tightbbox().transformed(to_shares)


def add_title(figure: Any, title: str) -> None:
    """Puts `title` above all that is drawn, whatever shape the panels have."""
    box, gap = drawn_box(figure), 0.12 / figure.get_figheight()
    text = shortened(title, _LONGEST_TITLE)
    figure.suptitle(text, x=(box.x0 + box.x1) / 2, y=box.y1 + gap, va="bottom", size="x-large")


def shortened(name: str, most: int = _LONGEST_NAME) -> str:
    """`name` as printable text. A long one loses its middle, as names often differ at the end."""
    name, half = printable(name), most // 2
    return name if len(name) <= most else f"{name[: half - 1]}…{name[-half:]}"
