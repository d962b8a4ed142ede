"""Labelling point files, and going on where a killed job has stopped."""

import os
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ocnn._support import writing
from ocnn.train._prediction.batch import Outcome, Progress, Work, merged, work_through
from ocnn.train._prediction.copies import Copier
from ocnn.train._prediction.jobs import (
    Classifying,
    Job,
    Places,
    Segmenting,
    as_paths,
    find_sources,
    writable_suffix,
)
from ocnn.train._prediction.journal import Journal
from ocnn.train._prediction.labeller import Keep, Labeller
from ocnn.train._prediction.team import Team, joined
from ocnn.train._reports import confusion_matrix, summary_scores
from ocnn.train._survey import Neighbours
from ocnn.train._tasks import NetworkType, TaskType, find_checkpoint


@dataclass
class Report:
    """What `predict` did."""

    written: dict[Path, Path] = field(default_factory=dict)
    """For each input that succeeded, the file that holds its result."""
    failed: dict[Path, str] = field(default_factory=dict)
    """For each other input, the reason."""
    scores: dict[str, float] = field(default_factory=dict)
    """Over all points that had a label of one of the classes; empty if none had."""
    skipped: tuple[Path, ...] = ()
    """The inputs in `written` that an earlier job had finished."""
    kept: dict[int, int] = field(default_factory=dict)
    """For each label, the points that have kept it and not got one from the network."""
    unlabelled: int = 0
    """The rows that got no label from the network, and had none to keep."""


def predict(
    checkpoint: str | os.PathLike[str],
    files: Places,
    output: str | os.PathLike[str],
    *,
    votes: int = 1,
    device: str | torch.device = "auto",
    max_points: int | None = None,
    label_field: str | None = None,
    preview: bool = True,
    cuda_graphs: bool | None = None,
    confidence: bool = False,
    probabilities: bool = False,
    format: str | None = None,
    keep: Keep = (),
    only_from: Keep = (),
    only_to: Keep = (),
    resume: bool = False,
    distributed: bool = False,
    relabel_all: bool = False,
    allow_unlike: bool = False,
    file_unit: str = "",
    model_unit: str | None = None,
    overwrite: bool = False,
    task_type: TaskType = None,
    network: NetworkType = None,
    neighbours: bool = True,
    deterministic: bool | None = None,
) -> Report:
    """Labels point files with a trained model, and writes the results to a folder.

    Segmentation writes a labelled copy and a picture of each file. Classification writes one
    table, `predictions.csv`. A point's label does not depend on how a survey was cut into files,
    and LAS, LAZ, E57 and binary PLY files may be larger than memory.

    A file that fails does not stop the others. One fails if its fields or its point spacing are
    unlike those of training, or if its copy would replace a file that is not an earlier result. In
    LAS, noise and the classes that the model lacks stay as they are.

    An E57 file that is only found in a folder of other formats is taken for a raw scan. If it
    cannot be read as the model's input, it gets a warning and does not count as failed.

    Args:
        checkpoint: A checkpoint, or a run's folder for its `best.ckpt` or else its `last.ckpt`.
        files: Point files, and folders that stand for the point files in and below them.
        output: The folder for the results. Inputs are never overwritten.
        votes: The number of differently augmented views that are averaged.
        device: "auto" for the GPU if there is one, or "cpu", "cuda" or "cuda:N".
        max_points: Replaces the config's `tiles.max_points`, which bounds the GPU's memory.
        label_field: The field of the copies that takes the labels; by default that of training.
        preview: Whether to draw the pictures.
        cuda_graphs: Replaces the config's `train.cuda_graphs`.
        confidence: Whether the copies get a float field "confidence", with the probability of
            each point's class. It is NaN for points that did not get the network's label.
        probabilities: Whether the copies get a float field "probability_<class>" for each class,
            which is NaN for points that the network did not see. A classifier's table gets columns.
        format: The format of the copies, such as "laz" or "ply"; by default that of each input.
        keep: Labels, or names of the model's classes. Points that have one are not given to the
            network, are not scored, and keep it.
        only_from: Labels, or names of the model's classes. Only points that have one may change.
            The others keep their label, but are still given to the network and scored.
        only_to: The model's classes, by label or by name. A point changes only if the network
            gives it one of them. With this or `only_from`, a file without labels fails.
        resume: Whether to skip the files that a job with the same checkpoint and options has
            finished. That job must have been killed, or have had `resume` too.
        distributed: Whether the processes of `torchrun` share the files. Each must then make the
            same call, and gets the same report.
        relabel_all: Whether LAS noise is given to the network, and every class is replaced.
        allow_unlike: Whether to label files that are unlike those of training all the same.
        file_unit: The unit of the files, such as "foot", in place of what they declare. In
            "metre,foot", the second is that of z.
        model_unit: The unit of the training files, for a checkpoint that does not record it.
        overwrite: Whether to replace files that ocnn did not write, or that were changed since.
        task_type: As for `load_task`.
        network: As for `load_task`.
        neighbours: Whether files that adjoin are labelled with each other's points around them.
        deterministic: Replaces the config's `train.deterministic`. Results on a GPU then repeat
            bit for bit, and the network runs without graphs.

    Returns:
        A report. `written` gives the result of each input that succeeded, and `failed` the reason
        for each other. `scores` compares the predictions with the labels that the files came with,
        and is empty if they had none. `skipped` lists the inputs that `resume` did not repeat.
        `kept` and `unlabelled` count the points that did not get a label from the network.

    Example:
        ```python
        report = predict("runs/site", ["north.pcd", "more_scans"], "labelled", format="laz")
        print(report.failed, report.scores)
        ```
    """
    folder, suffix = Path(output), None if format is None else writable_suffix(format)
    with joined(distributed) as team:
        names, failed, optional = find_sources(as_paths(files), folder)
        team.check_same(list(names))
        checkpoint = find_checkpoint(checkpoint)
        labeller = Labeller(
            checkpoint,
            team,
            votes=votes,
            device=device,
            max_points=max_points,
            keep=keep,
            relabel_all=relabel_all,
            allow_unlike=allow_unlike,
            file_unit=file_unit,
            model_unit=model_unit,
            task_type=task_type,
            network=network,
            probabilities=probabilities,
            only_from=only_from,
            only_to=only_to,
        )
        labeller.check_unused_by_classifier(format=suffix)
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        options: dict[str, Any] = {
            "votes": votes,
            "label_field": label_field,
            "confidence": confidence,
            "keep": labeller.keep,
            "format": suffix,
            "relabel_all": relabel_all,
            "allow_unlike": allow_unlike,
            "file_unit": labeller.config.data.file_unit,
            "model_unit": model_unit,
        }
        # These count only if they are set, so that the records of jobs that lacked them still hold.
        later = {
            "probabilities": probabilities,
            "only_from": labeller.only_from,
            "only_to": labeller.only_to,
        }
        options |= {name: value for name, value in later.items() if value}
        job: Job
        if labeller.is_classifier:
            job = Classifying(labeller, folder, names)
        else:
            copier = Copier(labeller, label_field, confidence, preview, suffix is not None)
            job = Segmenting(copier, folder, names, suffix, overwrite)
        sources = [source for source in names if source not in job.refused]
        # A raw scan among the files that were made from it would only keep those from lending.
        places = labeller.find_neighbours([s for s in sources if s not in optional], neighbours)
        journal = Journal(folder, checkpoint, options, places.lenders)
        earlier = team.gather(
            _finished(job, journal, sources) if resume and team.rank == 0 else {}
        )[0]
        with labeller.running(cuda_graphs, deterministic):
            outcomes = _run(job, journal, sources, earlier, places, team)
        # Without `resume`, a job that has come to its end needs no progress records.
        if not resume and team.rank == 0:
            journal.close(map(job.record_name, sources))
        # No process returns before the folder is complete.
        team.gather(None)

    errors = job.refused | {s: found.error for s, found in outcomes.items() if found.error}
    refused = {source for source, found in outcomes.items() if found.is_refused}
    for source in sorted((optional & errors.keys()) - refused):
        del names[source]
        if team.rank == 0:
            warnings.warn(
                f"Skipped an E57 file among other formats. {errors[source]}", stacklevel=2
            )
    counts = confusion_matrix((found.pairs for found in outcomes.values()), len(labeller.names))
    kept = sum((Counter(dict(found.kept)) for found in outcomes.values()), Counter[int]())
    return Report(
        written={source: job.result(source) for source in names if source not in errors},
        failed=failed | {source: errors[source] for source in names if source in errors},
        scores=summary_scores(counts, labeller.names),
        skipped=tuple(earlier),
        kept=dict(sorted(kept.items())),
        unlabelled=sum(found.unlabelled for found in outcomes.values()),
    )


