"""A stage: a classifier at one input size, from the device's uint8 image to logits."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx.inliner
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

from edgeexit.bundle.manifest import Input
from edgeexit.cascade.errors import wrap_errors
from edgeexit.cascade.networks.classifier import ReferenceClassifier, Size
from edgeexit.cascade.networks.outputs import ScoreOutput
from edgeexit.cascade.tracing import IR_VERSION, OPSET
from edgeexit.errors import EdgeExitError
from edgeexit.graph.edit import (
    add_node,
    convert_to_float32,
    copy_model,
    create_session,
    fold_constants,
    get_opset,
    remove_unused_nodes,
    rename_tensors,
    set_outputs,
    to_int64,
)
from edgeexit.graph.partition import get_shapes
from edgeexit.graph.qdq import add_cut_points
from edgeexit.graph.resizing import make_poolings_global, make_reshapes_dynamic

_SIZE_SEVENTHS = (2, 3, 4, 5)
"""The smaller sizes to try: 64, 96, 128 and 160 pixels for 224."""
_MIN_PROBABILITY = np.array(1e-30, np.float32)


@dataclass(frozen=True)
class Stage:
    model: onnx.ModelProto
    """Every shape in it is fixed, and no other stage has its tensor names."""
    input: Input
    logits: tuple[str, ...]
    """The network's built-in exits, by depth, each of shape (1, classes)."""
    layers: tuple[str, ...]
    """The tensors that the user chose to branch at."""
    title: str


def list_smaller_sizes(size: Size) -> list[Size]:
    """Return the sizes to try, in steps that a network's strides are likely to divide."""
    step = 32 if min(size) >= 160 else 16 if min(size) >= 64 else 8
    sizes = {tuple(step * round(side * n / 7 / step) for side in size) for n in _SIZE_SEVENTHS}
    return sorted((w, h) for w, h in sizes if 2 * step <= min(w, h) < min(size))


def format_size(size: Size) -> str:
    return f"{size[0]} px" if size[0] == size[1] else f"{size[0]}x{size[1]} px"


def create_stage(classifier: ReferenceClassifier, size: Size, key: str, title: str) -> Stage:
    """Return the stage at `size`, with names prefixed by `key`. Raises if the size is invalid."""
    is_native_size = size == classifier.size
    remedy = "Export it again, with a batch of 1." if is_native_size else "Choose another size."
    with wrap_errors(f"The network cannot run on one image of {size[0]}x{size[1]} px", remedy):
        model = _upgrade_model(classifier)
        if classifier.batch > 1:
            _remove_batch(model.graph, classifier.batch)
        if not is_native_size:
            _make_size_dynamic(model, classifier)
        image_input = _prepend_preprocessing(model.graph, classifier, size)
        logits = [_add_logits_nodes(model.graph, scores) for scores in classifier.scores]
        set_outputs(model.graph, [*logits, *classifier.source.branch_at])
        remove_unused_nodes(model.graph)
        convert_to_float32(model.graph)
        model = add_cut_points(fold_constants(model))
        # Only a run checks that a feature map fits its dense layer.
        create_session(model).run(logits, {image_input.name: np.zeros(image_input.shape, np.uint8)})
        shapes = get_shapes(model.graph)
        # A fixed reshape may accept another size, and give several meaningless rows.
        if any(shapes[name] != (1, classifier.class_count) for name in logits):
            raise ValueError(f"its output has shape {shapes[logits[-1]]}")
    if control_ops := {node.op_type for node in model.graph.node} & {"If", "Loop", "Scan"}:
        raise EdgeExitError(
            f"The network has control flow (ONNX {control_ops.pop()}), so it cannot be split. "
            "Export it without that."
        )

    def prefix_name(name: str) -> str:
        return f"image_{key}" if name == image_input.name else f"{key}/{name}"

    model = rename_tensors(model, prefix_name)
    model.ir_version = IR_VERSION
    return Stage(
        model,
        replace(image_input, name=prefix_name(image_input.name)),
        tuple(map(prefix_name, logits)),
        tuple(map(prefix_name, classifier.source.branch_at)),
        title,
    )


