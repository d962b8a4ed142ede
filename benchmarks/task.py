"""What one worker process is asked to do."""

import json
from dataclasses import asdict, dataclass

from benchmarks.cases import SPCONV, Case

PHASES = ("compile", "tune", "measure")


@dataclass(frozen=True)
class Task:
    library: str
    group: str
    cases: list[Case]
    device: str
    scans: str | None
    quick: bool
    journal: str
    tiles: str | None = None

    @property
    def name(self) -> str:
        return f"{self.library}-{self.group}"

    @property
    def measures_start(self) -> bool:
        return self.cases[0].suite == "start"

    @property
    def is_survey(self) -> bool:
        return self.cases[0].suite == "survey"

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Task":
        fields = json.loads(text)
        return cls(**fields | {"cases": [Case(**case) for case in fields["cases"]]})


def group_of(case: Case, library: str) -> str:
    """Which of a library's processes runs a case."""
    if case.suite == "start":
        return "-".join(
            [case.kind] + ["graphed"] * case.graphed + [str(case.cores)] * bool(case.cores)
        )
    if case.suite == "survey":
        return f"survey-{case.scene.replace(' ', '-')}"  # Each has a peak of memory of its own.
    if case.suite in ("large", "cpu"):
        return case.suite
    # The coarse levels of this scene have ten times the rows of the others'. In a process of its
    # own, spconv cannot carry over a kernel that it chose for those.
    return "lidar" if library == SPCONV and case.scene in ("lidar", "sweep") else "main"