def _finished(job: Job, journal: Journal, sources: list[Path]) -> dict[Path, Outcome]:
    """The outcome of each input that need not be labelled again."""
    records = {source: journal.find(job.record_name(source), source) for source in sources}
    return {s: r.outcome for s, r in records.items() if r and job.is_complete(s, r)}


def _run(
    job: Job,
    journal: Journal,
    sources: list[Path],
    earlier: dict[Path, Outcome],
    neighbours: Neighbours,
    team: Team,
) -> dict[Path, Outcome]:
    """Labels the `sources` that are not among the `earlier`, and returns the outcomes of all."""
    own = team.share(neighbours.runs([s for s in sources if s not in earlier], team.size))
    progress = Progress(own, team)
    read = job.starter(own, neighbours, progress)

    def read_and_record(source: Path) -> Work:
        name, work = job.record_name(source), read(source, partial(journal.content_of, source))

        def finish(steps: Iterator[Any]) -> Outcome:
            # If this job is killed, an old record must not vouch for its result.
            journal.forget(name)
            made_from = journal.made_from(source)
            outcome = work.finish(steps)
            journal.add(name, made_from, outcome)
            return outcome

        return Work(work.steps, finish)

    outcomes: dict[Path, Outcome] = {}
    try:
        outcomes.update(work_through(own, read_and_record, progress, job.labeller.warm_up))
        outcomes = merged(outcomes, team)
    finally:
        # After Ctrl-C too, the rows of the finished files are worth having.
        outcomes |= earlier
        if team.rank == 0:
            job.finish({source: outcomes[source] for source in sources if source in outcomes})
    return outcomes
