"""Small edits of ONNX graphs, and sessions that run them."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from edgeexit.files import create_scratch_directory
from edgeexit.graph.partition import find_upstream_nodes


def copy_model(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def add_node(
    graph: onnx.GraphProto,
    op_type: str,
    inputs: Iterable[str | NDArray[Any]],
    name: str,
    **attributes: Any,
) -> str:
    """Append a node that writes the tensor `name`, and return `name`. Arrays become constants."""
    names = []
    for index, value in enumerate(inputs):
        names.append(value if isinstance(value, str) else f"{name}/{index}")
        if not isinstance(value, str):
            graph.initializer.append(numpy_helper.from_array(value, names[-1]))
    graph.node.append(helper.make_node(op_type, names, [name], **attributes))
    return name


def to_int64(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)


def rename_tensors(model: onnx.ModelProto, get_name: Callable[[str], str]) -> onnx.ModelProto:
    """Return `model` with each tensor's name replaced by `get_name(name)`."""
    editable = onnx_ir.from_proto(model)
    values = onnx_ir.convenience.create_value_mapping(editable.graph)
    onnx_ir.convenience.rename_values(list(values.values()), list(map(get_name, values)))
    return onnx_ir.to_proto(editable)


def remove_metadata(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` without the stack traces, and so the paths, of the machine that made it."""
    editable = ClearMetadataAndDocStringPass()(onnx_ir.from_proto(model)).model
    for value in onnx_ir.convenience.create_value_mapping(editable.graph).values():
        value.metadata_props.clear()
    return onnx_ir.to_proto(editable)


def get_opset(model: onnx.ModelProto) -> int:
    return int(max(o.version for o in model.opset_import if o.domain in ("", "ai.onnx")))


def set_outputs(graph: onnx.GraphProto, names: Iterable[str]) -> None:
    """Make these float tensors the outputs, with shapes left to inference."""
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
    del graph.output[:]
    graph.output.extend(outputs)


def get_scalar(graph: onnx.GraphProto, name: str) -> float | None:
    """Return the value of the tensor `name`, if it is a constant with one element."""
    tensors = [tensor for tensor in graph.initializer if tensor.name == name]
    for node in graph.node:
        if node.op_type == "Constant" and node.output[0] == name:
            value = helper.get_attribute_value(node.attribute[0])
            is_tensor = isinstance(value, onnx.TensorProto)
            tensors.append(value if is_tensor else numpy_helper.from_array(np.array(value)))
    if not tensors or math.prod(tensors[0].dims) != 1:
        return None
    return float(numpy_helper.to_array(tensors[0]).item())


def remove_unused_nodes(graph: onnx.GraphProto) -> None:
    nodes = find_upstream_nodes(graph, [output.name for output in graph.output])[::-1]
    del graph.node[:]
    graph.node.extend(nodes)


def uses_float16(graph: onnx.GraphProto) -> bool:
    return any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in _list_constants(graph))


def convert_to_float32(graph: onnx.GraphProto) -> None:
    """Replace float16, which CPUs run slower and the int8 quantizer does not take, in place."""
    float16, float32 = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    for tensor in _list_constants(graph):
        if tensor.data_type == float16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i == float16:
                attribute.i = float32


def _list_constants(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    attributes = (attribute for node in graph.node for attribute in node.attribute)
    return [
        *graph.initializer,
        *(attribute.t for attribute in attributes if attribute.HasField("t")),
    ]


def create_session(
    model: onnx.ModelProto, optimized_path: Path | None = None, optimize: bool = True
) -> onnxruntime.InferenceSession:
    """Without `optimize`, no operator is fused. `optimized_path` receives the folded graph."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if optimized_path:
        # The basic level writes only standard operators, which run on every processor.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(optimized_path)
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )


def fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` with its constants, norms and transposes folded, and its shapes inferred."""
    with create_scratch_directory() as directory:
        create_session(model, Path(directory, "folded.onnx"))
        folded = onnx.load(Path(directory, "folded.onnx"))
    used_domains = {"", *(node.domain for node in folded.graph.node)}
    opsets = [opset for opset in folded.opset_import if opset.domain in used_domains]
    del folded.opset_import[:]
    folded.opset_import.extend(opsets)
    return onnx.shape_inference.infer_shapes(folded, data_prop=True)
