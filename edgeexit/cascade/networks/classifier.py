"""A user's classifier as one ONNX graph: its input, its outputs, and validation of both."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper

from edgeexit.bundle.reader import MAX_BYTES
from edgeexit.cascade.errors import wrap_errors
from edgeexit.cascade.networks.outputs import (
    create_not_classifier_error,
    find_score_outputs,
    get_zipmap_keys,
    to_probabilities,
)
from edgeexit.cascade.networks.preprocessing import (
    Preprocessing,
    fit_input_range,
    validate_preprocessing,
)
from edgeexit.data.images import ImageArray
from edgeexit.errors import EdgeExitError
from edgeexit.graph.edit import create_session, uses_float16
from edgeexit.graph.qdq import is_quantized
from edgeexit.runtime.preprocess import resize_into

Size = tuple[int, int]
"""Width and height."""
Layout = Literal["NCHW", "NHWC", "NHW"]
Runner = Callable[[NDArray[Any]], dict[str, Any]]
"""From a batch to the outputs, by name."""

_MAX_SIDE = 1024


@dataclass(frozen=True)
class SourceNetwork:
    """A graph, and what its file or library states about it."""

    model: onnx.ModelProto
    credit: str
    preprocessing: Preprocessing
    labels: tuple[str, ...] | None = None
    size: Size | None = None
    branch_at: tuple[str, ...] = ()
    """Outputs that are layers to attach exits to."""
    run_original: Runner | None = None
    """Runs the file that `model` was converted from, if it was."""
    input_range: tuple[float, float] | None = None
    """The real values that the original's input spans, if that is 8-bit."""
    is_exact: bool = True
    """False if the original rounds activations where `model` does not."""


class ReferenceClassifier:
    """Runs the original graph unmodified, as the reference for all derived graphs."""

    def __init__(self, source: SourceNetwork, stated: Preprocessing, size: Size | None) -> None:
        self.source, graph = source, source.model.graph
        _check_graph(graph)
        self.input = _find_image_input(graph)
        self.layout, self.batch, self.channels, self.size = _parse_input_shape(
            self.input, size, source.size
        )
        with wrap_errors("The network cannot be run", "Check --size, or export it again."):
            self._run_original = source.run_original or _load_runner(source.model, self.input.name)
            noise = np.random.default_rng(0).random((self.size[1], self.size[0], self.channels))
            outputs = self._run(noise)
        self.scores = find_score_outputs(graph, outputs, self.batch, source.branch_at)
        """The network's built-in exits, by depth. The last is its final output."""
        self.class_count = max(2, self.scores[-1].width)
        self.is_exact = source.is_exact and not (
            is_quantized(graph) or uses_float16(graph) or self.scores[-1].is_rounded
        )
        """Whether any two engines give the same outputs, to the precision of float32."""
        self.preprocessing = validate_preprocessing(
            stated.with_defaults(source.preprocessing), self.channels
        )
        if source.input_range:
            self.preprocessing = fit_input_range(
                self.preprocessing, source.input_range, self.channels
            )
        if self.dtype.kind != "f" and not self.accepts_preprocessing(self.preprocessing):
            raise EdgeExitError(
                f"The network reads {self.dtype}, which holds no scaled pixels. "
                "Give --preprocess raw, and --channel-order bgr if it needs that."
            )

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(helper.tensor_dtype_to_np_dtype(self.input.type.tensor_type.elem_type))

    def accepts_preprocessing(self, preprocessing: Preprocessing) -> bool:
        """Return whether the input can hold pixels that are scaled this way."""
        if any(len(v or ()) > self.channels for v in (preprocessing.mean, preprocessing.std)):
            return False
        scale, shift = preprocessing.compute_scale_and_shift(self.channels)
        return self.dtype.kind == "f" or bool(np.all(scale == 1) and np.all(shift == 0))

    def resize_image(
        self, image: ImageArray, preprocessing: Preprocessing | None = None
    ) -> ImageArray:
        """Return the region of `image` that the network sees, at its size, as BGR or grey."""
        region = (preprocessing or self.preprocessing).describe_input("", self.size, self.channels)
        pixels = np.empty(region.shape[1:], np.uint8)
        resize_into(region.select_region(image), pixels)
        return pixels

    def compute_scores(
        self, pixels: ImageArray, preprocessing: Preprocessing | None = None
    ) -> NDArray[np.float32]:
        """Return the original's last output, dequantized, for the result of `resize_image`."""
        preprocessing = preprocessing or self.preprocessing
        scale, shift = preprocessing.compute_scale_and_shift(self.channels)
        ordered = pixels[..., :: -1 if preprocessing.channel_order == "rgb" else 1]
        outputs, last = self._run(ordered * scale + shift), self.scores[-1]
        return last.to_real(outputs[last.name].reshape(self.batch, -1)[0])

    def compute_probabilities(
        self, image: ImageArray, preprocessing: Preprocessing | None = None
    ) -> NDArray[Any]:
        """Return the original's probabilities for `image`, preprocessed in NumPy."""
        scores = self.compute_scores(self.resize_image(image, preprocessing), preprocessing)
        return to_probabilities(scores, self.scores[-1].are_probabilities)

    def _run(self, pixels: NDArray[Any]) -> dict[str, Any]:
        arranged = {"NCHW": pixels.transpose(2, 0, 1), "NHWC": pixels, "NHW": pixels[..., 0]}
        return self._run_original(np.stack([arranged[self.layout].astype(self.dtype)] * self.batch))


