"""HTML rendering: templates, SVG charts and embedded images. Every value is escaped."""

import base64
import io
import re
import warnings
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import cv2
import jinja2
import matplotlib.style
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox
from numpy.typing import NDArray

from edgeexit.data.images import ImageArray
from edgeexit.runtime.preprocess import resize_image

THUMBNAIL_SIZE = 224
_WORSE_BGR, _BETTER_BGR = (16, 104, 232), (232, 128, 40)  # As in style.css.

# matplotlib accepts no CSS variables, so it draws in placeholders that are replaced in the SVG.
_TEXT, _MUTED, _BORDER, _ACCENT, _BACKGROUND = (f"#00000{digit}" for digit in range(1, 6))
_CSS_VARIABLES = {
    _TEXT: "var(--text)",
    _MUTED: "var(--text-muted)",
    _BORDER: "var(--border)",
    _ACCENT: "var(--accent)",
    _BACKGROUND: "var(--background)",
}
_CHART_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A label may contain `$`.
    "font.size": 12,
    "axes.labelcolor": _MUTED,
    "axes.edgecolor": _BORDER,
    "axes.grid": True,
    "grid.color": _BORDER,
    "xtick.color": _MUTED,
    "ytick.color": _MUTED,
}
_CHART_SIZES = {"narrow": (340, 290), "wide": (860, 400)}
"""Width and height by CSS class. Scaling one SVG to every screen would also scale its text."""
_MARKER_COLORS = {
    "primary": (_TEXT, _BACKGROUND),
    "hollow": (_BACKGROUND, _MUTED),
    "minor": (_ACCENT, _BACKGROUND),
}
"""Face and edge color by marker style."""
_MARKER_SIZE = 10
_LABEL_ALIGNMENTS = (("left", "top"), ("right", "bottom"), ("right", "top"), ("left", "bottom"))
"""In order of preference: a rising curve does not cross the first two."""
_MAX_MINOR_LABEL_OVERLAP = 0.1


class Marker(NamedTuple):
    ms: float
    accuracy: float
    label: str
    style: Literal["primary", "hollow", "minor"]
    """A minor marker's label is omitted if it would overlap another label or marker."""


def render_template(template_name: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": _format_percent,
        "points": lambda fraction: _format_signed(100 * fraction, 1),
        "signed": lambda count: _format_signed(count, 0),
        "ms": lambda ms: f"{ms:,.0f}" if ms >= 99.95 else f"{ms:#.3g}",
        "ratio": lambda value: f"{value:z.2f}",
        "times": lambda ratio: f"{ratio:.1f}\N{MULTIPLICATION SIGN}",
        "thousands": lambda count: f"{count:,}",
    }
    return environment.get_template(template_name).render(values)


def render_chart(
    curve: NDArray[Any], markers: Sequence[Marker], x_label: str, y_label: str
) -> Markup:
    """Return inline SVG of accuracy against time, in the colors of the page's theme.

    `curve` has rows of ms and accuracy. Earlier `markers` have priority for label positions.
    """
    description = f"{y_label} against {x_label.lower()}. The table below has the values."
    html = Markup()
    for css_class, size in _CHART_SIZES.items():
        # The salt makes the element ids reproducible, and distinct between the sizes.
        style = _CHART_STYLE | {"svg.hashsalt": css_class}
        with matplotlib.style.context(["default", style]), warnings.catch_warnings():
            # The browser draws the text, so matplotlib's font need not have every glyph.
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")
            svg = _convert_to_svg(_plot_chart(curve, markers, x_label, y_label, size))
        template = Markup('<div class="chart {}" role="img" aria-label="{}">{}</div>')
        html += template.format(css_class, description, svg)
    return html


def encode_thumbnail(image: ImageArray) -> str:
    """Return the `data:` URL of a downscaled copy of `image`, without the file's metadata."""
    height, width = image.shape[:2]
    scale = min(1, THUMBNAIL_SIZE / max(height, width))
    thumbnail = resize_image(image, max(1, round(scale * width)), max(1, round(scale * height)))
    return _encode_data_url("jpeg", thumbnail, cv2.IMWRITE_JPEG_QUALITY, 80)


def encode_heatmap(error_counts: NDArray[Any]) -> str:
    """Return the `data:` URL of a PNG with one pixel per count. Alpha makes it suit any theme."""
    colors = np.where(error_counts[..., None] > 0, _WORSE_BGR, _BETTER_BGR)
    alpha = 255 * np.sqrt(abs(error_counts) / max(1, abs(error_counts).max()))
    return _encode_data_url("png", np.dstack([colors, alpha]).astype(np.uint8))


