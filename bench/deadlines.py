"""Compare one deadline shared by a frame's crops with an equal split of it among them.

python -m bench.deadlines flowers.edgeexit flowers-test
"""

from pathlib import Path
from time import perf_counter

import click
import cv2
import numpy as np

import edgeexit
from bench.support.results import save_result
from bench.support.timing import load_labelled_images

CROP_COUNTS = (1, 2, 4, 8, 16, 32)


@click.command(help=__doc__)
@click.argument("model_path", type=Path)
@click.argument("test_directory", type=Path)
@click.option("--crops-each", default=1400, help="Crops to classify at each count.")
def main(model_path: Path, test_directory: Path, crops_each: int) -> None:
    cv2.setNumThreads(1)
    model, rng = edgeexit.load(model_path), np.random.default_rng(0)
    images, targets = load_labelled_images(test_directory, model.labels)
    model.retime()
    model.predict_many(images[: max(CROP_COUNTS)], deadline_ms=0)
    rows = {}
    for count in CROP_COUNTS:
        on_time: list[bool] = []
        shared_correct: list[bool] = []
        split_correct: list[bool] = []
        for _ in range(crops_each // count):
            indices = rng.choice(len(images), count, replace=False)
            crops, labels = (
                [images[i] for i in indices],
                [model.labels[i] for i in targets[indices]],
            )
            # From just enough for every first exit, to enough for every segment.
            deadline = count * rng.uniform(1.15 * model.timings[0], sum(model.timings))
            started = perf_counter()
            shared = model.predict_many(crops, deadline_ms=deadline)
            on_time.append(1000 * (perf_counter() - started) <= 1.1 * deadline)
            split = [model.predict(crop, deadline_ms=deadline / count) for crop in crops]
            for is_correct, predictions in ((shared_correct, shared), (split_correct, split)):
                is_correct += [
                    a.top[0][0] == label for a, label in zip(predictions, labels, strict=True)
                ]
        rows[f"{count} crops"] = {
            "frames": len(on_time),
            "within 110%": round(float(np.mean(on_time)), 4),
            "shared accuracy": round(float(np.mean(shared_correct)), 4),
            "equal split accuracy": round(float(np.mean(split_correct)), 4),
        }
    save_result("deadlines", dict(rows))


if __name__ == "__main__":
    main()
