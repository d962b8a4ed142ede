"""The command line."""

import argparse
import importlib.util
import re
import signal
import sys
from pathlib import Path

from benchmarks import results, schedule, tables
from benchmarks.cases import LIBRARIES, OCNN_2, OURS, PACKAGES, SUITES, select
from benchmarks.task import Task, group_of


def main(argv: list[str] | None = None) -> int:
    """Returns 1 if any case failed."""
    parser = _parser()
    args = parser.parse_args(argv)
    journal, peers = args.out / "journal.jsonl", dict(args.peer)
    try:
        tasks = [] if args.report else _tasks(args, peers, journal)
        args.out.mkdir(parents=True, exist_ok=True)
        if tasks:
            journal.write_text("")
            schedule.run(tasks, peers, args.out, args.timeout)
        found = results.load(args.report or [journal])
    except (OSError, ValueError, re.error) as error:
        parser.error(str(error))
    _report(found, args.out)
    return int(any(found.get(case, lib, "failure") for case in found.figures for lib in LIBRARIES))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Times ocnn and its peers."
    )
    add = parser.add_argument
    add("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    add(
        "--scans", type=Path, metavar="DIR", help="indoor_*.npz and lidar_*.npz (default: generate)"
    )
    add("--tiles", type=Path, metavar="DIR", help="train/ and val/ for the start and survey suites")
    add("--only", metavar="REGEX", default="", help="keep the cases whose labels it is found in")
    add("--libraries", nargs="+", choices=LIBRARIES, help="default: all that are found")
    add(
        "--peer",
        type=_peer,
        action="append",
        default=[],
        metavar="NAME=DIR",
        help="a peer's folder",
    )
    add("--out", type=Path, default=Path("runs/benchmarks"), metavar="DIR", help="%(default)s")
    add("--timeout", type=float, default=600, help="seconds for each phase of each process")
    add("--quick", action="store_true", help="a smoke test: one case of each kind, on tiny scenes")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is for trying things out")
    add("--report", type=Path, nargs="+", metavar="FILE", help="run nothing; merge saved results")
    return parser


def _peer(text: str) -> tuple[str, Path]:
    name, _, folder = text.partition("=")
    if name not in LIBRARIES[1:]:
        raise argparse.ArgumentTypeError(f"NAME must be one of {', '.join(LIBRARIES[1:])}")
    if not (Path(folder) / PACKAGES[name]).is_dir():
        raise argparse.ArgumentTypeError(f"{folder!r} holds no package {PACKAGES[name]}")
    return name, Path(folder)


def _tasks(args: argparse.Namespace, peers: dict[str, Path], journal: Path) -> list[Task]:
    if unknown := [suite for suite in args.suites if suite not in SUITES]:
        raise ValueError(f"unknown suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    if args.scans and not all(any(args.scans.glob(f"{p}_*.npz")) for p in ("indoor", "lidar")):
        raise ValueError(f"{args.scans} must hold indoor_*.npz and lidar_*.npz")
    available = [name for name in LIBRARIES if name in peers or _is_installed(name)]
    if missing := [name for name in args.libraries or [] if name not in available]:
        raise ValueError(f"{missing[0]} was not found; give --peer {missing[0]}=DIR")

    cases = select(args.suites or list(SUITES), args.quick)
    cases = [case for case in cases if re.search(args.only, f"{case.label} {case.precision}")]
    if args.device == "cpu":
        cases = [case for case in cases if case.kind != "plans"]  # Only the kernels have plans.
    if not args.tiles and any(case.is_job for case in cases):
        print("The jobs on files are left out. To time them, give --tiles with LiDAR HD tiles.")
        cases = [case for case in cases if not case.is_job]
    scans, tiles = (str(folder) if folder else None for folder in (args.scans, args.tiles))
    tasks = []
    for group in dict.fromkeys(group_of(case, name) for case in cases for name in LIBRARIES):
        device = "cpu" if group == "cpu" else args.device
        for library in dict.fromkeys(args.libraries or available):
            own = [c for c in cases if c.runs_on(library) and group_of(c, library) == group]
            if own:
                tasks.append(
                    Task(library, group, own, device, scans, args.quick, str(journal), tiles)
                )
    if not tasks:
        raise ValueError("these libraries have no case in these suites")
    return tasks


def _is_installed(library: str) -> bool:
    # An installed `ocnn` is taken to be ours.
    return library == OURS or (
        library != OCNN_2 and importlib.util.find_spec(PACKAGES[library]) is not None
    )


def _report(found: results.Results, out: Path) -> None:
    found.save(out / "results.json")
    text = tables.markdown(found)
    (out / "results.md").write_text(text, encoding="utf-8")
    print(text)
    picture = out / "results.png"
    picture.unlink(missing_ok=True)  # If none is drawn, an earlier run's must not pass for it.
    if importlib.util.find_spec("matplotlib") is None:
        print("The plot needs matplotlib: pip install -e '.[plot]'")
        return
    from benchmarks import plot

    plot.draw(found, picture)


if __name__ == "__main__":
    # Leaving by an exception stops the workers too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
