"""Building a bundle from a graph with exits: partition, verify, quantize, lower, calibrate."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx
import torch
from msgspec.structs import replace

from edgeexit.bundle.archive import Bundle
from edgeexit.bundle.manifest import Input, Manifest, Precision
from edgeexit.cascade.costs import estimate_segment_times
from edgeexit.cascade.lowering import lower_bundle
from edgeexit.cascade.precision import select_precisions
from edgeexit.cascade.tracing import trace_network, verify_segments
from edgeexit.data.datasets import Examples, TrainingSet
from edgeexit.estimators import compute_softmax
from edgeexit.graph.partition import partition_model
from edgeexit.policy.rule import zero_negligible
from edgeexit.policy.trace import Floats, Trace, get_trace_capacity
from edgeexit.progress import show_spinner, track_progress
from edgeexit.runtime.calibration import calibrate_bundle
from edgeexit.runtime.executor import SegmentExecutor

_TRACING_IMAGE_COUNT = 4
_RANGE_IMAGE_COUNT = 100
_LOWERING_IMAGE_COUNT = 64
_COMPARISON_IMAGE_COUNT = 400


class CalibrationSample(NamedTuple):
    """The images to calibrate on, where they are more than a held-out set."""

    examples: Examples
    copy_fraction: float
    """As in `Trace`."""
    logit_offsets: Floats | float = 0.0
    score_offsets: Floats | float = 0.0
    """For images that the heads were fitted on: each cross-fitted output minus the final head's, of
    shape (exits, images, classes) and (exits, images). Added to the finished bundle's outputs, they
    give held-out outputs that include its quantization error."""


def export_network(
    network: torch.nn.Module,
    inputs: Sequence[Input],
    data: TrainingSet,
    source: dict[str, str],
    precision: Precision | None,
    target: str,
    sample: CalibrationSample | None = None,
) -> Bundle:
    """Return a calibrated bundle of `network`.

    `network` takes the `inputs`. Its output dict has, for each exit N from 1, `probabilities_N`,
    the `features_N` that its head reads, and optionally `unfamiliarity_N`.
    """
    manifest = Manifest(
        labels=data.labels, groups=data.groups, inputs=tuple(inputs), segments=(), source=source
    )
    with show_spinner("Exporting to ONNX"):
        bundle = partition_bundle(trace_network(network, inputs), manifest)
        verify_segments(
            network,
            bundle,
            (image for image, _ in data.training.sample_balanced(_TRACING_IMAGE_COUNT)),
        )
    if precision != "fp32":
        bundle = quantize_bundle(bundle, data.training, data.validation, precision, target)
    return finish_bundle(bundle, data.validation, target, sample)


def partition_bundle(model: onnx.ModelProto, manifest: Manifest) -> Bundle:
    """Return a bundle of `model`'s segments, and the rest of `manifest`."""
    segments, graphs = zip(*partition_model(model), strict=True)
    return Bundle(
        replace(manifest, segments=segments), tuple(graph.SerializeToString() for graph in graphs)
    )


def quantize_bundle(
    bundle: Bundle,
    training: Examples,
    validation: Examples,
    precision: Precision | None,
    target: str,
) -> Bundle:
    """Return `bundle` in int8: all of it if that is the `precision`, or else where it is better."""
    samples = [image for image, _ in training.sample_balanced(_RANGE_IMAGE_COUNT)]
    compared = validation.sample_balanced(_COMPARISON_IMAGE_COUNT)
    return select_precisions(bundle, samples, compared, precision == "int8", target)


def finish_bundle(
    bundle: Bundle, validation: Examples, target: str, sample: CalibrationSample | None = None
) -> Bundle:
    """Return `bundle` lowered, with thresholds solved for `target` on the graphs that will run."""
    images = [image for image, _ in validation.sample_balanced(_LOWERING_IMAGE_COUNT)]
    bundle = lower_bundle(bundle, images)
    bundle = dataclasses.replace(bundle, manifest=replace(bundle.manifest, target=target))
    executor = SegmentExecutor(bundle)
    if sample:
        trace = _record_sample_trace(executor, sample)
    else:
        capacity = get_trace_capacity(len(bundle.graphs), len(bundle.manifest.labels))
        validation = validation.sample_balanced(capacity)
        trace = executor.record_trace(track_progress(validation, "Calibrating", len(validation)))
    return calibrate_bundle(bundle, trace, estimate_segment_times(bundle, target))


def _record_sample_trace(executor: SegmentExecutor, sample: CalibrationSample) -> Trace:
    # `record_trace` would drop the small probabilities that an offset may raise.
    cache, examples, logits, scores = executor.acquire_cache(), sample.examples, [], []
    for image, _ in track_progress(examples, "Calibrating", len(examples)):
        cache.run_all_segments(image)
        logits.append(np.log(np.maximum(cache.probabilities, np.finfo(np.float32).tiny)))
        scores.append(np.concatenate(cache.ood_scores))
    probabilities = compute_softmax(np.stack(logits, 1) + sample.logit_offsets)
    return Trace(
        zero_negligible(probabilities.astype(np.float32)),
        (np.stack(scores, 1) + sample.score_offsets).astype(np.float32),
        examples.targets.astype(np.int32),
        sample.copy_fraction,
    )
