"""Scoring a trained model on labelled files, class by class and file by file."""

import collections
import itertools
import os
import warnings
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from pathlib import Path

import torch

from ocnn._support import check_replaceable, sparing_others, writing
from ocnn.train._config import Config
from ocnn.train._data import (
    Area,
    FileReader,
    data_root,
    describe_unlisted,
    find_files,
    find_named,
    find_objects,
    identity,
    name_in_root,
)
from ocnn.train._prediction.batch import Outcome, Progress, Work, merged, work_through
from ocnn.train._prediction.jobs import Places, as_paths, find_sources
from ocnn.train._prediction.labeller import Keep, Labeller
from ocnn.train._prediction.scenes import Segmenter
from ocnn.train._prediction.team import joined
from ocnn.train._reports import Evaluation, report_files, save_error_map, save_evaluation, summarise
from ocnn.train._tasks import NetworkType, TaskType, find_checkpoint


def evaluate(
    checkpoint: str | os.PathLike[str],
    files: Places | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    votes: int = 1,
    device: str | torch.device = "auto",
    max_points: int | None = None,
    label_field: str | None = None,
    keep: Keep = (),
    maps: bool = True,
    cuda_graphs: bool | None = None,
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
) -> Evaluation:
    """Scores a trained model on labelled files, without writing copies of them.

    The predictions are those of `predict`. A file that fails or has no labels does not stop the
    others, and one that is given under several names counts once.

    Args:
        checkpoint: A checkpoint, or a run's folder for its `best.ckpt` or else its `last.ckpt`.
        files: Point files, and folders that stand for the point files in and below them. By
            default, the validation files of the run.
        output: A folder for `report.json`, `confusion.png` and each file's map in `errors/`.
        votes: The number of differently augmented views that are averaged.
        device: "auto" for the GPU if there is one, or "cpu", "cuda" or "cuda:N".
        max_points: Replaces the config's `tiles.max_points`, which bounds the GPU's memory.
        label_field: The field that holds the true labels; by default that of training.
        keep: Labels, or names of the model's classes, whose points are left out as in `predict`.
        maps: Whether to draw the error maps into `output`.
        cuda_graphs: Replaces the config's `train.cuda_graphs`.
        distributed: Whether the processes of `torchrun` share the files. Each must then make the
            same call, and gets the same result.
        relabel_all: As for `predict`.
        allow_unlike: As for `predict`.
        file_unit: As for `predict`. The validation files keep the `data.file_unit` of their run.
        model_unit: As for `predict`.
        overwrite: As for `predict`.
        task_type: As for `load_task`.
        network: As for `load_task`.
        neighbours: As for `predict`.
        deterministic: As for `predict`.

    Returns:
        The scores over all files, of each class and of each file. Printing it gives tables.

    Example:
        ```python
        evaluation = evaluate("runs/site", ["checked_scans"], "report")
        print(evaluation.scores["miou"], evaluation.classes["building"]["recall"])
        ```
    """
    folder = None if output is None else Path(output)
    with joined(distributed) as team:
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
            file_unit=file_unit or (None if files is None else ""),
            model_unit=model_unit,
            task_type=task_type,
            network=network,
        )
        labeller.check_unused_by_classifier(label_field=label_field)
        names, failed = _inputs(labeller, files, folder)
        team.check_same(list(names))
        if team.rank == 0 and files is not None:
            _warn_of_training_files(labeller, names)
        labeller.config.data.label_field = label_field or labeller.config.data.label_field
        pictures = {}
        if folder is not None:
            with writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
            pictures = _map_paths(folder, names) if maps else {}
            for path in () if overwrite else (*report_files(folder), *pictures.values()):
                check_replaceable(path)
        places = labeller.find_neighbours(list(names), neighbours)
        own = team.share(places.runs(list(names), team.size))
        progress = Progress(own, team)
        if labeller.is_classifier:
            read = partial(_score_object, labeller, progress)
        else:
            area = labeller.task.held_out_area if files is None else None
            segmenter = Segmenter(labeller, own, places, progress, partial(_score_within, area))
            read = partial(_score_scene, segmenter, names, pictures, overwrite)
        with labeller.running(cuda_graphs, deterministic):
            found = merged(dict(work_through(own, read, progress, labeller.warm_up)), team)

        outcomes = {source: found[source] for source in names}
        evaluation = summarise(
            labeller.names,
            {source: o.pairs for source, o in outcomes.items() if not o.error},
            failed | {source: o.error for source, o in outcomes.items() if o.error},
            {source: o.choice for source, o in outcomes.items() if o.choice},
        )
        if team.rank == 0:
            _warn_of_unlisted_labels(outcomes)
            # A job that has scored nothing leaves an earlier report as it is.
            if folder is not None and evaluation.files:
                settings = {"votes": votes, "keep": labeller.keep}
                drawn = {s: pictures[s] for s, outcome in outcomes.items() if outcome.has_picture}
                with sparing_others(overwrite):
                    save_evaluation(folder, evaluation, checkpoint, settings, drawn)
        # No process returns before the folder is complete.
        team.gather(None)
    return evaluation


