"""Measure out-of-distribution rejection: its detection rate, its cost, and its savings with --only.

python -m bench.unknown flowers.edgeexit flowers-test imagenette-val ood-dtd
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click
import cv2
import numpy as np
from sklearn.metrics import roc_auc_score

import edgeexit
from bench.support.results import save_result
from bench.support.timing import load_images, load_labelled_images, time_classifiers
from edgeexit import Answer, Goal, Model
from edgeexit.bundle.archive import read_bundle
from edgeexit.data.images import ImageArray
from edgeexit.runtime.executor import SegmentExecutor

BALANCED, UNCHECKED = Goal(max_loss=0.5), Goal(max_loss=0.5, unknown_percent=0)


def create_plain_frames() -> dict[str, ImageArray]:
    shape = (480, 640, 3)
    rng = np.random.default_rng(0)
    return {
        "black": np.zeros(shape, np.uint8),
        "white": np.full(shape, 255, np.uint8),
        "noise": rng.integers(0, 256, shape, np.uint8),
        "dark noise": rng.integers(0, 16, shape, np.uint8),
    }


def compute_unknown_fraction(predictions: Sequence[Answer]) -> float:
    return round(float(np.mean([prediction.outcome == "unknown" for prediction in predictions])), 4)


def compare_nested_rejection(
    model: Model,
    selected_images: Sequence[ImageArray],
    other_images: Sequence[ImageArray],
    label: str,
) -> dict[str, float]:
    """Compare confidence alone with both rejections, where `label` is the selected class."""
    plans = {"confidence": model.plan(UNCHECKED), "nested": model.plan(BALANCED, only=label)}
    classifiers = {name: partial(model.predict, mode=plan) for name, plan in plans.items()}
    ms, predictions = time_classifiers(classifiers, [*selected_images, *other_images])
    metrics = {f"{name} ms": ms[name] for name in plans}
    for name in plans:
        selected_predictions = predictions[name][: len(selected_images)]
        metrics[f"{name} accuracy"] = float(
            np.mean([a.top[0][0] == label for a in selected_predictions])
        )
        metrics[f"{name} found"] = float(np.mean([a.label == label for a in selected_predictions]))
    return metrics


@click.command(help=__doc__)
@click.argument("model_path", type=Path)
@click.argument("test_directory", type=Path)
@click.argument("imagenette", type=Path)
@click.argument("dtd", type=Path)
def main(model_path: Path, test_directory: Path, imagenette: Path, dtd: Path) -> None:
    model, executor = edgeexit.load(model_path), SegmentExecutor(read_bundle(model_path))
    test_images, targets = load_labelled_images(test_directory, model.labels)
    ood_images = {"imagenette": load_images(imagenette), "dtd": load_images(dtd)}
    grey_images = [
        np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY), np.uint8) for image in test_images
    ]

    plans = {"checked": model.plan(BALANCED), "unchecked": model.plan(UNCHECKED)}
    ms, predictions = time_classifiers(
        {n: partial(model.predict, mode=p) for n, p in plans.items()}, test_images
    )
    unknown_fractions = {"known": compute_unknown_fraction(predictions["checked"])}
    unknown_fractions |= {
        n: compute_unknown_fraction(model.predict_many(p))
        for n, p in {"grey": grey_images, **ood_images}.items()
    }

    test_scores, auroc = executor.record_trace((image, 0) for image in test_images).ood_scores, {}
    for name, images in ood_images.items():
        scores = np.hstack([test_scores, executor.record_trace((p, 0) for p in images).ood_scores])
        is_ood = np.arange(scores.shape[1]) >= len(test_images)
        auroc[name] = [round(float(roc_auc_score(is_ood, row)), 4) for row in scores]

    rng, streams = np.random.default_rng(0), {}
    for index, label in enumerate(model.labels):
        selected_images = [test_images[i] for i in np.flatnonzero(targets == index)]
        others = [test_images[i] for i in rng.permutation(np.flatnonzero(targets != index))]
        outliers = [
            ood_images["imagenette"][i] for i in rng.permutation(len(ood_images["imagenette"]))
        ]
        streams[label] = compare_nested_rejection(
            model,
            selected_images,
            others[: len(selected_images)] + outliers[: len(selected_images)],
            label,
        )
    streams["mean"] = {
        key: float(np.mean([stream[key] for stream in streams.values()])) for key in streams[label]
    }
    for stream in streams.values():
        stream["time saved"] = 1 - stream["nested ms"] / stream["confidence ms"]

    plain = {name: model.predict(frame) for name, frame in create_plain_frames().items()}
    save_result(
        "unknown",
        {
            "share unknown": unknown_fractions,
            "auroc per exit": auroc,
            "plain frames": {name: f"{a.outcome} at exit {a.exit}" for name, a in plain.items()},
            "time with the check over without": round(ms["checked"] / ms["unchecked"], 3),
            "nested": {n: {k: round(v, 4) for k, v in s.items()} for n, s in streams.items()},
        },
    )


if __name__ == "__main__":
    main()
