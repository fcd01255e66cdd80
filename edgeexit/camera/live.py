"""The frame source for cameras and streams: start-up, timeouts, retries and power saving."""

import math
import time

from edgeexit.camera.backend import BackendOpener, CaptureSession, FrameDecoder
from edgeexit.camera.detectors import FreezeDetector
from edgeexit.camera.geometry import orient_image
from edgeexit.camera.source import Clock, Frame, FrameSource
from edgeexit.config.camera import SLOW_STREAM_TIMEOUTS, CameraSettings

_RETRY_DELAYS_SECONDS = (1, 2, 4, 8, 15, 30)
_BACKOFF_RESET_SECONDS = 10  # A session must deliver frames for this long to reset the backoff.
_START_TIMEOUT_FACTOR = 3  # The first frame may take this many times `timeout_seconds`.
_MAX_CORRUPT_FRAMES = 10
# There are few rates because each change is a restart. Below 5 fps a start takes too long:
# libcamera drops the first 7 or 8 frames, and auto-exposure needs more.
_FPS_STEPS = (5, 10, 15, 30)
_DEFAULT_FPS = 15
_SINGLE_FRAME_FPS = 15  # A higher rate settles sooner, so the camera is powered for less time.
_FPS_DECREASE_DELAY_SECONDS = 60
_FRAME_GAP_FACTOR = 3  # A stream's timeout is this multiple of its longest frame gap,
_MIN_GAP_SAMPLES = 10  # once it has sent this many frames.
_POLL_SECONDS = 0.25


