"""Starting a task from the weights of another run, which may have had other inputs and classes."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ocnn._support import override
from ocnn.train._config import Config, config_from_dict, is_import_path
from ocnn.train._data import feature_names, input_names
from ocnn.train._tasks.divergence import has_finite_weights
from ocnn.train._tasks.labelling import LabellingTask
from ocnn.train._tasks.likeness import FieldRange
from ocnn.train._tasks.models import is_stock_model
from ocnn.train._tasks.network import Network, head_input_names
from ocnn.train._tasks.task import Task

# A field whose mean has moved by this many standard deviations, or whose spread has changed by
# this factor, is taken to be in other units.
_OTHER_UNITS = 4
_OWN_BUFFERS = ("feature_mean", "feature_std", "class_weights")
_PLAIN, _WRAPPED, _POINT_HEAD = "model.", "model.body.", "model.point_head."


@torch.no_grad()
def start_from(task: Task, checkpoint: dict[str, Any]) -> list[str]:
    """Copies what suits `task`, whose data sets are made, and returns lines that list it."""
    old, new = dict(checkpoint["state_dict"]), task.state_dict()
    lines = []
    if isinstance(task, LabellingTask) and "feature_mean" in old:
        base = _base_config(checkpoint)
        old = _named_as_now(old, base, task)
        if is_stock_model(task.model):
            _check_same_network(task, base, old)
            before, now = input_names(base), input_names(task.config)
            _adapt_inputs(old, new, _end_layers(task)[0], before, now)
            lines.append(_comparison("Inputs", before, now))
        else:
            lines += _changes_of_order("inputs", input_names(base), input_names(task.config))
        lines += _adapt_head(old, new, base, task)
        lines += _keep_statistics(task, base, checkpoint)
        lines += _changes_of_scale(base, task.config)
        new = {name: values for name, values in new.items() if name not in _OWN_BUFFERS}
    kept = {name: old[name] for name in new if name in old and old[name].shape == new[name].shape}
    parameters = [name for name, _ in task.named_parameters()]
    fresh = [name for name in parameters if name not in kept]
    if fresh == parameters:
        raise ValueError(
            f"train.init: no weight of {task.config.train.init} has the name and shape of one of "
            "this task. Name a checkpoint of the same network."
        )
    task.load_state_dict(kept, strict=False)
    if not has_finite_weights(task):
        raise ValueError(
            f"train.init: {task.config.train.init} has weights that are not finite. Name a run "
            "that did not diverge."
        )
    summary = f"Weights: kept {len(parameters) - len(fresh)} of {len(parameters)} tensors"
    return [f"{summary}; new: {_some(fresh)}" if fresh else summary, *lines]


def _base_config(checkpoint: dict[str, Any]) -> Config:
    """The settings of the checkpoint, without those that a task of its own has added."""
    stored = checkpoint["ocnn"]["config"]
    settings = {"task": stored["task"]}
    for section in ("data", "octree", "model"):
        known = vars(getattr(Config(), section))
        settings[section] = {key: stored[section][key] for key in known if key in stored[section]}
    return config_from_dict(settings)


def _prefix(task: LabellingTask) -> str:
    """How the names of the network's weights begin, apart from those of a point head."""
    return _WRAPPED if isinstance(task.model, Network) else _PLAIN


def _named_as_now(old: dict[str, Tensor], base: Config, task: LabellingTask) -> dict[str, Tensor]:
    may_be_wrapped = base.model.head == "point" or is_import_path(base.model.name)
    before = _WRAPPED if may_be_wrapped and any(n.startswith(_WRAPPED) for n in old) else _PLAIN
    return {
        _prefix(task) + name.removeprefix(before) if name.startswith(before) else name: values
        for name, values in old.items()
    }


def _end_layers(task: LabellingTask) -> tuple[str, list[str]]:
    """The names of the first convolution's weights, and of the last layer's weight and bias."""
    names = [name for name, _ in task.named_parameters() if name.startswith(_prefix(task))]
    return names[0], names[-2:]


def _check_same_network(task: LabellingTask, base: Config, old: dict[str, Tensor]) -> None:
    """Refuses another architecture, of which a few layers would fit only by chance."""
    first, head = _end_layers(task)
    free_axes = {first: 1} | dict.fromkeys(head, 0)

    def layers(weights: dict[str, Tensor]) -> dict[str, list[int]]:
        return {
            name: [size for axis, size in enumerate(values.shape) if axis != free_axes.get(name)]
            for name, values in weights.items()
            if name.startswith(_prefix(task)) and not name.startswith(_POINT_HEAD)
        }

    if layers(old) != layers(task.state_dict()):
        now = dataclasses.asdict(task.config.model)
        settings = [
            override(f"model.{key}", "null" if value is None else value)
            for key, value in vars(base.model).items()
            if value != now[key] and key != "head"
        ]
        remedy = f" It was trained with {' '.join(settings)}: set the same." if settings else ""
        if base.task != task.config.task:
            remedy = f" It has task={base.task}: name a run of {task.config.task}."
        raise ValueError(
            f"train.init: {task.config.train.init} holds another network than the config describes."
            + remedy
        )


