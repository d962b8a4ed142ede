"""Results on disk: records, one to a line as they come, or all in a JSON list."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.cases import BASELINES, LIBRARIES, OURS, Case

Record = dict[str, Any]

# Results that differ in these cannot stand in one table.
_MUST_AGREE = ("device", "cpu", "scenes", "quick", "search")


@dataclasses.dataclass
class Results:
    environment: dict[str, Any] = dataclasses.field(default_factory=lambda: {"versions": {}})
    figures: dict[Case, dict[str, Record]] = dataclasses.field(default_factory=dict)

    def get(self, case: Case, library: str, name: str = "ms") -> Any:
        case = case if library == OURS else case.for_peers
        return self.figures.get(case, {}).get(library, {}).get(name)

    def cases(self, suite: str) -> list[Case]:
        return [case for case in self.figures if case.suite == suite]

    def libraries(self, cases: Iterable[Case]) -> list[str]:
        present = {library for case in cases for library in self.figures[case]}
        return [library for library in LIBRARIES if library in present]

    def speedup(self, case: Case, name: str = "ms") -> float | None:
        """The lower of the baselines' figures over ours."""
        ours = self.get(case, OURS, name)
        theirs = [figure for peer in BASELINES if (figure := self.get(case, peer, name))]
        return min(theirs) / ours if ours and theirs else None

    def share_of_limit(self, case: Case) -> float | None:
        """The least time that the card's arithmetic and memory allow, over ours."""
        ceilings, ms = self.environment.get("ceilings"), self.get(case, OURS)
        if not (ceilings and ms and case.is_layer):
            return None
        arithmetic = self.get(case, OURS, "flops") / ceilings[case.precision]
        traffic = self.get(case, OURS, "bytes") / ceilings["bandwidth"]
        return max(arithmetic, traffic) / 1e9 / ms

    def save(self, path: Path) -> None:
        records = [{"environment": self.environment}]
        for case, by_library in self.figures.items():
            records += [record(library, case, found) for library, found in by_library.items()]
        path.write_text("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n")


def record(library: str, case: Case, figures: Record) -> Record:
    return {"library": library, "case": dataclasses.asdict(case), "figures": figures}


def append(journal: Path, entry: Record) -> None:
    with journal.open("a") as file:
        file.write(json.dumps(entry) + "\n")


def load(paths: Iterable[Path]) -> Results:
    """Merges files. Records of one file add up; a later file replaces what it measured again."""
    merged = Results()
    for path in paths:
        text = path.read_text()
        # A last line without its end was cut short.
        entries = json.loads(text) if text[:1] == "[" else map(json.loads, text.split("\n")[:-1])
        found: dict[tuple[Case, str], Record] = {}
        for entry in entries:
            if "environment" in entry:
                _merge_environment(merged.environment, entry["environment"], path)
            else:
                key = Case(**entry["case"]), entry["library"]
                found.setdefault(key, {}).update(entry["figures"])
        for (case, library), figures in found.items():
            merged.figures.setdefault(case, {})[library] = figures
    return merged


def _merge_environment(known: Record, new: Record, path: Path) -> None:
    for name in _MUST_AGREE:
        if name in known and name in new and known[name] != new[name]:
            raise ValueError(f"{path} has {name}={new[name]!r}, but others have {known[name]!r}")
    known.update(new | {"versions": known["versions"] | new["versions"]})
