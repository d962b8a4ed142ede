"""python projects/reconstruct.py TASK CHECKPOINT FILE... -o FOLDER"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from autoencoder import Autoencoding
from completion import Completion
from shape_task import check_fit

from ocnn._support import exit_on_error, printable, sparing_others
from ocnn.io import write_points
from ocnn.train import Clouds, load_task

TASKS = {"autoencoder": Autoencoding, "completion": Completion}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Write the surface that a model makes of a file.")
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or the folder of a run")
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("-o", "--output", required=True, type=Path, help="gets <name>.ply for each")
    parser.add_argument("--device", default="auto", help="auto (default), cpu or cuda")
    parser.add_argument("--overwrite", action="store_true", help="also replace other files")
    args = parser.parse_args(argv)
    results = {args.output / f"{path.stem}.ply": path for path in args.files}
    if len(results) < len(args.files):
        parser.error("two files have the same name, so one result would replace the other")
    if {path.resolve() for path in results} & {path.resolve() for path in args.files}:
        parser.error("a result would replace an input; choose another output folder")
    with exit_on_error(parser.prog):
        task = load_task(args.checkpoint, args.device, TASKS[args.task])
        failures = []
        for destination, source in results.items():
            try:
                cloud = Clouds([source], task.config)[0]
                check_fit(cloud, task.config, source)
                with sparing_others(args.overwrite):
                    write_points(destination, task.reconstruct(cloud))
            except (ValueError, OSError) as error:
                failures.append(str(error) if str(source) in str(error) else f"{source}: {error}")
    print(f"Wrote {len(results) - len(failures)} of {len(results)} files to {args.output}")
    if failures:
        sys.exit("\n".join(map(printable, failures)))


if __name__ == "__main__":
    main()
