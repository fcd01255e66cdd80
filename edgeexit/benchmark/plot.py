"""Plotting a benchmark's accuracy against time, as SVG or PNG. The device has no matplotlib."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple
from xml.etree.ElementTree import Element, ElementTree, SubElement

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from edgeexit.benchmark.report import BenchmarkReport
from edgeexit.errors import EdgeExitError
from edgeexit.files import atomic_write, ensure_writable

_WIDTH, _HEIGHT = 800, 480
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, _WIDTH - 40, 84, _HEIGHT - 56
_FONT_SIZE = 13
_CHARACTER_WIDTH = 0.55 * _FONT_SIZE
_MARKER_RADIUS, _LABEL_GAP = 5, 7
_SERIES_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
_GRID_COLOUR, _TICK_COLOUR = "#e2e2e2", "#666666"
_SUPERSAMPLING = 4
"""Pillow draws lines without antialiasing, so a PNG is drawn at this scale and then reduced."""


class _Line(NamedTuple):
    points: Sequence[tuple[float, float]]
    colour: str


class _Marker(NamedTuple):
    x: float
    y: float
    colour: str
    is_filled: bool


class _Text(NamedTuple):
    x: float
    y: float
    """The text's baseline."""
    text: str
    anchor: Literal["start", "middle", "end"] = "start"
    colour: str = "#222222"


_Shape = _Line | _Marker | _Text


def check_plot_path(path: Path) -> Path:
    """Return `path` if a plot may be written there. Call it before a long job."""
    if path.suffix.lower() not in (".png", ".svg") or path.is_dir():
        raise EdgeExitError(f"Cannot draw {path}. Name a file that ends in .png or .svg.")
    return ensure_writable(path)


def plot_report(report: BenchmarkReport, path: Path) -> None:
    """Plot a curve of the modes per thread count. A baseline with no score is a vertical line."""
    shapes = list(_generate_shapes(report))
    with atomic_write(path) as file:
        (_write_svg if path.suffix.lower() == ".svg" else _write_png)(shapes, file)


def _generate_shapes(report: BenchmarkReport) -> Iterator[_Shape]:
    rows = report.modes + report.baselines
    percents = [100 * row.score for row in rows if row.score is not None]
    x_ticks = _compute_ticks(0, 1.05 * max(row.mean_ms for row in rows))
    y_ticks = _compute_ticks(max(min(percents) - 0.5, 0), min(max(percents) + 0.5, 100))

    def to_x(ms: float) -> float:
        return float(np.interp(ms, [0, x_ticks[-1]], [_LEFT, _RIGHT]))

    def to_y(percent: float) -> float:
        return float(np.interp(percent, [y_ticks[0], y_ticks[-1]], [_BOTTOM, _TOP]))

    stored_title = f"Expected {report.measure}, as stored in the model and not measured here"
    yield _Text(_LEFT, 24, f"{report.model} on {report.machine}")
    yield _Text(_LEFT, 44, f"Accuracy on {report.data}" if report.data else stored_title)
    yield _Text(_WIDTH / 2, _HEIGHT - 14, "Mean ms from decoded image to prediction", "middle")
    for ms in x_ticks:
        yield _Line([(to_x(ms), _TOP), (to_x(ms), _BOTTOM)], _GRID_COLOUR)
        yield _Text(to_x(ms), _BOTTOM + 18, f"{ms:g}", "middle", _TICK_COLOUR)
    for percent in y_ticks:
        yield _Line([(_LEFT, to_y(percent)), (_RIGHT, to_y(percent))], _GRID_COLOUR)
        yield _Text(_LEFT - 8, to_y(percent) + 4, f"{percent:g}%", "end", _TICK_COLOUR)

    colours = dict(zip(dict.fromkeys(row.threads for row in rows), cycle(_SERIES_COLOURS)))
    labels = []
    for index, (threads, colour) in enumerate(colours.items()):
        yield _Text(_LEFT + 90 * index, 64, f"threads: {threads}", colour=colour)
        points = [(row.mean_ms, row.score or 0) for row in report.modes if row.threads == threads]
        yield _Line([(to_x(ms), to_y(100 * score)) for ms, score in sorted(points)], colour)
    for row in rows:
        x, colour = to_x(row.mean_ms), colours[row.threads]
        if row.score is None:
            yield _Line([(x, _TOP), (x, _BOTTOM)], colour)
            labels.append(_Text(x, _BOTTOM - 8, f"{row.mode} (time only)", colour=colour))
        else:
            yield _Marker(x, to_y(100 * row.score), colour, is_filled=row in report.modes)
            labels.append(_Text(x, to_y(100 * row.score) + 16, row.mode, colour=colour))
    yield from _position_labels(labels)


def _position_labels(labels: list[_Text]) -> Iterator[_Text]:
    """Move each label beside its point, within the plot, so that it overlaps no earlier label."""
    occupied: list[tuple[float, float, float]] = []
    for label in labels:
        width = _CHARACTER_WIDTH * len(label.text)
        fits = label.x + _LABEL_GAP + width < _WIDTH
        start, y = label.x + _LABEL_GAP if fits else label.x - _LABEL_GAP - width, label.y
        while any(
            abs(y - other_y) < _FONT_SIZE and start < other_end and other_start < start + width
            for other_start, other_end, other_y in occupied
        ):
            y += 2 if label.y < _BOTTOM - 4 * _FONT_SIZE else -2
        occupied.append((start, start + width, y))
        yield label._replace(
            x=start if fits else start + width, y=y, anchor="start" if fits else "end"
        )


def _compute_ticks(low: float, high: float) -> list[float]:
    """Return up to about eight round values that span `low` to `high`."""
    min_step = (high - low) / 8
    magnitude = 10 ** math.floor(math.log10(min_step))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= min_step)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _write_svg(shapes: Sequence[_Shape], file: BinaryIO) -> None:
    style = f"background: white; font: {_FONT_SIZE}px sans-serif"
    root = Element(
        "svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", style=style
    )
    for shape in shapes:
        match shape:
            case _Line(points, colour):
                coordinates = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
                SubElement(root, "polyline", points=coordinates, stroke=colour, fill="none")
            case _Marker(x, y, colour, is_filled):
                geometry = {"cx": f"{x:.1f}", "cy": f"{y:.1f}", "r": str(_MARKER_RADIUS)}
                fill = colour if is_filled else "white"
                SubElement(root, "circle", geometry, stroke=colour, fill=fill)
            case _Text(x, y, text, anchor, colour):
                geometry = {"x": f"{x:.1f}", "y": f"{y:.1f}", "text-anchor": anchor}
                SubElement(root, "text", geometry, fill=colour).text = text
    ElementTree(root).write(file, encoding="utf-8")


def _write_png(shapes: Sequence[_Shape], file: BinaryIO) -> None:
    scale = _SUPERSAMPLING
    image = Image.new("RGB", (scale * _WIDTH, scale * _HEIGHT), "white")
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(scale * _FONT_SIZE)
    for shape in shapes:
        match shape:
            case _Line(points, colour):
                canvas.line([(scale * x, scale * y) for x, y in points], colour, scale)
            case _Marker(x, y, colour, is_filled):
                fill = colour if is_filled else "white"
                canvas.circle((scale * x, scale * y), scale * _MARKER_RADIUS, fill, colour, scale)
            case _Text(x, y, text, anchor, colour):
                pillow_anchor = {"start": "ls", "middle": "ms", "end": "rs"}[anchor]
                canvas.text((scale * x, scale * y), text, colour, font, pillow_anchor)
    image.reduce(scale // 2).save(file, "PNG")
