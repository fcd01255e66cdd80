"""The camera pipeline: it reads each frame when it is due, and turns it into events."""

import math
from collections.abc import Callable

from edgeexit.camera import Frame, FrameSource
from edgeexit.config.power import RateLimit
from edgeexit.config.settings import PAUSE, Config
from edgeexit.service.events import PAUSED, UNAVAILABLE
from edgeexit.service.observer import Observer, ObserverGroup
from edgeexit.service.power import OperatingState
from edgeexit.service.regions import BatchPredictor, RegionSet
from edgeexit.service.storage import Storage
from edgeexit.service.telemetry import Telemetry

_READ_TIMEOUT_S = 0.25
_BURST_S = 3.0
# A delay up to this is caught up, so that a busy CPU costs jitter and not frame rate.
_MAX_CATCH_UP_S = 0.1


class FrameScheduler:
    """Schedules frames at `max_fps` for `_BURST_S` after activity, and otherwise at `idle_fps`.

    It reads no clock: the time is an argument.
    """

    def __init__(self) -> None:
        self._last_slot_time = self._last_active_time = -math.inf
        self._is_idle = False

    def get_fps(self, rate_limit: RateLimit) -> float:
        return (rate_limit.idle_fps if self._is_idle else None) or rate_limit.max_fps or math.inf

    def get_delay(self, rate_limit: RateLimit, now: float) -> float:
        """Return the seconds until the next frame is due. A new `rate_limit` applies at once."""
        return max(0.0, self._last_slot_time + 1 / self.get_fps(rate_limit) - now - 1e-6)

    def record_frame(self, rate_limit: RateLimit, now: float, is_active: bool) -> None:
        """Record that a frame was processed at `now`. `is_active` starts or extends a burst."""
        period_s = 1 / self.get_fps(rate_limit)
        # The start-up time of a camera that was off must not lengthen the period.
        catch_up_s = period_s * 0.8 if rate_limit.camera_off else _MAX_CATCH_UP_S
        due_time = self._last_slot_time + period_s
        is_stalled = now - due_time >= max(period_s, catch_up_s)
        self._last_slot_time = now if is_stalled else max(due_time, now - catch_up_s)
        if is_active:
            self._last_active_time = now
        self._is_idle = now - self._last_active_time >= _BURST_S


class Camera:
    """Owns the frame source, which a change of `[camera]` replaces."""

    def __init__(self, source: FrameSource) -> None:
        self.source = source
        self._reported_count = 0

    def replace_source(self, source: FrameSource) -> None:
        self.source.close()
        self.source, self._reported_count = source, 0

    def take_frame_count(self) -> int | None:
        """Return how many frames the source produced since the last call; None unless live."""
        previous_count, self._reported_count = self._reported_count, self.source.frame_count
        return self._reported_count - previous_count if self.source.is_live else None

    def close(self) -> None:
        self.source.close()


class CameraPipeline:
    """Passes the frames of `camera` through the regions, which call `predict_batch`."""

    def __init__(
        self,
        config: Config,
        camera: Camera,
        predict_batch: BatchPredictor,
        storage: Storage,
        telemetry: Telemetry,
        group: ObserverGroup,
        clock: Callable[[], float],
    ) -> None:
        self.regions = RegionSet(config, storage, group)
        self._camera, self._predict_batch, self._clock = camera, predict_batch, clock
        self._storage, self._telemetry, self._group = storage, telemetry, group
        self._scheduler = FrameScheduler()

    def get_target_fps(self, state: OperatingState) -> float:
        """Return the scheduled frame rate: 0 in a pause, and `math.inf` without a limit."""
        return 0.0 if state.mode == PAUSE else self._scheduler.get_fps(state.rate_limit)

    def process_due_frame(self, state: OperatingState, now: float) -> float:
        """Process one frame and return 0; or, if none is due, return the seconds until one is."""
        source, rate_limit = self._camera.source, state.rate_limit
        self._telemetry.record_target_fps(self.get_target_fps(state))
        if state.mode == PAUSE:
            self.regions.interrupt(PAUSED, now if source.is_live else None)
            delay_s = math.inf
        else:
            delay_s = self._scheduler.get_delay(rate_limit, now) if source.is_live else 0.0
        if delay_s:
            should_power_off = rate_limit.camera_off and source.is_powered
            source.set_idle_period(math.inf if should_power_off else delay_s)
        elif frame := source.read(_READ_TIMEOUT_S):
            # A file that is not played in real time is scheduled by its own timestamps.
            if source.is_live or not self._scheduler.get_delay(rate_limit, frame.time):
                self._process_frame(frame, rate_limit, source.is_live)
        elif source.state == "failed":
            self.regions.interrupt(UNAVAILABLE, self._clock())
        return delay_s

    def start_mode(self, config: Config) -> None:
        """Reset the motion gates and the schedule, so that a new mode classifies a frame soon."""
        self.regions.configure(config)
        self._scheduler = FrameScheduler()

    def replace_source(self, source: FrameSource, config: Config) -> None:
        """Switch to `source`. Open events end, and every region's state starts again."""
        self._camera.replace_source(source)
        self._scheduler = FrameScheduler()
        self.regions.close()
        self.regions = RegionSet(config, self._storage, self._group)

    def _process_frame(self, frame: Frame, rate_limit: RateLimit, is_live: bool) -> None:
        start_time = self._clock()
        position_s = None if is_live else round(frame.time, 3)
        result, inference_s, is_active = self.regions.process_frame(
            frame.image, frame.time, rate_limit, self._predict_batch, position_s
        )
        self._scheduler.record_frame(rate_limit, start_time if is_live else frame.time, is_active)
        self._group.dispatch(Observer.on_frame, result)
        self._telemetry.record_frame_time(inference_s, self._clock() - start_time)
