"""Words for the terminal."""

import difflib
import sys
from collections.abc import Iterable


def printable(text: object) -> str:
    """Escapes what the terminal cannot show, so that a name can neither drive it nor fail."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))
    return encodable(shown, getattr(sys.stdout, "encoding", None) or "utf-8")


def encodable(text: str, encoding: str) -> str:
    """`text` with backslash escapes for the characters that `encoding` lacks."""
    return text.encode(encoding, "backslashreplace").decode(encoding)


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to `word`, or else all of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(word).lower(), choices, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(map(repr, choices))}."
