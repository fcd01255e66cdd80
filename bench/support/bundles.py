"""A static classifier as a one-segment bundle, which runs on the same engine as a cascade."""

from collections.abc import Sequence
from pathlib import Path

import onnx

from edgeexit.bundle.archive import write_bundle
from edgeexit.bundle.costs import DEFAULT_TARGET
from edgeexit.bundle.manifest import Input, Manifest, Precision
from edgeexit.cascade.build import finish_bundle, partition_bundle, quantize_bundle
from edgeexit.data.datasets import Examples

_VALIDATION_IMAGE_COUNT = 16
"""Only the lowering is checked on them: no threshold is used."""


def write_single_input_bundle(
    model: onnx.ModelProto,
    labels: Sequence[str],
    calibration: Examples,
    precision: Precision,
    output: Path,
) -> None:
    """Write `model` to `output`. It reads one uint8 image, and writes `probabilities_1`."""
    (image,) = model.graph.input
    _, height, width, _ = (dim.dim_value for dim in image.type.tensor_type.shape.dim)
    inputs = (Input(image.name, width, height, 3),)
    bundle = partition_bundle(model, Manifest(labels=tuple(labels), inputs=inputs, segments=()))
    validation = calibration.sample_balanced(_VALIDATION_IMAGE_COUNT)
    if precision == "int8":
        bundle = quantize_bundle(bundle, calibration, validation, "int8", DEFAULT_TARGET)
    write_bundle(finish_bundle(bundle, validation, DEFAULT_TARGET), output)
