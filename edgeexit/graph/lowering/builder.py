"""Building a TFLite graph while tracking how each ONNX tensor is stored in it.

ONNX feature maps are NCHW and TFLite's are NHWC. In ONNX's QDQ form every operator reads floats,
while TFLite's read the integers. So a `LoweredValue` may be stored with permuted axes and as
integers, and is converted only when an operator needs another form.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert.schema_py_generated import ActivationFunctionType
from onnx import NodeProto

from edgeexit.graph.editable import Array, EditableGraph, Shape, get_attribute, get_clamp_range
from edgeexit.graph.lowering.program import (
    TfliteOperator,
    TfliteQuantization,
    TfliteTensor,
    UnsupportedGraphError,
)
from edgeexit.graph.tensors import Axes, dequantize_array, has_same_element_order, permute_shape

NHWC: Axes = (0, 2, 3, 1)
FLOAT32, INT8, UINT8 = np.dtype(np.float32), np.dtype(np.int8), np.dtype(np.uint8)

_FUSED_ACTIVATIONS = {
    (0.0, np.inf): ActivationFunctionType.RELU,
    (0.0, 6.0): ActivationFunctionType.RELU6,
}


class LoweredValue(NamedTuple):
    tensor: TfliteTensor
    axes: Axes
    """The ONNX tensor's axes, in the order in which `tensor` stores them."""

    @property
    def shape(self) -> Shape:
        """The ONNX tensor's shape."""
        return tuple(self.tensor.shape[self.axes.index(axis)] for axis in range(len(self.axes)))

    @property
    def is_quantized(self) -> bool:
        return self.tensor.quantization is not None


class FusedOutput(NamedTuple):
    """The ONNX tensor that an operator computes after the nodes that follow it are fused."""

    name: str
    quantizer: NodeProto | None = None
    """The QuantizeLinear that writes it, if the operator works on integers."""
    activation: int = ActivationFunctionType.NONE


