"""A static classifier on each engine that people deploy, in fp32 and in int8."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.peers.cache import compute_digest, create_once
from bench.peers.source import Run, fold_normalisation
from bench.peers.with_onnxruntime import bind_graph
from edgeexit.data.images import ImageArray
from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.runtime.preprocess import resize_into

ENGINES = ("onnxruntime", "LiteRT", "OpenVINO", "ncnn")
"""Each has a module `with_NAME`, imported on first use, with `convert_model` and `load_model`."""
_EXTRA_MODULES = {"OpenVINO": ("openvino", "nncf"), "ncnn": ("ncnn", "pnnx")}
_TOLERANCES = {"fp32": 0.005, "int8": 0.15}
"""The probability that a conversion may move to other classes, on average."""
_CHECK_IMAGE_COUNT = 16


class WrongConversionError(EdgeExitError):
    """A converted graph disagrees with its original."""


def load_baselines(
    graph: Path,
    calibration_images: Sequence[ImageArray],
    threads: int = 1,
    engines: Collection[str] = ENGINES,
) -> dict[str, Callable[[ImageArray], int]]:
    """Return functions from a BGR image to its class, named like "LiteRT int8".

    `graph` is an fp32 file from `export.static`; its conversions are kept in `converted` beside
    it. int8 ranges are measured on `calibration_images`: about 100 images of all classes.
    `engines` may name engines, or single precisions such as "ncnn fp32".
    """
    variants = {f"{e} {p}": (e, p) for e in ENGINES for p in _TOLERANCES}
    for name in engines:
        if name not in variants and name not in ENGINES:
            raise EdgeExitError(
                f"There is no engine '{name}'. {suggest_names(name, [*ENGINES, *variants])}"
            )

    original = graph.read_bytes()
    source = fold_normalisation(original)
    samples = source.create_samples(calibration_images)
    check_images = calibration_images[:: -(-len(calibration_images) // _CHECK_IMAGE_COUNT)]
    plain = source.create_canvas()[1][None].copy()
    expected = _compute_probabilities(bind_graph(original, plain, 1), plain[0], check_images)

    classifiers = {}
    for name, (engine, precision) in variants.items():
        if name not in engines and engine not in engines:
            continue
        module = import_module(f"bench.peers.with_{engine.lower()}")
        calibration = samples if precision == "int8" else None
        key = compute_digest(original, b"" if calibration is None else calibration.tobytes())
        directory = graph.parent / "converted" / f"{graph.stem}-{engine}-{precision}-{key}"
        create_once(directory, partial(module.convert_model, source, calibration))
        canvas, window = source.create_canvas()
        run = module.load_model(directory, canvas, threads)
        error = (
            np.abs(_compute_probabilities(run, window, check_images) - expected).sum(1).mean() / 2
        )
        if not error <= _TOLERANCES[precision]:
            raise WrongConversionError(
                f"{name} disagrees with {graph}: {error:.1%} of the probability is on other "
                "classes, so it cannot be a baseline."
            )
        classifiers[name] = _create_classifier(run, window)
    return classifiers


def list_installed_engines() -> list[str]:
    return [name for name in ENGINES if all(map(find_spec, _EXTRA_MODULES.get(name, ())))]


def _create_classifier(run: Run, window: ImageArray) -> Callable[[ImageArray], int]:
    def classify_image(image: ImageArray) -> int:
        resize_into(image, window)
        return int(run().argmax())

    return classify_image


def _compute_probabilities(
    run: Run, window: ImageArray, images: Sequence[ImageArray]
) -> NDArray[Any]:
    rows = []
    for image in images:
        resize_into(image, window)
        rows.append(run().flatten())
    return np.array(rows)
