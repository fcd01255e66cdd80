"""The ratios, Markdown table and plot of `bench.speed`."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter


class Entry(NamedTuple):
    role: str
    """edgeexit, deployed or static."""
    name: str
    """A mode of edgeexit's, BACKBONE@SIZE, or a stage of the search."""
    precision: str


class Row(NamedTuple):
    entry: Entry
    accuracies: list[float]
    """One value per seed, as in `times`."""
    times: list[float]

    @property
    def accuracy(self) -> float:
        return fmean(self.accuracies)

    @property
    def ms(self) -> float:
        return fmean(self.times)

    def get_metrics(self) -> dict[str, object]:
        return {
            **self.entry._asdict(),
            "accuracy": [round(accuracy, 4) for accuracy in self.accuracies],
            "ms": [round(ms, 3) for ms in self.times],
        }


def get_balanced_row(rows: Sequence[Row]) -> Row:
    return next(row for row in rows if row.entry.name == "balanced")


def select_baselines(rows: Sequence[Row]) -> dict[str, Row]:
    """Return the rows that `balanced` is judged against."""
    deployed = [row for row in rows if row.entry.role == "deployed"]
    baselines = {"Deployed": min(deployed, key=lambda row: row.ms)}
    if sweep := [row for row in rows if row.entry.role == "static"]:
        static = sweep + deployed
        # If none is as accurate, the most accurate is used, and the ratio is a lower bound.
        min_accuracy = min(get_balanced_row(rows).accuracy, max(row.accuracy for row in static))
        baselines["Best static"] = min(
            (r for r in static if r.accuracy >= min_accuracy), key=lambda r: r.ms
        )
    return baselines


def compute_ratios(rows: Sequence[Row]) -> dict[str, dict[str, object]]:
    balanced = get_balanced_row(rows)
    return {
        name: {
            "baseline": " ".join(baseline.entry[1:]),
            "times as fast": round(baseline.ms / balanced.ms, 2),
            "points more accurate": round(100 * (balanced.accuracy - baseline.accuracy), 2),
        }
        for name, baseline in select_baselines(rows).items()
    }


def format_table(rows: Sequence[Row]) -> str:
    balanced = get_balanced_row(rows)
    lines = [
        "| | Model | Test accuracy | ms | `balanced` is |",
        "|---|---|---|---|---|",
        f"| **edgeexit** | `balanced` | {balanced.accuracy:.1%} | {balanced.ms:.3g} | |",
    ]
    for name, row in select_baselines(rows).items():
        network = re.sub(r"@(\d+)", r" at \1 px", row.entry.name)
        model = f"{network}, LiteRT {row.entry.precision}"
        speed_up = row.ms / balanced.ms
        lines.append(f"| {name} | {model} | {row.accuracy:.1%} | {row.ms:.3g} | {speed_up:.1f}x |")
    return "\n".join(lines) + "\n"


def plot_rows(rows: Sequence[Row], title: str) -> Figure:
    figure = Figure((8, 4.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    styles = {
        "edgeexit": ("o-", "#0b7a3e", "edgeexit's modes"),
        "static": ("s", "#8a8a8a", "static sweep, on our recipe"),
        "deployed": ("D", "#c2410c", "deployed MobileNetV2"),
    }
    for role, (marker_style, colour, label) in styles.items():
        points = sorted((row for row in rows if row.entry.role == role), key=lambda row: row.ms)
        ms, percents = [row.ms for row in points], [100 * row.accuracy for row in points]
        axes.plot(ms, percents, marker_style, color=colour, label=label)
        for row, position in zip(points, zip(ms, percents, strict=True), strict=True):
            is_on_frontier = all(p.accuracy < row.accuracy for p in points if p.ms < row.ms)
            if role == "edgeexit":
                offset = (30, -12) if row is points[-1] else (-6, 5)
                axes.annotate(
                    row.entry.name, position, offset, textcoords="offset points", ha="right",
                    color=colour, weight="bold",
                )  # fmt: skip
            elif role == "static" and row.entry.precision == "int8" and is_on_frontier:
                name = f"{row.entry.name.removeprefix('mobilenet')} int8"
                axes.annotate(
                    name, position, (0, 6), textcoords="offset points", ha="center", color=colour,
                    size=7,
                )  # fmt: skip
    axes.set(xscale="log", xlabel="ms from decoded image to answer", ylabel="test accuracy, %")
    axes.set_xticks(
        [tick for tick in (1, 2, 5, 10, 20, 50, 100, 200) if tick < 1.5 * axes.get_xlim()[1]]
    )
    axes.set_xlim(0.6 * min(row.ms for row in rows), 1.2 * max(row.ms for row in rows))
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_title(title, size=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right", frameon=False)
    return figure
