"""A record of each file that a job has finished, so that a killed job can go on.

A record is `<output>/.progress/<digest of its result's name>.json`, with "version", "made_from" and
the file's "outcome". Each is a file of its own, so processes and jobs can share the folder.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from ocnn._support import replacing, writing
from ocnn.train._prediction.outcome import Outcome

_VERSION = 1


class Journal:
    """Vouches for a result only if the checkpoint, the `options` and the input are unchanged."""

    def __init__(self, output: Path, checkpoint: Path, options: Sequence[object]) -> None:
        self._folder = output / ".progress"
        with checkpoint.open("rb") as file:
            self._job = [hashlib.file_digest(file, "sha256").hexdigest(), *options]

    def made_from(self, source: Path) -> str:
        """A digest of all that the result depends on. An input is known by its size and date."""
        files = sorted(source.iterdir()) if source.is_dir() else [source]
        states = [
            (file.name, (status := file.stat()).st_size, status.st_mtime_ns) for file in files
        ]
        return hashlib.sha256(json.dumps([self._job, states]).encode()).hexdigest()

    def find(self, name: Path, source: Path) -> Outcome | None:
        # A record that cannot be read only means that the file is labelled again.
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(self._path(name).read_bytes())
            if (record["version"], record["made_from"]) == (_VERSION, self.made_from(source)):
                return Outcome(**record["outcome"])
        return None

    def add(self, name: Path, made_from: str, outcome: Outcome) -> None:
        record = {
            "version": _VERSION,
            "made_from": made_from,
            "outcome": dataclasses.asdict(outcome),
        }
        try:
            with replacing(self._path(name)) as stream:
                stream.write(json.dumps(record).encode())
        except OSError as error:
            # The result itself is whole. Python shows a warning of the same words only once.
            cause = os.strerror(error.errno) if error.errno else error
            warnings.warn(
                f"{self._folder} cannot be written: {cause}. If this job is killed, --resume will "
                "repeat its files.",
                stacklevel=1,
            )

    def forget(self, name: Path) -> None:
        with writing(self._folder):
            self._path(name).unlink(missing_ok=True)

    def close(self, names: Iterable[Path]) -> None:
        """Removes the records of `names`, and the folder unless another job has some there."""
        for name in names:
            self.forget(name)
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def _path(self, name: Path) -> Path:
        return self._folder / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.json"
