"""Words for the terminal."""

import difflib
from collections.abc import Iterable


def printable(text: object) -> str:
    """Escapes control characters, so that a class or file name cannot drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to `word`, or else all of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(word).lower(), choices, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(map(repr, choices))}."
