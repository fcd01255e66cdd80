"""Random convolutional classifiers with random weights, as one-segment ONNX graphs."""

import math
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

CLASS_COUNT = 10
_WIDTHS = (16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 256)
_ACTIVATIONS = ("Relu", "Relu", "Relu6", "HardSwish", "HardSwish", "SiLU")


class _NetworkBuilder:
    def __init__(self, rng: np.random.Generator, size: int) -> None:
        self.rng, self.side, self.channel_count, self.macs = rng, size, 3, 0
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.tensor = "picture"

    def append_node(self, op_type: str, *operands: Any, output: str = "", **attributes: Any) -> str:
        """Apply an operator to the current tensor and the `operands`, names or arrays."""
        names = [self.tensor]
        for operand in operands:
            names.append(operand if isinstance(operand, str) else f"c{len(self.constants)}")
            if not isinstance(operand, str):
                self.constants.append(numpy_helper.from_array(np.asarray(operand), names[-1]))
        self.tensor = output or f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [self.tensor], **attributes))
        return self.tensor

    def choose_option(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def create_parameters(self, *shape: int) -> tuple[Any, Any]:
        weights = self.rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
        return weights, 0.1 * self.rng.standard_normal(shape[0], np.float32)

    def append_convolution(
        self, width: int, window: int = 1, stride: int = 1, group_count: int = 1
    ) -> None:
        parameters = self.create_parameters(
            width, self.channel_count // group_count, window, window
        )
        pads, strides = [window // 2] * 4, [stride] * 2
        self.append_node("Conv", *parameters, pads=pads, strides=strides, group=group_count)
        self.side, self.channel_count = -(-self.side // stride), width
        self.macs += self.side**2 * parameters[0].size

    def append_activation(self, kind: str) -> None:
        source = self.tensor
        if kind == "Relu6":
            self.append_node("Clip", np.float32(0), np.float32(6))
        elif kind == "SiLU":
            self.append_node("Sigmoid")
            self.append_node("Mul", source)
        else:
            self.append_node(kind)

    def append_squeeze_excitation(self) -> None:
        source, side, width = self.tensor, self.side, self.channel_count
        self.append_node("GlobalAveragePool")
        self.side = 1
        self.append_convolution(max(8, width // 32 * 8))
        self.append_node("Relu")
        self.append_convolution(width)
        self.append_node("HardSigmoid", alpha=1 / 6)
        self.append_node("Mul", source)
        self.side = side

    def append_block(self, kind: str, width: int, stride: int, activation: str) -> None:
        source, has_skip = self.tensor, stride == 1 and width == self.channel_count
        if kind == "inverted":
            self.append_convolution(self.channel_count * self.choose_option(2, 3, 4, 6))
            self.append_activation(activation)
            self.append_convolution(
                self.channel_count, self.choose_option(3, 3, 5), stride, self.channel_count
            )
            self.append_activation(activation)
            if self.rng.random() < 0.3:
                self.append_squeeze_excitation()
            self.append_convolution(width)
        else:
            self.append_convolution(width, 3, 1 if kind == "pooled" else stride)
            self.append_activation(activation)
            if kind == "pooled" and stride > 1 and self.side > 1:
                self.append_node("MaxPool", kernel_shape=(2, 2), strides=(2, 2))
                self.side //= 2
        if has_skip:
            self.append_node("Add", source)

    def append_head(self, width_factor: int) -> None:
        self.append_node("Identity", output="features_1")
        if self.rng.random() < 0.5:  # a bag of features
            self.append_convolution(self.choose_option(32, 64))
            similarities = self.append_node("Sigmoid")
            self.append_node("ReduceMean", np.array([1]))
            total, self.tensor = self.append_node("Add", np.float32(1e-6)), similarities
            self.append_node("Div", total)
        regions = self.choose_option(1, 2, 4) if self.side >= 4 else 1
        window = [self.side // regions] * 2
        self.append_node("AveragePool", kernel_shape=window, strides=window)
        self.append_node("Flatten")
        width = self.channel_count * (self.side // window[0]) ** 2
        if self.rng.random() < 0.3 * width_factor and width * width_factor < 20_000:
            hidden_width = width_factor * self.choose_option(64, 512)
            self.append_node("Gemm", *self.create_parameters(hidden_width, width), transB=1)
            self.append_node("Relu")
            width = hidden_width
        self.append_node("Gemm", *self.create_parameters(CLASS_COUNT, width), transB=1)
        self.append_node("Softmax", output="probabilities_1")


def create_random_network(
    seed: int, size: int, max_macs: float, width_factor: int = 1
) -> ModelProto:
    """Return a network that ends with the block that passes `max_macs`.

    `width_factor` multiplies the channels of its blocks and the units of a hidden dense layer.
    """
    builder = _NetworkBuilder(np.random.default_rng(seed), size)
    kind, activation = (
        builder.choose_option("inverted", "inverted", "plain", "pooled"),
        builder.choose_option(*_ACTIVATIONS),
    )
    builder.append_node("Transpose", perm=(0, 3, 1, 2))
    builder.append_node("Cast", to=TensorProto.FLOAT)
    builder.append_node("Mul", np.float32(1 / 64))
    builder.append_node("Sub", np.float32(2))
    width_index = builder.choose_option(0, 0, 1, 2, 5)
    builder.append_convolution(
        _WIDTHS[width_index], builder.choose_option(3, 3, 3, 7), builder.choose_option(1, 2, 2, 2)
    )
    builder.append_activation(activation)
    for _ in range(12):
        stride = (
            builder.choose_option(1, 2, 2 if builder.side > 16 else 1) if builder.side > 4 else 1
        )
        width_index = min(
            width_index + (stride - 1) * builder.choose_option(1, 2, 3), len(_WIDTHS) - 1
        )
        builder.append_block(kind, width_factor * _WIDTHS[width_index], stride, activation)
        if builder.macs > max_macs:
            break
    builder.append_head(width_factor)
    graph = helper.make_graph(
        builder.nodes,
        f"random_{seed}",
        [helper.make_tensor_value_info("picture", TensorProto.UINT8, (1, size, size, 3))],
        [helper.make_tensor_value_info("probabilities_1", TensorProto.FLOAT, (1, CLASS_COUNT))],
        builder.constants,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
