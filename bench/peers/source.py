"""A static classifier as every converter gets it, with a normalisation that costs nothing.

The scale and shift fold into the first convolution. Its zero padding represented the mean colour,
so the image is resized into a canvas whose border has that colour.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from edgeexit.data.images import ImageArray
from edgeexit.errors import EdgeExitError
from edgeexit.runtime.preprocess import resize_into

PIXELS = "pixels"
Run = Callable[[], NDArray[Any]]
"""Returns the probabilities for the current contents of its canvas."""


@dataclass(frozen=True)
class FoldedModel:
    model: onnx.ModelProto
    """Reads `PIXELS`: a canvas as float32 from 0 to 255, channels first."""
    blank: ImageArray
    """The canvas, of shape (1, height, width, 3)."""
    border: int

    def create_canvas(self) -> tuple[ImageArray, ImageArray]:
        """Return a new canvas, and the view of it that takes the image."""
        canvas, inner = self.blank.copy(), slice(self.border, -self.border or None)
        return canvas, canvas[0, inner, inner]

    def create_samples(self, images: Sequence[ImageArray]) -> ImageArray:
        """Return canvases, stacked, on which to measure int8 ranges."""
        stack = []
        for image in images:
            canvas, window = self.create_canvas()
            resize_into(image, window)
            # With both ends present, the input's int8 steps are exactly the pixel values.
            canvas[0, 0, :2, 0] = 0, 255
            stack.append(canvas)
        return np.stack(stack)


def fold_normalisation(graph: bytes) -> FoldedModel:
    """`graph` takes uint8 (1, height, width, 3), and scales and shifts it before a convolution."""
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph))
    stem = next(node for node in model.graph.node if node.op_type == "Conv")
    model_input = model.graph.input[0]
    _, height, width, channels = shape = [
        d.dim_value for d in model_input.type.tensor_type.shape.dim
    ]
    parts = onnx.utils.Extractor(model)
    normalise = ReferenceEvaluator(parts.extract_model([model_input.name], [stem.input[0]]))

    def normalize_value(value: int) -> NDArray[Any]:
        outputs: Any = normalise.run(None, {model_input.name: np.full(shape, value, np.uint8)})
        return np.array(outputs[0][0, :, 0, 0])

    shift = normalize_value(0)
    scale = (normalize_value(255) - shift) / 255

    body = parts.extract_model([stem.input[0]], [model.graph.output[0].name])
    stem = next(node for node in body.graph.node if node.op_type == "Conv")
    pads = next(attribute.ints for attribute in stem.attribute if attribute.name == "pads")
    if len(set(pads)) != 1 or len(stem.input) != 3:
        raise EdgeExitError("The first convolution must have a bias, and equal padding all round.")
    border, pads[:] = pads[0], [0] * 4
    tensors = {tensor.name: tensor for tensor in body.graph.initializer}
    weight, bias = (numpy_helper.to_array(tensors[name]) for name in stem.input[1:])
    folded = weight * scale[:, None, None], bias + weight.sum((2, 3)) @ shift
    for name, values in zip(stem.input[1:], folded, strict=True):
        tensors[name].CopyFrom(numpy_helper.from_array(values, name))

    sides = height + 2 * border, width + 2 * border
    stem.input[0] = PIXELS
    body.graph.input[0].CopyFrom(
        helper.make_tensor_value_info(PIXELS, TensorProto.FLOAT, (1, channels, *sides))
    )
    mean = np.rint(-shift / scale).astype(np.uint8)
    return FoldedModel(body, np.tile(mean, (1, *sides, 1)), border)
