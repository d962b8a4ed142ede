"""A program that decompresses or compresses the points of a LAZ file, on all cores.

lazrs holds Python's lock while it works, so in a thread it would stop every other, the GPU's too.
This file is run by its path and imports nothing of ocnn, so it starts within milliseconds.

    laz_filter.py FOLDER_OF_LAZRS decode|encode LASZIP_RECORD_IN_HEX POINTS LAYERS

The LAZ file is the standard input or output, at the start of its points, and the other of the two
carries the raw points. A failure ends with a line of JSON on the standard error.
"""

import io
import json
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# The usual chunk has 50,000 points, and each core takes one.
_STEP_POINTS = 50_000 * min(max(os.cpu_count() or 1, 16), 32)
# The thread that feeds the GPU must never wait for a core.
_COURTESY = 5


class _File(io.FileIO):
    """Remembers a failed write, which lazrs turns into an error of its own."""

    errno: int | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            _File.errno = error.errno
            raise


def _decode(lazrs: Any, record: bytes, layers: int, steps: list[int], done: list[int]) -> None:
    decoder = lazrs.ParLasZipDecompressor(
        io.FileIO(0), record, lazrs.DecompressionSelection(layers)
    )
    size = lazrs.LazVlr(record).item_size()
    buffers = [memoryview(bytearray(steps[0] * size)) for _ in range(2)]
    sending: Future[int] | None = None
    # One buffer is sent while the other is filled.
    with io.BufferedWriter(io.FileIO(1, "w")) as pipe, ThreadPoolExecutor(1) as sender:
        for number, points in enumerate(steps):
            rows = buffers[number % 2][: points * size]
            decoder.decompress_many(rows)
            if sending:
                sending.result()
            sending = sender.submit(pipe.write, rows)
            done.append(points)


def _encode(lazrs: Any, record: bytes, steps: list[int]) -> None:
    description = lazrs.LazVlr(record)
    buffer = memoryview(bytearray(steps[0] * description.item_size()))
    with io.BufferedReader(io.FileIO(0)) as pipe, io.BufferedWriter(_File(1, "w")) as file:
        encoder = lazrs.ParLasZipCompressor(file, description)
        while count := pipe.readinto(buffer):
            encoder.compress_many(buffer[:count])
        encoder.done()


def _main(folder: str, action: str, record: str, points: str, layers: str) -> None:
    sys.path.append(folder)
    import lazrs

    if hasattr(os, "nice"):
        os.nice(_COURTESY)
    count, done = int(points), list[int]()
    steps = [min(_STEP_POINTS, count - start) for start in range(0, count, _STEP_POINTS)]
    try:
        if action == "decode":
            _decode(lazrs, bytes.fromhex(record), int(layers), steps, done)
        else:
            _encode(lazrs, bytes.fromhex(record), steps)
    except BaseException as error:  # A panic in lazrs is not an Exception.
        span = [sum(done), min(sum(done) + _STEP_POINTS, count)]
        cause = f"{type(error).__name__}: {error}"
        sys.exit("\n" + json.dumps({"cause": cause, "errno": _File.errno, "span": span}))


if __name__ == "__main__":
    _main(*sys.argv[1:])
