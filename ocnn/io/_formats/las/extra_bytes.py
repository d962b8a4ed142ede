"""The descriptors with which a LAS file declares fields of its own, called extra bytes."""

import dataclasses

import numpy as np

from ocnn.io._core import encoding_of

DESCRIPTOR_BYTES = 192
HAS_NO_DATA = 0b001
HAS_RANGE = 0b110

_TYPE, _OPTIONS = 2, 3
_NAME = slice(4, 36)
_NO_DATA = slice(40, 64)
_DESCRIPTION = slice(160, 192)


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """The bytes that describe one field."""

    data: bytes

    @property
    def name(self) -> str:
        name = self.data[_NAME].partition(b"\0")[0]
        return name.decode(encoding_of(name))

    def no_data(self, dtype: np.dtype, element: int) -> np.generic | None:
        """The stored value that stands for no measurement, if the field declares one."""
        if not self._has_options or not self.data[_OPTIONS] & HAS_NO_DATA:
            return None
        value = np.frombuffer(self.data[_NO_DATA], f"<{dtype.kind}8")[element]
        with np.errstate(over="ignore"):
            return value.astype(dtype) if dtype.kind == "f" else value

    def without(self, options: int) -> "Descriptor":
        """A copy that no longer declares a no-data value or a range."""
        data = bytearray(self.data)
        if self._has_options:
            data[_OPTIONS] &= ~options
        return Descriptor(bytes(data))

    def renamed(self, name: str) -> "Descriptor":
        """A copy with an ASCII name, and without a description."""
        data = bytearray(self.data)
        data[_NAME], data[_DESCRIPTION] = name.encode().ljust(32, b"\0"), bytes(32)
        return Descriptor(bytes(data))

    @property
    def _has_options(self) -> bool:
        # For bytes without a type, the place of the options holds their number.
        return self.data[_TYPE] != 0


def split_descriptors(data: bytes) -> list[Descriptor]:
    starts = range(0, len(data) - DESCRIPTOR_BYTES + 1, DESCRIPTOR_BYTES)
    return [Descriptor(data[start : start + DESCRIPTOR_BYTES]) for start in starts]


def join_descriptors(descriptors: list[Descriptor]) -> bytes:
    return b"".join(descriptor.data for descriptor in descriptors)
