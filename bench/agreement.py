"""Export a flowers ResNet18 from ONNX with unlabelled images, and compare it with the original.

python -m bench.agreement flowers-train flowers-test

The ResNet18 is timm's, with its last stage fine-tuned on half of the training images.
The export gets the other half. Files that are already in `--work` are reused.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from torch import nn

import edgeexit
from bench.support.cli import run_export
from bench.support.results import save_result
from bench.support.timing import load_labelled_images, time_classifiers
from edgeexit.cascade.networks.hub import create_timm_model
from edgeexit.data.datasets import scan_classes
from edgeexit.data.images import ImageArray, read_image
from edgeexit.progress import track_progress
from edgeexit.runtime.preprocess import resize_image

_EPOCH_COUNT, _BATCH_SIZE = 2, 32
_SIZE = 224
_MEAN, _STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def write_onnx(module: nn.Module, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    example = (torch.zeros(1, 3, _SIZE, _SIZE),)
    torch.onnx.export(module.eval(), example, path, input_names=["x"], verbose=False, dynamo=False)
    return path


def load_original(path: Path) -> Callable[[ImageArray], NDArray[Any]]:
    """Return a function from a BGR image to the output of the ONNX file `path`, on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    scale = (1 / (255 * _STD))[:, None, None].astype(np.float32)
    shift = (-_MEAN / _STD)[:, None, None].astype(np.float32)

    def run_network(image: ImageArray) -> NDArray[Any]:
        planes = resize_image(image, _SIZE, _SIZE).transpose(2, 0, 1)[::-1]
        pixels = planes.astype(np.float32, order="C") * scale + shift
        return np.asarray(session.run(None, {"x": pixels[None]})[0][0])

    return run_network


def link_files(files: Sequence[Path], directory: Path) -> Path:
    """Link `files` into `directory` under names that hide their classes, and return it."""
    directory.mkdir(parents=True, exist_ok=True)
    for index, file in enumerate(files):
        link = directory / f"{index}{file.suffix}"
        link.unlink(missing_ok=True)
        link.symlink_to(file.absolute())
    return directory


def write_resnet(files: list[tuple[Path, int]], path: Path) -> None:
    network = create_timm_model("resnet18.a1_in1k", pretrained=True)
    frozen = nn.Sequential(*list(network.children())[:-3])
    run_network = load_original(write_onnx(frozen, path.with_stem("frozen")))
    feature_maps = np.array([run_network(read_image(file)).astype(np.float16) for file, _ in files])
    train_last_stage(
        network, torch.from_numpy(feature_maps), torch.tensor([target for _, target in files])
    )
    write_onnx(network, path)


def train_last_stage(network: Any, feature_maps: Any, targets: Any) -> None:
    """Train the last stage, which holds three quarters of the weights, on its `feature_maps`."""
    torch.manual_seed(0)
    network.reset_classifier(int(targets.max()) + 1)
    tuned = nn.Sequential(network.layer4, network.global_pool, network.fc).train()
    batches = torch.split(
        torch.cat([torch.randperm(len(feature_maps)) for _ in range(_EPOCH_COUNT)]), _BATCH_SIZE
    )
    optimizer = torch.optim.AdamW(tuned.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, len(batches), pct_start=0.15)
    for batch in track_progress(batches, "Fine-tuning", len(batches)):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(tuned(feature_maps[batch].float()), targets[batch])
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()


@click.command(help=__doc__)
@click.argument("train_directory", type=Path)
@click.argument("test_directory", type=Path)
@click.option("--work", type=Path, default="work/agreement", help="Directory for generated files.")
def main(train_directory: Path, test_directory: Path, work: Path) -> None:
    classes, source = scan_classes(train_directory), work / "resnet18.onnx"
    labels = tuple(classes.files)
    files = classes.list_with_targets(labels)
    if not source.exists():
        write_resnet(files[::2], source)
    if not source.with_suffix(".edgeexit").exists():
        data = link_files([file for file, _ in files[1::2]], work / "data")
        (work / "labels.txt").write_text("\n".join(labels), encoding="utf-8")
        run_export(
            source, "--data", data, "--preprocess", "imagenet", "--labels", work / "labels.txt"
        )

    model, run_network = edgeexit.load(source.with_suffix(".edgeexit")), load_original(source)

    def classify_balanced(image: ImageArray) -> int:
        return labels.index(model.predict(image).top[0][0])

    images, targets = load_labelled_images(test_directory, labels)
    classifiers = {
        "original": lambda image: run_network(image).argmax(),
        "balanced": classify_balanced,
    }
    ms, predictions = time_classifiers(classifiers, images)
    rows = {
        name: {
            "agreement": round(
                float(np.mean(np.equal(classes_of_case, predictions["original"]))), 4
            ),
            "accuracy": round(float(np.mean(classes_of_case == targets)), 4),
            "ms": round(ms[name], 2),
            "speed-up": round(ms["original"] / ms[name], 2),
        }
        for name, classes_of_case in predictions.items()
    }
    precisions = [segment.precision for segment in model.manifest.segments]
    exits = model.manifest.source["exits"]
    save_result(
        "agreement", {"images": len(images), "exits": exits, "precisions": precisions, **rows}
    )


if __name__ == "__main__":
    main()
