from functools import partial

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

from edgeexit import EdgeExitError
from edgeexit.bundle.archive import Bundle
from edgeexit.bundle.costs import estimate_timings
from edgeexit.cascade import lowering
from edgeexit.cascade.build import finish_bundle
from edgeexit.cascade.costs import estimate_segment_times
from edgeexit.data.datasets import Examples
from edgeexit.graph.lowering import lower_graph
from edgeexit.runtime.executor import SegmentExecutor
from tests.models import generate_labelled_images, get_colour_bundle

IMAGES, TARGETS = zip(*generate_labelled_images(60), strict=True)
EXAMPLES = Examples(IMAGES, np.array(TARGETS))


def replace_operator(graph, old, new):
    model = onnx.load_from_string(graph)
    next(node for node in model.graph.node if node.op_type == old).op_type = new
    return model.SerializeToString()


def test_finish_bundle_trace_is_what_litert_gives(log_messages):
    bundle = finish_bundle(get_colour_bundle(), EXAMPLES, "pi3b+")
    assert not log_messages
    executor = SegmentExecutor(bundle)
    assert [engine.name for engine in executor.engines] == ["litert"] * 3
    assert np.array_equal(executor.record_trace(EXAMPLES).probabilities, bundle.trace.probabilities)


def test_finish_bundle_unsupported_segment_runs_on_onnxruntime(log_messages):
    source = get_colour_bundle()
    first, second, third = source.graphs
    bundle = Bundle(source.manifest, (first, replace_operator(second, "Abs", "Erf"), third))
    bundle = finish_bundle(bundle, EXAMPLES, "pi3b+")
    assert [engine.name for engine in SegmentExecutor(bundle).engines] == [
        "litert",
        "onnxruntime",
        "litert",
    ]
    assert log_messages == ["Segment 2 runs on onnxruntime: it has the operator Erf."]


def test_lower_bundle_wrong_translation_is_dropped(monkeypatch, log_messages):
    mistranslate = partial(replace_operator, old="Abs", new="Neg")
    monkeypatch.setattr(lowering, "lower_graph", lambda graph: lower_graph(mistranslate(graph)))
    bundle = lowering.lower_bundle(get_colour_bundle(), IMAGES)
    assert bundle.lowered_graphs == (None, None, None)
    assert "unfamiliarity_1 differs" in log_messages[0]


def test_finish_bundle_times_follow_target_and_not_clock(monkeypatch):
    default = finish_bundle(get_colour_bundle(), EXAMPLES, "pi3b+").manifest
    monkeypatch.setattr(
        SegmentExecutor, "time_segments", lambda _: pytest.fail("the clock was read")
    )
    slow = finish_bundle(get_colour_bundle(), EXAMPLES, "zero2w").manifest
    times = [segment.ms for segment in default.segments]
    assert (default.target, slow.target) == ("pi3b+", "zero2w")
    assert [s.ms for s in slow.segments] == pytest.approx([1.4 * ms for ms in times], rel=1e-3)
    assert estimate_timings(slow, "Pi 3B+") == pytest.approx(times, rel=1e-3)
    assert times == list(estimate_segment_times(get_colour_bundle()))


def test_estimate_timings_without_target_ignores_stored_times():
    manifest = get_colour_bundle().manifest
    segments = tuple(replace(segment, ms=1e6, macs=300_000_000) for segment in manifest.segments)
    # The simulated Pi runs MobileNetV2's 300 million MACs in 226 ms on onnxruntime.
    assert estimate_timings(replace(manifest, segments=segments))[0] == pytest.approx(226, rel=0.05)


def test_estimate_timings_unknown_target_lists_choices():
    with pytest.raises(EdgeExitError, match=r"pi3b\+, pi3b, zero2w"):
        estimate_timings(get_colour_bundle().manifest, "pi9")
