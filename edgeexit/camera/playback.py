"""The frame source for video files and image directories: frame by frame, or in real time."""

import logging
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path

import cv2
from cv2.typing import MatLike

from edgeexit.camera.geometry import orient_image
from edgeexit.camera.source import Clock, Frame, FrameSource
from edgeexit.config.camera import CameraSettings
from edgeexit.data.images import find_images, read_image
from edgeexit.data.media import IMAGE_SUFFIXES
from edgeexit.data.pixels import FrameImage
from edgeexit.data.video import grab_next_frame, open_ffmpeg
from edgeexit.errors import EdgeExitError

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 2.0


class Recording(ABC):
    """A seekable sequence of frames. Timestamps are in seconds from its start."""

    frame_interval: float
    """The nominal seconds between frames."""
    duration: float
    """In seconds, or 0 if it is unknown."""
    min_seek_seconds: float
    """Over a longer gap, `seek` is faster than repeated `advance_frame`."""

    @abstractmethod
    def advance_frame(self) -> float | None:
        """Move to the next frame and return its timestamp, or None at the end."""

    @abstractmethod
    def get_image(self) -> MatLike:
        """Return the current frame's BGR image."""

    @abstractmethod
    def seek(self, timestamp: float) -> None:
        """Make the frame at `timestamp` the next one."""

    def close(self) -> None:  # noqa: B027
        """Release the file."""


class VideoRecording(Recording):
    """A video file. Corrupt frames are skipped, with one warning."""

    min_seek_seconds = 3.0

    def __init__(self, path: Path) -> None:
        self._path, self._has_warned = path, False
        self._capture = self._open_capture()
        fps = self._capture.get(cv2.CAP_PROP_FPS)
        self.frame_interval = 1 / fps if 0 < fps < 1000 else 1 / 25
        self.duration = max(0.0, self._capture.get(cv2.CAP_PROP_FRAME_COUNT) * self.frame_interval)
        self._timestamp = -self.frame_interval

    def advance_frame(self) -> float | None:
        if (skipped_count := grab_next_frame(self._capture)) is None:
            return None
        if skipped_count and not self._has_warned:
            self._has_warned = True
            log.warning("Part of %s is damaged, and is skipped.", self._path)
        # Raw streams have no timestamps, and concatenated files repeat them.
        timestamp = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
        is_increasing = timestamp > self._timestamp
        self._timestamp = timestamp if is_increasing else self._timestamp + self.frame_interval
        return self._timestamp

    def get_image(self) -> MatLike:
        return self._capture.retrieve()[1]

    def seek(self, timestamp: float) -> None:
        frame_index = int(timestamp / self.frame_interval)
        if frame_index:
            self._capture.set(cv2.CAP_PROP_POS_FRAMES, frame_index)
        else:  # Reopening also works for a file that is not seekable.
            self._capture.release()
            self._capture = self._open_capture()
        self._timestamp = (frame_index - 1) * self.frame_interval

    def close(self) -> None:
        self._capture.release()

    def _open_capture(self) -> cv2.VideoCapture:
        return open_ffmpeg(self._path, cv2.CAP_PROP_N_THREADS, 1)


class ImageRecording(Recording):
    """Image files as frames. An unreadable file is skipped, with one warning."""

    def __init__(self, paths: list[Path], fps: float) -> None:
        self.frame_interval = self.min_seek_seconds = 1 / fps
        self.duration = len(paths) / fps
        self._paths = paths
        self._next_index = 0
        self._warned_paths: set[Path] = set()

    def advance_frame(self) -> float | None:
        while self._next_index < len(self._paths):
            path = self._paths[self._next_index]
            self._next_index += 1
            try:
                self._image = read_image(path)
            except EdgeExitError as error:
                if path not in self._warned_paths:
                    self._warned_paths.add(path)
                    log.warning("Skipping an image. %s", error)
            else:
                return (self._next_index - 1) * self.frame_interval
        return None

    def get_image(self) -> MatLike:
        return self._image

    def seek(self, timestamp: float) -> None:
        self._next_index = int(timestamp / self.frame_interval)


