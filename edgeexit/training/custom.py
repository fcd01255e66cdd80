"""Training and exporting any torch module that has several exits."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeexit.bundle.archive import Bundle, check_output_path, write_bundle_with_backup
from edgeexit.bundle.costs import DEFAULT_TARGET
from edgeexit.bundle.manifest import Input
from edgeexit.cascade.build import export_network
from edgeexit.data.datasets import TrainingSet
from edgeexit.training.backbones import move_to_device
from edgeexit.training.recipe import Schedule
from edgeexit.training.trainer import LossFunction, Trainer

Module = TypeVar("Module", bound=nn.Module)


def fit_module(
    build: Callable[[], Module],
    data: TrainingSet,
    schedule: Schedule,
    size: int,
    epochs: float,
    weights: Sequence[float],
    checkpoints: Path,
) -> Module:
    """Build a module under the schedule's seed, and train it on its exits' weighted losses.

    It takes uint8 images of shape (batch, size, size, channels), and returns each exit's logits.
    """
    trainer, seed = Trainer(data, checkpoints), (schedule.seed, size)
    torch.manual_seed(hash(seed))
    module = build()
    move_to_device(module, trainer.device)

    def create_loss() -> LossFunction:
        get_batch = trainer.create_batch_source(schedule, size, seed)

        def compute_loss(step: int) -> Tensor:
            indices, images = get_batch(step)
            targets, smoothing = trainer.get_targets(indices), schedule.label_smoothing
            losses = [
                weight * functional.cross_entropy(logits, targets, label_smoothing=smoothing)
                for weight, logits in zip(weights, module(images), strict=True)
            ]
            return torch.stack(losses).sum() / sum(weights)

        return compute_loss

    identity = repr((module, schedule, size, epochs, tuple(weights)))
    trainer.fit_weights(module, schedule, epochs, type(module).__name__, identity, create_loss)
    return module.cpu().eval()


def export_module(
    module: nn.Module,
    takes: Input,
    data: TrainingSet,
    output: str | os.PathLike[str],
) -> Bundle:
    """Write a calibrated fp32 bundle of `module`, which returns each exit's logits, in order.

    An exit may pair them with a score of shape (1, 1) that is higher out of distribution.
    Each segment computes what its exit needs and no earlier one has computed.
    """
    path = check_output_path(Path(output))
    source = {"backbone": type(module).__name__, "data": data.credit}
    bundle = export_network(_NamedOutputs(module), [takes], data, source, "fp32", DEFAULT_TARGET)
    write_bundle_with_backup(bundle, path)
    return bundle


class _NamedOutputs(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        tensors = {}
        for number, output in enumerate(self.module(images), 1):
            logits, *score = output if isinstance(output, tuple) else (output,)
            tensors[f"probabilities_{number}"] = logits.softmax(1)
            if score:
                tensors[f"unfamiliarity_{number}"] = score[0]
        return tensors