def _upgrade_model(classifier: ReferenceClassifier) -> onnx.ModelProto:
    """Return a copy in which initializers are not inputs, and inferred shapes are removed."""
    model = copy_model(classifier.source.model)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    if get_opset(model) < OPSET:
        model = onnx.version_converter.convert_version(model, OPSET)
    model.ir_version = IR_VERSION
    del model.graph.input[:], model.graph.value_info[:]
    model.graph.input.append(classifier.input)
    return model


def _remove_batch(graph: onnx.GraphProto, batch: int) -> None:
    """Exporters write a fixed batch into the first value of each constant shape."""
    constants = {weights.name: weights for weights in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    for index, node in enumerate(graph.node):
        if node.op_type in ("Reshape", "Expand") and node.input[1] in constants:
            shape = numpy_helper.to_array(constants[node.input[1]]).copy()
            if len(shape) and shape[0] > 0 and shape[0] % batch == 0:
                shape[0] //= batch
                node.input[1] = f"edgeexit/shape {index}"
                graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))


def _make_size_dynamic(model: onnx.ModelProto, classifier: ReferenceClassifier) -> None:
    native_model = copy_model(model)
    _prepend_preprocessing(native_model.graph, classifier, classifier.size)
    set_outputs(native_model.graph, [])
    shapes = get_shapes(onnx.shape_inference.infer_shapes(native_model, data_prop=True).graph)
    make_poolings_global(model.graph, shapes)
    make_reshapes_dynamic(model.graph, shapes)


def _prepend_preprocessing(
    graph: onnx.GraphProto, classifier: ReferenceClassifier, size: Size
) -> Input:
    """Put the preprocessing in front of the network, and return the input that it reads."""
    image_input = classifier.preprocessing.describe_input(
        "edgeexit/image", size, classifier.channels
    )
    network, preprocessing = list(graph.node), classifier.preprocessing
    del graph.node[:], graph.input[:]
    graph.input.append(
        helper.make_tensor_value_info(image_input.name, TensorProto.UINT8, image_input.shape)
    )
    # Channels first, before the arithmetic: broadcasting over a last axis of 3 is slow.
    x = add_node(graph, "Transpose", [image_input.name], "edgeexit/planes", perm=[0, 3, 1, 2])
    if preprocessing.channel_order == "rgb":
        x = add_node(graph, "Gather", [x, to_int64(2, 1, 0)], "edgeexit/rgb", axis=1)
    x = add_node(graph, "Cast", [x], "edgeexit/floats", to=TensorProto.FLOAT)
    scale, shift = (
        values.reshape(-1, 1, 1)
        for values in preprocessing.compute_scale_and_shift(image_input.channels)
    )
    x = add_node(
        graph, "Add", [add_node(graph, "Mul", [x, scale], "edgeexit/scaled"), shift], "edgeexit/in"
    )
    if classifier.layout == "NHWC":
        x = add_node(graph, "Transpose", [x], "edgeexit/channels last", perm=[0, 2, 3, 1])
    elif classifier.layout == "NHW":
        x = add_node(graph, "Squeeze", [x, to_int64(1)], "edgeexit/grey")
    add_node(
        graph, "Cast", [x], classifier.input.name, to=classifier.input.type.tensor_type.elem_type
    )
    graph.node.extend(network)
    return image_input


def _add_logits_nodes(graph: onnx.GraphProto, scores: ScoreOutput) -> str:
    name = f"edgeexit/{scores.name}"
    x = scores.tensor
    producer = next((node for node in graph.node if x in node.output), None)
    if producer and producer.op_type == "QuantizeLinear":
        x = add_node(graph, "DequantizeLinear", [x, *producer.input[1:]], f"{name}/real")
    x = add_node(graph, "Cast", [x], f"{name}/float", to=TensorProto.FLOAT)
    x = add_node(graph, "Reshape", [x, to_int64(1, -1)], f"{name}/row")
    if scores.width == 1:
        return add_node(graph, "Concat", [np.zeros((1, 1), np.float32), x], f"{name}/both", axis=1)
    if scores.are_probabilities and not scores.activation:
        x = add_node(
            graph,
            "Log",
            [add_node(graph, "Max", [x, _MIN_PROBABILITY], f"{name}/above 0")],
            f"{name}/log",
        )
    return x
