"""Time the paths around inference: start-up, photos, video, and scaling with the input.

python -m bench.paths start flowers.edgeexit rose.jpg --python device/bin/python

Each command is timed as a whole process. `--python` names the interpreter of an
ordinary install, whose modules are byte-compiled.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import NamedTuple

import click
import cv2
import numpy as np

import edgeexit
from bench.support.results import save_result
from edgeexit.bundle.archive import Bundle
from edgeexit.bundle.manifest import Input, Manifest, Segment
from edgeexit.data.datasets import sample_balanced_files, scan_classes
from edgeexit.data.images import find_images, read_image
from edgeexit.policy.trace import MIN_PROBABILITY, Trace, get_trace_capacity
from edgeexit.runtime.calibration import calibrate_bundle

_PLAIN_LOOP = """
import pathlib, sys, cv2, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
[model_input] = session.get_inputs()
for path in sorted(pathlib.Path(sys.argv[2]).iterdir()):
    image = cv2.resize(cv2.imread(str(path)), model_input.shape[2:0:-1])
    print(path, session.run(None, {model_input.name: image[None]})[0].argmax())
"""

_PATH = click.Path(exists=True, resolve_path=True, path_type=Path)
_python_option = click.option(
    "--python", default=sys.executable, type=lambda text: Path(text).absolute()
)


class ProcessCost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float
    """On Linux it is at least the parent's size, so it is valid only if the parent is smaller."""


