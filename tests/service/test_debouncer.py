import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeexit.config.settings import EventSettings
from edgeexit.service.events import UNKNOWN, RegionState, StateDebouncer

OPEN, CLOSED = RegionState("classified", "open"), RegionState("classified", "closed")


def get_changes(votes, fps, confidence=0.7):
    """Return the states that `votes` cause, starting from CLOSED."""
    debouncer, frame_indices = StateDebouncer(), itertools.count()
    while debouncer.state != CLOSED:
        debouncer.add_vote(CLOSED, 0.7, next(frame_indices) / fps, EventSettings())
    return [
        debouncer.state
        for vote in votes
        if debouncer.add_vote(vote, confidence, next(frame_indices) / fps, EventSettings())
    ]


@pytest.mark.parametrize("fps", [0.1, 1, 2, 15, 200])
def test_debouncer_alternating_votes_change_nothing(fps):
    assert get_changes([OPEN, CLOSED] * 500, fps) == []
    assert get_changes([OPEN, UNKNOWN] * 500, fps) in ([], [OPEN])


@pytest.mark.parametrize("fps", [0.1, 2, 15])
def test_debouncer_unknown_votes_change_state_only_if_sustained(fps):
    assert get_changes(([UNKNOWN] * 3 + [CLOSED] * 3) * 20, fps) == []
    assert get_changes([UNKNOWN] * 30, fps) == [UNKNOWN]


def test_debouncer_single_frame_counts_only_if_confident_after_long_gap():
    assert get_changes([OPEN], 0.1, confidence=0.95) == [OPEN]
    assert get_changes([OPEN], 0.1, confidence=0.6) == []
    assert get_changes([OPEN], 1, confidence=0.95) == []


@given(st.lists(st.sampled_from([OPEN, CLOSED, UNKNOWN]), max_size=200), st.floats(0.05, 30))
def test_debouncer_any_votes_need_two_frames_per_change_and_converge(votes, fps):
    assert len(get_changes(votes, fps)) <= len(votes) / 2
    assert [CLOSED, *get_changes(votes + [OPEN] * 60, fps)][-1] == OPEN
