"""Solving a goal's thresholds on a trace.

All exits' thresholds derive from one parameter, the risk accepted per millisecond saved. The
solver raises it from zero and stops before the first value that violates the goal. Stopping
there, and counting one error more than was observed, bounds the expected loss on new images
(conformal risk control). A free search over each exit's threshold would not.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgeexit.config.modes import Goal, StopRule
from edgeexit.policy import ood
from edgeexit.policy.replay import Outcomes, Replay
from edgeexit.policy.rule import NEVER, STOP_RULES
from edgeexit.policy.thresholds import Mode, Thresholds
from edgeexit.policy.trace import Trace

_STEP_COUNT = 300
_SMALL_ERROR_BUDGET = 4
"""In images."""
_CLASS_LOSS_FACTOR, _MAX_CLASS_LOSS = 4, 0.25
"""One class may lose this many times the goal's loss, and at most this much of its recall."""
_UNSEEN_ERROR_RATE = 0.08
_SMALL_LOSSES = (0.005, 0.01, 0.03)
_MIN_COMPARED_ERRORS = 10
"""With fewer errors, noise decides which stop rule is fastest, and that rule violates its goal."""
_TOP_RULE_COST_FACTOR = 0.95
"""The rule "top" is the cheapest to compute, so another rule must be clearly faster."""


def solve_goal(replay: Replay, goal: Goal) -> Mode:
    """Return the fastest thresholds that meet `goal` on images distributed like the trace's."""
    rejection_fraction = ood.compute_rejection_fraction(goal.unknown_percent, len(replay.trace))
    thresholds, cautions = ood.create_full_thresholds(replay, rejection_fraction), []
    if replay.last_exit_index and (goal.max_loss is not None or goal.budget_ms is not None):
        thresholds = _solve_early_exits(replay, thresholds, goal, rejection_fraction)
        if goal.budget_ms is not None and _exceeds_budget(replay, thresholds, goal.budget_ms):
            thresholds = _force_first_exit(thresholds)
            if replay.ms_at_exit[0] > goal.budget_ms:
                cautions.append(
                    f"No exit is as fast as {goal.budget_ms:g} ms: "
                    f"the first takes {replay.ms_at_exit[0]:.3g} ms."
                )
        elif goal.budget_ms is None and goal.max_loss:
            cautions += _check_sample_size(len(replay.trace), goal.max_loss, "no image exits early")
        if replay.label_map.selected_mask is not None and goal.recall_loss:
            is_selected = replay.label_map.selected_mask[replay.trace.targets]
            thresholds = _solve_ruled_out(replay, thresholds, is_selected, goal.recall_loss / 100)
            consequence = "the selected classes are not ruled out early"
            cautions += _check_sample_size(int(is_selected.sum()), goal.recall_loss, consequence)
    return Mode(
        goal=goal,
        thresholds=thresholds,
        expected=replay.compute_expected(thresholds),
        caution=" ".join(cautions) or None,
    )


def sweep_thresholds(replay: Replay, thresholds: Thresholds) -> Thresholds:
    """Return `thresholds` with columns of `confidence` candidates, from no early exits to all."""
    saved_ms = replay.ms_at_exit[-1] - replay.ms_at_exit[:-1]
    uncertainties = np.array([1 - scores.confidence for scores in replay.exit_scores[:-1]]).clip(0)
    # Exits differ in how much of their uncertainty the last exit resolves.
    regrets = replay.reference_probabilities[-1] - np.array(replay.reference_probabilities[:-1])
    uncertainty_per_risk = saved_ms * (uncertainties.sum(axis=1) + 1) / (regrets.sum(axis=1) + 1)
    image_risks = uncertainties / uncertainty_per_risk[:, None]
    risks = 1.001 * np.quantile(image_risks, np.linspace(0, 1, _STEP_COUNT))
    columns = [
        np.append(NEVER, 1 - risks * scale).astype("f4")[:, None] for scale in uncertainty_per_risk
    ]
    return replace(thresholds, confidence=(*columns, thresholds.confidence[-1]))


