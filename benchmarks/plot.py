"""Results as a picture: each library's speed, relative to the faster baseline."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.cases import BASELINES, LIBRARIES, OURS, Case
from benchmarks.results import Results
from benchmarks.tables import describe

_COLOURS = dict(zip(LIBRARIES, ("#0072b2", "#e69f00", "#999999", "#cc79a7"), strict=True))


def draw(results: Results, path: Path) -> None:
    """Saves the plot, if there is anything to compare."""
    layers = results.cases("layers")
    panels = {
        "Layer, float16 (GPU time)": [case for case in layers if case.precision == "float16"],
        "Layer, TF32 (GPU time)": [case for case in layers if case.precision == "tf32"],
        "Whole step (wall time)": results.cases("step"),
        "Other libraries' models (wall time)": results.cases("voxels"),
    }
    panels = {title: list(filter(results.speedup, cases)) for title, cases in panels.items()}
    panels = {title: cases for title, cases in panels.items() if cases}
    if not panels:
        return
    figure = Figure(figsize=(max(10, 5.4 * len(panels)), 6.5), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, cases) in zip(row, panels.items(), strict=True):
        _draw_panel(axes, results, cases)
        axes.set_title(title)
    bars = {bar.get_label(): bar for axes in row for bar in axes.containers}
    figure.legend(bars.values(), bars, loc="outside lower center", ncols=len(bars), frameon=False)
    figure.suptitle(describe(results).partition("; CPU:")[0], fontsize=10)
    figure.savefig(path, dpi=130)


def _draw_panel(axes: Axes, results: Results, cases: list[Case]) -> None:
    libraries = results.libraries(cases)
    height = 0.84 / len(libraries)
    for slot, library in enumerate(libraries):
        bars = axes.barh(
            [i - 0.42 + height * (slot + 0.5) for i in range(len(cases))],
            [_speed(results, case, library) for case in cases],
            height,
            color=_COLOURS[library],
            label=library,
        )
        if library == OURS:
            axes.bar_label(bars, [_note(results, case) for case in cases], padding=3, fontsize=8)
    labels = [case.label if case.is_layer else f"{case.label} {case.precision}" for case in cases]
    axes.set_yticks(range(len(cases)), labels, fontsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.4, y=0.01)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_xlabel("speed over the faster of " + " and ".join(BASELINES), fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)


def _speed(results: Results, case: Case, library: str) -> float:
    ms = results.get(case, library)
    return results.get(case, OURS) * results.speedup(case) / ms if ms else 0


def _note(results: Results, case: Case) -> str:
    share = results.share_of_limit(case)
    return f"{results.speedup(case):.1f}x" + (f", {share:.0%} of limit" if share else "")
