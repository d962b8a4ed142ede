"""What all pictures share.

A class has the colour that LiDAR viewers use for its name, or else a spare one.
"""

import contextlib
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ocnn._support import printable, replacing, require
from ocnn.train._data import IGNORED

_DPI = 130
# Matplotlib's own font has no Chinese, Japanese or Korean. Linux, Windows and macOS have these.
_FURTHER_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Micro Hei", "Droid Sans Fallback"),
    *("Microsoft YaHei", "Yu Gothic", "Malgun Gothic", "Arial Unicode MS", "Hiragino Sans"),
)
_LONGEST_NAME, _LONGEST_TITLE = 32, 80

# The first entry with a word of the name wins, so the more specific ones come first.
_USUAL = (
    (r"(non|not|off|above) ?ground", "#8c8c8c"),
    (r"low ?veg\w*|veg\w* low|grass|lawn", "#c2e673"),
    (r"(medium|med|mid) ?veg\w*|veg\w* (medium|med)|shrub|bush|bushes|hedge", "#5cc24a"),
    (r"high ?veg\w*|veg\w* high|tree|forest|canopy", "#1b7837"),
    (r"veg|vegetation", "#35a142"),
    (r"noise|outlier|low point", "#ff3df2"),
    (r"bridge", "#8a63c7"),
    (r"rail|railway|track", "#6b3e26"),
    (r"road|street|asphalt", "#4d4d57"),
    (r"sidewalk|pavement|footpath", "#b3a6c9"),
    (r"parking", "#0f7385"),
    (r"trunk|stem", "#7a4a1e"),
    (r"person|pedestrian", "#d4148c"),
    (r"water|river|lake|sea", "#2b7fe0"),
    (r"wire|power ?line|conductor|cable", "#f2d61b"),
    (r"pole|pylon|tower|mast", "#ff8c1a"),
    (r"building|roof|house", "#dc3b32"),
    (r"car|vehicle", "#22c3d6"),
    (r"sign", "#1414c8"),
    (r"fence", "#e88bb8"),
    (r"ground|terrain|soil|bare earth|floor", "#c49a62"),
    (r"other|unclassified|unassigned|never classified|unlabell?ed|clutter", "#8c8c8c"),
)
_IGNORED_COLOUR = (0.9, 0.9, 0.9)
_SWATCH_INCHES, _LETTER_INCHES = 0.55, 0.07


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


def class_colours(names: Sequence[str]) -> np.ndarray:
    """(classes + 1, 3) distinct colours. The last, which IGNORED indexes, is a light grey."""
    matplotlib = require("matplotlib", "plot")
    colours = np.full((len(names) + 1, 3), np.nan)
    colours[IGNORED] = _IGNORED_COLOUR
    taken = set()
    plain = [re.sub(r"[\W_]+", " ", name.lower()) for name in names]
    # Of two classes with one colour, the plainer name gets it: "terrain" before "other ground".
    for index, words in sorted(enumerate(plain), key=lambda item: len(item[1].split())):
        usual = next((code for key, code in _USUAL if re.search(rf"\b({key})s?\b", words)), None)
        if usual and usual not in taken:
            taken.add(usual)
            colours[index] = matplotlib.colors.to_rgb(usual)
    spare = np.array(matplotlib.colormaps["tab10" if len(names) <= 6 else "tab20"].colors)
    if len(names) > 12:
        turbo = matplotlib.colormaps["turbo"](np.linspace(0, 1, min(2 * len(names), 256)))
        spare = np.vstack([spare, turbo[:, :3]])
    # Each other class gets the spare colour that is least like any in use.
    distance = np.nanmin(np.linalg.norm(spare[:, None] - colours, axis=2), axis=1)
    for index in np.flatnonzero(np.isnan(colours[:, 0])).tolist():
        colours[index] = spare[distance.argmax()]
        distance = np.minimum(distance, np.linalg.norm(spare - colours[index], axis=1))
    return colours


def add_legend(figure: Any, names: Sequence[str], shown: Iterable[int]) -> None:
    """Puts a legend of the class indices `shown` under the panels, to be read row by row."""
    patches, colours = require("matplotlib.patches", "plot"), class_colours(names)
    indices = sorted(shown, key=lambda index: (index == IGNORED, index))
    labels = {i: "(ignored)" if i == IGNORED else shortened(names[i]) for i in indices}
    box = drawn_box(figure)
    entry = _SWATCH_INCHES + _LETTER_INCHES * max(map(len, labels.values()))
    rows = math.ceil(len(indices) / max(int(box.width * figure.get_figwidth() / entry), 1))
    columns = math.ceil(len(indices) / rows)
    # Matplotlib fills a legend column by column.
    indices = [index for column in range(columns) for index in indices[column::columns]]
    figure.legend(
        [patches.Patch(color=colours[i]) for i in indices],
        [labels[i] for i in indices],
        loc="upper center",
        bbox_to_anchor=((box.x0 + box.x1) / 2, box.y0),
        ncols=columns,
        frameon=False,
    )