def select_stop_rule(trace: Trace, timings: Sequence[float]) -> StopRule:
    """Return the stop rule that is fastest at small losses."""
    losses = [max(loss, _MIN_COMPARED_ERRORS / len(trace)) for loss in _SMALL_LOSSES]

    def compute_cost(stop_rule: StopRule) -> float:
        ms = compute_ms_at_small_losses(trace, timings, stop_rule, losses)
        return ms * (_TOP_RULE_COST_FACTOR if stop_rule == "top" else 1)

    return min(STOP_RULES, key=compute_cost)


def compute_ms_at_small_losses(
    trace: Trace,
    timings: Sequence[float],
    stop_rule: StopRule,
    losses: Sequence[float] = _SMALL_LOSSES,
) -> float:
    """Return the mean time per image over `losses`, to compare stop rules or sets of exits.

    Loss is measured on the last exit's probabilities. The targets stay unused, so a choice made
    on this result does not void the bound that `solve_goal` gives.
    """
    if len(timings) == 1:
        return timings[0]
    replay = Replay(trace, timings, stop_rule)
    candidates = sweep_thresholds(replay, ood.create_full_thresholds(replay, 0))
    outcomes = replay.compute_outcomes(candidates)
    reference = outcomes.reference_probability.mean(axis=-1)
    ms = replay.compute_mean_ms(outcomes.exit_index)
    return float(np.mean([ms[reference[0] - reference <= loss].min() for loss in losses]))


def _solve_early_exits(
    replay: Replay, full_thresholds: Thresholds, goal: Goal, rejection_fraction: float
) -> Thresholds:
    """Solve the confidence thresholds, add OOD thresholds for them, and solve them again."""
    full = replay.compute_outcomes(full_thresholds)
    thresholds = _solve_confidence(replay, full_thresholds, goal, full)
    if not rejection_fraction:
        return thresholds
    # A time budget may cost more than `max_loss`, which may also be None.
    early = replay.compute_outcomes(thresholds)
    incurred_loss = float((full.reference_probability - early.reference_probability).mean())
    loss = max((goal.max_loss or 0) / 100, incurred_loss)
    thresholds = ood.add_early_ood_thresholds(replay, thresholds, rejection_fraction, loss)
    return _solve_confidence(replay, thresholds, goal, full)


def _solve_confidence(
    replay: Replay, thresholds: Thresholds, goal: Goal, full: Outcomes
) -> Thresholds:
    candidates = sweep_thresholds(replay, thresholds)
    step = 0
    if goal.max_loss is not None:
        step = _find_last_passing(_meets_max_loss(replay, candidates, full, goal.max_loss / 100))
    if goal.budget_ms is not None:
        too_slow_count = int(_exceeds_budget(replay, candidates, goal.budget_ms).sum())
        step = max(step, min(too_slow_count, _STEP_COUNT))
    return replace(thresholds, confidence=_select_row(candidates.confidence, step))


