"""A static classifier on onnxruntime."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper

from bench.peers.source import PIXELS, FoldedModel, Run
from edgeexit.data.images import ImageArray
from edgeexit.graph.quantization import quantize_graph


def convert_model(source: FoldedModel, samples: ImageArray | None, directory: Path) -> None:
    (directory / "model.onnx").write_bytes(build_graph(source, samples))


def build_graph(source: FoldedModel, samples: ImageArray | None) -> bytes:
    """Return the graph that reads a uint8 canvas: in int8, if there are `samples`."""
    model = deepcopy(source.model)
    canvas = helper.make_tensor_value_info("canvas", TensorProto.UINT8, source.blank.shape)
    model.graph.input[0].CopyFrom(canvas)
    model.graph.node.insert(0, helper.make_node("Cast", ["planes"], [PIXELS], to=TensorProto.FLOAT))
    model.graph.node.insert(
        0, helper.make_node("Transpose", ["canvas"], ["planes"], perm=(0, 3, 1, 2))
    )
    graph = bytes(model.SerializeToString())
    if samples is None:
        return graph
    return quantize_graph(graph, "features_1", [{"canvas": sample} for sample in samples])


def load_model(directory: Path, canvas: ImageArray, threads: int) -> Run:
    return bind_graph((directory / "model.onnx").read_bytes(), canvas, threads)


def bind_graph(graph: bytes, canvas: ImageArray, threads: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads spin within a run, which is fastest, but not while another case is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    output, wrap_array = session.get_outputs()[0], onnxruntime.OrtValue.ortvalue_from_numpy
    probabilities = np.zeros(output.shape, np.float32)
    binding = session.io_binding()
    binding.bind_ortvalue_input(session.get_inputs()[0].name, wrap_array(canvas))
    binding.bind_ortvalue_output(output.name, wrap_array(probabilities))

    def run_model() -> NDArray[Any]:
        session.run_with_iobinding(binding)
        return probabilities

    return run_model