class TfliteBuilder:
    def __init__(self, graph: EditableGraph) -> None:
        self.graph = graph
        self.operators: list[TfliteOperator] = []
        self.values: dict[str, LoweredValue] = {}
        self.fused_outputs = set[str]()
        """The outputs of nodes that are fused into an earlier operator."""
        self._conversions: dict[tuple[TfliteTensor, np.dtype[Any]], TfliteTensor] = {}

    def get_value(self, name: str) -> LoweredValue:
        if name not in self.values:
            tensor = create_constant(self.graph.constants[name])
            self.values[name] = LoweredValue(tensor, tuple(range(len(tensor.shape))))
        return self.values[name]

    def get_shape(self, name: str) -> Shape:
        if name not in self.graph.shapes:
            raise UnsupportedGraphError("a tensor without a fixed shape")
        return self.graph.shapes[name]

    def require_constant(self, node: NodeProto, input_index: int) -> Array:
        if (values := self.graph.get_constant(node, input_index)) is None:
            raise UnsupportedGraphError(f"a {node.op_type} with computed parameters")
        return values

    def read_quantization(self, node: NodeProto) -> tuple[np.dtype[Any], TfliteQuantization]:
        """Return the integer type and the parameters of a QuantizeLinear or DequantizeLinear."""
        scale, zero_point = self.require_constant(node, 1), self.graph.get_constant(node, 2)
        if zero_point is None:
            zero_point = np.zeros(scale.shape, np.uint8)
        if get_attribute(node, "block_size") or scale.dtype != FLOAT32:
            raise UnsupportedGraphError("block or half-precision quantization")
        axis = get_attribute(node, "axis", 1) if scale.size > 1 else 0
        return zero_point.dtype, TfliteQuantization(
            scale.ravel(), zero_point.ravel().astype(int), axis
        )

    def add_operator(
        self, code: str, inputs: Sequence[TfliteTensor], shape: Shape | None = None, **options: Any
    ) -> TfliteTensor:
        """Append an operator whose output has its first input's type and, by default, shape."""
        first = inputs[0]
        output = TfliteTensor(
            first.shape if shape is None else shape, first.dtype, first.quantization
        )
        self.operators.append(TfliteOperator(code, list(inputs), output, options))
        return output

    def convert_type(self, tensor: TfliteTensor, dtype: np.dtype[Any]) -> TfliteTensor:
        """Return the same real values as floats or, from 8-bit integers, as the other such type."""
        if tensor.dtype == dtype:
            return tensor
        if tensor.quantization is None or tensor.dtype.itemsize > 1:
            return create_constant(dequantize_constant(tensor))
        if (tensor, dtype) not in self._conversions:
            if dtype == FLOAT32:
                output = self.add_operator("DEQUANTIZE", [tensor])
                output.quantization = None
            else:
                output = self.add_operator("QUANTIZE", [tensor])
                output.quantization = shift_zero_point(tensor.quantization, tensor.dtype, dtype)
            output.dtype = dtype
            self._conversions[tensor, dtype] = output
        return self._conversions[tensor, dtype]

    def reshape_tensor(self, tensor: TfliteTensor, shape: Shape) -> TfliteTensor:
        if tensor.shape == shape:
            return tensor
        if tensor.data is not None:
            return _replace_constant_data(tensor, tensor.data.reshape(shape))
        return self.add_operator("RESHAPE", [tensor, create_indices(shape)], shape)

    def apply_layout(self, value: LoweredValue, axes: Axes | None = None) -> TfliteTensor:
        """Return `value` stored in the layout `axes`, which defaults to ONNX's.

        If `axes` has a higher rank, leading axes of length 1 are added, as in broadcasting.
        """
        axes = tuple(range(len(value.axes))) if axes is None else axes
        added_rank = len(axes) - len(value.axes)
        stored_axes = (*range(added_rank), *(axis + added_rank for axis in value.axes))
        tensor, full_shape = value.tensor, (1,) * added_rank + value.shape
        shape = permute_shape(full_shape, axes)
        if has_same_element_order(full_shape, stored_axes, axes):
            return self.reshape_tensor(tensor, shape)
        permutation = tuple(map(stored_axes.index, axes))
        source = self.reshape_tensor(tensor, (1,) * added_rank + tensor.shape)
        if source.data is not None:
            return _replace_constant_data(source, source.data.transpose(permutation))
        return self.add_operator("TRANSPOSE", [source, create_indices(permutation)], shape)

    def plan_fusion(
        self, node: NodeProto, is_integer: bool, can_clamp: bool = False
    ) -> FusedOutput:
        """Select the nodes after `node` to fuse into its operator.

        With `is_integer`, the operator supports integers, and uses them if a QuantizeLinear
        follows it. With `can_clamp`, it supports a fused activation.
        """
        name, graph = node.output[0], self.graph
        clamp = graph.get_sole_consumer(name)
        bounds = clamp and get_clamp_range(graph, clamp)
        clamped_name = clamp.output[0] if clamp and bounds else name
        activation = _FUSED_ACTIVATIONS.get(bounds) if bounds and can_clamp else None
        quantizer = graph.get_sole_consumer(clamped_name, "QuantizeLinear") if is_integer else None
        if quantizer and (not bounds or self._is_clamp_redundant(quantizer, bounds)):
            fused = FusedOutput(quantizer.output[0], quantizer)
        elif activation is not None:
            fused = FusedOutput(
                quantizer.output[0] if quantizer else clamped_name, quantizer, activation
            )
        else:
            return FusedOutput(name)
        self.fused_outputs |= {clamped_name, fused.name}
        return fused

    def store_output(self, fused: FusedOutput, tensor: TfliteTensor, axes: Axes) -> None:
        """Record the output `tensor` of the operator that `fused` was planned for."""
        if fused.quantizer:
            dtype, quantization = self.read_quantization(fused.quantizer)
            tensor.quantization = shift_zero_point(quantization, dtype, tensor.dtype)
        self.values[fused.name] = LoweredValue(tensor, axes)

    def _is_clamp_redundant(self, quantizer: NodeProto, bounds: tuple[float, float]) -> bool:
        dtype, (scale, zero_point, _) = self.read_quantization(quantizer)
        type_info = np.iinfo(dtype)
        low, high = np.rint(np.array(bounds) / scale[0]) + zero_point[0]
        return bool(low <= type_info.min and high >= type_info.max)


def create_constant(values: Array, quantization: TfliteQuantization | None = None) -> TfliteTensor:
    return TfliteTensor(values.shape, values.dtype, quantization, values)


def create_indices(values: Sequence[Any] | Array) -> TfliteTensor:
    return create_constant(np.array(values, np.int32))


def dequantize_constant(tensor: TfliteTensor) -> Array:
    if tensor.data is None:
        raise UnsupportedGraphError(f"arithmetic on {tensor.dtype}")
    if tensor.quantization is None:
        return tensor.data.astype(np.float32)
    return dequantize_array(tensor.data, *tensor.quantization)


def shift_zero_point(
    quantization: TfliteQuantization, source: np.dtype[Any], target: np.dtype[Any]
) -> TfliteQuantization:
    """Return the parameters under which type `target` holds the same reals as type `source`."""
    if source not in (INT8, UINT8):
        raise UnsupportedGraphError(f"activations of type {source}")
    shift = int(np.iinfo(target).min) - int(np.iinfo(source).min)
    return quantization._replace(zero_point=quantization.zero_point + shift)


def _replace_constant_data(tensor: TfliteTensor, values: Array) -> TfliteTensor:
    if tensor.quantization and tensor.quantization.scale.size > 1:
        raise UnsupportedGraphError("a reshaped constant with a scale per channel")
    return create_constant(values, tensor.quantization)
