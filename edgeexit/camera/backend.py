"""The `CaptureBackend` interface, and the capture thread that buffers a backend's latest frame."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing

from edgeexit.camera.detectors import SettlingDetector
from edgeexit.camera.source import Clock
from edgeexit.config.camera import CameraSettings
from edgeexit.data.pixels import FrameImage
from edgeexit.errors import EdgeExitError

FrameDecoder = Callable[[], FrameImage | None]
"""Returns one frame's image, or None if it is corrupt. Callable at any time, on any thread."""


class CaptureBackend(ABC):
    """An open camera or stream. Its methods may block, and raise `EdgeExitError` on failure."""

    is_local = True
    """Whether it is attached to this board, so that it draws power and must settle on start."""
    decodes_lazily = False
    """Whether `retrieve_frame` is cheap, because it leaves all decoding to the `FrameDecoder`."""

    @abstractmethod
    def grab_frame(self) -> None:
        """Block until the next frame arrives."""

    @abstractmethod
    def retrieve_frame(self) -> FrameDecoder:
        """Return a decoder for the last grabbed frame. It stays valid after later grabs."""

    @abstractmethod
    def close(self) -> None:
        """Release the device."""

    def interrupt(self) -> None:  # noqa: B027
        """End a blocked `grab_frame` early, if that is possible. Called from another thread."""


BackendOpener = Callable[[float], CaptureBackend]
"""Opens a backend at the requested frames per second. It may block for seconds."""


class CaptureSession:
    """A thread that opens a backend and grabs frames until a failure or `stop`.

    It grabs every frame, because a slow reader would otherwise get stale frames from a buffer.
    """

    def __init__(
        self, open_backend: BackendOpener, fps: float, settings: CameraSettings, clock: Clock
    ) -> None:
        self.fps = fps
        self.is_local = False
        """Whether the backend is open and `is_local`."""
        self.error: str | None = None
        self.frame_count = 0
        """The number of frames published. Those dropped while settling or throttling are not."""
        self.started_at = self.last_grab_at = clock()
        self.has_grabbed = False
        """Whether the backend has delivered any frame, published or not."""
        self.max_frame_gap = 0.0
        """The longest interval between two grabs, in seconds."""
        self._backend: CaptureBackend | None = None
        self._clock = clock
        self._condition = threading.Condition()
        self._latest_frame: tuple[float, FrameDecoder] | None = None
        self._frame_count_at_pop = 0
        self._is_reader_waiting = self._is_reader_current = self._is_stopped = False
        self.thread = threading.Thread(
            target=self._run_capture, args=(open_backend, settings), name="camera", daemon=True
        )
        self.thread.start()

    def pop_frame(self, timeout: float) -> tuple[float, FrameDecoder] | None:
        """Return the timestamp and decoder of the latest unread frame, waiting up to `timeout`."""
        with self._condition:
            if not self._is_reader_waiting:
                self._is_reader_current = self.frame_count - self._frame_count_at_pop <= 1
            self._is_reader_waiting = True
            if not (self._latest_frame or self.error):
                self._condition.wait(timeout)
            frame, self._latest_frame = self._latest_frame, None
            if frame:
                self._is_reader_waiting, self._frame_count_at_pop = False, self.frame_count
            return frame

    def stop(self) -> None:
        """Signal the thread to close the backend and exit, without joining it."""
        self._is_stopped = True
        if self._backend:
            self._backend.interrupt()

    def _run_capture(self, open_backend: BackendOpener, settings: CameraSettings) -> None:
        try:
            with closing(open_backend(self.fps)) as self._backend:
                self.is_local = self._backend.is_local
                if self.is_local and settings.settle_seconds:
                    self._wait_until_settled(self._backend, settings.settle_seconds)
                # A sensor that must run above the `fps` setting has its surplus frames dropped.
                max_fps = settings.fps or math.inf
                period = 1 / max_fps if self.is_local and max_fps < self.fps else 0.0
                due_at = -math.inf
                while not self._is_stopped:
                    self._grab_frame(self._backend)
                    if self.last_grab_at >= due_at:
                        due_at = max(due_at + period, self.last_grab_at + period - 1 / self.fps)
                        self._publish_frame(self._backend)
        except EdgeExitError as error:
            self._publish_error(str(error))
        except Exception as error:
            # Only the type is reported: a library's message may contain a stream's password.
            self._publish_error(f"Reading the camera failed with {type(error).__name__}.")

    def _grab_frame(self, backend: CaptureBackend) -> None:
        backend.grab_frame()
        now = self._clock()
        if self.has_grabbed:
            self.max_frame_gap = max(self.max_frame_gap, now - self.last_grab_at)
        self.last_grab_at, self.has_grabbed = now, True

    def _wait_until_settled(self, backend: CaptureBackend, timeout: float) -> None:
        """Drop frames until the image is stable, or until `timeout` seconds after the first."""
        detector, deadline = SettlingDetector(), math.inf
        while not self._is_stopped:
            self._grab_frame(backend)
            deadline = min(deadline, self.last_grab_at + timeout)
            image = backend.retrieve_frame()()
            if self.last_grab_at >= deadline or (
                image is not None and detector.is_settled(image, self.last_grab_at)
            ):
                return

    def _publish_frame(self, backend: CaptureBackend) -> None:
        with self._condition:
            self.frame_count += 1
            # A reader that has missed no frame would lose half its rate by waiting for the next
            # one. A slower reader can wait, which avoids decoding frames that are never read.
            is_read_expected = (
                self._is_reader_current and self.frame_count == self._frame_count_at_pop + 1
            )
            self._latest_frame = None
            if backend.decodes_lazily or self._is_reader_waiting or is_read_expected:
                self._latest_frame = (self.last_grab_at, backend.retrieve_frame())
                self._condition.notify()

    def _publish_error(self, error: str) -> None:
        with self._condition:
            self.error = error
            self._condition.notify()
