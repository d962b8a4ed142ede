"""python projects/prepare.py DATA_SET RAW_FOLDER OUTPUT_FOLDER"""

import argparse
import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from layouts import Job, modelnet40, scannet, shapenet, shapenet_part
from tqdm import tqdm

from ocnn._support import exit_on_error

LAYOUTS = {
    "modelnet40": modelnet40.jobs,
    "shapenet_part": shapenet_part.jobs,
    "scannet": scannet.jobs,
    "autoencoder": shapenet.autoencoder_jobs,
    "completion": shapenet.completion_jobs,
}


def attempt(job: Job) -> str | None:
    """Runs one job, and returns the reason if it fails: one bad file must not stop the rest."""
    try:
        job.convert(job.source, job.destination)
    except (ValueError, OSError) as error:
        return str(error)
    return None


def attempt_all(jobs: Sequence[Job], workers: int) -> Iterator[str | None]:
    if workers <= 1:
        yield from map(attempt, jobs)
        return
    with multiprocessing.Pool(workers, torch.set_num_threads, (1,)) as pool:
        yield from pool.imap_unordered(attempt, jobs)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description="Convert a data set from the layout it is published in to one that trains. "
        "Files that are already there are kept, so an interrupted run can be repeated."
    )
    parser.add_argument("data_set", choices=LAYOUTS)
    parser.add_argument("raw", type=Path, help="the unpacked download, which is only read")
    parser.add_argument("output", type=Path, help="the folder to give as data.root")
    parser.add_argument("--workers", type=int, default=1, help="processes (default: 1)")
    args = parser.parse_args(argv)
    with exit_on_error(parser.prog):
        if not args.raw.is_dir():
            raise FileNotFoundError(f"{args.raw} is not a folder. Name the unpacked download.")
        jobs = list(LAYOUTS[args.data_set](args.raw, args.output))
        pending = [job for job in jobs if not job.destination.exists()]
        results = attempt_all(pending, args.workers)
        # With None, tqdm shows its bar in a terminal and keeps it out of a log file.
        bar = tqdm(results, total=len(pending), unit=" files", disable=None)
        failures = sorted(reason for reason in bar if reason is not None)
    print(f"{len(jobs) - len(failures):,} of {len(jobs):,} files are ready in {args.output}")
    if failures:
        sys.exit("\n".join([*failures, f"{len(failures):,} failed. Mend them and run this again."]))


if __name__ == "__main__":
    main()