class LiveSource(FrameSource):
    """Supervises `CaptureSession`s, which do all blocking calls. Timeouts are checked in `read`."""

    def __init__(self, open_backend: BackendOpener, settings: CameraSettings, clock: Clock) -> None:
        self.name = settings.name
        self._open_backend = open_backend
        self._settings = settings
        self._clock = clock
        self._session: CaptureSession | None = None
        self._previous_session: CaptureSession | None = None
        self._previous_frame_count = 0
        self._failure_count = self._corrupt_frame_count = 0
        self._retry_at = self._stopped_at = -math.inf
        self._was_single_frame = False
        self._accepted_frame_count = 0
        self._fps_mismatch_since: float | None = None
        self._freeze_detector = FreezeDetector(settings.frozen_seconds)
        self.set_fps(None)

    def read(self, timeout: float = 0.5) -> Frame | None:
        deadline = time.monotonic() + timeout
        while not (frame := self._poll_session(min(_POLL_SECONDS, max(0.0, timeout)))):
            if (timeout := deadline - time.monotonic()) <= 0:
                break
        return frame

    def set_fps(self, fps: float | None) -> None:
        max_fps = self._settings.fps
        if fps is None:
            self._fps = max_fps or _DEFAULT_FPS
        else:
            step = next((rate for rate in _FPS_STEPS if rate >= fps), max_fps or _FPS_STEPS[-1])
            self._fps = min(step, max_fps or step)
        self._fps = max(self._fps, _FPS_STEPS[0])
        if fps is not None and fps * self._settings.off_seconds <= 1:
            self._fps = _SINGLE_FRAME_FPS

    def set_idle_period(self, seconds: float) -> None:
        if seconds < self._settings.off_seconds:
            return
        if self._session:
            self._was_single_frame = self._accepted_frame_count == 1
        self._stop_session()
        # The error is cleared because only the next start can show whether it persists.
        self.state, self.error = "off", None
        self._failure_count, self._retry_at = 0, -math.inf

    def close(self) -> None:
        self._stop_session()
        if self.state != "failed":
            self.state = "off"
        if self._previous_session:
            self._previous_session.thread.join(1.0)

    @property
    def is_powered(self) -> bool:
        return self._session is not None and self._session.is_local

    def _poll_session(self, wait_seconds: float) -> Frame | None:
        if self._session and self._session.fps != self._fps and self.is_powered:
            self._apply_fps_change(self._session)
        else:
            self._fps_mismatch_since = None
        session = self._session
        if session is None:
            self._start_session(wait_seconds)
            return None
        latest = session.pop_frame(wait_seconds)
        self.frame_count = self._previous_frame_count + session.frame_count
        now = self._clock()
        if latest and now - latest[0] <= self._settings.timeout_seconds + 1 / session.fps:
            return self._accept_frame(session, *latest)
        timeout = self._get_frame_timeout(session)
        if session.error:
            self._handle_failure(session.error)
        elif not latest and now - session.last_grab_at > timeout:
            self._handle_failure(
                f"The camera ({self.name}) has sent no frame for {timeout:.0f} s. "
                "Check its cable, power and network, or raise timeout_seconds if it is just slow."
            )
        return None

    def _get_frame_timeout(self, session: CaptureSession) -> float:
        """Return the seconds without a frame after which `session` counts as hung."""
        timeout = self._settings.timeout_seconds + 1 / session.fps
        if self._settings.kind != "stream":
            return timeout if session.has_grabbed else _START_TIMEOUT_FACTOR * timeout
        # The server sets a stream's frame rate, so it is unknown at first.
        timeout += 1 / (self._settings.fps or math.inf)  # A snapshot URL is polled at `fps`.
        max_timeout = SLOW_STREAM_TIMEOUTS * timeout
        if session.frame_count < _MIN_GAP_SAMPLES:
            return max_timeout
        return min(max(timeout, _FRAME_GAP_FACTOR * session.max_frame_gap), max_timeout)

    def _start_session(self, wait_seconds: float) -> None:
        """Start a session if that is possible yet, and otherwise wait for `wait_seconds`."""
        if self.state != "failed":
            self.state = "starting"
        settings, previous = self._settings, self._previous_session
        if self._clock() < self._retry_at:
            time.sleep(wait_seconds)
        elif settings.kind != "stream" and previous and previous.thread.is_alive():
            # That thread still has the device open. Waiting also keeps hung threads from
            # accumulating. A stream's thread has no device, and exits at FFmpeg's timeout.
            previous.thread.join(wait_seconds)
            if self._clock() - self._stopped_at > _START_TIMEOUT_FACTOR * settings.timeout_seconds:
                self._handle_failure(
                    f"The camera ({self.name}) is stuck. Unplug it, or restart the board."
                )
        else:
            fps = max(self._fps, _SINGLE_FRAME_FPS) if self._was_single_frame else self._fps
            self._session = CaptureSession(self._open_backend, fps, settings, self._clock)
            self._was_single_frame, self._accepted_frame_count = False, 0

    def _accept_frame(
        self, session: CaptureSession, timestamp: float, decode_frame: FrameDecoder
    ) -> Frame | None:
        """Return the decoded frame, or None if it is corrupt or the camera is frozen."""
        image = decode_frame()
        self._corrupt_frame_count = self._corrupt_frame_count + 1 if image is None else 0
        if image is None:
            if self._corrupt_frame_count >= _MAX_CORRUPT_FRAMES:
                self._handle_failure(
                    f"The camera ({self.name}) sends damaged frames. Check its connection."
                )
            return None
        is_local = session.is_local
        if self._freeze_detector.is_frozen(image, timestamp, is_lossy=not is_local):
            error = (
                f"The camera ({self.name}) is frozen: it repeats one image. "
                "Restart it, or set frozen_seconds = 0 if its image really never changes."
            )
            # A codec can remove the noise of a static scene. So a stream stays open between
            # attempts, and its first change clears the failure.
            if is_local:
                self._handle_failure(error)
            else:
                self._set_failed(error)
                if timestamp - session.started_at >= self._settings.frozen_seconds:
                    self._stop_session()
            return None
        if timestamp - session.started_at > _BACKOFF_RESET_SECONDS:
            self._failure_count = 0
        if self.state != "running":
            self._set_running()
        self._accepted_frame_count += 1
        return Frame(timestamp, lambda: orient_image(image, self._settings))

    def _apply_fps_change(self, session: CaptureSession) -> None:
        """Stop `session` for a restart: at once for a higher rate, after a delay for a lower."""
        now = self._clock()
        if self._fps_mismatch_since is None:
            self._fps_mismatch_since = now
        if session.fps < self._fps or now - self._fps_mismatch_since >= _FPS_DECREASE_DELAY_SECONDS:
            self._stop_session()

    def _handle_failure(self, error: str) -> None:
        """Stop the session, report `error`, and schedule a retry with backoff."""
        self._stop_session()
        self._set_failed(error)
        delay = _RETRY_DELAYS_SECONDS[min(self._failure_count, len(_RETRY_DELAYS_SECONDS) - 1)]
        self._retry_at = self._clock() + delay
        self._failure_count += 1

    def _stop_session(self) -> None:
        if self._session:
            self._session.stop()
            self._previous_frame_count += self._session.frame_count
            self.frame_count = self._previous_frame_count
            self._previous_session, self._session = self._session, None
            self._stopped_at = self._clock()
