"""The `FrameSource` interface and its `Frame`."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Literal, Self

from cv2.typing import MatLike

from edgeexit.data.pixels import FrameImage, convert_to_bgr

log = logging.getLogger(__name__)

Clock = Callable[[], float]
"""Returns monotonic time in seconds, as `time.monotonic` does."""

SourceState = Literal["off", "starting", "running", "failed", "ended"]


class Frame:
    """A timestamp and a lazily created image. Access the image before the source's next `read`."""

    def __init__(self, time: float, create_image: Callable[[], FrameImage]) -> None:
        self.time = time
        """In seconds: the clock's time if the source `is_live`, otherwise the playback time."""
        self._create_image = create_image
        self._image: FrameImage | None = None

    @property
    def image(self) -> FrameImage:
        """`picture` in the source's native pixel format, which gates, finders and models accept.

        A CSI camera's format is YUV, of which they convert only the pixels that they use.
        """
        if self._image is None:
            self._image = self._create_image()
        return self._image

    @property
    def picture(self) -> MatLike:
        """The uint8 BGR image, rotated, flipped and cropped. Later reads do not overwrite it."""
        return convert_to_bgr(self.image)


class FrameSource(ABC):
    """A camera, stream, file or directory. No call blocks for long, and `read` never raises."""

    name: str
    """The source's name for logs. It contains no password."""
    is_live: bool = True
    """Whether frames arrive in real time, so that `read` returns the latest and drops the others.

    If False, `read` returns every frame without delay, and the caller does any skipping.
    """
    state: SourceState = "off"
    """Stays "failed" during retries, until a frame or a long idle period. Only files end."""
    error: str | None = None
    """The cause and the remedy while `state` is "failed". Each new error is also logged."""
    frame_count: int = 0
    """The number of frames that the source has produced, read or dropped."""

    @abstractmethod
    def read(self, timeout: float = 0.5) -> Frame | None:
        """Return an unread frame, or None if there is none within `timeout` wall-clock seconds.

        This call starts the camera, detects failures and retries, so call it repeatedly while
        frames are needed. Unless the source has ended, None is returned only after `timeout`.
        """

    @abstractmethod
    def close(self) -> None:
        """Release the camera or file, within about a second."""

    def set_fps(self, fps: float | None) -> None:  # noqa: B027
        """Set the maximum rate at which the caller needs frames. None means no limit.

        This is a hint that reduces the camera's load, and is cheap to repeat. Pass the burst
        rate, not the idle rate, because raising the rate restarts the camera.
        """

    def set_idle_period(self, seconds: float) -> None:  # noqa: B027
        """Declare that no frame is needed for `seconds` (`math.inf` for a pause).

        If `seconds` is at least `off_seconds`, the camera is powered off until the next `read`.
        """

    @property
    def is_powered(self) -> bool:
        """Whether a camera is drawing power from this board, for energy accounting."""
        return False

    def _set_failed(self, error: str) -> None:
        if error != self.error:
            log.warning("%s Trying again.", error)
        self.state, self.error = "failed", error

    def _set_running(self) -> None:
        if self.state == "failed":
            log.info("The camera (%s) works again.", self.name)
        self.state, self.error = "running", None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
