"""An ONNX graph of fixed shapes, in a form that is convenient to rewrite."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

Array = NDArray[Any]
Shape = tuple[int, ...]


class EditableGraph:
    """Nodes in execution order, with constants as arrays. Call `reindex` after editing `nodes`."""

    def __init__(self, onnx_file: bytes) -> None:
        model = onnx.shape_inference.infer_shapes(onnx.load_from_string(onnx_file), data_prop=True)
        graph = model.graph
        self.constants: dict[str, Array] = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer
        }
        self.shapes: dict[str, Shape] = {}
        """Of each computed tensor and input whose shape is known and fixed."""
        self.dtypes: dict[str, np.dtype[Any]] = {}
        for value in (*graph.input, *graph.value_info, *graph.output):
            tensor_type = value.type.tensor_type
            shape = tuple(dim.dim_value for dim in tensor_type.shape.dim)
            if tensor_type.HasField("shape") and all(side > 0 for side in shape):
                self.shapes[value.name] = shape
                self.dtypes[value.name] = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        self.inputs = [value.name for value in graph.input if value.name not in self.constants]
        self.outputs = [value.name for value in graph.output]
        self.nodes: list[NodeProto] = []
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constants[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            else:
                self.nodes.append(node)
        self._model = model
        self.reindex()

    def reindex(self) -> None:
        """Drop the nodes that no output needs, and rebuild `producers` and `consumers`."""
        self.nodes = self.find_ancestors(self.outputs)
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers = defaultdict[str, list[NodeProto]](list)
        for node in self.nodes:
            for name in dict.fromkeys(node.input):
                self.consumers[name].append(node)

    def find_ancestors(self, names: Iterable[str]) -> list[NodeProto]:
        """Return the nodes that compute the tensors `names`, in execution order."""
        needed, nodes = set(names), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(filter(None, node.input))
        return nodes[::-1]

    def get_sole_consumer(self, name: str, *op_types: str) -> NodeProto | None:
        """Return the only consumer of tensor `name`, if it matches any `op_types` provided."""
        consumers = self.consumers[name]
        if name in self.outputs or len(consumers) != 1:
            return None
        return consumers[0] if not op_types or consumers[0].op_type in op_types else None

    def get_constant(self, node: NodeProto, input_index: int) -> Array | None:
        """Return an input of `node`, or None if it is absent or computed."""
        names = node.input[input_index : input_index + 1]
        return self.constants.get(names[0]) if names else None

    def set_constant(self, node: NodeProto, input_index: int, values: Array) -> None:
        """Give `node` its own constant as an input. Nodes that shared the old one keep it."""
        node.input.extend([""] * (input_index + 1 - len(node.input)))
        node.input[input_index] = name = f"{node.output[0]}/constant_{len(self.constants)}"
        self.constants[name] = values

    def create_node(
        self, op_type: str, inputs: Sequence[str | Array], output: str, **attributes: Any
    ) -> NodeProto:
        """Return a node for the caller to insert. Arrays among its `inputs` become constants."""
        node = helper.make_node(op_type, [], [output], **attributes)
        for index, value in enumerate(inputs):
            if isinstance(value, str):
                node.input.append(value)
            else:
                self.set_constant(node, index, value)
        return node

    def serialize(self, outputs: Sequence[str] | None = None) -> bytes:
        """Return the ONNX file, optionally with other tensors as its `outputs`."""
        source, nodes = self._model, self.find_ancestors(outputs or self.outputs)
        used_names = dict.fromkeys(name for node in nodes for name in node.input)
        graph = helper.make_graph(
            nodes,
            source.graph.name,
            [value for value in source.graph.input if value.name in self.inputs],
            [*map(helper.make_empty_tensor_value_info, outputs)]
            if outputs
            else source.graph.output,
            [
                numpy_helper.from_array(np.asarray(self.constants[name]), name)
                for name in used_names
                if name in self.constants
            ],
        )
        model = helper.make_model(
            graph, opset_imports=source.opset_import, ir_version=source.ir_version
        )
        model.functions.extend(source.functions)
        return bytes(model.SerializeToString())


def get_attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    attribute = next((entry for entry in node.attribute if entry.name == name), None)
    return default if attribute is None else helper.get_attribute_value(attribute)


def get_clamp_range(graph: EditableGraph, node: NodeProto) -> tuple[float, float] | None:
    """Return the bounds of a Relu, or of a Clip by constants. None for any other node."""
    if node.op_type == "Relu":
        return 0.0, np.inf
    if node.op_type != "Clip" or any(n and n not in graph.constants for n in node.input[1:]):
        return None
    low, high = graph.get_constant(node, 1), graph.get_constant(node, 2)
    return -np.inf if low is None else low.item(), np.inf if high is None else high.item()
