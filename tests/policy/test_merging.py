import numpy as np
import pytest

from edgeexit.policy.merging import merge_traces
from tests.policy.traces import LABELS, get_population, is_last_exit_correct


@pytest.fixture
def traces():
    """A new and an old trace from one population."""
    return get_population().take(np.arange(600, 1100)), get_population().take(np.arange(600))


def test_merge_traces_large_unbiased_sample_replaces_old_trace(traces, log_messages):
    merged, _ = merge_traces(*traces, LABELS)
    assert (len(merged), log_messages) == (500, [])


@pytest.mark.parametrize("reason", ["too few", "easy"])
def test_merge_traces_small_or_easy_sample_keeps_old_errors(traces, reason, log_messages):
    new, old = traces
    is_easy = (new.probabilities.argmax(axis=-1) == new.targets).all(axis=0)
    merged, _ = merge_traces(new.take(is_easy if reason == "easy" else np.arange(60)), old, LABELS)
    assert reason in log_messages[0]
    assert len(merged) >= len(old)
    assert (~is_last_exit_correct(merged)).sum() >= (~is_last_exit_correct(old)).sum()
