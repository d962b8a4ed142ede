"""Turning the bytes of a text file into characters."""

import codecs
import math

import charset_normalizer

# Latin-1 accepts any bytes, so the numbers in a file of some other code page can still be read.
_ASCII_COMPATIBLE = ["ascii", "utf_8", "cp1252", "latin_1"]
_WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]


def encoding_of(data: bytes) -> str:
    """The name of a codec that decodes all of `data`."""
    match = charset_normalizer.from_bytes(
        data,
        # A digit in UTF-16 or UTF-32 always has a zero byte.
        cp_isolation=_ASCII_COMPATIBLE + _WIDE * (b"\0" in data),
        # A table is mostly digits and punctuation, which the default limit rejects as noise.
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    assert match is not None
    return match.encoding


def ascii_compatible(data: bytes) -> bytes:
    """Text with one byte for each ASCII character, and without a byte-order mark.

    UTF-16 and UTF-32 become UTF-8. Other encodings keep their bytes, so a copy keeps its comments.
    """
    if (encoding := encoding_of(data)) in _WIDE:
        data = data.decode(encoding).encode()
    return data.removeprefix(codecs.BOM_UTF8)
