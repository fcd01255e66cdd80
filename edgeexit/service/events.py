"""Debouncing one region's predictions into a state, and recording its events and snapshots."""

import math
import secrets
from collections import defaultdict
from typing import NamedTuple

from msgspec import structs

from edgeexit.config.settings import EventSettings
from edgeexit.data.pixels import FrameImage, convert_to_bgr
from edgeexit.service.observer import Observer, ObserverGroup
from edgeexit.service.status import RegionStatus
from edgeexit.service.storage import Storage
from edgeexit.storage.records import Event
from edgeexit.storage.snapshots import make_safe_filename

# A change of state takes at least this many frames, at any frame rate.
_FRAMES_TO_CONFIRM = 2
_FRAMES_TO_RELEASE = 4
# The exception is one confident frame after a long gap: the subject would be gone by the next.
_LONG_GAP_S = 5.0
_SINGLE_FRAME_CONFIDENCE = 0.8
# Added to the first state's duration, so that an early subject does not become the baseline.
_INITIAL_BASELINE_S = 60.0
# A snapshot is rewritten only for a frame whose confidence is higher by at least this.
_MIN_CONFIDENCE_GAIN = 0.02
# An unknown subject that gets a label within this time stays the same event.
_RELABEL_WINDOW_S = 10.0
# After a longer pause or stop, the same label is a new event.
_MAX_RESUMABLE_GAP_S = 7 * 86_400


class RegionState(NamedTuple):
    """What a region shows. `label` is None unless `outcome` is "classified"."""

    outcome: str
    label: str | None = None

    def __str__(self) -> str:
        return self.label or self.outcome


UNKNOWN = RegionState("unknown")
IGNORED = RegionState("ignored")
EMPTY = RegionState("empty")
PAUSED = RegionState("paused")
UNAVAILABLE = RegionState("unavailable")


class StateDebouncer:
    """Changes `state` when another state's score reaches 1. The time is an argument.

    Each frame adds to the score of the state that it votes for and subtracts from all others, so
    alternating predictions never cause a change.
    """

    def __init__(self) -> None:
        self.state = UNAVAILABLE
        self._scores: dict[RegionState, float] = {}
        self._durations_s: defaultdict[RegionState, float] = defaultdict(float)
        self._last_vote_time = -math.inf

    @property
    def candidates(self) -> set[RegionState]:
        """The states whose score is positive, but below 1."""
        return set(self._scores)

    @property
    def baseline(self) -> RegionState | None:
        """The state with the longest total duration: the scene without a subject."""
        return max(self._durations_s, key=self._durations_s.__getitem__, default=None)

    def add_vote(
        self, observed: RegionState, confidence: float, now: float, settings: EventSettings
    ) -> bool:
        """Count one frame that shows `observed`, and return whether `state` changed."""
        gap_s, self._last_vote_time = max(0.0, now - self._last_vote_time), now
        if math.isfinite(gap_s) and self.state not in (PAUSED, UNAVAILABLE):
            duration_s = gap_s if self._durations_s else gap_s + _INITIAL_BASELINE_S
            self._durations_s[self.state] += duration_s
        if observed == self.state and not self._scores:
            return False
        for state in {observed, *self._scores} - {self.state}:
            weight = self._get_vote_weight(state, gap_s, settings)
            score = self._scores.pop(state, 0.0) + (weight if state == observed else -weight)
            if score > 1e-9:
                self._scores[state] = score
        if observed.outcome == "classified":
            is_decisive = confidence >= _SINGLE_FRAME_CONFIDENCE and gap_s >= _LONG_GAP_S
        else:
            # At a low frame rate, a working camera must not stay unavailable until a second frame.
            is_decisive = self.state == UNAVAILABLE
        if observed != self.state and (is_decisive or self._scores.get(observed, 0.0) > 1 - 1e-9):
            self.state = observed
            self._scores.clear()
            return True
        return False

    def force_state(self, state: RegionState) -> bool:
        """Set `state` without a vote, and return whether it changed."""
        has_changed, self.state = state != self.state, state
        self._scores.clear()
        self._last_vote_time = -math.inf
        return has_changed

    def reset_baseline(self) -> None:
        """Discard the durations, because a new model has other labels for the same scene."""
        self._durations_s.clear()

    def _get_vote_weight(
        self, candidate: RegionState, gap_s: float, settings: EventSettings
    ) -> float:
        """Return how much one frame, `gap_s` after the last, changes the score of `candidate`."""
        if self.state.outcome == "classified" and candidate in (UNKNOWN, IGNORED):
            return min(gap_s / settings.release_seconds, 1 / _FRAMES_TO_RELEASE)
        return min(gap_s / settings.confirm_seconds, 1 / _FRAMES_TO_CONFIRM)


