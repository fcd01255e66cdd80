"""Time CNN-1's first Spatial BoF exit as the paper ran it, in PyTorch, beside edgeexit.

apt-get install dataset-fashion-mnist
python -m bench.peers.cnn1
"""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

import edgeexit
from bench.support.results import save_result
from bench.support.timing import time_classifiers
from edgeexit.bundle.costs import DEFAULT_TARGET
from edgeexit.bundle.manifest import Input
from edgeexit.cascade.build import export_network
from edgeexit.data.images import ImageArray
from edgeexit.errors import EdgeExitError
from edgeexit.training import Exit, Pass, TrainingSet, default_recipe
from edgeexit.training.network import BranchedNetwork
from edgeexit.training.pipeline import fit_network
from export.datasets import DEBIAN_FASHION, FASHION_LABELS, NO_AUGMENTATION, read_idx

CODEWORDS = {"(8,8)": 8, "(64,32)": 64}
"""The paper's two sizes, and the first exit's codewords in each."""
_SIZE = 28
_TRAINING_COUNT, _VALIDATION_COUNT = 4000, 1000


class PaperExit(nn.Module):
    """A trained first exit in the paper's formulation: no batch norms, and a tanh kernel."""

    @torch.no_grad()
    def __init__(self, network: BranchedNetwork) -> None:
        super().__init__()
        stage: Any = network.passes[0]
        head, (conv, norm, *_) = stage.branches[0].head, stage.branches[0].layers[0]
        self.scale, self.shift = stage.normalise.scale.item(), stage.normalise.shift.item()
        self.conv = fuse_conv_bn_eval(conv, norm)
        self.codebook: Any = fuse_conv_bn_eval(*head.pooling.codebook)
        for parameter in self.codebook.parameters():
            parameter /= 2  # sigmoid(2x) is (tanh(x) + 1) / 2
        # The layers after the histogram are linear. Our bins average 1; the paper's sum to 1.
        width = head.pooling.width
        probes = torch.cat([torch.zeros(1, width), self.codebook.out_channels * torch.eye(width)])
        logits = head.classifier(head.pooling.standardise(probes))
        self.classifier = nn.Linear(width, logits.shape[1])
        self.classifier.weight.copy_((logits[1:] - logits[0]).T)
        self.classifier.bias.copy_(logits[0])
        self.eval().to(memory_format=torch.contiguous_format)

    def forward(self, pixels: Tensor) -> Tensor:
        features = functional.max_pool2d(self.conv(pixels * self.scale + self.shift).relu(), 2)
        similarity = (self.codebook(features).tanh() + 1) / 2
        membership = similarity / similarity.sum(1, keepdim=True)
        logits: Tensor = self.classifier(functional.adaptive_avg_pool2d(membership, 2).flatten(1))
        return logits


def fit_first_exit(data: TrainingSet, codewords: int, epochs: float) -> BranchedNetwork:
    recipe = replace(
        default_recipe("cnn-1"),
        passes=(Pass(_SIZE, epochs, (Exit("pool1", codewords=codewords, regions=2),)),),
        channels=1,
        fewest_steps=1,
        augmentation=NO_AUGMENTATION,
    )
    with tempfile.TemporaryDirectory() as directory:
        return fit_network(data, recipe, Path(directory, "resume")).cpu()


def create_classifiers(
    network: BranchedNetwork, data: TrainingSet
) -> dict[str, Callable[[ImageArray], str]]:
    """Return both runtimes with the same fp32 weights. Only edgeexit computes an OOD score."""
    inputs = [Input("picture", _SIZE, _SIZE, 1)]
    paper = PaperExit(network)
    bundle = export_network(network.prepare_export(), inputs, data, {}, "fp32", DEFAULT_TARGET)
    model = edgeexit.Model(bundle)

    def classify_in_pytorch(image: ImageArray) -> str:
        with torch.inference_mode():
            return data.labels[int(paper(torch.from_numpy(image)[None, None]).argmax())]

    return {
        "PyTorch": classify_in_pytorch,
        "edgeexit": lambda image: model.predict(image).top[0][0],
    }


@click.command(help=__doc__)
@click.option("--data", "directory", type=Path, default=DEBIAN_FASHION, help="The four IDX files.")
@click.option("--epochs", default=2.0)
@click.option("--pictures", "count", default=5000, help="How many test images to time.")
def main(directory: Path, epochs: float, count: int) -> None:
    torch.set_num_threads(1)
    examples, test = read_idx(directory, "train"), read_idx(directory, "t10k")
    parts = np.split(np.arange(_TRAINING_COUNT + _VALIDATION_COUNT), [_TRAINING_COUNT])
    data = TrainingSet(FASHION_LABELS, examples.take(parts[0]), examples.take(parts[1]))
    images = [test.images[index].copy() for index in range(count)]
    expected = np.array(FASHION_LABELS)[test.targets[:count]]

    rows = {}
    for name, codewords in CODEWORDS.items():
        ms, predictions = time_classifiers(
            create_classifiers(fit_first_exit(data, codewords, epochs), data), images
        )
        if predictions["PyTorch"] != predictions["edgeexit"]:
            raise EdgeExitError(f"With {name} codewords, PyTorch and edgeexit disagree.")
        rows[name] = {
            "accuracy": round(float(np.mean(predictions["edgeexit"] == expected)), 4),
            **{f"{runtime} ms": round(time, 4) for runtime, time in ms.items()},
            "times PyTorch": round(ms["PyTorch"] / ms["edgeexit"], 2),
        }
    save_result("cnn1", {"torch": torch.__version__, "images": count, "codewords": rows})


if __name__ == "__main__":
    main()
