"""Which class a run is of. Its weights would load into another, and give other results there."""

from pathlib import Path
from typing import Any

# These decide how a network is trained and scored, and not what it then makes of a cloud.
_TRAINING_MEMBERS = (
    *("datasets", "loss", "evaluate", "scores", "ranked_by"),
    *("training_step", "configure_optimizers", "configure_gradient_clipping", "optimizer_step"),
)
_TRAINING_HOOKS = ("on_train_", "on_before_", "on_after_backward", "on_validation_")


def describe_class(task_type: type) -> dict[str, str]:
    """The "name" of the class, and that of the one that it "predicts_as", which may be a base."""
    deciding = next(base for base in task_type.__mro__ if _changes_results(base))
    return {"name": _name(task_type), "predicts_as": _name(deciding)}


def check_class(checkpoint: Path, stored: dict[str, Any], task_type: type) -> None:
    """Refuses the run of a user's class as any other. A built-in one may go to a subclass."""
    # Checkpoints before version 3 do not say.
    recorded, given = stored.get("task_class"), describe_class(task_type)
    if not recorded or recorded["predicts_as"].startswith("ocnn."):
        return
    if recorded["predicts_as"] != given["predicts_as"]:
        raise ValueError(
            f"{checkpoint} is a run of the class {recorded['name']}, and would give other results "
            f"as {given['name']}. Name its class, with --task-type FILE.py:{recorded['name']} or "
            f"in Python with task_type={recorded['name']}."
        )


def _name(task_type: type) -> str:
    # A user's module is left out, since it is `__main__` in one script and imported by the next.
    is_built_in = task_type.__module__.startswith("ocnn.train.")
    return f"{'ocnn.train.' * is_built_in}{task_type.__name__}"


def _changes_results(task_type: type) -> bool:
    return not vars(task_type).get("predicts_as_base") and any(
        name not in _TRAINING_MEMBERS
        and not name.startswith((*_TRAINING_HOOKS, "_abc_", "__annotate"))
        and (callable(member) or not name.startswith("__"))
        for name, member in vars(task_type).items()
    )
