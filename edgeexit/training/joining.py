"""Joining separately trained passes into one network: which to keep, and how to weight them.

Training shows a pass random crops, so it may do better on the centre than on the whole image, and
as well on fewer pixels. Each such framing is a candidate, and one pass may run at several.

Trained jointly, a later pass would learn little from images that an earlier one has memorized.
So a hierarchical exit's logits become a weighted sum of its logits and the previous pass's. That is
still one linear layer over the concatenated histograms.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.flop_counter import FlopCounterMode

from edgeexit.bundle.costs import estimate_ms_from_macs
from edgeexit.bundle.manifest import Input
from edgeexit.cascade.costs import estimate_input_ms
from edgeexit.cascade.selection import Candidate, estimate_mean_ms, search_cascades
from edgeexit.data.datasets import Examples
from edgeexit.estimators import compute_softmax, mix_logits
from edgeexit.policy.trace import Floats
from edgeexit.progress import logger
from edgeexit.training.batches import ImageBatcher
from edgeexit.training.network import BranchedNetwork, PassNetwork
from edgeexit.training.recipe import Framing

_MIN_FRAMING_IMAGE_COUNT, _MAX_IMAGE_COUNT = 200, 1_000
_MIN_SAVING = 0.06
"""Among a dozen framings, one saves less than this by chance."""
_LOSS_TOLERANCE = 0.02
"""The cross-entropy that a faster cascade's last exit may add: about half a point of accuracy."""
_MAX_MIXING_GAIN = 0.05
"""Of the cross-entropy, from earlier exits. A variant that is further behind cannot be last."""


@dataclass(frozen=True, eq=False)
class Variant:
    """A trained pass at one framing, and its results on the validation images."""

    network: PassNetwork
    framing: Framing
    logits: list[Floats]
    """Of each exit, with this variant alone."""
    times_ms: list[float]
    """From the image to each exit."""

    def __str__(self) -> str:
        return f"{self.network.backbone} at {self.framing}"


@torch.no_grad()
def join_passes(
    passes: Sequence[PassNetwork], validation: Examples, channels: int, device: torch.device
) -> BranchedNetwork:
    """Return the fastest cascade of `passes`, at their framings, with calibrated confidences."""
    validation = validation.sample_balanced(_MAX_IMAGE_COUNT)
    targets = validation.targets.astype(np.int32)
    variants = [validate_pass(network, validation, channels, device) for network in passes]
    selected = _select_variants(variants, targets)
    for network, (trained, *_) in zip(passes, variants, strict=True):
        used = [variant for variant in selected if variant.network is network]
        for variant in used or [trained]:
            accuracy = (variant.logits[-1].argmax(1) == targets).mean()
            verdict = "" if used else " It saves no time, and is left out."
            logger.info(f"{variant} has {accuracy:.1%} accuracy alone.{verdict}")

    networks = [copy.deepcopy(variant.network) for variant in selected]
    for network, variant in zip(networks, selected, strict=True):
        network.size, network.crop = variant.framing
    joined, mixtures = BranchedNetwork(networks), _mix_exits(selected, targets)
    previous, cached_width = None, 0
    for network in joined.passes:
        for branch in network.branches:
            classifier, weights = branch.head.classifier, next(mixtures)[0].tolist()
            classifier.weight.mul_(weights[0])
            classifier.bias.mul_(weights[0])
            if previous is not None and branch.head.is_hierarchical:
                columns = slice(cached_width - previous.in_features, cached_width)
                classifier.weight[:, columns] = weights[1] * previous.weight
                classifier.bias.add_(weights[1] * previous.bias)
        previous = classifier
        cached_width += sum(branch.head.pooling.width for branch in network.branches)
    return joined


