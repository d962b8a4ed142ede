"""The command line. The docstring of the package says how to use it."""

import argparse
import multiprocessing
import os
import sys
from pathlib import Path

from tools import compare_with_2x
from tools.compare_with_2x import peer, vision


def main() -> int:
    parser = argparse.ArgumentParser(
        description=compare_with_2x.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="the folder that holds 2.3.3's `ocnn` package")
    parser.add_argument(
        "filters", nargs="*", help="run only the cases with one of these in the name"
    )
    arguments = parser.parse_args()
    if not (arguments.folder / "ocnn" / "__init__.py").is_file():
        parser.error(f"there is no ocnn package in {arguments.folder}")

    # On a machine with a GPU, 2.3.3 sends even CPU tensors to its Triton kernels.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=peer.serve, args=(str(arguments.folder), theirs), daemon=True)
    process.start()
    theirs.close()
    if (version := ours.recv()) != "2.3.3":
        parser.error(f"{arguments.folder} holds ocnn {version}, not 2.3.3")

    sys.modules.update(vision.missing_modules())
    # Imported late, so that loading this file never brings our ocnn into the other process.
    from tools.compare_with_2x import report

    mismatches = report.compare_signatures(ours.recv())
    mismatches += report.compare_cases(ours, arguments.filters)
    ours.send(None)
    process.join()
    return 1 if mismatches else 0


if __name__ == "__main__":
    sys.exit(main())
