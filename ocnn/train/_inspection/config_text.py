"""Settings with their reasons, as the text of a YAML file."""

import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import yaml

from ocnn._support import printable

_WIDTH = 100


class Setting(NamedTuple):
    """A key such as "data.root", its value, and a comment to put above it."""

    key: str
    value: Any
    reason: str = ""


def config_text(heading: str, settings: Sequence[Setting]) -> str:
    """The settings of one section must follow each other."""
    lines = list(_comment(heading, ""))
    for section, group in itertools.groupby(settings, lambda item: item.key.rpartition(".")[0]):
        lines += ["", f"{section}:"] if section else []
        indent = "  " if section else ""
        for key, value, reason in group:
            lines += _comment(reason, indent)
            lines += _entry(key.rpartition(".")[2], value, indent)
    return "\n".join(lines) + "\n"


def _comment(text: str, indent: str) -> list[str]:
    # A line break in a file's name would otherwise end the comment and start a key.
    return [f"{indent}# {line}" for line in textwrap.wrap(printable(text), _WIDTH - 4)]


def _entry(key: str, value: Any, indent: str) -> Iterator[str]:
    if isinstance(value, dict):
        yield f"{indent}{key}:"
        for name, item in value.items():
            yield f"{indent}  {_inline(name)}: {_inline(item)}"
    elif len(line := f"{indent}{key}: {_inline(value)}") > _WIDTH and isinstance(value, list):
        yield f"{indent}{key}:"
        yield from (f"{indent}  - {_inline(item)}" for item in value)
    else:
        yield line


def _inline(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    # Only double quotes keep a line break on one line. In a list, YAML also quotes "," and "]".
    style = '"' if isinstance(value, str) and not value.isprintable() else None
    text = yaml.safe_dump(
        [value], default_style=style, default_flow_style=True, allow_unicode=True, width=math.inf
    )
    return text.strip()[1:-1]
