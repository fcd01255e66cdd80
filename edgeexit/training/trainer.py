"""The training loop: gradient descent that resumes from its checkpoint after an interruption."""

import hashlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from edgeexit import memory
from edgeexit.data.datasets import TrainingSet
from edgeexit.errors import EdgeExitError
from edgeexit.progress import logger, track_progress
from edgeexit.training.batches import BalancedSampler, ImageBatcher
from edgeexit.training.checkpoint import Checkpoints
from edgeexit.training.recipe import Schedule

LossFunction = Callable[[int], Tensor]
"""Returns the loss of a step, given its index."""


class Trainer:
    """Trains networks on `data`, with checkpoints in `checkpoint_directory`."""

    def __init__(self, data: TrainingSet, checkpoint_directory: Path) -> None:
        self.data = data
        self.device = get_device()
        label_list = ", ".join(data.labels[:12]) + (", ..." if data.labels[12:] else "")
        logger.info(
            f"Training on {self.device.type}: {len(data.training)} images, "
            f"{len(data.validation)} held out, {len(data.labels)} classes ({label_list})."
        )
        self.checkpoints = Checkpoints(checkpoint_directory, data.compute_fingerprint())

    @memory.tune_for_training()
    def fit_weights(
        self,
        module: nn.Module,
        schedule: Schedule,
        epochs: float,
        title: str,
        identity: str,
        create_loss: Callable[[], LossFunction],
    ) -> None:
        """Train `module` in place. Runs of the same `identity` share a checkpoint.

        `create_loss` is called only if steps remain.
        """
        step_count = math.ceil(epochs * len(self.data.training) / schedule.batch_size)
        step_count = max(step_count, schedule.fewest_steps)
        optimizer, scheduler = _create_optimizer(module, schedule, step_count)
        parts: dict[str, Any] = {"weights": module, "optimizer": optimizer, "schedule": scheduler}
        checkpoint = f"weights-{hash_text(identity)}"
        if saved := self.checkpoints.load(checkpoint):
            logger.info(f"Resuming {title}.")
            for name, part in parts.items():
                part.load_state_dict(saved[name])
        remaining = range(scheduler.last_epoch, step_count)
        if not remaining:
            return

        compute_loss = create_loss()
        module.train()
        for step in track_progress(remaining, f"Training {title}", len(remaining)):
            loss = compute_loss(step)
            if not loss.isfinite():
                raise EdgeExitError("Training diverged. Try another --seed, or a lower rate.")
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            scheduler.step()
            if step == step_count - 1 or self.checkpoints.is_save_due():
                state = {name: part.state_dict() for name, part in parts.items()}
                self.checkpoints.save(checkpoint, state)

    def create_batch_source(
        self, schedule: Schedule, size: int, seed: Sequence[int]
    ) -> Callable[[int], tuple[NDArray[Any], Tensor]]:
        """Return a function from a step to its example indices and their augmented images."""
        sampler = BalancedSampler(self.data.training.targets, schedule, seed)
        batcher = ImageBatcher(self.data.training, size, schedule.channels, self.device)

        def get_batch(step: int) -> tuple[NDArray[Any], Tensor]:
            torch.manual_seed(hash((*seed, step)))  # for dropout
            indices = sampler.get_batch_indices(step)
            return indices, batcher.create_batch(indices, schedule.augmentation, (*seed, step))

        return get_batch

    def get_targets(self, indices: NDArray[Any]) -> Tensor:
        return torch.from_numpy(self.data.training.targets[indices]).long().to(self.device)


def get_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _create_optimizer(
    module: nn.Module, schedule: Schedule, step_count: int
) -> tuple[torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler]:
    trainable = [(name, p) for name, p in module.named_parameters() if p.requires_grad]
    body = [p for name, p in trainable if ".head." not in name]
    heads = [p for name, p in trainable if ".head." in name]
    groups = [
        {"params": body, "lr": schedule.learning_rate},
        {"params": heads, "lr": schedule.head_learning_rate},
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=schedule.weight_decay, fused=True)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min(
            5 * (step + 1) / step_count, (1 + math.cos(math.pi * step / step_count)) / 2
        ),
    )
