"""A record of each file that a job has finished, so that a killed job can go on.

A record is `<output>/.progress/<digest of its result's name>.json`, with "version", "made_from" and
the file's "outcome". Each is a file of its own, so processes and jobs can share the folder.
Version 2 knows an input by its content, and version 1 by its name, size and date.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ocnn._conventions import label_places
from ocnn._support import digest_of, replacing, writing
from ocnn.train._prediction.batch import Outcome

_VERSION = 2
_OPTIONS_OF_VERSION_1 = ("votes", "label_field", "confidence", "keep", "format")


def _content_of(source: Path) -> str:
    """A digest of all that is read for an input, which includes the labels beside it."""
    if source.is_dir():
        return _digest([(file.name, digest_of(file)) for file in _files(source) if file.is_file()])
    return _digest(
        [digest_of(source), *(digest_of(p) for p in label_places(source) if p.is_file())]
    )


class Record(NamedTuple):
    outcome: Outcome
    knows_content: bool


class Journal:
    """Vouches for a result only if the checkpoint, the `options` and the input are unchanged.

    The input includes the files that `lenders` gives for it.
    """

    def __init__(
        self,
        output: Path,
        checkpoint: Path,
        options: Mapping[str, Any],
        lenders: Callable[[Path], list[Path]],
    ) -> None:
        self._folder, self._lenders = output / ".progress", lenders
        self.content_of = functools.cache(_content_of)
        self._checkpoint, self._options = digest_of(checkpoint), dict(options)

    def find(self, name: Path, source: Path) -> Record | None:
        # A record that cannot be read only means that the file is labelled again.
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads(self._path(name).read_bytes())
            if record["version"] == 1:
                made_from = self._made_from_in_version_1(source)
            else:
                made_from = self.made_from(source)
            if record["version"] in (1, _VERSION) and record["made_from"] == made_from:
                return Record(Outcome(**record["outcome"]), record["version"] == _VERSION)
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

    def made_from(self, source: Path) -> str:
        contents = map(self.content_of, [source, *self._lenders(source)])
        return _digest([self._checkpoint, self._options, *contents])

    def _made_from_in_version_1(self, source: Path) -> str | None:
        others = dict(self._options)
        job = [self._checkpoint, *map(others.pop, _OPTIONS_OF_VERSION_1)]
        states = [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in _files(source)]
        return None if any(others.values()) or self._lenders(source) else _digest([job, states])

    def _path(self, name: Path) -> Path:
        return self._folder / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.json"


def _files(source: Path) -> list[Path]:
    return sorted(source.iterdir()) if source.is_dir() else [source]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
