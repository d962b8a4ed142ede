"""The result of an evaluation: as values, as tables for the terminal, and as report.json."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ocnn._support import replacing, table
from ocnn.train._config import path_hider
from ocnn.train._reports.charts import save_confusion
from ocnn.train._reports.scores import Pairs, class_scores, confusion_matrix, summary_scores

_REPORT_VERSION = 1


@dataclass
class Evaluation:
    """What `evaluate` found. Scores are in per cent, and `str` gives them as tables.

    Attributes:
        scores: "accuracy", "mean_accuracy", "miou" and "iou/<class>" over all files, as in
            validation. Means are over the classes that occur in the truth.
        classes: For each class, its "iou", "precision", "recall" and "f1", each None where it is
            0 / 0, and "count", its number of points or objects in the truth.
        files: For each file, worst first, its "count" and its own `scores`. For a classifier, the
            names of its "truth" and its "prediction", and the "probability" of that.
        confusion: The int64 counts, with a row for each true class and a column for each
            predicted one.
        failed: For each input that could not be scored, the reason.

    Example:
        ```python
        evaluation = evaluate("runs/site", ["checked_scans"])
        print(evaluation)
        worst = next(iter(evaluation.files))
        ```
    """

    scores: dict[str, float]
    classes: dict[str, dict[str, Any]]
    files: dict[Path, dict[str, Any]]
    confusion: torch.Tensor
    failed: dict[Path, str]

    def __str__(self) -> str:
        if not self.files:
            return "No file was scored."
        is_classifier = "prediction" in next(iter(self.files.values()))
        unit, files = ("objects", _wrong_objects) if is_classifier else ("points", _scene_table)
        rows = [
            [
                name,
                *(_per_cent(s[key]) for key in ("iou", "precision", "recall", "f1")),
                f"{s['count']:,}",
            ]
            for name, s in self.classes.items()
        ]
        classes = _table(["class", "IoU", "precision", "recall", "F1", unit], rows, "<>>>>>")
        total = (
            f"mIoU {self.scores['miou']:.2f}, accuracy {self.scores['accuracy']:.2f}, mean recall "
            f"{self.scores['mean_accuracy']:.2f}, over {int(self.confusion.sum()):,} {unit}"
        )
        return "\n\n".join(filter(None, [files(self.files), classes, total]))


def summarise(
    names: Sequence[str],
    pairs: Mapping[Path, Pairs],
    failed: dict[Path, str],
    choices: Mapping[Path, tuple[int, float]],
) -> Evaluation:
    """Scores the `pairs` of each file. `choices` has a classifier's class and probability."""
    files: dict[Path, dict[str, Any]] = {}
    for source, found in pairs.items():
        if source in choices:
            index, probability = choices[source]
            truth, prediction = names[found[0][0]], names[index]
            files[source] = {"truth": truth, "prediction": prediction, "probability": probability}
        else:
            counts = confusion_matrix([found], len(names))
            files[source] = {"count": int(counts.sum()), **summary_scores(counts, names)}
    files = dict(sorted(files.items(), key=lambda item: _merit(item[1])))
    counts = confusion_matrix(pairs.values(), len(names))
    return Evaluation(
        summary_scores(counts, names), class_scores(counts, names), files, counts, failed
    )


def report_files(folder: Path) -> tuple[Path, Path]:
    return folder / "report.json", folder / "confusion.png"


def save_evaluation(
    folder: Path,
    evaluation: Evaluation,
    checkpoint: Path,
    settings: Mapping[str, Any],
    maps: Mapping[Path, Path],
) -> None:
    """Writes report.json, which also names the `settings` and the files' `maps`, and a picture."""
    links = {source: {"map": path.relative_to(folder).as_posix()} for source, path in maps.items()}
    hide = path_hider([*evaluation.files, *evaluation.failed])
    report = {
        "version": _REPORT_VERSION,
        "checkpoint": path_hider([checkpoint.parent])(str(checkpoint)),
        **settings,
        "scores": evaluation.scores,
        "classes": evaluation.classes,
        "confusion": evaluation.confusion.tolist(),
        "files": [
            {"file": hide(str(source)), **scores, **links.get(source, {})}
            for source, scores in evaluation.files.items()
        ],
        "failed": {hide(str(source)): hide(why) for source, why in evaluation.failed.items()},
    }
    text = json.dumps(report, indent=2, ensure_ascii=False, allow_nan=False)
    report_path, picture_path = report_files(folder)
    with replacing(report_path) as stream:
        # The bytes of a file's name that are not UTF-8 become escapes, which JSON reads back.
        stream.write(f"{text}\n".encode(errors="backslashreplace"))
    save_confusion(picture_path, evaluation.confusion.numpy(), list(evaluation.classes))


def _merit(file: Mapping[str, Any]) -> tuple[float, float]:
    """Orders files from worst to best. The worst object is the one that is most surely wrong."""
    if "prediction" not in file:
        return file["miou"], file["accuracy"]
    is_right = file["prediction"] == file["truth"]
    return is_right, file["probability"] if is_right else -file["probability"]


def _scene_table(files: Mapping[Path, Mapping[str, Any]]) -> str:
    rows = []
    for source, scores in files.items():
        iou, key = min((value, key) for key, value in scores.items() if key.startswith("iou/"))
        figures = [_per_cent(scores["miou"]), _per_cent(scores["accuracy"]), f"{scores['count']:,}"]
        rows.append([*figures, f"{key.removeprefix('iou/')} ({iou:.2f})", str(source)])
    return _table(["mIoU", "accuracy", "points", "lowest IoU", "file, worst first"], rows, ">>><<")


def _wrong_objects(files: Mapping[Path, Mapping[str, Any]]) -> str:
    rows = [
        [file["truth"], file["prediction"], f"{file['probability']:.2f}", str(source)]
        for source, file in files.items()
        if file["truth"] != file["prediction"]
    ]
    header = ["truth", "prediction", "probability", "wrong file, worst first"]
    return _table(header, rows, "<<><") if rows else ""


def _per_cent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def _table(header: list[str], rows: list[list[str]], alignments: str) -> str:
    return "\n".join(table([header, *rows], alignments))
