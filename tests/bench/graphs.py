"""A small MobileNetV2 that tells blue, green and red apart, laid out as `export.static` does."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

SIZE = 32
STAGES = [(1, 16, 1, 1), (6, 24, 2, 2)]
"""The (expansion, width, repeats, stride) of each stage."""


def create_images(count, seed=0):
    """Return noisy images and their classes: the channel that is brightest."""
    targets = np.arange(count) % 3
    noise = np.random.default_rng(seed).integers(0, 80, (count, 60, 80, 3))
    return list((noise + 170 * np.eye(3)[targets, None, None]).astype(np.uint8)), targets.tolist()


def write_graph(path, class_indices=(0, 1, 2)):
    """Write the graph to `path`. It classifies colour N as `class_indices[N]`."""
    rng, nodes, weights = np.random.default_rng(0), [], []

    def add_node(kind, *inputs, name=None, **settings):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                value = np.asarray(value, np.int64 if kind == "ReduceMean" else np.float32)
                weights.append(numpy_helper.from_array(value, f"w{len(weights)}"))
            names.append(value if isinstance(value, str) else weights[-1].name)
        name = name or f"t{len(nodes)}"
        nodes.append(helper.make_node(kind, names, [name], name, **settings))
        return name

    def add_convolution(x, incoming, outgoing, side=1, stride=1, group=1):
        shape = (outgoing, incoming // group, side, side)
        weight = rng.normal(0, (1.5 / np.prod(shape[1:])) ** 0.5, shape)
        layout = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [side // 2] * 4}
        return add_node("Conv", x, weight, rng.normal(0, 0.1, outgoing), group=group, **layout)

    def build_model(output, width):
        reads = helper.make_tensor_value_info("picture", TensorProto.UINT8, (1, SIZE, SIZE, 3))
        writes = helper.make_tensor_value_info(output, TensorProto.FLOAT, (1, width))
        graph = helper.make_graph(nodes, "colours", [reads], [writes], weights)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])

    x = add_node("Cast", add_node("Transpose", "picture", perm=(0, 3, 1, 2)), to=TensorProto.FLOAT)
    x = add_node("Mul", x, np.reshape([0.0174, 0.0175, 0.0171], (1, 3, 1, 1)))
    x = add_node("Add", x, np.reshape([-1.80, -2.04, -2.12], (1, 3, 1, 1)))
    x, channels = add_node("Clip", add_convolution(x, 3, 32, 3, 2), 0, 6), 32
    for expansion, width, repeats, stride in STAGES:
        for repeat in range(repeats):
            wide = channels * expansion
            y = add_node("Clip", add_convolution(x, channels, wide), 0, 6) if expansion > 1 else x
            y = add_node(
                "Clip", add_convolution(y, wide, wide, 3, 1 if repeat else stride, wide), 0, 6
            )
            y = add_convolution(y, wide, width)
            x, channels = add_node("Add", y, x) if repeat else y, width
    x = add_node("Clip", add_convolution(x, channels, 4 * channels), 0, 6, name="features_1")
    x = add_node("ReduceMean", x, [2, 3], keepdims=0)

    session = onnxruntime.InferenceSession(build_model(x, 4 * channels).SerializeToString())
    colours = (40 + 170 * np.eye(3)[:, None, None] * np.ones((SIZE, SIZE, 1))).astype(np.uint8)
    means = np.concatenate([session.run(None, {"picture": c[None]})[0] for c in colours])
    classifier = np.linalg.pinv(means) @ (3 * np.eye(3)[list(class_indices)])
    x = add_node("Softmax", add_node("Gemm", x, classifier.T, np.zeros(3), transB=1), axis=1)
    onnx.save(build_model(x, 3), path)
    return path
