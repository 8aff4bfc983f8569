"""Predicted against measured: peaks for each tool, and memplan's limits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter

from benchmarks.accuracy.scores import Score, rival_bytes
from gpu_catalog import GIB

_STYLES: dict[str, dict[str, Any]] = {
    "torchinfo": {"color": "#999999", "marker": "+"},
    "MemTracker": {"color": "#e69f00", "marker": "x"},
    "memplan": {"color": "#0072b2", "marker": "o", "linewidths": 0},
}


def write_plot(scores: Sequence[Score], path: Path) -> None:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    peaks, limits = figure.subplots(1, 2)
    _draw_peaks(peaks, [s for s in scores if s.found and not s.row.is_search])
    _draw_limits(limits, [s for s in scores if s.found and s.row.is_search and s.row["batch_fits"]])
    for axes in (peaks, limits):
        axes.xaxis.set(major_formatter=FormatStrFormatter("%g"), minor_formatter=NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def _draw_peaks(axes: Any, runs: list[Score]) -> None:
    theirs = rival_bytes()
    sizes = [(s, {"memplan": s.found["peak_allocated_bytes"], **theirs.get(s.row.name, {})}) for s in runs]
    for tool, style in _STYLES.items():
        points = [(s.row["peak_allocated_bytes"] / GIB, size / GIB) for s, of in sizes if (size := of.get(tool))]
        axes.scatter([x for x, _ in points], [y for _, y in points], s=16, label=f"{tool} ({len(points)})", **style)
    axes.set(xscale="log", yscale="log", xlabel="Measured, GiB", ylabel="Predicted, GiB", title="Peak allocated memory")
    axes.axline((1, 1), (2, 2), color="black", linewidth=0.6, zorder=0)
    axes.yaxis.set(major_formatter=FormatStrFormatter("%g"), minor_formatter=NullFormatter())


def _draw_limits(axes: Any, searches: list[Score]) -> None:
    measured = [s.row["batch_fits"] for s in searches]
    for key, label, style in (
        ("max_batch_size", "predicted limit", _STYLES["memplan"]),
        ("batch_size", "recommendation", {"color": "#009e73", "marker": "v", "linewidths": 0}),
    ):
        axes.scatter(measured, [100 * s.found[key] / s.row["batch_fits"] for s in searches], s=22, label=label, **style)
    axes.set(
        xscale="log", xlabel="Measured limit, samples", ylabel="% of the measured limit", title="memplan's batch sizes"
    )
    axes.axhline(100, color="black", linewidth=0.6, zorder=0)