class Vote(NamedTuple):
    """The state that one frame shows. `position_s` is the frame's position in a file."""

    state: RegionState
    confidence: float
    image: FrameImage
    time: float
    position_s: float | None = None


class EventRecorder:
    """Opens an event when a region enters a reportable state, and closes it at the next change.

    One appearance of a subject is thus one event with a duration; the return to an empty scene is
    not an event. An event that a pause or a restart interrupts resumes if its state persists.
    """

    def __init__(
        self, region: str, settings: EventSettings, storage: Storage, group: ObserverGroup
    ) -> None:
        self.settings = settings
        self.debouncer = StateDebouncer()
        self.status = RegionStatus(
            outcome=UNAVAILABLE.outcome, label=None, confidence=None, since=storage.clock.get_time()
        )
        self._region, self._storage, self._group = region, storage, group
        self._best_votes: dict[RegionState, Vote] = {}
        self._open_event: Event | None = None
        self._event_start_time = self._frame_time = 0.0
        self._ongoing_events = storage.database.ongoing_events
        self._resume_deadline = math.inf
        self._last_opened_id: str | None = None

    def add_vote(self, vote: Vote) -> None:
        self._frame_time = vote.time
        best_vote = self._best_votes.get(vote.state)
        if best_vote is None or vote.confidence > best_vote.confidence:
            self._best_votes[vote.state] = vote
        previous_state = self.debouncer.state
        if self.debouncer.add_vote(vote.state, vote.confidence, vote.time, self.settings):
            self._handle_state_change(previous_state, vote)
        elif vote.state == previous_state and self.status.confidence is not None:
            self.status = structs.replace(self.status, confidence=round(vote.confidence, 3))
        self._update_ongoing_event()
        if len(self._best_votes) > 1:
            live_states = {self.debouncer.state, *self.debouncer.candidates}
            self._best_votes = {
                state: best for state, best in self._best_votes.items() if state in live_states
            }

    def interrupt(self, state: RegionState, now: float | None = None) -> None:
        """Record that frames have stopped. `state` is `PAUSED`, or `UNAVAILABLE` on a failure."""
        previous_state = self.debouncer.state
        self._frame_time = now or self._frame_time
        # A region starts as unavailable, but a camera that never starts must cause an event too.
        if self.debouncer.force_state(state) or (state == UNAVAILABLE and not self._open_event):
            self._handle_state_change(previous_state, None)
        self._update_ongoing_event()
        self._best_votes.clear()  # The next event must not show a frame from before the gap.

    def close_event(self, is_resumable: bool = True) -> None:
        """End the open event, if there is one, with its duration and its most confident frame."""
        if event := self._open_event:
            self._open_event = None
            event = self._attach_duration(event)
            best_vote = self._best_votes.get(RegionState(event.outcome, event.label))
            if best_vote and best_vote.confidence >= (event.confidence or 0) + _MIN_CONFIDENCE_GAIN:
                event = self._attach_frame(event, best_vote)
            if is_resumable:
                self._ongoing_events[self._region] = event
            else:
                self._ongoing_events.pop(self._region, None)
            self._storage.database.add_event(event)

    def shift_times(self, shift_s: float) -> None:
        """Apply a correction of the wall clock."""
        self.status = structs.replace(self.status, since=self.status.since + shift_s)
        if event := self._open_event:
            self._open_event = structs.replace(event, time=event.time + shift_s)

    def _update_ongoing_event(self) -> None:
        """Update the duration that the log saves at its next write, so that it survives a kill."""
        if self._open_event:
            self._ongoing_events[self._region] = self._attach_duration(self._open_event)
        elif self._frame_time > self._resume_deadline:
            self._ongoing_events.pop(self._region, None)

    def _attach_duration(self, event: Event) -> Event:
        return structs.replace(event, seconds=round(self._frame_time - self._event_start_time, 2))

    def _resume_event(self, state: RegionState, vote: Vote | None) -> bool:
        """Reopen the interrupted event if `state` continues it, and return whether it does."""
        if state == PAUSED:
            self._resume_deadline = math.inf
            return False
        # The first frames after a gap may pass through another state.
        grace_s = self.settings.release_seconds + self.settings.confirm_seconds
        self._resume_deadline = min(self._resume_deadline, self._frame_time + grace_s)
        event = self._ongoing_events.get(self._region)
        if not event or self._frame_time > self._resume_deadline:
            return False
        if state != RegionState(event.outcome, event.label):
            return False
        position_s = vote.position_s if vote else None
        if position_s is None and event.position_s is None:
            elapsed_s = self._storage.clock.get_time() - event.time
            saved_duration_s = event.seconds or 0.0
            if abs(elapsed_s - saved_duration_s) > _MAX_RESUMABLE_GAP_S:
                return False
            self._event_start_time = self._frame_time - max(elapsed_s, saved_duration_s)
        elif event.id != self._last_opened_id:  # A file that is played again has its own events.
            return False
        self._open_event = structs.replace(event, seconds=None)
        return True

    def _handle_state_change(self, previous_state: RegionState, vote: Vote | None) -> None:
        state, timestamp = self.debouncer.state, self._storage.clock.get_time()
        confidence = round(vote.confidence, 3) if vote and state.label else None
        self.status = RegionStatus(
            outcome=state.outcome, label=state.label, confidence=confidence, since=timestamp
        )
        is_resumed = False
        if self._open_event and self._is_relabelling(previous_state, state):
            self._open_event = structs.replace(
                self._open_event, outcome=state.outcome, label=state.label
            )
        else:
            self.close_event(is_resumable=state == PAUSED)
            is_resumed = self._resume_event(state, vote)
            if not is_resumed and self._is_event(previous_state, state):
                self._event_start_time = self._frame_time
                self._open_event = Event(
                    id=secrets.token_hex(8),
                    time=timestamp,
                    region=self._region,
                    outcome=state.outcome,
                    label=state.label,
                    position_s=vote.position_s if vote else None,
                )
        if self._open_event:
            self._resume_deadline, self._last_opened_id = -math.inf, self._open_event.id
            if vote and not is_resumed:
                self._open_event = self._attach_frame(self._open_event, self._best_votes[state])
            self._update_ongoing_event()
            self._storage.database.add_event(self._open_event, is_announced=not is_resumed)
            if not is_resumed:
                self._group.dispatch(Observer.on_event, self._open_event)
        self._group.dispatch(Observer.on_state, self._region, self.status)

    def _is_relabelling(self, previous_state: RegionState, state: RegionState) -> bool:
        """Return whether `state` is the label of the open event's unknown subject."""
        return (
            previous_state == UNKNOWN
            and self._frame_time - self._event_start_time <= _RELABEL_WINDOW_S
            and bool(state.label)
            and state != self.debouncer.baseline
        )

    def _is_event(self, previous_state: RegionState, state: RegionState) -> bool:
        if state == UNKNOWN:
            # Most models also predict unknown for an empty scene, so it counts as a subject only
            # if it interrupts the empty or the baseline state.
            return self.settings.unknown and previous_state in (EMPTY, self.debouncer.baseline)
        return state.outcome == "classified" or state == UNAVAILABLE

    def _attach_frame(self, event: Event, vote: Vote) -> Event:
        """Return `event` with the confidence of `vote`, and a snapshot of its image."""
        saved_name = event.snapshot
        if self.settings.snapshots:
            snapshots, label = self._storage.snapshots, str(vote.state)
            # A published name stays valid: a better frame overwrites the file, and a new label
            # gets a second file.
            if saved_name and saved_name.partition("/")[0] == make_safe_filename(label):
                name = saved_name
            else:
                name = snapshots.make_name(label, self._region, event.time, vote.confidence)
            image = convert_to_bgr(vote.image)
            if snapshots.save(name, image, self.settings.snapshots_mb, vote.confidence):
                saved_name = name
        return structs.replace(event, confidence=round(vote.confidence, 3), snapshot=saved_name)
