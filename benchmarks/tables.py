"""Results as Markdown."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator

from benchmarks.cases import BASELINES, OURS, Case
from benchmarks.results import Results

Row = dict[str, str]

_TITLES = {
    "layers": "3x3x3 layers: forward and both gradients, GPU ms",
    "variants": "Other layers: forward and both gradients, GPU ms",
    "shapes": "Awkward shapes: forward and both gradients, GPU ms",
    "scaling": "Scaling",
    "large": "More than 2^31 elements",
    "step": "From points to updated weights",
    "wide": "5x5x5 layers on unsorted voxels: forward and both gradients, GPU ms",
    "voxels": "Networks written for other libraries, from points to updated weights",
    "sizes": "300 steps whose point counts vary fourfold",
    "start": "Starting up",
    "survey": "Surveys, from files to files",
    "cpu": "A training step on the CPU, wall ms",
}
_STEP_FIGURES = {
    "ms": ("Wall ms", ",.1f"),
    "gpu_ms": ("GPU ms", ",.1f"),
    "host_ms": ("The host's own ms", ",.1f"),
    "tables_ms": ("Of those, our table searches", ".2f"),
    "launches": ("Launches", ","),
    "peak_mb": ("Peak MB", ",.0f"),
    "retained_mb": ("Retained MB", ",.0f"),
}
_SIZES_FIGURES = {
    "seconds": ("seconds", ".1f"),
    "captures": ("captures", "d"),
    "reserved_mb": ("reserved MB", ",.0f"),
}
_START_FIGURES = {
    "seconds": ("first step or whole job, s", ".1f"),
    "compiled": ("kernels waited for", "d"),
    "searches": ("searches", "d"),
    "stall": ("longest later step, s", ".2f"),
    "settled_after": ("settled after, s", ".1f"),
    "early_ms": ("ms until then", ".1f"),
    "ms": ("ms settled", ".1f"),
}
_SURVEY_FIGURES = {
    "millions": ("million points", ".0f"),
    "seconds": ("seconds", ".1f"),
    "millions_a_second": ("million points a second", ".1f"),
    "steps_a_second": ("steps a second", ".1f"),
    "host_gb": ("peak host GB", ".2f"),
}
# Older result files hold the start suite's figures under these stages. Each gets a row.
_STAGES = {"first": "first step", "varied": "steps of varied size", "repeated": "those again"}


def markdown(results: Results) -> str:
    sections: dict[str, Callable[[Results, list[Case]], Iterator[str]]] = {
        "scaling": _scaling,
        "step": _steps,
        "voxels": _steps,
        "sizes": functools.partial(_figures, _SIZES_FIGURES),
        "start": functools.partial(_figures, _START_FIGURES),
        "survey": functools.partial(_figures, _SURVEY_FIGURES),
        "cpu": lambda results, cases: _comparison(results, cases, "ms", ",.0f"),
    }
    blocks = ["# Benchmark results", describe(results)]
    if ceilings := results.environment.get("ceilings"):
        blocks.append(
            f"The card reached {ceilings['float16']:.0f} TFLOP/s in float16, {ceilings['tf32']:.0f}"
            f" in TF32 and {ceilings['bandwidth']:.2f} TB/s; those give the limit."
        )
    blocks.append(
        f"A ratio is the lower figure of {' and '.join(BASELINES)} over ours. Where one of them "
        "failed or did not run, it is against the other alone."
    )
    for suite, title in _TITLES.items():
        if cases := results.cases(suite):
            blocks += [f"## {title}", *sections.get(suite, _layers)(results, cases)]
    failures = [
        f"- {library}, {case.suite}, {case.label} {case.precision}: {figures['failure']}"
        for case, by_library in results.figures.items()
        for library, figures in by_library.items()
        if "failure" in figures
    ]
    if failures:
        blocks += ["## Failures", "\n".join(failures)]
    return "\n\n".join(blocks) + "\n"


def describe(results: Results) -> str:
    """The hardware, the versions and the scenes."""
    found = results.environment
    versions = [
        name if name.endswith(version) else f"{name} {version}"
        for name, version in found["versions"].items()
    ]
    parts = [
        "SMOKE TEST on tiny scenes" if found.get("quick") else None,
        found.get("device"),
        ", ".join(versions),
        f"scenes: {found['scenes']}" if "scenes" in found else None,
        f"OCNN_AUTOTUNE={found['search']}" if "search" in found else None,
        f"CPU: {found['cpu']}" if "cpu" in found else None,
    ]
    return "; ".join(filter(None, parts))


def _layers(results: Results, cases: list[Case]) -> Iterator[str]:
    for precision in dict.fromkeys(case.precision for case in cases if case.is_layer):
        layers = [case for case in cases if case.precision == precision]
        yield f"### {precision}"
        yield _table(
            [
                {"layer": case.label, "rows": _cell(results.get(case, OURS, "rows"), ",")}
                | _by_library(results, layers, case, "ms", ".3f")
                | {"of the limit": _cell(results.share_of_limit(case), ".0%")}
                | {"error": _cell(results.get(case, OURS, "error"), ".0e")}
                for case in layers
            ]
        )
        if precision == "bfloat16":
            ratios = {case: _over_float16(results, case) for case in layers}
            yield from _summary("Time over that in float16", ratios, max)
        else:
            yield from _summary("Ratio", {case: results.speedup(case) for case in layers}, min)
    if plans := [case for case in cases if case.kind == "plans"]:
        yield "### Plans: built once for each level, and shared by its layers"
        yield _table(
            [
                {
                    "level": case.label,
                    "tiles": _cell(results.get(case, OURS, "tiles_ms"), ".3f"),
                    "pair lists": _cell(results.get(case, OURS, "pairs_ms"), ".3f"),
                }
                for case in plans
            ]
        )


def _over_float16(results: Results, case: Case) -> float | None:
    half = dataclasses.replace(case, precision="float16")
    return _ratio(results.get(case, OURS), results.get(half, OURS))


def _summary(what: str, ratios: dict[Case, float | None], worst: Callable) -> Iterator[str]:
    if known := {case: ratio for case, ratio in ratios.items() if ratio}:
        case = worst(known, key=known.get)
        yield (
            f"{what}: geometric mean **{statistics.geometric_mean(known.values()):.2f}** over "
            f"{len(known)} of {len(ratios)} layers; worst {known[case]:.2f} ({case.label})."
        )


def _scaling(results: Results, cases: list[Case]) -> Iterator[str]:
    rows = [{"layer": f"{case.label}, {case.precision}"} for case in cases]
    columns = {"rows": ("rows", ","), "ms": ("GPU ms", ".3f"), "peak_mb": ("peak MB", ",.0f")}
    for row, case in zip(rows, cases, strict=True):
        for name, (heading, spec) in columns.items():
            figure = results.get(case, OURS, name)
            row[heading] = _cell(figure, spec)
            if growth := _ratio(figure, results.get(cases[0], OURS, name)):
                row[heading] += f" ({growth:.1f}x)"
    yield _table(rows)


def _steps(results: Results, cases: list[Case]) -> Iterator[str]:
    for name, (heading, spec) in _STEP_FIGURES.items():
        shown = [case for case in cases if name != "retained_mb" or case.kind == "octree"]
        if any(results.get(case, lib, name) for case in shown for lib in results.figures[case]):
            yield f"### {heading}"
            yield from _comparison(results, shown, name, spec)


def _comparison(results: Results, cases: list[Case], name: str, spec: str) -> Iterator[str]:
    yield _table(
        [
            {"case": case.label, "precision": case.precision}
            | _by_library(results, cases, case, name, spec)
            for case in cases
        ]
    )


def _figures(
    columns: dict[str, tuple[str, str]], results: Results, cases: list[Case]
) -> Iterator[str]:
    rows = []
    for case in cases:
        label, found = f"{case.label}, {case.precision}", results.figures[case].get(OURS, {})
        stages = {f"{label}: {text}": found[key] for key, text in _STAGES.items() if key in found}
        for title, figures in (stages or {label: found}).items():
            cells = {head: _cell(figures.get(name), spec) for name, (head, spec) in columns.items()}
            rows.append({"case": title} | cells)
    yield _table(rows)


def _by_library(results: Results, cases: list[Case], case: Case, name: str, spec: str) -> Row:
    row = {}
    for library in results.libraries(cases):
        figure = results.get(case, library, name)
        failed = figure is None and results.get(case, library, "failure")
        row[library] = "failed" if failed else _cell(figure, spec)
    return row | {"ratio": _cell(results.speedup(case, name), ".2f")}


def _ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def _cell(figure: float | None, spec: str) -> str:
    return "" if figure is None else format(figure, spec)


def _table(rows: list[Row]) -> str:
    """Leaves out the columns that are empty."""
    if not rows:
        return "Nothing was measured."
    columns = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [columns, ["---"] + ["---:"] * (len(columns) - 1)]
    lines += [[row[name] for name in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
