"""The pool of a frozen network's candidate exits: fitting them, and finishing those selected."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from edgeexit.cascade import selection
from edgeexit.cascade.activations import Activations
from edgeexit.cascade.distilled import DistilledExit
from edgeexit.progress import logger, track_progress

_MIN_VALIDATION_COUNT = 10


class _FittedExit(NamedTuple):
    activations: Activations
    exit: DistilledExit
    candidate: selection.Candidate


class CandidatePool:
    """Candidate exits, added a stage at a time. The last is the output of the `base` stage.

    In each `Activations`, the last `len(targets)` images are for validation and the others for
    fitting.
    """

    def __init__(
        self, base: Sequence[Activations], targets: NDArray[Any], is_labelled: bool
    ) -> None:
        *inner, last = base
        assert last.logits is not None
        self._teacher_logits, self._targets = last.logits, targets.astype(np.int32)
        self._target_tensor, self._is_labelled = torch.from_numpy(targets).long(), is_labelled
        self._fitting, self._validation = np.split(np.arange(len(last.logits)), [-len(targets)])
        self.can_fit = bool(len(self._fitting))
        # Losses are measured by the last exit's probabilities or, without labels, its prediction.
        reference = last.logits[self._validation.tolist()].softmax(1)
        if not is_labelled:
            reference = torch.zeros_like(reference).scatter(1, self._target_tensor[:, None], 1)
        self._base = [_FittedExit(last, DistilledExit(), last.to_candidate(reference.numpy()))]
        self._base[:0] = self._fit_exits(inner)
        self._early_stages: list[list[_FittedExit]] = []

    def add_stage(self, activations: Sequence[Activations]) -> None:
        """Fit exits to the branch points of a stage that would run before the base stage."""
        if exits := self._fit_exits(activations):
            self._early_stages.append(exits)

    def estimate_mean_ms(self) -> float:
        """Return the mean time per image of the best cascade so far."""
        exits = self._list_exits()
        cascade = [exits[index].candidate for index in self._select_indices()]
        return selection.estimate_mean_ms(cascade, self._targets)

    def select_exits(self, keep_all: bool) -> tuple[list[Activations], list[DistilledExit]]:
        """Return the branch points that save time, or all of them, and their calibrated exits."""
        exits = self._list_exits()
        indices = range(len(exits)) if keep_all else self._select_indices()
        for index, (activations, _, candidate) in enumerate(exits):
            accuracy = np.mean(candidate.probabilities.argmax(axis=1) == self._targets)
            logger.info(
                f"{'Keeping' if index in indices else 'Dropping'} the exit at "
                f"{activations.branch_point}: {accuracy:.1%} "
                f"{'accuracy' if self._is_labelled else 'agreement'} in {candidate.ms:.3g} ms."
            )
        if len(indices) == 1:
            logger.info(
                "No early exit saves time on these images, so every mode runs the whole network. "
                "More images, of every class, may change that."
            )
        selected, logits = [exits[index] for index in indices], None
        for activations, exit, _ in selected:
            if self.can_fit:
                exit.fit_ood_score(activations.select_images(self._fitting))
            if exit is not selected[-1].exit:
                validation = activations.select_images(self._validation)
                logits = exit.calibrate_logits(validation, logits, self._target_tensor)
        return [fitted.activations for fitted in selected], [fitted.exit for fitted in selected]

    def _fit_exits(self, stage_activations: Sequence[Activations]) -> list[_FittedExit]:
        usable = [a for a in stage_activations if self.can_fit or a.logits is not None]
        base_stage, exits = self._base[-1].activations.branch_point.stage, []
        for activations in track_progress(usable, "Fitting exits", len(usable)):
            exit = DistilledExit()
            is_base_stage = activations.branch_point.stage is base_stage
            if self.can_fit and not (is_base_stage and activations.logits is not None):
                teacher_logits = self._teacher_logits[self._fitting.tolist()]
                exit.fit_teacher(activations.select_images(self._fitting), teacher_logits)
            validation = activations.select_images(self._validation)
            probabilities = exit.calibrate_logits(validation, None, self._target_tensor).softmax(1)
            candidate = activations.to_candidate(probabilities.numpy())
            exits.append(_FittedExit(activations, exit, candidate))
        return exits

    def _list_exits(self) -> list[_FittedExit]:
        """Return every exit, in execution order."""
        stages = sorted(self._early_stages, key=lambda exits: exits[-1].candidate.ms)
        return [exit for exits in (*stages, self._base) for exit in exits]

    def _select_indices(self) -> list[int]:
        candidates = [exit.candidate for exit in self._list_exits()]
        if len(self._targets) < _MIN_VALIDATION_COUNT:
            return [len(candidates) - 1]
        return selection.select_exits(candidates, self._targets)