def _score_object(labeller: Labeller, progress: Progress, source: Path) -> Work:
    if labeller.class_of(source) is None:
        raise ValueError(
            f"{source} has no true class, since neither its folder nor the one above is named "
            f"after one: {', '.join(labeller.names)}."
        )
    return labeller.classify(source, progress)


def _score_within(area: Area | None, reader: FileReader) -> None:
    reader.scored = area


def _score_scene(
    segmenter: Segmenter,
    names: dict[Path, Path],
    pictures: dict[Path, Path],
    overwrite: bool,
    source: Path,
) -> Work:
    labelled, steps = segmenter.begin(source)
    reader, classes = labelled.file.reader, labelled.file.reader.config.data.classes
    if error := segmenter.bad_labels.get(source):
        raise error
    reader.require_labels("--label-field ")
    if not labelled.is_scored:
        raise ValueError(f"{source} has only the classes 0 and 1, so it was never classified.")
    if notice := labelled.file.tally.notice:
        warnings.warn(f"{notice}, and are left out.", stacklevel=2)

    def finish(tiles_done: Iterator[int]) -> Outcome:
        collections.deque(labelled.batches(tiles_done), maxlen=0)
        outcome, (xyz, truth, predicted) = labelled.outcome, labelled.sampled()
        if truth is None:
            raise ValueError(
                f"{source} has no point with a label of the model's classes, {classes}."
            )
        if picture := pictures.get(source):
            title, xyz = names[source].as_posix(), xyz / xyz.new_tensor(reader.factors)
            try:
                with sparing_others(overwrite):
                    save_error_map(picture, title, xyz, truth, predicted, [*classes], outcome.pairs)
                outcome.has_picture = True
            except OSError as error:
                warnings.warn(f"{source} is scored, but has no map: {error}", stacklevel=2)
        return outcome

    return Work(steps, finish)


def _inputs(
    labeller: Labeller, files: Places | None, folder: Path | None
) -> tuple[dict[Path, Path], dict[Path, str]]:
    """Each file once, with a short name, and why some folders gave none."""
    if files is not None:
        names, failed, _ = find_sources(as_paths(files), folder)
    else:
        remedy = "Name the files or folders to evaluate on."
        try:
            validation = _split(labeller, "val")
        except (OSError, ValueError) as error:
            root = labeller.config.data.root
            raise FileNotFoundError(
                f"The run's validation files are no longer in {root!r}, as seen from here. {remedy}"
            ) from error
        if not validation:
            raise ValueError(f"The run had no validation files. {remedy}")
        names, failed = {source: Path(source.name) for source in validation}, {}
    first_names = {_identity(source): source for source in reversed(names)}
    return {s: name for s, name in names.items() if first_names[_identity(s)] == s}, failed


def _split(labeller: Labeller, split: str) -> list[Path]:
    """The files that the run trained or validated on, as far as its config still finds them."""
    config: Config = labeller.config
    find = find_objects if labeller.is_classifier else find_files
    if not (held_out := labeller.task.held_out):
        return list(find(config.data, split))
    if labeller.task.held_out_area:
        return find_named(config.data, held_out)
    # Files may have been added since, and the share would then be another.
    files = [*find(config.data, "train"), *find(config.data, "val")]
    named = {name_in_root(path, config.data): path for path in files}
    if split == "val":
        return [named.get(name, data_root(config.data) / name) for name in held_out]
    trained_on = named.keys() - held_out
    return [path for name, path in named.items() if name in trained_on]


def _warn_of_training_files(labeller: Labeller, sources: Iterable[Path]) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):
            trained_on = set(map(_identity, _split(labeller, "train")))
    except (OSError, ValueError):
        return  # The training files are not on this machine.
    if seen := [source for source in sources if _identity(source) in trained_on]:
        warnings.warn(
            f"{len(seen):,} of the files, such as {seen[0]}, are in the run's training split, so "
            "their scores flatter the model. Name no files to score its validation split.",
            stacklevel=3,
        )


def _warn_of_unlisted_labels(outcomes: dict[Path, Outcome]) -> None:
    if found := {source: dict(o.unlisted) for source, o in outcomes.items() if o.unlisted}:
        where = f"{len(found):,} files have" if len(found) > 1 else f"{next(iter(found))} has"
        warnings.warn(
            f"{where} labels of no class of the model, which are not scored: "
            f"{describe_unlisted(found)}.",
            stacklevel=3,
        )


def _map_paths(folder: Path, names: dict[Path, Path]) -> dict[Path, Path]:
    """A picture for each input. Those of equal names are numbered."""
    owners: dict[Path, Path] = {}
    for source, name in names.items():
        tags = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
        paths = (folder / "errors" / f"{name}{tag}.png" for tag in tags)
        owners[next(path for path in paths if path not in owners)] = source
    return {source: path for path, source in owners.items()}


def _identity(source: Path) -> Hashable:
    try:
        return identity(source)
    except OSError:
        return source  # Reading the file will report it.
