"""Estimating a bundle's segment times on the target board, without running anything."""

from collections.abc import Sequence
from contextlib import suppress

from edgeexit.bundle.archive import Bundle
from edgeexit.bundle.costs import DEFAULT_TARGET, estimate_ms_from_macs, scale_to_target
from edgeexit.bundle.manifest import Input
from edgeexit.graph.cost_model import estimate_pi_latency_ms
from edgeexit.graph.lowering import Program, UnsupportedGraphError, lower_graph


def estimate_segment_times(bundle: Bundle, target: str = DEFAULT_TARGET) -> tuple[float, ...]:
    """Return each segment's milliseconds on one core of `target`, with the inputs it first uses.

    Before `bundle` is lowered, each segment that has a TFLite form is taken to run on LiteRT.
    """
    times = []
    for index, segment in enumerate(bundle.manifest.segments):
        model_inputs = bundle.manifest.get_first_used_inputs(index)
        program = None
        if not bundle.lowered_graphs or bundle.lowered_graphs[index]:
            with suppress(UnsupportedGraphError):
                program = lower_graph(bundle.graphs[index])
        if program:
            ms = estimate_pi_latency_ms(program, model_inputs)
        else:
            ms = estimate_input_ms(model_inputs)
            ms += estimate_ms_from_macs(segment.macs, "onnxruntime", segment.precision)
        times.append(round(scale_to_target(ms, target), 4))
    return tuple(times)


def estimate_input_ms(model_inputs: Sequence[Input]) -> float:
    """Return the default target's time for an empty segment that resizes to `model_inputs`."""
    return estimate_pi_latency_ms(Program([], [], []), model_inputs)
