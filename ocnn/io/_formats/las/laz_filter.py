"""A program that decompresses, compresses or reclassifies the points of a LAZ file, on all cores.

lazrs holds Python's lock while it works, so in a thread it would stop every other, the GPU's too.
This file is run by its path and imports nothing of ocnn, so it starts within milliseconds.

    laz_filter.py FOLDER_OF_LAZRS decode|encode|reclassify LASZIP_RECORD_IN_HEX ARGUMENTS_IN_JSON

The LAZ file is the standard input or output, at the start of its points, and the other of the two
is a pipe. A failure ends with a line of JSON on the standard error.
"""

import io
import json
import os
import struct
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

CHUNK_POINTS = 50_000
"""The usual number, and that of the files that lazrs writes."""

# Each core takes a chunk.
_STEP_POINTS = CHUNK_POINTS * min(max(os.cpu_count() or 1, 16), 32)
# The thread that feeds the GPU must never wait for a core.
_COURTESY = 5
# In the point formats from 6 on: the smallest, its layers, and where the class lies among them.
_PLAIN_FORMAT, _PLAIN_BYTES, _PLAIN_LAYERS, _CLASS_LAYER = 6, 30, 9, 2
_RETURNS_BYTE, _CHANNEL_BYTE, _CLASS_BYTE = 14, 15, 16

_failure: dict[str, Any] = {"errno": None, "span": []}


class _Output(io.FileIO):
    """Remembers a failed write, which lazrs turns into an error of its own."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            _failure["errno"] = error.errno
            raise


def _decoded(lazrs: Any, file: Any, record: bytes, count: int, layers: int) -> Iterator[bytearray]:
    """The raw points, in two buffers that take turns. Only the `layers` are decoded."""
    decoder = lazrs.ParLasZipDecompressor(file, record, lazrs.DecompressionSelection(layers))
    size, spare, rows = lazrs.LazVlr(record).item_size(), bytearray(), bytearray()
    for start in range(0, count, _STEP_POINTS):
        end = min(start + _STEP_POINTS, count)
        rows, spare = spare, rows
        if len(rows) != (end - start) * size:
            rows = bytearray((end - start) * size)
        _failure["span"] = [start, end]
        decoder.decompress_many(rows)
        _failure["span"] = []
        yield rows


def _decode(lazrs: Any, record: bytes, source: Any, output: Any, count: int, layers: int) -> None:
    sending: Future[int] | None = None
    with ThreadPoolExecutor(1) as sender:
        for rows in _decoded(lazrs, source, record, count, layers):
            if sending:
                sending.result()
            sending = sender.submit(output.write, rows)


def _encode(lazrs: Any, record: bytes, source: Any, output: Any) -> None:
    description = lazrs.LazVlr(record)
    buffer = memoryview(bytearray(_STEP_POINTS * description.item_size()))
    encoder = lazrs.ParLasZipCompressor(output, description)
    while count := source.readinto(buffer):
        encoder.compress_many(buffer[:count])
    encoder.done()


def _reclassify(
    lazrs: Any,
    record: bytes,
    source: Any,
    output: Any,
    *,
    path: str,
    start: int,
    count: int,
    layers: int,
    layer_count: int,
    old_record: str,
) -> None:
    """Copies the chunks of `path`, with a layer of the classes in `source`, a byte for each point.

    That layer depends only on the classes, the returns and the channel. So it is taken from points
    that have nothing else, and compress in two fifths of the time.
    """
    description = lazrs.LazVlr(record)
    size, table, first = description.item_size(), [], output.tell()
    plain = lazrs.LazVlr.new_for_compression(_PLAIN_FORMAT, 0)
    output.write(bytes(8))
    with io.FileIO(path) as decoded, io.BufferedReader(io.FileIO(path)) as copied:
        decoded.seek(start)
        copied.seek(start + 8)
        for rows in _decoded(lazrs, decoded, bytes.fromhex(old_record), count, layers):
            points = len(rows) // size
            blank = bytearray(points * _PLAIN_BYTES)
            for byte in (_RETURNS_BYTE, _CHANNEL_BYTE):
                blank[byte::_PLAIN_BYTES] = rows[byte::size]
            blank[_CLASS_BYTE::_PLAIN_BYTES] = source.read(points)
            made = io.BytesIO(lazrs.compress_points(plain, blank, True)[8:])
            for _ in range(0, points, CHUNK_POINTS):
                head, parts = _chunk(copied, size, layer_count)
                new_head, new_parts = _chunk(made, _PLAIN_BYTES, _PLAIN_LAYERS)
                head[_CLASS_BYTE] = new_head[_CLASS_BYTE]
                parts[_CLASS_LAYER] = new_parts[_CLASS_LAYER]
                sizes = struct.pack(f"<{layer_count}I", *map(len, parts))
                table.append((CHUNK_POINTS, output.write(b"".join([head, sizes, *parts]))))
    end = output.tell()
    output.seek(first)
    output.write(struct.pack("<q", end))
    output.seek(end)
    lazrs.write_chunk_table(output, table, description)


def _chunk(file: Any, point_size: int, layer_count: int) -> tuple[bytearray, list[bytes]]:
    """The next chunk: its raw first point with the number of all, and its layers."""
    head = bytearray(file.read(point_size + 4))
    sizes = struct.unpack(f"<{layer_count}I", file.read(4 * layer_count))
    return head, [file.read(size) for size in sizes]


def _main(folder: str, action: str, record: str, arguments: str) -> None:
    sys.path.append(folder)
    import lazrs

    if hasattr(os, "nice"):
        os.nice(_COURTESY)
    run: Any = {"decode": _decode, "encode": _encode, "reclassify": _reclassify}[action]
    try:
        with (
            io.BufferedReader(io.FileIO(0)) as source,
            io.BufferedWriter(_Output(1, "w")) as output,
        ):
            run(lazrs, bytes.fromhex(record), source, output, **json.loads(arguments))
    except BaseException as error:  # A panic in lazrs is not an Exception.
        sys.exit("\n" + json.dumps(_failure | {"cause": f"{type(error).__name__}: {error}"}))


if __name__ == "__main__":
    _main(*sys.argv[1:])
