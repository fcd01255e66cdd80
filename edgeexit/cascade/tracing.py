"""Tracing a torch network to one ONNX graph, and verifying the segments against it."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
import torch

from edgeexit.bundle.archive import Bundle
from edgeexit.bundle.manifest import Input
from edgeexit.data.images import ImageArray
from edgeexit.errors import EdgeExitError
from edgeexit.graph.edit import remove_metadata
from edgeexit.runtime.executor import SegmentExecutor

OPSET, IR_VERSION = 18, 10
"""Old enough for every onnxruntime that a device may have."""
_TOLERANCE = 1e-3


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Silence the exporter's warnings, which no user can act on."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def trace_network(network: torch.nn.Module, inputs: Sequence[Input]) -> onnx.ModelProto:
    """Return the graph of `network`, which takes the `inputs` and gives a dict of tensors."""
    network.eval().to(memory_format=torch.contiguous_format)
    zeros = {
        model_input.name: torch.from_numpy(np.zeros(model_input.shape, model_input.dtype))
        for model_input in inputs
    }
    return trace_module(network, zeros)


def trace_module(network: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> onnx.ModelProto:
    """Return the graph of `network` for tensors like `inputs`, named by them and by its dict."""
    network.eval()
    example = tuple(inputs.values())
    with torch.no_grad(), _suppress_warnings():
        program = torch.onnx.export(
            network,
            example,
            input_names=list(inputs),
            output_names=list(network(*example)),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    if program is None:
        raise EdgeExitError("torch could not export the network. Upgrade torch.")
    model: onnx.ModelProto = program.model_proto
    model.ir_version = IR_VERSION
    return remove_metadata(model)


def verify_segments(network: torch.nn.Module, bundle: Bundle, images: Iterable[ImageArray]) -> None:
    """Raise unless the fp32 segments match torch on `images`, at every exit."""
    cache = SegmentExecutor(bundle).acquire_cache()
    for image in images:
        cache.run_all_segments(image)
        with torch.no_grad():
            expected = network(
                *(torch.tensor(cache.tensors[i.name]) for i in bundle.manifest.inputs)
            )
        for number, segment in enumerate(bundle.manifest.segments, 1):
            for name in filter(None, (segment.probabilities, segment.unfamiliarity)):
                if not np.allclose(cache.tensors[name], expected[name], _TOLERANCE, _TOLERANCE):
                    raise EdgeExitError(
                        f"The exported graph differs from torch at exit {number} ({name}), so no "
                        "model was written. Upgrade torch, onnx and onnxruntime."
                    )
