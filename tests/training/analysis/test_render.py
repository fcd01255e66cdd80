import re

import matplotlib
import numpy as np
import pytest

from edgeexit.training.analysis.render import Marker, render_chart
from tests.training.analysis.pages import ParsedPage

CURVE = np.array([[1, 0.5], [2, 0.8], [10, 0.9]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "label", [r"$5 or $\undefined", "</text><script>&amp;", "fill: #000001", "コマドリ"]
)
def test_render_chart_special_characters_in_label_stay_text(label):
    with matplotlib.rc_context({"text.usetex": True}):  # As in a user's matplotlibrc.
        page = ParsedPage(render_chart(CURVE, [Marker(2, 0.8, label, "primary")], "ms", "Accuracy"))
    assert label in page.text
    assert "script" not in page.tags


def test_render_chart_all_colors_follow_theme():
    styles = ("primary", "hollow", "minor")
    markers = [Marker(*point, style, style) for point, style in zip(CURVE, styles, strict=True)]
    colors = re.findall(r'(?:fill|stroke): ([^;"]+)', render_chart(CURVE, markers, "ms", "y"))
    variables = ("text", "text-muted", "border", "accent", "background")
    assert set(colors) == {"none", *(f"var(--{name})" for name in variables)}


def test_render_chart_coinciding_markers_share_one_label():
    markers = [Marker(2, 0.8, "eco", "primary"), Marker(2.01, 0.8, "exit 1", "hollow")]
    assert "eco, exit 1" in ParsedPage(render_chart(CURVE, markers, "ms", "Accuracy")).text
