"""The latest frame, for the preview. The loop writes it, and any thread may read it."""

from edgeexit.config.settings import PAUSE
from edgeexit.service.loop import Service
from edgeexit.service.observer import FrameResult, Observer
from edgeexit.service.power import OperatingState
from edgeexit.service.status import Status


def is_camera_inactive(status: Status) -> bool:
    return status.active_mode == PAUSE or "camera" in status.problems


class FrameCache(Observer):
    """Keeps only a reference to the latest frame: encoding waits for a request."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.latest: tuple[int, FrameResult] | None = None
        """The frame's number, counted from 1, and its result."""
        self.operating_states: dict[str, OperatingState] = {}
        """By region, the operating state in which its current predictions were computed."""

    def on_status(self, status: Status) -> None:
        # A frame from before the camera went off must never be served as live.
        if is_camera_inactive(status):
            self.latest = None

    def on_frame(self, result: FrameResult) -> None:
        for region, _, _ in result.fresh:
            self.operating_states[region] = self.service.operating_state
        self.latest = self.service.telemetry.counters.frame_count, result
