"""Capture backends that use OpenCV: USB cameras and network streams."""

import os
import re
import threading
import time
from functools import partial
from pathlib import Path

import cv2
from cv2.typing import MatLike

from edgeexit.camera.backend import CaptureBackend, FrameDecoder
from edgeexit.config.camera import SLOW_STREAM_TIMEOUTS, CameraSettings
from edgeexit.data.images import MAX_PIXELS
from edgeexit.data.video import open_ffmpeg
from edgeexit.errors import EdgeExitError

_MJPEG_FOURCC = cv2.VideoWriter.fourcc(*"MJPG")
_JPEG_SIZE_PATTERN = re.compile(rb"\xff[\xc0-\xc2]\x00.\x08(..)(..)", re.DOTALL)
_STREAM_OPTIONS = "fpsprobesize;0|rtsp_flags;prefer_tcp"
_MAX_RAW_PIXELS = 640 * 480  # USB 2 carries larger uncompressed frames only at low rates.
_DEFAULT_SNAPSHOT_FPS = 2.0


class _VideoCaptureBackend(CaptureBackend):
    def __init__(self, capture: cv2.VideoCapture, disconnect_message: str) -> None:
        self._capture = capture
        self._disconnect_message = disconnect_message

    def grab_frame(self) -> None:
        if not self._capture.grab():
            raise EdgeExitError(self._disconnect_message)

    def retrieve_frame(self) -> FrameDecoder:
        is_valid, image = self._capture.retrieve()
        return lambda: image if is_valid else None

    def close(self) -> None:
        self._capture.release()


class UsbBackend(_VideoCaptureBackend):
    """A V4L2 camera."""

    def __init__(self, settings: CameraSettings, fps: float, device: Path) -> None:
        if not device.exists():
            raise EdgeExitError(
                f'There is no camera at {device}. Plug it in, or set source = "auto".'
            )
        if not os.access(device, os.R_OK | os.W_OK):
            raise EdgeExitError(f"This user may not use {device}. Add it to the group 'video'.")
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
        capture = cv2.VideoCapture(str(device), cv2.CAP_V4L2)
        if not capture.isOpened():
            raise EdgeExitError(
                f"{device} is busy or is not a camera. Stop any other program that is using it."
            )
        height = settings.height or settings.width * 3 // 4
        if settings.width * height > _MAX_RAW_PIXELS:
            capture.set(cv2.CAP_PROP_FOURCC, _MJPEG_FOURCC)
        capture.set(cv2.CAP_PROP_FRAME_WIDTH, settings.width)
        capture.set(cv2.CAP_PROP_FRAME_HEIGHT, height)
        capture.set(cv2.CAP_PROP_FPS, fps)
        super().__init__(
            capture,
            f"The camera at {device} is unplugged or busy. Check its cable, and stop any other "
            'program that is using it. For a CSI camera, set source = "csi".',
        )


class StreamBackend(_VideoCaptureBackend):
    """A video stream, or an HTTP snapshot URL, which returns one image per request."""

    is_local = False

    def __init__(self, settings: CameraSettings) -> None:
        self._settings = settings
        self._interrupted = threading.Event()
        super().__init__(
            self._open_capture(),
            f"The stream at {settings.name} has stopped. Check the camera and the network.",
        )

    def grab_frame(self) -> None:
        if not self._capture.grab():
            if self._response_frame_count != 1 or not self._settings.address.startswith("http"):
                raise EdgeExitError(self._disconnect_message)
            self._capture.release()
            period = 1 / (self._settings.fps or _DEFAULT_SNAPSHOT_FPS)
            if self._interrupted.wait(self._opened_at + period - time.monotonic()):
                raise EdgeExitError(self._disconnect_message)
            self._capture = self._open_capture()
            super().grab_frame()
        self._response_frame_count += 1

    def retrieve_frame(self) -> FrameDecoder:
        if not self.decodes_lazily:
            return super().retrieve_frame()
        is_valid, jpeg = self._capture.retrieve()
        return partial(_decode_jpeg_frame, jpeg) if is_valid else lambda: None

    def interrupt(self) -> None:
        self._interrupted.set()

    def _open_capture(self) -> cv2.VideoCapture:
        settings = self._settings
        self._opened_at, self._response_frame_count = time.monotonic(), 0
        # FFmpeg's frame rate probe delays opening by seconds, and the frames that it buffers are
        # returned first. TCP is OpenCV's default, which setting any option would discard.
        os.environ.setdefault("OPENCV_FFMPEG_CAPTURE_OPTIONS", _STREAM_OPTIONS)
        timeout_ms = round(SLOW_STREAM_TIMEOUTS * settings.timeout_seconds * 1000)
        capture = open_ffmpeg(
            settings.address,
            *(cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, timeout_ms),
            *(cv2.CAP_PROP_READ_TIMEOUT_MSEC, timeout_ms),
            # Each decoding thread adds one frame of latency and memory.
            *(cv2.CAP_PROP_N_THREADS, min(4, os.cpu_count() or 1)),
        )
        if not capture.isOpened():
            raise EdgeExitError(
                f"The stream at {settings.name} did not open. Check the network, the address and "
                "the password, in which / ? # and % are written %2F %3F %23 and %25."
            )
        # JPEG frames are independent, so unread ones need no decoding.
        is_mjpeg = capture.get(cv2.CAP_PROP_FOURCC) == _MJPEG_FOURCC
        self.decodes_lazily = is_mjpeg and capture.set(cv2.CAP_PROP_FORMAT, -1)
        return capture


def _decode_jpeg_frame(jpeg: MatLike) -> MatLike | None:
    """Return the BGR image, or None if `jpeg` is corrupt."""
    # Each frame declares its size, and OpenCV would allocate gigabytes for a corrupt header.
    sizes = _JPEG_SIZE_PATTERN.findall(jpeg.tobytes())
    pixel_count = max((int.from_bytes(h) * int.from_bytes(w) for h, w in sizes), default=0)
    return cv2.imdecode(jpeg, cv2.IMREAD_COLOR) if 0 < pixel_count <= MAX_PIXELS else None
