"""The command line. The docstring of the package says how to use it."""

import argparse
import contextlib
import json
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch

import ocnn
from tools import pin_release
from tools.pin_release import interface, objects, runs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=pin_release.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="a new folder for the pins")
    folder = parser.parse_args().folder.resolve()
    if folder.exists():
        parser.error(f"{folder} exists, and the pins of a release are never replaced")
    folder.mkdir(parents=True)
    torch.set_num_threads(1)
    _write_json(interface.describe(), folder / "interface.json")
    _archive(objects.write, folder / "objects.zip")
    _archive(runs.write, folder / "runs.zip")
    _write_json(_results_of(folder / "runs.zip"), folder / "results.json")
    print(f"Pinned ocnn {ocnn.__version__}, imported from {ocnn.__file__}, in {folder}")


def _write_json(value: object, path: Path) -> None:
    path.write_text(f"{to_json(value)}\n", encoding="utf-8")


def to_json(value: object, depth: int = 0) -> str:
    """JSON with one line for each entry of each section, so that it can be read and searched."""
    if depth == 2 or not isinstance(value, dict):
        return json.dumps(value)
    lines = (f"{' ' * depth} {json.dumps(k)}: {to_json(v, depth + 1)}" for k, v in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{' ' * depth}}}"


def _archive(write: Callable[[], None], path: Path) -> None:
    """Calls `write` in an empty working directory, and compresses the files that it leaves."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        torch.manual_seed(0)
        write()
        with zipfile.ZipFile(path, "w") as archive:
            for file in sorted(filter(Path.is_file, Path().rglob("*"))):
                # A new ZipInfo records no modification time.
                entry = zipfile.ZipInfo(file.as_posix())
                archive.writestr(entry, file.read_bytes(), zipfile.ZIP_LZMA)


def _results_of(path: Path) -> dict[str, object]:
    """What the commands write for other programs to read, from the runs in this archive."""
    results: dict[str, object] = {}
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(path) as archive:
        archive.extractall(scratch)
        for name in ("segmentation", "classification"):
            with contextlib.chdir(Path(scratch, name)):
                results[f"{name} report"] = runs.evaluation_report()
        # An export is slow, and a classifier's file has no entry that this one lacks.
        with contextlib.chdir(Path(scratch, "segmentation")):
            results["segmentation onnx"] = runs.onnx_description()
    return results


if __name__ == "__main__":
    main()
