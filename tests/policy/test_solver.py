import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeexit.config.modes import GOALS, Goal
from edgeexit.policy.solver import select_stop_rule, solve_goal
from edgeexit.policy.trace import Trace
from tests.models import TIMINGS, get_colour_bundle
from tests.policy.traces import STOP_RULE_NAMES, create_replay, get_population, is_last_exit_correct


def evaluate_on_population(trace, goal, sample_size, sample_count=40):
    """Solve `goal` on random samples of `trace`. Return each solution's outcomes on all of it."""
    population, rng = create_replay(trace, goal), np.random.default_rng(1)
    samples = (trace.take(rng.choice(len(trace), sample_size)) for _ in range(sample_count))
    modes = (solve_goal(create_replay(sample, goal), goal) for sample in samples)
    return [population.compute_outcomes(mode.thresholds) for mode in modes]


def compute_mean_ms(results):
    return np.mean([np.cumsum(TIMINGS)[result.exit_index] for result in results])


@pytest.mark.parametrize(
    ("mode", "sample_size"), [("balanced", 400), ("eco", 80), ("survival", 30)]
)
def test_solve_goal_on_small_sample_bounds_population_loss_and_saves_time(mode, sample_size):
    trace = get_population()
    results = evaluate_on_population(trace, GOALS[mode], sample_size)
    loss = is_last_exit_correct(trace).mean() - np.mean([result.is_correct for result in results])
    assert 0 < 100 * loss <= GOALS[mode].max_loss
    assert compute_mean_ms(results) < 0.8 * sum(TIMINGS)


@pytest.mark.parametrize(("image_count", "max_errors"), [(99, 2), (166, 4), (366, 9)])
def test_solve_goal_large_error_budget_reserves_two_errors(image_count, max_errors):
    trace, goal = get_population().take(np.arange(image_count)), Goal(max_loss=3, unknown_percent=0)
    replay = create_replay(trace, goal)
    outcomes = replay.compute_outcomes(solve_goal(replay, goal).thresholds)
    assert is_last_exit_correct(trace).sum() - outcomes.is_correct.sum() <= max_errors


@pytest.mark.parametrize(("percent", "sample_size"), [(3, 400), (8, 400), (3, 20)])
def test_solve_goal_unknown_percent_holds_over_all_exits(percent, sample_size):
    goal = Goal(max_loss=0.5, unknown_percent=percent)
    results = evaluate_on_population(get_population(), goal, sample_size)
    actual_percent = 100 * np.mean([result.is_unknown for result in results])
    assert 0.6 * percent < actual_percent < (1.1 if sample_size > 100 else 2) * percent


@pytest.mark.parametrize("mode", ["balanced", "eco", "survival"])
def test_solve_goal_rare_class_missed_by_first_exit_keeps_its_recall(mode):
    trace = get_population((0.488, 0.488, 0.024), first_exit_misses_last_class=True)
    is_rare = trace.targets == 2
    assert (trace.probabilities[0, is_rare].argmax(axis=-1) == 2).mean() < 0.1
    results = evaluate_on_population(trace, GOALS[mode], 600, sample_count=10)
    recall = np.mean([result.is_correct[is_rare] for result in results])
    assert recall > 0.65 * is_last_exit_correct(trace)[is_rare].mean()


def test_solve_goal_with_only_saves_time_within_recall_loss():
    trace, metrics = get_population(), []
    for recall_loss in (0, 2):
        goal = Goal(max_loss=0.5, only=("blue",), recall_loss=recall_loss)
        results = evaluate_on_population(trace, goal, 600, sample_count=20)
        hits = np.array([r.is_correct & ~r.is_ignored & ~r.is_unknown for r in results])
        metrics.append((hits[:, trace.targets == 0].mean(), compute_mean_ms(results)))
    (baseline_recall, baseline_ms), (recall, ms) = metrics
    assert 0 < baseline_recall - recall <= 0.02
    assert ms < 0.9 * baseline_ms


@given(budget_ms=st.floats(0.5, 8), stop_rule=st.sampled_from(STOP_RULE_NAMES))
def test_solve_goal_any_time_budget_meets_it_or_gives_caution(budget_ms, stop_rule):
    goal = Goal(budget_ms=budget_ms, stop_rule=stop_rule)
    mode = solve_goal(create_replay(get_colour_bundle().trace, goal), goal)
    assert mode.expected.ms <= max(budget_ms, TIMINGS[0])
    assert (mode.caution is not None) == (budget_ms < TIMINGS[0])


def test_select_stop_rule_independent_exits_gives_evidence():
    cumulative, timings = get_population().take(np.arange(3000)), (1, 1, 20)
    probabilities = cumulative.probabilities.copy()
    probabilities[1] /= probabilities[0]
    probabilities /= probabilities.sum(axis=-1, keepdims=True)
    independent = Trace(probabilities, cumulative.ood_scores, cumulative.targets)
    assert select_stop_rule(cumulative, timings) == "top"
    assert select_stop_rule(independent, timings) == "evidence"
