"""The stages to try before a network: itself at a smaller size, or a small pretrained network."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from edgeexit.cascade.activations import record_activations
from edgeexit.cascade.branches import BranchPoint, find_branch_points
from edgeexit.cascade.candidates import CandidatePool
from edgeexit.cascade.networks.classifier import ReferenceClassifier, Size
from edgeexit.cascade.networks.preprocessing import Preprocessing
from edgeexit.cascade.networks.sources import load_network
from edgeexit.cascade.stages import Stage, create_stage, format_size, list_smaller_sizes
from edgeexit.data.datasets import ImageSequence
from edgeexit.errors import EdgeExitError
from edgeexit.graph.partition import count_macs, get_shapes
from edgeexit.progress import logger

PassLike: TypeAlias = int | Size | tuple[str, int] | tuple[str, int, float]

_PRETRAINED_NAME, PRETRAINED_STAGE_SIDES = "mobilenetv3_large_100.ra_in1k", (128, 192)
PRETRAINED_STAGE_MIN_MACS = 500e6
"""A lighter network is about as fast on a smaller image, and has the right classes."""
_IMAGENET_CLASSES = 1_000
_DEPTHS, _CONTEXT_DEPTHS = (0.55, 0.77), (0.3, 0.5, 0.7, 0.9)


class EarlyStages:
    """Creates the early stages for `classifier`: `requested`, or else its smaller sizes."""

    def __init__(
        self,
        classifier: ReferenceClassifier,
        labels: Sequence[str],
        requested: Sequence[PassLike] | None,
    ) -> None:
        self._classifier, self._labels = classifier, tuple(labels)
        self._keys, self._is_default = map(str, count(1)), requested is None
        self._stages = (
            self._create_smaller_stages()
            if requested is None
            else [self._create_requested_stage(item) for item in requested]
        )

    def find_pretrained_stages(self, base: Stage, can_fit: bool) -> list[BranchPoint]:
        """Return the outputs of a small pretrained network, if `base` is slow and it downloads."""
        shapes = get_shapes(base.model.graph)
        is_slow = (
            sum(count_macs(node, shapes) for node in base.model.graph.node)
            >= PRETRAINED_STAGE_MIN_MACS
        )
        if not (
            self._is_default and is_slow and (can_fit or len(self._labels) == _IMAGENET_CLASSES)
        ):
            return []
        logger.info(
            f"Trying timm's {_PRETRAINED_NAME} as a first stage; --no-first-look skips that."
        )
        try:
            stages = self._create_timm_stages(_PRETRAINED_NAME, PRETRAINED_STAGE_SIDES)
        except EdgeExitError as error:
            logger.info(f"{error} Continuing without that stage.")
            return []
        outputs = []
        for stage, has_same_classes in stages:
            if has_same_classes or can_fit:
                *inner, end = _find_usable_points(
                    stage, _CONTEXT_DEPTHS if can_fit else (), has_same_classes
                )
                outputs.append(replace(end, context=tuple(inner)))
        return outputs

    def add_candidates(
        self, pool: CandidatePool, images: ImageSequence, indices: NDArray[np.intp]
    ) -> None:
        """Run each stage on the `images` at `indices`, and add its exits to `pool`."""
        for stage, has_same_classes in self._stages:
            if not (has_same_classes or pool.can_fit):
                continue
            if self._is_default:
                # A slower stage saves no time in front, and further back gets only hard images.
                ms = record_activations(find_branch_points(stage, ()), images, indices[:0])[-1].ms
                if ms > (best_ms := pool.estimate_mean_ms()):
                    logger.info(
                        f"Not trying {stage.title} or more: it takes {ms:.3g} ms, and the exits so "
                        f"far take {best_ms:.3g}."
                    )
                    break
            points = _find_usable_points(stage, _DEPTHS if pool.can_fit else (), has_same_classes)
            pool.add_stage(record_activations(points, images, indices))

    def _create_smaller_stages(self) -> list[tuple[Stage, bool]]:
        stages = []
        for size in list_smaller_sizes(self._classifier.size):
            with suppress(EdgeExitError):
                stages.append(self._create_requested_stage(size))
        if not stages:
            logger.info("The network takes no smaller image, so it gets no low-resolution pass.")
        return stages

    def _create_requested_stage(self, requested: PassLike) -> tuple[Stage, bool]:
        """Return the stage, and whether its classifier has the same classes."""
        match requested:
            case (str(name), int(side)):
                return self._create_timm_stages(name, [side])[0]
            case (str(name), int(side), float(crop)):
                return self._create_timm_stages(name, [side], crop)[0]
            case (int(width), int(height)):
                size = (width, height)
            case int(side):
                size = (side, round(side * self._classifier.size[1] / self._classifier.size[0]))
            case _:
                raise EdgeExitError(
                    f"A pass is {requested!r}. Give a size, such as 96, or a timm name and a size."
                )
        return create_stage(self._classifier, size, next(self._keys), format_size(size)), True

    def _create_timm_stages(
        self, name: str, sides: Sequence[int], crop: float | None = None
    ) -> list[tuple[Stage, bool]]:
        base = self._classifier.preprocessing
        region = Preprocessing(crop=crop or base.crop, keep_aspect=base.keep_aspect)
        other = ReferenceClassifier(load_network(name, (max(sides), max(sides))), region, None)
        other_labels, title_suffix = other.source.labels, f"px by {other.source.credit}"
        has_same_classes = bool(other_labels) and other_labels in (
            self._classifier.source.labels,
            self._labels,
        )
        return [
            (create_stage(other, (n, n), next(self._keys), f"{n} {title_suffix}"), has_same_classes)
            for n in sides
        ]


def _find_usable_points(
    stage: Stage, depths: Sequence[float], has_same_classes: bool
) -> list[BranchPoint]:
    return [
        point if has_same_classes else replace(point, logits=None)
        for point in find_branch_points(stage, depths)
    ]
