"""Exits for a frozen network. They are distilled from its logits, so they need no labels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from edgeexit.cascade.activations import Activations
from edgeexit.cascade.closed_form import KernelHead, MahalanobisScore, create_linear
from edgeexit.cascade.heads import BagOfFeatures
from edgeexit.estimators import fit_kernel_ridge, fit_mixing_weights, fit_scaled_ridge

_CODEWORD_COUNT, _BATCH_SIZE = 32, 48
_EPOCH_COUNT, _MIN_STEP_COUNT = 6, 20
_OOD_DIRECTION_COUNT = 64
_LOGIT_RANGE = 20.0
"""Logits further than this below the top one are clipped."""
_PROBABILITY_WEIGHT = 8.0
"""Of the teacher's probabilities against its logits, to emphasize the decision boundaries."""


class DistilledExit(nn.Module):
    """Sums the network's logits at a branch point, if it has any, and a head's on the histogram.

    Until it is fitted, it returns the network's logits unchanged.
    """

    def __init__(self) -> None:
        super().__init__()
        self.base_weight, self.weight, self.previous_weight = 1.0, 1.0, 0.0
        self.pooling: BagOfFeatures | None = None
        self.classifier: nn.Linear | KernelHead | None = None
        self.ood_score: MahalanobisScore | None = None

    def compute_histogram(self, summary: Tensor) -> Tensor:
        means = summary.mean((2, 3))
        return torch.cat([means, self.pooling(summary)], 1) if self.pooling else means

    def forward(self, summary: Tensor, base_logits: Tensor | None) -> Tensor:
        terms = []
        if base_logits is not None:
            base_logits = _center_logits(base_logits) if self.classifier else base_logits
            terms.append(self.base_weight * base_logits)
        if self.classifier:
            terms.append(self.classifier(self.compute_histogram(summary)))
        return self.weight * sum(terms[1:], terms[0])

    @torch.no_grad()
    def compute_logits(self, activations: Activations) -> Tensor:
        return self.forward(activations.summaries.float(), activations.logits)

    @torch.no_grad()
    def fit_teacher(self, activations: Activations, teacher_logits: Tensor) -> None:
        """Regress on `teacher_logits`, which carry more information than predicted classes."""
        summaries, probabilities = activations.summaries.float(), teacher_logits.softmax(1)
        targets = _center_logits(teacher_logits)
        targets = (targets + _PROBABILITY_WEIGHT * _center_logits(probabilities)) / 2
        if min(summaries.shape[2:]) > 1:
            self.pooling = _train_codebook(summaries, targets)
        if activations.logits is not None:
            base = _center_logits(activations.logits)
            self.base_weight = float((base * targets).sum() / base.square().sum().clamp(min=1e-9))
            targets = targets - self.base_weight * base
        features = self.compute_histogram(summaries).numpy()
        if activations.branch_point.context:
            widths = [activations.width, features.shape[1] - activations.width]
            self.classifier = KernelHead(fit_kernel_ridge(features, widths, targets.numpy()))
        else:
            self.classifier = create_linear(fit_scaled_ridge(features, targets.numpy()))

    def fit_ood_score(self, activations: Activations) -> None:
        embeddings = activations.summaries[:, : activations.width].float().mean((2, 3))
        self.ood_score = MahalanobisScore(activations.width, _OOD_DIRECTION_COUNT, unit_length=True)
        self.ood_score.fit_embeddings(embeddings)

    def calibrate_logits(
        self, activations: Activations, previous_logits: Tensor | None, targets: Tensor
    ) -> Tensor:
        """Fit the weights of this exit's logits and `previous_logits`, and return their sum."""
        self.weight = 1.0
        previous = [] if previous_logits is None else [previous_logits]
        sources = torch.stack([self.compute_logits(activations), *previous])
        weights = torch.from_numpy(fit_mixing_weights(sources.numpy(), targets.numpy()))
        self.weight, self.previous_weight = float(weights[0]), float(weights[1:].sum())
        return (weights[:, None, None] * sources).sum(0)


class DistilledExits(nn.Module):
    """Maps each exit's summary and base logits, if any, to the outputs of `partition_model`."""

    def __init__(self, exits: Sequence[DistilledExit], has_logits: Sequence[bool]) -> None:
        super().__init__()
        self._exits = list(zip(exits, has_logits, strict=True))
        self._registered = nn.ModuleList(exits)

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        inputs, outputs, previous_logits = iter(tensors), {}, None
        for number, (exit, has_logits) in enumerate(self._exits, 1):
            summary = next(inputs)
            logits = exit(summary, next(inputs) if has_logits else None)
            if previous_logits is not None and exit.previous_weight:
                logits = logits + exit.previous_weight * previous_logits
            probabilities, previous_logits = logits.softmax(1), logits
            outputs[f"probabilities_{number}"] = probabilities
            # If some class has no images to fit a distance on, the score is the entropy.
            outputs[f"unfamiliarity_{number}"] = (
                exit.ood_score(summary.mean((2, 3))[:, : exit.ood_score.mean.shape[1]])
                if exit.ood_score
                else -(probabilities * logits.log_softmax(1)).sum(1, keepdim=True)
            )
        return outputs


def _center_logits(logits: Tensor) -> Tensor:
    logits = torch.maximum(logits, logits.amax(1, keepdim=True) - _LOGIT_RANGE)
    return logits - logits.mean(1, keepdim=True)


@torch.enable_grad()
def _train_codebook(summaries: Tensor, targets: Tensor) -> BagOfFeatures:
    side = min(summaries.shape[2:])
    regions = 3 if side >= 9 else 2 if side > 5 else 1
    pooling = BagOfFeatures(summaries.shape[1], _CODEWORD_COUNT, regions)
    head = nn.Sequential(pooling, nn.Linear(pooling.width, targets.shape[1]))
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1)
    step_count = max(_EPOCH_COUNT * len(targets) // _BATCH_SIZE, _MIN_STEP_COUNT)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=step_count)
    targets = targets / targets.std().clamp(min=1e-6)
    for batch in torch.randint(len(targets), (step_count, _BATCH_SIZE)):
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.mse_loss(head(summaries[batch]), targets[batch]))
        optimizer.step()
        scheduler.step()
    return pooling.eval()
