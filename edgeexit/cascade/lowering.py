"""Giving each segment of a bundle a TFLite graph, where that computes what the ONNX one does."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from edgeexit.bundle.archive import Bundle
from edgeexit.bundle.manifest import Segment
from edgeexit.bundle.reader import MAX_BYTES
from edgeexit.cascade.segments import compute_segment_tensors
from edgeexit.data.images import ImageArray
from edgeexit.engines.base import Buffers
from edgeexit.engines.registry import load_graph
from edgeexit.errors import EdgeExitError
from edgeexit.graph.lowering import UnsupportedGraphError, lower_graph
from edgeexit.progress import logger, track_progress
from edgeexit.runtime.executor import SegmentExecutor

_TOLERANCES = {"fp32": 1e-3, "int8": 0.05}
"""Of each written tensor's mean absolute error, relative to its mean magnitude. A network that came
quantized has rounding ties, on which the engines differ."""
_MIN_MAGNITUDE = 1e-3
_RESERVED_BYTES = 40 * 2**20
"""For the manifest and the trace."""


def lower_bundle(bundle: Bundle, images: Sequence[ImageArray]) -> Bundle:
    """Return `bundle` with each TFLite graph that matches its ONNX segment on `images`."""
    executor, lowered_graphs = SegmentExecutor(bundle, engine="onnxruntime"), list[bytes | None]()
    free_bytes = MAX_BYTES - _RESERVED_BYTES - sum(map(len, bundle.graphs))
    segments = bundle.manifest.segments
    for index, segment in enumerate(track_progress(segments, "Lowering to TFLite", len(segments))):
        try:
            tflite_file = lower_graph(bundle.graphs[index]).serialize()
            if len(tflite_file) > free_bytes:
                raise EdgeExitError(f"a second copy would pass the limit of {MAX_BYTES >> 20} MB")
            _verify_segment(tflite_file, segment, compute_segment_tensors(executor, index, images))
        except UnsupportedGraphError as error:
            logger.info(f"Segment {index + 1} runs on onnxruntime: it has {error}.")
            lowered_graphs.append(None)
        except (EdgeExitError, RuntimeError) as error:
            logger.info(f"Segment {index + 1} runs on onnxruntime: {str(error).rstrip('.')}.")
            lowered_graphs.append(None)
        else:
            lowered_graphs.append(tflite_file)
            free_bytes -= len(tflite_file)
    return dataclasses.replace(bundle, lowered_graphs=tuple(lowered_graphs))


def _verify_segment(
    tflite_file: bytes, segment: Segment, references: Iterable[tuple[Buffers, Buffers]]
) -> None:
    engine = load_graph("litert", tflite_file, threads=1)
    errors, magnitudes = np.zeros((2, len(segment.writes)))
    for reads, expected in references:
        actual = {name: np.empty_like(values) for name, values in expected.items()}
        engine.bind(reads, actual)()
        errors += [np.abs(actual[name] - values).sum() for name, values in expected.items()]
        magnitudes += [np.abs(values).sum() + _MIN_MAGNITUDE for values in expected.values()]
    for tensor, error, magnitude in zip(segment.writes, errors, magnitudes, strict=True):
        if not error <= _TOLERANCES[segment.precision] * magnitude:
            raise EdgeExitError(f"on LiteRT, {tensor.name} differs by {error / magnitude:.1%}")