def _solve_ruled_out(
    replay: Replay, thresholds: Thresholds, is_selected: NDArray[np.bool_], loss: float
) -> Thresholds:
    """Set `ruled_out` so that the images in `is_selected` lose at most `loss` of their recall."""

    def compute_hits(candidate: Thresholds) -> NDArray[Any]:
        outcomes = replay.compute_outcomes(candidate)
        is_hit = outcomes.is_correct & ~outcomes.is_unknown & ~outcomes.is_ignored
        return np.asarray(is_hit, np.int8)[..., is_selected]

    column = np.append(-1, np.geomspace(1e-3, 0.45, _STEP_COUNT // 3)).astype(np.float32)[:, None]
    candidates = replace(thresholds, ruled_out=(*[column] * replay.last_exit_index, -1.0))
    image_losses = compute_hits(thresholds) - compute_hits(candidates)
    step = _find_last_passing(_is_within_error_budget(image_losses, loss))
    return replace(thresholds, ruled_out=_select_row(candidates.ruled_out, step))


def _exceeds_budget(replay: Replay, thresholds: Thresholds, budget_ms: float) -> Any:
    return replay.compute_mean_ms(replay.compute_exit_indices(thresholds)) > budget_ms


def _meets_max_loss(
    replay: Replay, candidates: Thresholds, full: Outcomes, loss: float
) -> NDArray[np.bool_]:
    """Return, for each row of `candidates`, whether it loses at most `loss` against `full`."""
    early = replay.compute_outcomes(candidates)

    def compute_losses(full_scores: NDArray[Any], early_scores: NDArray[Any]) -> NDArray[Any]:
        """Return each image's larger loss: ignoring rejection, or with rejection as an error.

        So accepting an image that `full` rejects never offsets rejecting one that it accepts.
        """
        with_rejection = full_scores * ~full.is_unknown - early_scores * ~early.is_unknown
        return np.asarray(np.maximum(full_scores - early_scores, with_rejection))

    errors = compute_losses(full.is_correct.astype(np.int8), early.is_correct)
    # Predictions that are correct by chance can hide a loss. Probabilities have less variance.
    probability_losses = compute_losses(full.reference_probability, early.reference_probability)
    return (
        _is_within_error_budget(errors, loss)
        & _is_within_error_budget(probability_losses, loss)
        & _is_within_class_budgets(errors, replay.trace.targets, loss)
        & _defers_enough(replay, early.exit_index, loss)
    )


def _defers_enough(replay: Replay, exit_indices: NDArray[Any], loss: float) -> NDArray[np.bool_]:
    """Return whether enough images reach the last exit, for a trace with augmented copies.

    Copies cannot show a kind of image that their originals lack. Such images tend to get a low
    confidence, so the fewer the originals, the more of the least confident images must go on.
    """
    trace = replay.trace
    original_count = len(trace) * (1 - trace.copy_fraction)
    min_fraction = _UNSEEN_ERROR_RATE * trace.copy_fraction / max(loss * (original_count + 1), 1e-9)
    return np.asarray(
        (exit_indices == replay.last_exit_index).mean(axis=-1) >= min(min_fraction, 1)
    )


def _is_within_error_budget(image_losses: NDArray[Any], loss: float) -> NDArray[np.bool_]:
    error_budget = loss * (image_losses.shape[-1] + 1) - 1
    # The stop rule and the OOD thresholds are fitted on the same images, which hides up to one
    # more error. A small budget is exempt, as the correction would remove most of its speed-up.
    error_budget -= min(max(error_budget - _SMALL_ERROR_BUDGET, 0), 1)
    return np.asarray(image_losses.sum(axis=-1) <= error_budget)


def _is_within_class_budgets(
    errors: NDArray[Any], targets: NDArray[Any], loss: float
) -> NDArray[np.bool_]:
    order = np.argsort(targets)
    _, starts, image_counts = np.unique(targets[order], return_index=True, return_counts=True)
    class_errors = np.add.reduceat(errors[:, order], starts, axis=-1, dtype=np.int32)
    # The maximum of the classes' sampling errors grows with the number of classes.
    noise_margin = math.log10(len(image_counts))
    # As in the overall budget, one error more than was observed counts against a rare class.
    caps = (max(loss, _MAX_CLASS_LOSS) * image_counts + noise_margin - 1).clip(0)
    budgets = np.minimum(_CLASS_LOSS_FACTOR * loss * image_counts + noise_margin, caps)
    return np.asarray((class_errors <= budgets).all(axis=-1))


def _force_first_exit(thresholds: Thresholds) -> Thresholds:
    ood_threshold = thresholds.rejection_if_cut_short[0]
    return replace(
        thresholds,
        confidence=(-NEVER, *thresholds.confidence[1:]),
        deferral=(ood_threshold, *thresholds.deferral[1:]),
        rejection=(ood_threshold, *thresholds.rejection[1:]),
    )


def _find_last_passing(passes: NDArray[np.bool_]) -> int:
    """Return the index before the first False in `passes`, and at least 0."""
    return max(0, int(np.append(passes, False).argmin()) - 1)


def _select_row(columns: tuple[Any, ...], step: int) -> tuple[float, ...]:
    """Return row `step` of the early exits' columns, and the last exit's scalar."""
    return (*(float(column[step, 0]) for column in columns[:-1]), columns[-1])


def _check_sample_size(image_count: int, loss_points: float, consequence: str) -> list[str]:
    """Return a caution if `image_count` is too small to bound a loss of `loss_points`."""
    min_count = math.ceil(100 / max(loss_points, 1e-9)) - 1
    if image_count >= min_count:
        return []
    return [
        f"{image_count} validation images cannot guarantee a loss of {loss_points:g} points, so "
        f"{consequence}. Run 'edgeexit calibrate' with at least {min_count} images."
    ]