@torch.no_grad()
def validate_pass(
    network: PassNetwork, validation: Examples, channels: int, device: torch.device
) -> list[Variant]:
    """Return `network` at its training size, and at its other framings if those can be compared."""
    others = network.recipe.framings if len(validation) >= _MIN_FRAMING_IMAGE_COUNT else ()
    variants = []
    for framing in dict.fromkeys((Framing(network.size), *others)):
        batcher = ImageBatcher(validation, framing.size, channels, device, framing.crop)
        title = f"Validating {network.backbone} at {framing}"
        logits = network.predict_logits(batcher.iterate_batches(np.arange(len(validation)), title))
        features, times_ms = network.normalise(batcher.create_batch(np.zeros(1, int))), []
        input_ms = estimate_input_ms([Input("", framing.size, framing.size, 3)])
        with FlopCounterMode(display=False) as counter:
            for branch in network.branches:
                features = branch.layers(features)
                branch.head.pooling(features)
                macs = counter.get_total_flops() / 2
                times_ms.append(input_ms + estimate_ms_from_macs(macs, "litert", "int8"))
        variants.append(Variant(network, framing, logits, times_ms))
    return variants


def _select_variants(
    variants_by_pass: Sequence[Sequence[Variant]], targets: NDArray[np.int32]
) -> list[Variant]:
    """Return the fastest cascade among those whose last exit is about as accurate as any."""

    def create_cascade(variants: Sequence[Variant]) -> list[Candidate]:
        mixtures = _mix_exits(variants, targets)
        return [
            Candidate(str(index), ms, compute_softmax(next(mixtures)[1]))
            for index, variant in enumerate(variants)
            for ms in variant.times_ms
        ]

    def compute_loss(variants: Sequence[Variant]) -> float:
        probabilities = create_cascade(variants)[-1].probabilities
        return float(-np.log(probabilities[np.arange(len(targets)), targets] + 1e-9).mean())

    def keep_accurate(cascades: list[list[Variant]], tolerance: float) -> list[list[Variant]]:
        losses = np.array([compute_loss(cascade) for cascade in cascades])
        return list(compress(cascades, losses <= losses.min() + tolerance))

    def select_fastest(cascades: list[list[Variant]]) -> list[Variant]:
        return min(
            keep_accurate(cascades, _LOSS_TOLERANCE),
            key=lambda cascade: estimate_mean_ms(create_cascade(cascade), targets),
        )

    *early_passes, last_pass = variants_by_pass
    early: list[Variant] = []
    for variants in early_passes:
        if variants[0].network.recipe.optional:
            early += sorted(variants, key=lambda variant: variant.times_ms[-1])
        else:
            early += select_fastest([[variant] for variant in variants])
    is_optional = [variant.network.recipe.optional for variant in early]

    def search_before(ending: Variant) -> list[Variant]:
        def list_variants(options: Sequence[int]) -> list[Variant]:
            return [*(v for i, v in enumerate(early) if i in options or not is_optional[i]), ending]

        options = [
            index
            for index, variant in enumerate(early)
            if is_optional[index] and variant.times_ms[-1] < ending.times_ms[-1]
        ]
        return list_variants(
            search_cascades(
                options, lambda s: create_cascade(list_variants(s)), targets, _MIN_SAVING
            )
        )

    endings = list(last_pass)
    if last_pass[0].network.recipe.replaceable:
        endings += compress(early, is_optional)
    plausible = keep_accurate([[ending] for ending in endings], _LOSS_TOLERANCE + _MAX_MIXING_GAIN)
    return select_fastest([search_before(ending) for (ending,) in plausible])


def _mix_exits(
    variants: Sequence[Variant], targets: NDArray[np.int32]
) -> Iterator[tuple[Floats, Floats]]:
    """Yield each exit's weights, of its logits and the previous pass's, and the weighted sum."""
    previous: list[Floats] = []
    for variant in variants:
        for branch, logits in zip(variant.network.branches, variant.logits, strict=True):
            sources = [logits, *previous] if branch.head.is_hierarchical else [logits]
            weights, mixed = mix_logits(sources, targets)
            yield weights, mixed
        previous = [mixed]
