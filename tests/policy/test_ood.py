import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeexit.config.modes import GOALS, Goal
from edgeexit.policy.ood import estimate_tail_threshold
from edgeexit.policy.replay import Replay
from edgeexit.policy.solver import solve_goal
from edgeexit.policy.trace import Trace


def create_replay(trace):
    return Replay(trace, (1, 8), "top")


def create_trace(true_class_probabilities, ood_scores):
    probabilities = np.dstack([true_class_probabilities, 1 - true_class_probabilities])
    targets = np.zeros(ood_scores.shape[1], np.int32)
    return Trace(probabilities.astype("f4"), ood_scores.astype("f4"), targets)


def generate_trace(image_count, seed, first_exit_drift=0.0, correlation=0.6):
    """Return two exits with correlated OOD scores. Only the first exit's score drifts."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(2.5, 1.6, (2, image_count)).cumsum(axis=0)
    scores = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], image_count).T
    scores[0] += first_exit_drift
    return create_trace(1 / (1 + np.exp(-2 * logits)), scores)


def evaluate_goal(goal, validation, test):
    thresholds = solve_goal(create_replay(validation), goal).thresholds
    return create_replay(test).compute_outcomes(thresholds)


def measure_rejection_loss(goal, validation, test):
    """Return the percentage of `test` that `full` classifies correctly and `goal` rejects."""
    full, mode = (evaluate_goal(compared, validation, test) for compared in (GOALS["full"], goal))
    return 100 * (full.is_correct & ~full.is_unknown & mode.is_unknown).mean()


@given(seed=st.integers(0, 999), count=st.integers(2, 300), fraction=st.floats(0.001, 0.4))
def test_estimate_tail_threshold_any_sample_rejects_at_most_fraction(seed, count, fraction):
    scores = np.random.default_rng(seed).normal(size=count).astype("f4")
    assert (scores > estimate_tail_threshold(scores, fraction)).sum() <= fraction * count


@pytest.mark.parametrize("is_misclassified", [False, True])
def test_solve_goal_one_outlier_at_first_exit_defers_it_and_keeps_early_exits(is_misclassified):
    rng = np.random.default_rng(0)
    probabilities, ood_scores = rng.uniform(0.97, 0.999, (2, 350)), rng.uniform(0, 1, (2, 350))
    probabilities[0, 0], ood_scores[0, 0] = 0.4 if is_misclassified else 0.6, 5
    mode = solve_goal(create_replay(create_trace(probabilities, ood_scores)), GOALS["balanced"])
    assert mode.expected.exit_fractions[0] > 0.95
    assert mode.expected.accuracy == 1
    assert mode.thresholds.deferral[0] < 5 < mode.thresholds.rejection[0]


@pytest.mark.parametrize("image_count", [300, 1000, 4000])
def test_solve_goal_same_distribution_loses_little_to_rejection(image_count):
    goal, test = GOALS["balanced"], generate_trace(20_000, seed=99)
    losses = [measure_rejection_loss(goal, generate_trace(image_count, s), test) for s in range(8)]
    assert np.mean(losses) < goal.max_loss / 5


def test_solve_goal_first_exit_score_drifts_keeps_rejection_within_max_loss():
    goal, drifted = GOALS["balanced"], generate_trace(2000, seed=99, first_exit_drift=2.5)
    assert measure_rejection_loss(goal, generate_trace(600, seed=0), drifted) < goal.max_loss


@given(
    seed=st.integers(0, 999),
    image_count=st.integers(30, 1500),
    max_loss=st.floats(0.1, 15),
    correlation=st.floats(0, 0.99),
)
def test_solve_goal_any_trace_keeps_both_metrics_within_max_loss(
    seed, image_count, max_loss, correlation
):
    replay = create_replay(generate_trace(image_count, seed, correlation=correlation))
    full, mode = (solve_goal(replay, goal).expected for goal in (Goal(), Goal(max_loss=max_loss)))
    assert 100 * (full.accuracy - mode.accuracy) <= max_loss
    assert 100 * (full.correct_fraction - mode.correct_fraction) <= max_loss
    assert mode.accuracy - mode.unknown_fraction - 1e-9 <= mode.correct_fraction <= mode.accuracy


@pytest.mark.parametrize("goal", [GOALS["survival"], Goal(budget_ms=1.05)])
def test_solve_goal_large_loss_rejects_ood_images_at_first_exit(goal):
    ood_trace = generate_trace(100, seed=1, first_exit_drift=10)
    outcomes = evaluate_goal(goal, generate_trace(2000, seed=0), ood_trace)
    assert outcomes.is_unknown.all()
    assert not outcomes.exit_index.any()
