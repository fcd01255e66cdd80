"""Converting a TFLite file to an ONNX graph: channels first, and in the QDQ format if quantized.

LiteRT runs the file once. That gives every shape, and the value of every tensor that does not
depend on the pixels, such as fp16 weights after DEQUANTIZE or a computed reshape target.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray
from onnx import TensorProto, helper

from edgeexit.engines.tflite import has_tflite_identifier
from edgeexit.errors import EdgeExitError
from edgeexit.graph.tensors import Axes, permute_shape
from edgeexit.graph.tflite_import.builder import CHANNELS_FIRST, OnnxGraphBuilder
from edgeexit.graph.tflite_import.interpreter import (
    TfliteInterpreter,
    load_interpreters,
    validate_in_subprocess,
)
from edgeexit.graph.tflite_import.layers import LAYER_CONVERTERS
from edgeexit.graph.tflite_import.shaping import SHAPING_CONVERTERS

CONVERTERS = LAYER_CONVERTERS | SHAPING_CONVERTERS

_OPSET, _IR_VERSION = 18, 10
_MAX_TENSOR_ELEMENTS = 2**28
_OPERATOR_NAMES = {
    code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()
}
_FLOAT_TYPES = (schema.TensorType.FLOAT32, schema.TensorType.FLOAT16)
_CUSTOM_OPERATOR_ERRORS = {
    "edgetpu-custom-op": "The model is compiled for an Edge TPU. "
    "Give the .tflite file that edgetpu_compiler was run on.",
    "TFLite_Detection_PostProcess": "The model is an object detector. "
    "Give a classifier, with one score for each class of the whole image.",
}
_REMEDY = "Convert the model without that layer, or export it to ONNX."


@dataclass(frozen=True)
class ImportedModel:
    model: onnx.ModelProto
    """Its input and outputs are real values, also where the file's are quantized."""
    input_range: tuple[float, float] | None
    """The real values of the lowest and highest integer, if the file's input is 8-bit."""
    is_exact: bool
    """Whether LiteRT rounds no activation. Any quantized tensor makes this False."""
    interpreter: TfliteInterpreter
    input_axes: Axes
    output_indices: dict[str, int]

    def run_original(self, batch: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Return LiteRT's outputs for an input of `model`, by the names that `model` gives them."""
        outputs = self.interpreter.run_model(batch.transpose(np.argsort(self.input_axes).tolist()))
        return {name: outputs[index] for name, index in self.output_indices.items()}


def parse_tflite_model(content: bytes) -> Any:
    """Return the schema's `ModelT`. A damaged file raises any type of exception."""
    if not has_tflite_identifier(content):
        raise ValueError("it lacks the identifier TFL3")
    return schema.ModelT.InitFromPackedBuf(content, 0)


def import_tflite_model(
    content: bytes, size: tuple[int, int] | None = None, is_trusted: bool = False
) -> ImportedModel:
    """Convert a file with one input. `size` is the width and height, where the file has none.

    An unsupported model raises EdgeExitError, and a damaged file any other exception. With
    `is_trusted`, the file is not first tried in a child process, and damage may crash this one.
    """
    model = parse_tflite_model(content)
    subgraph = model.subgraphs[0]
    if len(subgraph.inputs) != 1:
        raise EdgeExitError(
            f"The model has {len(subgraph.inputs)} inputs. Convert it with the image as its input."
        )
    outputs = [int(index) for index in subgraph.outputs if _is_real(subgraph.tensors[index])]
    operators = _select_operators(model, outputs)
    input_index = int(subgraph.inputs[0])
    input_shape, input_axes = _resolve_input(subgraph.tensors[input_index], size)
    for shape in (input_shape, *(tensor.shape for tensor in subgraph.tensors)):
        if shape is not None and math.prod(map(int, shape)) > _MAX_TENSOR_ELEMENTS:
            raise ValueError(f"a tensor has the shape {tuple(map(int, shape))}")
    if not is_trusted:
        validate_in_subprocess(content, input_shape)
    inspectable, interpreter = load_interpreters(content, input_shape)

    builder = OnnxGraphBuilder(subgraph, inspectable)
    _add_input(builder, input_index, input_axes, _is_real(subgraph.tensors[input_index]))
    for name, operator in operators:
        try:
            CONVERTERS[name](builder, operator)
        except NotImplementedError as error:
            raise EdgeExitError(
                f"The TFLite operator {name} is not supported with {error}. {_REMEDY}"
            ) from None
    output_indices = {_add_output(builder, index): index for index in outputs}
    opsets = [helper.make_opsetid("", _OPSET)]
    converted = helper.make_model(builder.graph, opset_imports=opsets, ir_version=_IR_VERSION)
    input_quantization = builder.get_quantization(input_index)
    return ImportedModel(
        onnx.shape_inference.infer_shapes(converted, strict_mode=True),
        input_quantization.value_range if input_quantization else None,
        not any(map(_is_quantized, subgraph.tensors)),
        interpreter,
        input_axes,
        output_indices,
    )


def _is_quantized(tensor: Any) -> bool:
    scales = tensor.quantization and tensor.quantization.scale
    return tensor.type not in _FLOAT_TYPES and scales is not None and any(scales)


def _is_real(tensor: Any) -> bool:
    """Return whether a tensor holds real values, and not indices, strings or raw bytes."""
    return tensor.type in _FLOAT_TYPES or _is_quantized(tensor)


def _get_operator_name(code: Any) -> str:
    if code.customCode:
        return str(code.customCode.decode())
    # Codes below 127 are also, and in old files only, in the deprecated field.
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    return str(_OPERATOR_NAMES.get(number, f"number {number}"))


def _select_operators(model: Any, outputs: list[int]) -> list[tuple[str, Any]]:
    """Return the operators between the pixels and `outputs`, each with its name."""
    subgraph, names = model.subgraphs[0], [_get_operator_name(c) for c in model.operatorCodes]
    for name in names:
        if name in _CUSTOM_OPERATOR_ERRORS:
            raise EdgeExitError(_CUSTOM_OPERATOR_ERRORS[name])
    live, candidates = set(subgraph.inputs), []
    for operator in subgraph.operators:
        if names[operator.opcodeIndex] != "SHAPE" and live.intersection(operator.inputs):
            live.update(operator.outputs)
            candidates.append((names[operator.opcodeIndex], operator))
    needed, selected = set(outputs), []
    for name, operator in reversed(candidates):
        if needed.intersection(operator.outputs):
            needed.update(operator.inputs)
            selected.append((name, operator))
    if unsupported := sorted({name for name, _ in selected} - CONVERTERS.keys()):
        raise EdgeExitError(
            f"The model uses TFLite operators that are not supported: {', '.join(unsupported)}. "
            + _REMEDY
        )
    return selected[::-1]


def _resolve_input(tensor: Any, size: tuple[int, int] | None) -> tuple[tuple[int, ...], Axes]:
    """Return the input's shape, with a batch of 1 if that is dynamic, and its layout in ONNX."""
    signature = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
    shape = [max(int(signature[0]), 1), *map(int, signature[1:])]
    is_channels_last = len(shape) == 4 and shape[3] in (1, 3)
    axes = CHANNELS_FIRST if is_channels_last else tuple(range(len(shape)))
    if min(shape) < 0:
        if size is None:
            raise EdgeExitError(
                "The model's input size is dynamic. Add --size, such as --size 224."
            )
        for axis, length in zip(axes[::-1], size, strict=False):
            shape[axis] = length if shape[axis] < 0 else shape[axis]
    return tuple(shape), axes


def _add_input(builder: OnnxGraphBuilder, index: int, axes: Axes, is_real: bool) -> None:
    name, shape = "image", permute_shape(builder.get_shape(index), axes)
    dtype = np.dtype(np.float32) if is_real else builder.get_dtype(index)
    element_type = helper.np_dtype_to_tensor_dtype(dtype)
    builder.graph.input.append(helper.make_tensor_value_info(name, element_type, shape))
    if not is_real:
        name = builder.add_node("Cast", [name], to=TensorProto.FLOAT)
    builder.write_tensor(index, name, axes)


def _add_output(builder: OnnxGraphBuilder, index: int) -> str:
    shape, name = builder.get_shape(index), f"output_{len(builder.graph.output)}"
    source = builder.read_tensor(index, tuple(range(len(shape))))
    builder.add_node("Identity", [source])
    builder.graph.node[-1].output[0] = name
    builder.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    return name
