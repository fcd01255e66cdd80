from dataclasses import replace

import numpy as np
import pytest

from edgeexit import Goal
from edgeexit.policy.replay import Replay
from edgeexit.policy.solver import solve_goal
from edgeexit.policy.trace import SparseTrace, Trace


def create_errorless_trace(copy_fraction):
    confidences = np.linspace(0.6, 0.99, 800, dtype=np.float32)
    early = np.stack([confidences, 1 - confidences], 1)
    trace = Trace.from_probabilities([early, early.round()], np.zeros(800, np.int32))
    return replace(trace, copy_fraction=copy_fraction)


@pytest.mark.parametrize(
    ("copy_fraction", "max_loss", "expected"),
    [(0, 0.5, 0), (0.9, 0.5, 0.18), (0.9, 3, 0.03), (0.5, 0.5, 0.02)],
)
def test_solve_goal_fewer_originals_or_smaller_loss_defers_more(copy_fraction, max_loss, expected):
    replay = Replay(create_errorless_trace(copy_fraction), (1, 10), "top")
    mode = solve_goal(replay, Goal(max_loss=max_loss, unknown_percent=0))
    assert 1 + 10 * expected == pytest.approx(mode.expected.ms, abs=0.07)


def test_trace_copy_fraction_survives_selection_storage_and_merging():
    trace = SparseTrace(create_errorless_trace(0.9).take(np.arange(400))).to_dense()
    assert trace.concatenate(create_errorless_trace(0)).copy_fraction == pytest.approx(0.3)