def _encode_data_url(image_format: str, image: ImageArray, *encoder_options: int) -> str:
    encoded = cv2.imencode(f".{image_format}", image, encoder_options)[1].tobytes()
    return f"data:image/{image_format};base64,{base64.b64encode(encoded).decode()}"


def _format_percent(fraction: float, digits: int = 1) -> str:
    return f"{fraction:.{digits}%}"


def _format_signed(value: float, digits: int) -> str:
    if not round(value, digits):
        return f"{0:.{digits}f}"
    return f"{value:+,.{digits}f}".replace("-", "\N{MINUS SIGN}")


def _plot_chart(
    curve: NDArray[Any],
    markers: Sequence[Marker],
    x_label: str,
    y_label: str,
    size: tuple[int, int],
) -> Figure:
    figure = Figure((size[0] / 72, size[1] / 72), dpi=72, layout="constrained")
    axes = figure.subplots()
    axes.plot(*curve.T, color=_ACCENT, linewidth=2, alpha=0.75, clip_on=False)
    ms, accuracy = np.vstack([curve, *(marker[:2] for marker in markers)]).T
    margin = max(0.08 * np.ptp(accuracy), 0.005)
    axes.set(xlabel=x_label, xlim=(0, 1.05 * ms.max()), ylabel=y_label)
    axes.set_ylim(max(0, accuracy.min() - margin), min(1, accuracy.max() + margin))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
    axes.tick_params(length=0, pad=7)
    # Labels are positioned in pixels, so the layout must be final first.
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    _plot_markers(axes, _merge_markers(axes, markers))
    return figure


def _merge_markers(axes: Axes, markers: Sequence[Marker]) -> list[Marker]:
    """Replace markers that would hide each other by the first, with all their labels."""
    merged: list[Marker] = []
    for marker in markers:
        for index, other in enumerate(merged):
            offset = np.diff(axes.transData.transform([marker[:2], other[:2]]), axis=0)
            if abs(offset).max() < 0.6 * _MARKER_SIZE:
                merged[index] = other._replace(label=f"{other.label}, {marker.label}")
                break
        else:
            merged.append(marker)
    return merged


def _plot_markers(axes: Axes, markers: Sequence[Marker]) -> None:
    """Plot `markers`, each with its label at the corner where the least of it is obscured."""
    centers = axes.transData.transform([marker[:2] for marker in markers])
    occupied = [Bbox([center, center]).padded(_MARKER_SIZE / 2 - 1) for center in centers]
    for marker in markers:
        face, edge = _MARKER_COLORS[marker.style]
        axes.scatter(*marker[:2], _MARKER_SIZE**2, face, ec=edge, lw=2, clip_on=False, zorder=3)
        is_primary = marker.style == "primary"
        candidates = [
            axes.annotate(
                marker.label,
                marker[:2],
                (4 if horizontal == "left" else -4, 5 if vertical == "bottom" else -5),
                textcoords="offset points",
                ha=horizontal,
                va=vertical,
                color=_TEXT if is_primary else _MUTED,
                weight="bold" if is_primary else "normal",
            )
            for horizontal, vertical in _LABEL_ALIGNMENTS
        ]
        boxes = [candidate.get_window_extent() for candidate in candidates]
        costs = [
            sum(_compute_overlap(box, other) for other in occupied)
            + 4 * (1 - _compute_overlap(box, axes.bbox))
            for box in boxes
        ]
        best = int(np.round(costs, 2).argmin())
        if marker.style != "minor" or costs[best] <= _MAX_MINOR_LABEL_OVERLAP:
            occupied.append(boxes[best])
            del candidates[best]
        for candidate in candidates:
            candidate.remove()


def _compute_overlap(box: Bbox, other: Bbox) -> float:
    """Return the fraction of the area of `box` that lies in `other`."""
    intersection = Bbox.intersection(box, other)
    return (
        float(np.prod(intersection.size) / max(box.width * box.height, 1)) if intersection else 0.0
    )


def _convert_to_svg(figure: Figure) -> Markup:
    """Return `figure` as an <svg> element that uses the page's CSS variables."""

    def rewrite_tag(match: re.Match[str]) -> str:
        tag = re.sub(r'^<g id="\w+"', "<g", match[0])  # These ids are the same in every figure.
        return re.sub(r"(?<=: )#\w{6}", lambda color: _CSS_VARIABLES.get(color[0], color[0]), tag)

    buffer = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(buffer, format="svg", transparent=True, metadata=no_metadata)
    svg = buffer.getvalue()
    # matplotlib escapes `<` and `>` in text, so the pattern never matches inside a label.
    return Markup(re.sub(r"<[^>]+>", rewrite_tag, svg[svg.index("<svg") :]))