def open_recording(settings: CameraSettings) -> Recording:
    """Open the file or directory in `settings`, and raise unless it has a readable frame."""
    path = Path(settings.address).expanduser()
    recording: Recording
    if not path.exists():
        raise EdgeExitError(
            f"The camera source {path} does not exist. Give a video, a directory of images, "
            'an rtsp:// or http:// address, a USB device, "csi" or "auto".'
        )
    if path.is_dir():
        recording = ImageRecording(find_images(path), settings.fps or 1.0)
    elif path.suffix.lower() in IMAGE_SUFFIXES:
        recording = ImageRecording([path], settings.fps or 1.0)
    else:
        recording = VideoRecording(path)
    if recording.advance_frame() is None:
        recording.close()
        raise EdgeExitError(
            f"The camera source {path} holds no frame that can be read. "
            "Give a video such as an MP4, or a directory of JPEG or PNG images."
        )
    recording.seek(0)
    return recording


class PlaybackSource(FrameSource):
    """Plays a `Recording`. Frame times keep increasing when it loops."""

    def __init__(self, recording: Recording, settings: CameraSettings, clock: Clock) -> None:
        self.name = settings.name
        self.is_live = settings.loop if settings.realtime is None else settings.realtime
        self._recording = recording
        self._settings = settings
        self._clock = clock
        self._started_at: float | None = None
        # In seconds since playback started.
        self._loop_start = self._frame_start = self._frame_end = 0.0
        self._retry_at = 0.0

    def read(self, timeout: float = 0.5) -> Frame | None:
        if self.state == "ended":
            return None
        if self.state == "failed" and not self._reopen_recording(timeout):
            return None
        self._set_running()
        if not self.is_live:
            return self._create_frame(self._frame_start) if self._advance_frame() else None

        if self._started_at is None:
            self._started_at = self._clock()
        deadline = time.monotonic() + timeout
        while (elapsed := self._clock() - self._started_at) < self._frame_end:
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return None
            time.sleep(min(self._frame_end - elapsed, remaining, _POLL_SECONDS))

        has_seeked = self._seek_if_faster(elapsed)
        # If decoding is slower than real time, an older frame is returned at the deadline.
        while self._advance_frame():
            is_current = has_seeked or self._frame_end > elapsed
            if is_current or time.monotonic() > deadline + _POLL_SECONDS:
                return self._create_frame(self._started_at + min(self._frame_start, elapsed))
        return None

    def set_idle_period(self, seconds: float) -> None:
        if self.state == "failed" and self._reopen_recording(0):
            self._set_running()

    def close(self) -> None:
        self._recording.close()
        self.state = "ended"

    def _reopen_recording(self, timeout: float) -> bool:
        """Return True if the recording is readable again, or False after sleeping `timeout`."""
        if time.monotonic() >= self._retry_at:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            with suppress(EdgeExitError, OSError):
                recording = open_recording(self._settings)
                self._recording.close()
                self._recording = recording
                if self._started_at is not None:
                    self._frame_end = self._clock() - self._started_at
                self._loop_start = self._frame_end
                return True
        time.sleep(timeout)
        return False

    def _advance_frame(self) -> bool:
        """Move to the next frame, looping if that is enabled. Return whether there is one."""
        timestamp = self._recording.advance_frame()
        if timestamp is None and self._settings.loop:
            self._loop_start = self._frame_end
            self._recording.seek(0)
            timestamp = self._recording.advance_frame()
            if timestamp is None:
                self._set_failed(
                    f"The camera source {self.name} is missing or holds no frame that can be "
                    "read. Restore it, or set another source."
                )
                return False
        if timestamp is None:
            self.state = "ended"
            return False
        self._frame_start = self._loop_start + timestamp
        self._frame_end = self._frame_start + self._recording.frame_interval
        self.frame_count += 1
        return True

    def _seek_if_faster(self, elapsed: float) -> bool:
        """Seek to the playback time `elapsed` and return True, if that is faster than advancing."""
        recording = self._recording
        gap, duration = elapsed - self._frame_end, recording.duration
        if gap <= recording.min_seek_seconds or not duration:
            return False
        if self._settings.loop:
            self._loop_start = elapsed - (elapsed - self._loop_start) % duration
        elif self._frame_start + 1.5 * recording.frame_interval > duration:
            return False
        # Clamped so that a slow reader still gets the last frame, once.
        recording.seek(min(elapsed - self._loop_start, duration - recording.frame_interval / 2))
        self._frame_end = elapsed
        self.frame_count += int(gap / recording.frame_interval)
        return True

    def _create_frame(self, timestamp: float) -> Frame:
        frame_number = self.frame_count

        def create_image() -> FrameImage:
            if frame_number != self.frame_count:
                raise RuntimeError("A frame's image must be accessed before the next read().")
            return orient_image(self._recording.get_image(), self._settings)

        return Frame(timestamp, create_image)