def _load_runner(model: onnx.ModelProto, input_name: str) -> Runner:
    # Fused 8-bit kernels saturate on some processors, so they cannot be the reference.
    session, zipmap_keys = create_session(model, optimize=False), get_zipmap_keys(model.graph)
    names = [output.name for output in session.get_outputs()]

    def run_model(batch: NDArray[Any]) -> dict[str, Any]:
        outputs = dict(zip(names, session.run(None, {input_name: batch}), strict=True))
        return outputs | {
            name: np.array([[row[key] for key in keys] for row in outputs[name]], np.float32)
            for name, keys in zipmap_keys.items()
            if name in outputs
        }

    return run_model


def _check_graph(graph: onnx.GraphProto) -> None:
    ops = {node.op_type for node in graph.node}
    if "NonMaxSuppression" in ops:
        raise create_not_classifier_error("it suppresses overlapping boxes")
    if any(op.startswith(("QLinear", "QGemm")) for op in ops):
        raise EdgeExitError(
            "The network is already quantised to integer operators, with no floats to cut at. "
            "Export the float model that it was made from, or quantise that in the QDQ format."
        )
    if sum(weights.ByteSize() for weights in graph.initializer) > MAX_BYTES:
        raise EdgeExitError(f"The network is over {MAX_BYTES >> 20} MB. Use a smaller one.")


def _find_image_input(graph: onnx.GraphProto) -> onnx.ValueInfoProto:
    weights = {tensor.name for tensor in graph.initializer}
    inputs: list[onnx.ValueInfoProto] = [
        value for value in graph.input if value.name not in weights
    ]
    if len(inputs) != 1:
        raise EdgeExitError(
            f"The network has {len(inputs)} inputs ({', '.join(value.name for value in inputs)}). "
            "Export it with the image as its only input."
        )
    return inputs[0]


def _parse_input_shape(
    image_input: onnx.ValueInfoProto, size: Size | None, training_size: Size | None
) -> tuple[Layout, int, int, Size]:
    dims = [max(dim.dim_value, 0) for dim in image_input.type.tensor_type.shape.dim]
    layout: Layout
    match dims:
        case [batch, 1 | 3 as channels, height, width]:
            layout = "NCHW"
        case [batch, height, width, 1 | 3 as channels]:
            layout = "NHWC"
        case [batch, height, width] if not {batch, width} & {3}:
            layout, channels = "NHW", 1
        case _:
            shape = ", ".join(str(dim or "any") for dim in dims)
            raise EdgeExitError(
                f"The network's input has shape ({shape}), which is not a batch of images. "
                "Export it for (batch, 3, height, width) or (batch, height, width, 3), or in grey."
            )
    size = size or (None if width and height else training_size)
    if size is None and not (width and height):
        raise EdgeExitError(
            "The network takes images of any size, and does not say which it was trained on. "
            "Add --size, such as --size 224."
        )
    size = size or (width, height)
    if (width or size[0], height or size[1]) != size:
        raise EdgeExitError(f"The network takes {width}x{height} pixels. Leave out --size.")
    if not 1 <= min(size) <= max(size) <= _MAX_SIDE:
        raise EdgeExitError(f"The size is {size[0]}x{size[1]}. Give sides from 1 to {_MAX_SIDE}.")
    return layout, batch or 1, channels, size
