"""The descriptors with which a LAS file declares fields of its own, called extra bytes."""

import dataclasses
import struct

import numpy as np

from ocnn.io._errors import damaged

DESCRIPTOR_BYTES = 192
HAS_NO_DATA = 0b001
HAS_RANGE = 0b110
_HAS_SCALE = 0b01000
_HAS_OFFSET = 0b10000

_TYPE, _OPTIONS = 2, 3
_NAME = slice(4, 36)
_NO_DATA = slice(40, 64)
_SCALES, _OFFSETS = 112, 136
# The data types 1 to 10 are single numbers, 11 to 20 pairs and 21 to 30 triples. 0 is plain bytes.
_NUMBERS = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"]


@dataclasses.dataclass(frozen=True)
class Descriptor:
    """The bytes that describe one field."""

    data: bytes

    @classmethod
    def of(cls, name: str, dtype: np.dtype) -> "Descriptor":
        """Describes a single number, or an array of bytes without a type."""
        kind = 0 if dtype.shape else 1 + _NUMBERS.index(dtype.str[1:])
        data = struct.pack("<2xBB32s", kind, 0 if kind else dtype.itemsize, name.encode())
        return cls(data.ljust(DESCRIPTOR_BYTES, b"\0"))

    @property
    def name(self) -> str:
        return self.data[_NAME].partition(b"\0")[0].decode(errors="replace")

    @property
    def dtype(self) -> np.dtype:
        """The stored type, with a shape if a point has several values."""
        kind = self.data[_TYPE]
        if kind > 3 * len(_NUMBERS):
            raise damaged(f"its field {self.name!r} has the unknown data type {kind}")
        base, count = "u1", self.data[_OPTIONS]
        if kind:
            base, count = _NUMBERS[(kind - 1) % 10], 1 + (kind - 1) // 10
        return np.dtype((f"<{base}", () if count == 1 else (count,)))

    @property
    def grid(self) -> tuple[tuple[float, ...], tuple[float, ...]] | tuple[None, None]:
        """A scale and an offset for each value, if the field declares either."""
        if not self._options & (_HAS_SCALE | _HAS_OFFSET):
            return None, None
        count = self.dtype.itemsize // self.dtype.base.itemsize
        scales = struct.unpack_from(f"<{count}d", self.data, _SCALES)
        offsets = struct.unpack_from(f"<{count}d", self.data, _OFFSETS)
        return (
            scales if self._options & _HAS_SCALE else (1.0,) * count,
            offsets if self._options & _HAS_OFFSET else (0.0,) * count,
        )

    def no_data(self, element: int) -> np.generic | None:
        """The stored value that stands for no measurement, if the field declares one."""
        if not self._options & HAS_NO_DATA:
            return None
        dtype = self.dtype.base
        value = np.frombuffer(self.data[_NO_DATA], f"<{dtype.kind}8")[element]
        with np.errstate(over="ignore"):
            return value.astype(dtype) if dtype.kind == "f" else value

    def without(self, options: int) -> "Descriptor":
        """A copy that no longer declares a no-data value or a range."""
        data = bytearray(self.data)
        data[_OPTIONS] ^= self._options & options
        return Descriptor(bytes(data))

    @property
    def _options(self) -> int:
        # For bytes without a type, the place of the options holds their number.
        return self.data[_OPTIONS] if self.data[_TYPE] else 0


def describe(records: list[bytes], size: int) -> list[Descriptor]:
    """Descriptors for all `size` extra bytes of a point, from the data of the file's `records`."""
    if not size:  # Programs that drop the extra bytes often leave their record behind.
        return []
    found: list[Descriptor] = []
    for data in records:
        # A further record may repeat the fields of an earlier one, continue them, or both.
        known = {(item.name, item.dtype, item.grid) for item in found}
        found += [item for item in _split(data) if (item.name, item.dtype, item.grid) not in known]
    described = sum(item.dtype.itemsize for item in found)
    if described > size:
        raise damaged(
            f"its points have {size} extra bytes, but {described} are described, "
            f"in {len(records)} record(s)"
        )
    return found + _for_undescribed(size - described, {item.name for item in found})


def join_descriptors(descriptors: list[Descriptor]) -> bytes:
    return b"".join(descriptor.data for descriptor in descriptors)


def _split(data: bytes) -> list[Descriptor]:
    starts = range(0, len(data) - DESCRIPTOR_BYTES + 1, DESCRIPTOR_BYTES)
    return [Descriptor(data[start : start + DESCRIPTOR_BYTES]) for start in starts]


def _for_undescribed(size: int, taken: set[str]) -> list[Descriptor]:
    """Descriptors that give `size` bytes the names ExtraBytes_0, ExtraBytes_1 and so on."""
    if not size:
        return []
    name = "MoreExtraBytes" if "ExtraBytes" in taken else "ExtraBytes"
    # laspy takes the number of bytes for options, and fails if they seem to declare a scale or an
    # offset. So the block has a size that it accepts, and the other bytes follow one by one.
    block = max(n for n in range(min(size, 255) + 1) if not n & (_HAS_SCALE | _HAS_OFFSET))
    singles = [Descriptor.of(f"{name}_{i}", np.dtype("u1")) for i in range(block, size)]
    return [Descriptor.of(name, np.dtype(("u1", (block,)))), *singles]
