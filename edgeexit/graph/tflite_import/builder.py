"""The ONNX graph under construction, and the layout and quantization of each converted tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from edgeexit.graph.tensors import Axes, Uint8Quantization, dequantize_array, is_row_major
from edgeexit.graph.tflite_import.interpreter import TfliteInterpreter

Operand = str | NDArray[Any]

CHANNELS_FIRST: Axes = (0, 3, 1, 2)
_UINT8_OFFSETS = {schema.TensorType.UINT8: 0, schema.TensorType.INT8: 128}


@dataclass(frozen=True)
class ImportedValue:
    """A float ONNX tensor that holds the real values of a TFLite tensor."""

    name: str
    axes: Axes
    """The TFLite tensor's axes, in the order in which the ONNX tensor stores them."""
    shape: tuple[int, ...]
    """Of the TFLite tensor."""
    quantization: Uint8Quantization | None

    @property
    def is_row_major(self) -> bool:
        """Whether its elements are in the same order in both formats."""
        return is_row_major(self.shape, self.axes)


def as_int64(values: Any) -> NDArray[np.int64]:
    return np.array(values, np.int64)


class OnnxGraphBuilder:
    """Appends nodes to `graph`. Methods take TFLite tensor indices.

    A tensor keeps the layout that its producer gave it, and is transposed only for a consumer
    that needs another. Each 8-bit activation becomes a QuantizeLinear and DequantizeLinear pair.
    """

    def __init__(self, subgraph: Any, interpreter: TfliteInterpreter) -> None:
        self.graph = onnx.GraphProto(name="tflite")
        self.values: dict[int, ImportedValue] = {}
        self.deferred_pads: dict[int, list[int]] = {}
        """Zero padding, in ONNX order, that the convolutions reading a tensor must add."""
        self._subgraph, self._interpreter = subgraph, interpreter
        self._transposed: dict[tuple[ImportedValue, Axes], str] = {}

    def get_shape(self, index: int) -> tuple[int, ...]:
        return self._interpreter.get_tensor(index).shape

    def get_dtype(self, index: int) -> np.dtype[Any]:
        return self._interpreter.get_tensor(index).dtype

    def get_consumers(self, index: int) -> list[Any]:
        """Return the operators that read a tensor, and None if it is an output of the model."""
        consumers = [operator for operator in self._subgraph.operators if index in operator.inputs]
        return consumers + [None] * (index in self._subgraph.outputs)

    def get_quantization(self, index: int) -> Uint8Quantization | None:
        """Return the parameters of an 8-bit tensor. 16-bit activations are computed in floats."""
        scales, zero_points = self._get_scales_and_zero_points(index)
        offset = _UINT8_OFFSETS.get(self._subgraph.tensors[index].type)
        if offset is None or len(scales) != 1:
            return None
        return Uint8Quantization(float(scales[0]), int(zero_points[0]) + offset)

    def get_constant(self, index: int) -> NDArray[Any]:
        """Return, as stored, a tensor that does not depend on the pixels."""
        if index in self.values:
            raise NotImplementedError("weights or parameters that depend on the image")
        return self._interpreter.get_tensor(index)

    def get_real_constant(self, index: int) -> NDArray[np.float32]:
        """Return a constant as float32, dequantized if necessary."""
        stored, (scales, zero_points) = (
            self.get_constant(index),
            self._get_scales_and_zero_points(index),
        )
        if not len(scales):
            return stored.astype(np.float32)
        axis = self._subgraph.tensors[index].quantization.quantizedDimension
        # Old converters give a bias the axis of its kernel.
        return dequantize_array(stored, scales, zero_points, min(axis, stored.ndim - 1))

    def add_node(self, op_type: str, operands: Sequence[Operand], **attributes: Any) -> str:
        """Append a node, and return the name of its output. Arrays become initializers."""
        output = f"{op_type.lower()}_{len(self.graph.node)}"
        names = []
        for input_index, operand in enumerate(operands):
            names.append(operand if isinstance(operand, str) else f"{output}_operand_{input_index}")
            if not isinstance(operand, str):
                self.graph.initializer.append(numpy_helper.from_array(operand, names[-1]))
        self.graph.node.append(helper.make_node(op_type, names, [output], **attributes))
        return output

    def add_quantization(self, name: str, quantization: Uint8Quantization | None) -> str:
        if quantization is None:
            return name
        integers = self.add_node("QuantizeLinear", [name, *quantization.operands])
        return self.add_node("DequantizeLinear", [integers, *self.graph.node[-1].input[1:]])

    def read_tensor(self, index: int, axes: Axes) -> Operand:
        """Return a tensor in the layout `axes`. A constant is first broadcast to that rank."""
        if index not in self.values:
            quantization = self.get_quantization(index)
            array = self.get_constant(index) if quantization else self.get_real_constant(index)
            if array.ndim:
                array = array.reshape((1,) * (len(axes) - array.ndim) + array.shape).transpose(axes)
            if quantization is None:
                return array
            offset = 128 if array.dtype == np.int8 else 0
            array = np.asarray(array.astype(np.int16) + offset, np.uint8)
            return self.add_node("DequantizeLinear", [array, *quantization.operands])
        value = self.values[index]
        if value.axes == axes:
            return value.name
        if (value, axes) not in self._transposed:
            perm = [value.axes.index(axis) for axis in axes]
            name = self.add_node("Transpose", [value.name], perm=perm)
            self._transposed[value, axes] = self.add_quantization(name, value.quantization)
        return self._transposed[value, axes]

    def read_parameters(
        self, operator: Any, arrange_weights: Callable[[NDArray[Any]], NDArray[Any]]
    ) -> list[Operand]:
        """Return a layer's weights, with output channels first by `arrange_weights`, and bias."""
        data, weights, bias = (*operator.inputs, -1)[:3]
        scales, zero_points = self._get_scales_and_zero_points(weights)
        input_quantization = self.get_quantization(data)
        if input_quantization is None or not len(scales):
            floats: list[Operand] = [arrange_weights(self.get_real_constant(weights))]
            return floats + ([self.get_real_constant(bias).ravel()] if bias >= 0 else [])

        def add_dequantize_node(
            array: NDArray[Any], scale: NDArray[Any], zero_point: NDArray[Any]
        ) -> str:
            shape = (-1,) if len(scale) > 1 else ()
            parameters = [scale.reshape(shape), zero_point.astype(array.dtype).reshape(shape)]
            return self.add_node("DequantizeLinear", [array, *parameters], axis=0)

        names: list[Operand] = [
            add_dequantize_node(arrange_weights(self.get_constant(weights)), scales, zero_points)
        ]
        if bias >= 0:
            # LiteRT adds the bias to the accumulator, whatever scale the file gives it.
            bias_scales = scales * np.float32(input_quantization.scale)
            names.append(
                add_dequantize_node(self.get_constant(bias).ravel(), bias_scales, 0 * zero_points)
            )
        return names

    def write_tensor(self, index: int, name: str, axes: Axes) -> None:
        """Record that the ONNX tensor `name` holds a tensor, once it is rounded as LiteRT does."""
        quantization = self.get_quantization(index)
        name = self.add_quantization(name, quantization)
        self.values[index] = ImportedValue(name, axes, self.get_shape(index), quantization)

    def alias_tensor(self, index: int, source: ImportedValue, axes: Axes) -> None:
        """Record that a tensor has the values of `source`, and requantize them only if needed."""
        if self.get_quantization(index) in (None, source.quantization):
            self.values[index] = ImportedValue(
                source.name, axes, self.get_shape(index), source.quantization
            )
        else:
            self.write_tensor(index, source.name, axes)

    def _get_scales_and_zero_points(
        self, index: int
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Return a tensor's scales and zero points, which are empty unless it is quantized."""
        tensor = self._subgraph.tensors[index]
        parameters = tensor.quantization
        is_float = tensor.type in (schema.TensorType.FLOAT32, schema.TensorType.FLOAT16)
        if parameters is not None and parameters.detailsType:
            raise NotImplementedError("blockwise or custom quantization")
        if is_float or parameters is None or parameters.scale is None or not any(parameters.scale):
            return np.zeros(0, np.float32), np.zeros(0, np.int64)
        scales = np.array(parameters.scale, np.float32)
        return scales, np.broadcast_to(as_int64(parameters.zeroPoint), scales.shape)


Converter = Callable[[OnnxGraphBuilder, Any], None]
"""Adds the nodes for one `OperatorT` of the schema."""