def _adapt_inputs(
    old: dict[str, Tensor], new: dict[str, Tensor], name: str, before: list[str], now: list[str]
) -> None:
    """Rearranges the old weights `name`, whose second axis has the inputs, for those of `now`."""
    here, there = _shared(now, before)
    # A new input starts without any effect, so that the network at first computes what it did.
    weights = torch.zeros_like(new[name]) if here else new[name].clone()
    weights[:, here] = old[name][:, there]
    old[name] = weights


def _adapt_head(
    old: dict[str, Tensor], new: dict[str, Tensor], base: Config, task: LabellingTask
) -> list[str]:
    joining = f"{_POINT_HEAD}join.conv.linear.weight"
    if joining in old and joining in new:
        _adapt_inputs(old, new, joining, head_input_names(base), head_input_names(task.config))
        head = [f"{_POINT_HEAD}scores.linear.{name}" for name in ("weight", "bias")]
    elif joining in old or joining in new:
        return [
            f"model.head was {base.model.head}, is {task.config.model.head}: all classes start anew"
        ]
    elif is_stock_model(task.model):
        head = _end_layers(task)[1]
    else:
        return _changes_of_order("classes", list(base.data.classes), list(task.config.data.classes))
    return _adapt_classes(old, new, head, base, task.config)


def _adapt_classes(
    old: dict[str, Tensor], new: dict[str, Tensor], head: list[str], base: Config, config: Config
) -> list[str]:
    """Matches classes by name, since a label may mean something else in other files."""
    before, now = list(base.data.classes), list(config.data.classes)
    here, there = _shared(now, before)
    for name in head:
        rows = new[name].clone()
        rows[here] = old[name][there]
        old[name] = rows
    advice = "Classes are matched by name. To keep one, give it the name that it had."
    return [_comparison("Classes", before, now), *[advice] * (not here)]


def _keep_statistics(task: LabellingTask, base: Config, checkpoint: dict[str, Any]) -> list[str]:
    """Standardises each input as the weights have learnt it, unless its units have changed."""
    names, old = feature_names(task.config), checkpoint["state_dict"]
    old_ranges = checkpoint["ocnn"].get("inputs", {}).get("fields")
    ranges = list(task._ranges.ranges)
    kept, rescaled = [], []
    for here, there in zip(*_shared(names, feature_names(base)), strict=True):
        mean, std = old["feature_mean"][there], old["feature_std"][there]
        is_field = here < len(task.config.data.fields)
        shift, ratio = (task.feature_mean[here] - mean).abs() / std, task.feature_std[here] / std
        # Heights spread less on flat land than in a town, and still mean the same.
        if is_field and max(shift, ratio, 1 / ratio) > _OTHER_UNITS:
            rescaled.append(
                f"{names[here]} is unlike before (mean {task.feature_mean[here]:.4g} ± "
                f"{task.feature_std[here]:.4g}, was {mean:.4g} ± {std:.4g})"
            )
            continue
        kept.append(names[here])
        task.feature_mean[here], task.feature_std[here] = mean, std
        if is_field and ranges and old_ranges:
            ranges[here] = ranges[here].joined(FieldRange(**old_ranges[there]))
    task._ranges.set(ranges, task.device)
    measured = [name for name in names if name not in kept]
    summary = _listing("Input statistics", {"kept": kept, "measured anew": measured})
    return [summary, *rescaled] if names else []


def _changes_of_scale(base: Config, config: Config) -> list[str]:
    keys = ["voxel_size"] if config.octree.voxel_size else ["voxel_size", "depth", "fill"]
    pairs = {key: (getattr(base.octree, key), getattr(config.octree, key)) for key in keys}
    return [
        f"octree.{key} was {before}, is {now}: the network has to learn this scale"
        for key, (before, now) in pairs.items()
        if before != now
    ]


def _changes_of_order(what: str, before: list[str], now: list[str]) -> list[str]:
    """For a user's own network, in which nothing says which weights belong to which name."""
    if len(before) != len(now) or before == now:
        return []
    return [
        f"The {what} were {_some(before)}, and are {_some(now)}: your network's weights are kept "
        "by position, and have to learn this"
    ]


def _shared(now: Sequence[str], before: Sequence[str]) -> tuple[list[int], list[int]]:
    """The positions in `now` and in `before` of the names that both have."""
    here = [i for i, name in enumerate(now) if name in before]
    return here, [before.index(now[i]) for i in here]


def _comparison(title: str, before: Sequence[str], now: Sequence[str]) -> str:
    groups = {
        "kept": [name for name in now if name in before],
        "new": [name for name in now if name not in before],
        "dropped": [name for name in before if name not in now],
    }
    return _listing(title, groups)


def _listing(title: str, groups: dict[str, list[str]]) -> str:
    return f"{title}: " + "; ".join(f"{what} {_some(g)}" for what, g in groups.items() if g)


def _some(names: Iterable[str], most: int = 20) -> str:
    names = [repr(name) if {",", ";"} & set(name) else name for name in names]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
