"""Choosing each segment's precision, by its accuracy in int8 and its time on the target board."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from edgeexit.bundle.archive import Bundle
from edgeexit.bundle.manifest import Precision
from edgeexit.cascade.costs import estimate_segment_times
from edgeexit.cascade.segments import compute_segment_tensors
from edgeexit.data.datasets import Examples
from edgeexit.data.images import ImageArray
from edgeexit.graph.quantization import quantize_graph
from edgeexit.policy.trace import Trace
from edgeexit.progress import logger, track_progress
from edgeexit.runtime.executor import SegmentExecutor

_MAX_LAST_EXIT_LOSS, _MAX_EARLY_EXIT_LOSS = 0.005, 0.02
"""Expected losses of accuracy, by the fp32 exit's own probabilities. An early exit may lose more,
since its thresholds are solved on its int8 outputs."""


def select_precisions(
    bundle: Bundle,
    calibration_images: Sequence[ImageArray],
    validation: Examples,
    force_int8: bool,
    target: str,
) -> Bundle:
    """Return the fp32 `bundle` with int8 segments wherever that costs neither accuracy nor time."""
    float_executor, selected = SegmentExecutor(bundle), bundle
    for index, graph in enumerate(track_progress(bundle.graphs, "Quantizing", len(bundle.graphs))):
        tensors = compute_segment_tensors(float_executor, index, calibration_images)
        quantized = quantize_graph(graph, f"features_{index + 1}", [reads for reads, _ in tensors])
        if quantized != graph:
            selected = _replace_segment(selected, index, quantized, "int8")
    indices = [i for i, s in enumerate(selected.manifest.segments) if s.precision == "int8"]
    if not indices:
        return bundle

    def measure_trace(candidate: Bundle, precision: Precision) -> Trace:
        return SegmentExecutor(candidate).record_trace(
            track_progress(validation, f"Measuring {precision}", len(validation))
        )

    float_times, int8_times = (
        estimate_segment_times(variant, target) for variant in (bundle, selected)
    )
    reference, trace = measure_trace(bundle, "fp32"), measure_trace(selected, "int8")
    for index in indices:
        expected, actual = (t.probabilities[index].argmax(axis=1) for t in (reference, trace))
        reason = None
        if _is_too_lossy(reference, trace, index):
            reason = "int8 changes too many predictions"
        elif int8_times[index] > float_times[index]:
            reason = "int8 is slower"
        keeps_float = reason and not force_int8
        logger.info(
            f"Segment {index + 1} on a {target}: {float_times[index]:.3g} ms as fp32, and "
            f"{int8_times[index]:.3g} ms as int8 ({np.mean(expected == actual):.1%} agreement). "
            f"Keeping {f'fp32, as {reason}' if keeps_float else 'int8'}."
        )
        if keeps_float:
            selected = _replace_segment(selected, index, bundle.graphs[index], "fp32")
            # Later exits read this segment, so its errors must not count against them.
            if any(_is_too_lossy(reference, trace, later) for later in indices if later > index):
                trace = measure_trace(selected, "int8")
    return selected


def _is_too_lossy(reference: Trace, trace: Trace, exit_index: int) -> bool:
    """Use the expected loss, which has less variance than a difference of accuracies."""
    probabilities = reference.probabilities[exit_index]
    predicted = trace.probabilities[exit_index].argmax(axis=1)
    loss = (probabilities.max(axis=1) - probabilities[np.arange(len(predicted)), predicted]).mean()
    is_last = exit_index == len(reference.probabilities) - 1
    return bool(loss > (_MAX_LAST_EXIT_LOSS if is_last else _MAX_EARLY_EXIT_LOSS))


def _replace_segment(bundle: Bundle, index: int, graph: bytes, precision: Precision) -> Bundle:
    segments, graphs = list(bundle.manifest.segments), list(bundle.graphs)
    segments[index], graphs[index] = replace(segments[index], precision=precision), graph
    manifest = replace(bundle.manifest, segments=tuple(segments))
    return dataclasses.replace(bundle, manifest=manifest, graphs=tuple(graphs))
