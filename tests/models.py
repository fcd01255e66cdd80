"""A tiny real bundle for tests, built without torch: it classifies an image's colour."""

from functools import cache

import cv2
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from edgeexit.bundle.archive import Bundle, write_bundle
from edgeexit.bundle.manifest import Input, Manifest, Segment, Tensor
from edgeexit.runtime.calibration import calibrate_bundle
from edgeexit.runtime.executor import SegmentExecutor

COLOURS = {"blue": (200, 60, 60), "green": (60, 200, 60), "red": (60, 60, 200)}  # BGR
TIMINGS = (1.0, 2.0, 4.0)
_SIZES = (2, 6, 16)


def create_colour_image(label, size=(48, 64)):
    """Return a uniform image that the first exit classifies confidently."""
    return np.full((*size, 3), COLOURS[label], np.uint8)


def create_ood_image(size=(48, 64)):
    """Return an image whose outcome is unknown, although its probability of red is high."""
    return np.full((*size, 3), (0, 0, 60), np.uint8)


def generate_labelled_images(count, seed=0, class_fractions=None):
    """Yield noisy (image, target) pairs. Some are so faint that only later exits are correct."""
    rng = np.random.default_rng(seed)
    for target in rng.choice(3, count, p=class_fractions):
        strength = rng.choice([1.0, 0.12]) * rng.uniform(0.3, 1.1)
        colour = 107 + strength * (np.array(list(COLOURS.values())[target]) - 107)
        image = colour + rng.normal(0, 45, (32, 32, 3))
        yield image.clip(0, 255).astype(np.uint8), int(target)


def _create_segment(number, size):
    """Return a segment and its graph, which adds the colour sums at `size` to the previous ones."""
    previous = [f"sum_{number - 1}"] if number > 1 else []
    pixels = sum(side * side for side in _SIZES[:number])
    constants = {
        "pixel_axes": np.array([1, 2]),
        "channel_axis": np.array([1]),
        "to_logits": np.float32(0.25 * number / pixels),
        "to_brightness": np.float32(1 / (3 * pixels)),
        "mean_brightness": np.float32(107),
    }
    node = helper.make_node
    nodes = [
        node("Cast", [f"image_{size}"], ["floats"], to=TensorProto.FLOAT),
        node("ReduceSum", ["floats", "pixel_axes"], ["local_sum"], keepdims=0),
        node("Sum", ["local_sum", *previous], [f"sum_{number}"]),
        node("Mul", [f"sum_{number}", "to_logits"], ["logits"]),
        node("Softmax", ["logits"], [f"probabilities_{number}"]),
        node("ReduceSum", [f"sum_{number}", "channel_axis"], ["total"]),
        node("Mul", ["total", "to_brightness"], ["brightness"]),
        node("Sub", ["brightness", "mean_brightness"], ["difference"]),
        node("Abs", ["difference"], [f"unfamiliarity_{number}"]),
    ]
    writes = (
        Tensor(f"sum_{number}", (1, 3)),
        Tensor(f"probabilities_{number}", (1, 3)),
        Tensor(f"unfamiliarity_{number}", (1, 1)),
    )
    info = helper.make_tensor_value_info
    graph = helper.make_graph(
        nodes,
        f"segment_{number}",
        [info(f"image_{size}", TensorProto.UINT8, (1, size, size, 3))]
        + [info(name, TensorProto.FLOAT, (1, 3)) for name in previous],
        [info(tensor.name, TensorProto.FLOAT, tensor.shape) for tensor in writes],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    segment = Segment(
        reads=(f"image_{size}", *previous),
        writes=writes,
        probabilities=writes[1].name,
        unfamiliarity=writes[2].name,
        macs=3 * size * size,
    )
    return segment, model.SerializeToString()


@cache
def get_colour_bundle():
    """Return a bundle with three exits, the labels of COLOURS, and the group "cool"."""
    segments, graphs = zip(
        *(_create_segment(n, size) for n, size in enumerate(_SIZES, 1)), strict=True
    )
    manifest = Manifest(
        labels=tuple(COLOURS),
        groups={"cool": ("blue", "green")},
        inputs=tuple(Input(f"image_{size}", size, size, 3) for size in _SIZES),
        segments=segments,
    )
    bundle = Bundle(manifest, graphs)
    return calibrate_bundle(
        bundle, SegmentExecutor(bundle).record_trace(generate_labelled_images(900)), TIMINGS, "top"
    )


def write_colour_model(path):
    write_bundle(get_colour_bundle(), path)
    return path


def write_colour_directory(directory, count, seed=1, class_fractions=None):
    """Write `generate_labelled_images` into one subdirectory per class."""
    for index, (image, target) in enumerate(generate_labelled_images(count, seed, class_fractions)):
        path = directory / list(COLOURS)[target] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), image)
    return directory
