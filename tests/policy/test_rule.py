import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeexit.config.modes import Goal
from edgeexit.policy.rule import STOP_RULES
from edgeexit.policy.trace import MIN_PROBABILITY
from tests.models import generate_labelled_images, get_colour_bundle
from tests.policy.traces import STOP_RULE_NAMES, create_replay


@pytest.mark.parametrize("stop_rule", STOP_RULE_NAMES)
@pytest.mark.parametrize(
    "options",
    [{}, {"only": ("red",), "recall_loss": 3}, {"answer_groups": True, "only": ("cool",)}],
)
def test_replay_of_stored_trace_matches_live_decisions(colour_model, stop_rule, options):
    goal = Goal(max_loss=2, stop_rule=stop_rule, **options)
    plan = colour_model.plan(goal)
    replayed = create_replay(get_colour_bundle().trace, goal).compute_outcomes(plan.thresholds)
    live, is_correct = [], []
    for image, target in generate_labelled_images(900):
        live.append(answer := colour_model.predict(image, plan))
        is_correct.append(answer.top[0][0] in (colour_model.labels[target], "cool" * (target < 2)))
    assert [answer.exit - 1 for answer in live] == replayed.exit_index.tolist()
    assert [answer.outcome == "unknown" for answer in live] == replayed.is_unknown.tolist()
    assert [answer.outcome == "ignored" for answer in live] == replayed.is_ignored.tolist()
    assert is_correct == replayed.is_correct.tolist()
    assert len(set(replayed.exit_index)) > 1


@given(
    seed=st.integers(0, 999),
    class_count=st.sampled_from([2, 7, 1000]),
    stop_rule=st.sampled_from(STOP_RULE_NAMES),
)
def test_stop_rules_negligible_probabilities_zeroed_give_same_score(seed, class_count, stop_rule):
    live = np.random.default_rng(seed).dirichlet([0.1] * class_count, 3).astype("f4")
    stored = np.where(live < MIN_PROBABILITY, 0, live)
    score = STOP_RULES[stop_rule](list(live))[1]
    assert score == STOP_RULES[stop_rule](list(stored))[1]
    assert -1 <= score <= 1.0001


def test_stop_rules_worked_example_matches_published_formulas():
    first, second = np.array([[0.2, 0.7, 0.1], [0.5, 0.25, 0.25]], "f4")
    kappa = 1 - (0.5 * np.log(2) + 0.5 * np.log(4)) / np.log(3)
    pooled = (first * second**2) ** (1 / 3)
    scores = {name: float(STOP_RULES[name]([first, second])[1]) for name in STOP_RULE_NAMES}
    expected = {"top": 0.5, "entropy": kappa, "agreement": -1, "entropic-agreement": kappa}
    assert scores == pytest.approx({**expected, "evidence": pooled.max() / pooled.sum()}, abs=1e-3)
    assert STOP_RULES["agreement"]([second, second])[1] == 1
    assert STOP_RULES["entropic-agreement"]([second, second])[1] == 1