def run_python(python: Path, *arguments: object) -> ProcessCost:
    started = perf_counter()
    # -P stops the checkout from shadowing the installed package.
    process = subprocess.Popen([python, "-P", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = perf_counter() - started
    if status:
        raise click.ClickException(f"{python} failed with the arguments {arguments}.")
    values = (seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000)
    return ProcessCost(*(round(value, 3) for value in values))


def run_edgeexit(python: Path, *arguments: object) -> ProcessCost:
    return run_python(python, "-m", "edgeexit", *arguments)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("model", type=_PATH)
@click.argument("image", type=_PATH)
@_python_option
def start(model: Path, image: Path, python: Path) -> None:
    """Time `--help`, and `predict` on IMAGE. Choose a hard image, which runs every segment."""
    cases: dict[str, Sequence[object]] = {
        "--help": ["--help"],
        f"predict {model.stem}": ["predict", model, image],
        "predict general": ["predict", "general", image],
    }
    rounds = [[run_edgeexit(python, *case).seconds for case in cases.values()] for _ in range(11)]
    save_result(
        "paths-start",
        {
            name: {"median seconds": median(times), "range": [min(times), max(times)]}
            for name, times in zip(cases, zip(*rounds, strict=True), strict=True)
        },
    )


@main.command()
@click.argument("model", type=_PATH)
@click.argument("image_directory", type=_PATH)
@click.argument("deployed", type=_PATH)
@click.option("--count", default=150, show_default=True)
@_python_option
def photos(model: Path, image_directory: Path, deployed: Path, count: int, python: Path) -> None:
    """Time `predict` on 12 MP JPEGs against a plain loop with the DEPLOYED .onnx file."""
    files, metrics = find_images(image_directory), {}
    for quality in (90, 95):
        with TemporaryDirectory() as directory:
            jpegs = [
                _create_tiled_jpeg(files[first :: len(files) // 64], quality) for first in range(5)
            ]
            for index, jpeg in enumerate(islice(cycle(jpegs), count)):
                Path(directory, f"{index}.jpg").write_bytes(jpeg)
            os.sync()
            edgeexit_cost = run_edgeexit(python, "predict", model, directory)
            plain_cost = run_python(python, "-c", _PLAIN_LOOP, deployed, directory)
        metrics[f"quality {quality}"] = {
            "mb a photo": round(median(map(len, jpegs)) / 1e6, 1),
            "predict seconds": edgeexit_cost.seconds,
            "plain loop seconds": plain_cost.seconds,
            "times as fast": round(plain_cost.seconds / edgeexit_cost.seconds, 2),
        }
    save_result("paths-photos", {"photos": count, **metrics})


def _create_tiled_jpeg(files: Sequence[Path], quality: int) -> bytes:
    """Tile 64 of `files`. One enlarged image would have little detail, and decode too quickly."""
    tiles = [cv2.resize(read_image(path), (500, 375)) for path in islice(cycle(files), 64)]
    photo = np.vstack([np.hstack(tiles[row : row + 8]) for row in range(0, 64, 8)])
    return cv2.imencode(".jpg", photo, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


@main.command()
@click.argument("model", type=_PATH)
@click.argument("clip", type=_PATH)
@_python_option
def video(model: Path, clip: Path, python: Path) -> None:
    """Time `predict` on a video against a plain loop that decodes and infers."""
    loaded, capture, frame_count = edgeexit.load(model), cv2.VideoCapture(str(clip)), 0
    started = perf_counter()
    while (read_result := capture.read())[0]:
        loaded.predict(read_result[1])
        frame_count += 1
    plain_seconds = perf_counter() - started
    edgeexit_cost = run_edgeexit(python, "predict", model, clip, "--json")
    save_result(
        "paths-video",
        {
            "frames": frame_count,
            "decoding plus inference, seconds": round(plain_seconds, 3),
            "predict seconds": edgeexit_cost.seconds,
            "ratio": round(edgeexit_cost.seconds / plain_seconds, 3),
        },
    )


@main.command()
@click.argument("job", type=click.Choice(["predict", "calibrate", "train"]))
@click.argument("classes", type=_PATH)
@click.option("--model", default="general", help="For predict and calibrate.")
@click.option("--count", default=70, show_default=True, help="The smaller number of images.")
@_python_option
def growth(job: str, classes: Path, model: str, count: int, python: Path) -> None:
    """Time JOB on `--count` images of the data set CLASSES, and on ten times as many."""
    dataset = scan_classes(classes)
    files, costs = dataset.list_with_targets(list(dataset.files)), []
    for size in (count, 10 * count):
        if size > len(files):
            raise click.ClickException(f"{classes} has under {size} images.")
        with TemporaryDirectory() as scratch:
            data, output = Path(scratch, "data"), Path(scratch, "out.edgeexit")
            for path, _ in sample_balanced_files(files, size):
                (data / path.parent.name).mkdir(parents=True, exist_ok=True)
                shutil.copy(path, data / path.parent.name)
            arguments: dict[str, Sequence[object]] = {
                "predict": [model, data],
                "calibrate": [model, "--data", data, "-o", output],
                "train": [data, "--quick", "-o", output],
            }
            costs.append(run_edgeexit(python, job, *arguments[job]))
    small, large = costs
    save_result(
        f"paths-growth-{job}",
        {
            f"{count} images": small._asdict(),
            f"{10 * count} images": large._asdict(),
            "times the cpu": round(large.cpu_seconds / small.cpu_seconds, 2),
            "times the memory": round(large.peak_mb / small.peak_mb, 2),
        },
    )


@main.command()
def classes() -> None:
    """Time the calibration of every mode on a full trace of 1,000 classes and 8 exits."""
    exit_count, label_count, rng = 8, 1000, np.random.default_rng(0)
    image_count = get_trace_capacity(exit_count, label_count)
    targets = rng.integers(label_count, size=image_count, dtype=np.int32)
    logits = rng.standard_normal((exit_count, image_count, label_count), np.float32)
    ease = rng.uniform(0, 2, image_count)
    logits[:, np.arange(image_count), targets] += np.linspace(5, 12, exit_count)[:, None] * ease
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)
    probabilities[probabilities < MIN_PROBABILITY] = 0
    trace = Trace(probabilities, rng.random((exit_count, image_count), np.float32), targets)
    manifest = Manifest(
        labels=tuple(map(str, range(label_count))),
        inputs=(Input("picture", 1, 1, 3),),
        segments=(Segment(reads=(), writes=(), probabilities=""),) * exit_count,
    )
    started = process_time()
    modes = calibrate_bundle(Bundle(manifest, ()), trace, [1.0] * exit_count).manifest.modes
    save_result(
        "paths-classes",
        {
            "images": image_count,
            "cpu_seconds": round(process_time() - started, 2),
            "ms of 8 in balanced": modes["balanced"].expected.ms,
        },
    )


if __name__ == "__main__":
    main()
