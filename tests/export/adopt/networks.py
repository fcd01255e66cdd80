"""Tiny ONNX classifiers, written as other tools write them. Each names an image's colour."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tests.models import COLOURS

SIZE = 32
LABELS = tuple(COLOURS)


class Builder:
    def __init__(self):
        self.nodes, self.weights = [], []

    def __call__(self, op, *inputs, name=None, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                array = np.asarray(value)
                array = array.astype("f4") if array.dtype.kind == "f" else array
                self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
                value = self.weights[-1].name
            names.append(value)
        name = name or f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], **attributes))
        return name

    def model(self, shape, outputs, opset=18, dtype=TensorProto.FLOAT):
        info = helper.make_tensor_value_info
        inputs = [info("input", dtype, shape)]
        if opset < 9:  # such files list their weights as inputs too
            inputs += [info(w.name, w.data_type, w.dims) for w in self.weights]
        described = [info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "tiny", inputs, described, self.weights)
        opsets = [helper.make_opsetid("", opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=3 if opset < 9 else 9)


def colour_network(
    *,
    nhwc=False,
    batch=1,
    side=SIZE,
    ending=None,
    opset=18,
    flatten=False,
    uint8=False,
    binary=False,
):
    """Reads RGB from -1 to 1. Two skips overlap, so that every cut between them crosses one."""
    rng, op = np.random.default_rng(0), Builder()

    def add_conv(x, channels=8):
        weights = rng.normal(0, 0.01, (8, channels, 3, 3))
        weights[:3, :3, 1, 1] += np.eye(3)
        return op("LeakyRelu", op("Conv", x, weights, pads=[1] * 4), alpha=0.9)

    x = "input"
    if uint8:
        x = op("Sub", op("Mul", op("Cast", x, to=TensorProto.FLOAT), 2 / 255), 1.0)
    first = add_conv(op("Transpose", x, perm=[0, 3, 1, 2]) if nhwc else x, 3)
    second = add_conv(first)
    third = op("Add", add_conv(second), first)
    x = add_conv(op("Add", add_conv(third), second))
    if flatten:
        x = op("AveragePool", x, kernel_shape=[SIZE // 2] * 2, strides=[SIZE // 2] * 2)
    elif isinstance(side, int):
        x = op("AveragePool", x, kernel_shape=[SIZE] * 2)
    else:
        x = op("GlobalAveragePool", x)
    x = op("Reshape", x, [batch if isinstance(batch, int) else 0, -1])
    weights = 12 * np.eye(8, 3)[:, ::-1]
    if binary:
        weights = weights @ [[-1.0], [0], [1]]
    weights = weights.repeat(4, axis=0) / 4 if flatten else weights
    x = op("Gemm", x, weights, np.zeros(weights.shape[1]), name="logits")
    shape = [batch, side, side, 3] if nhwc else [batch, 3, side, side]
    dtype = TensorProto.UINT8 if uint8 else TensorProto.FLOAT
    return op.model(shape, [op(ending, x) if ending else x], opset, dtype)


def save(model, path, **metadata):
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def compute_original_output(model, image):
    """What `colour_network`'s owner would compute for a BGR image of its size."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    expected, pixels = session.get_inputs()[0], image[..., ::-1]
    if expected.type == "tensor(float)":
        pixels = (pixels / 127.5 - 1).astype("f4")
    pixels = pixels.transpose(2, 0, 1) if expected.shape[1] == 3 else pixels
    batch = expected.shape[0] if isinstance(expected.shape[0], int) else 1
    return session.run(None, {"input": np.stack([pixels] * batch)})[-1][0]
