"""Selecting the frame source and the capture backend for a `CameraSettings`."""

import time
from pathlib import Path

from edgeexit.camera.backend import CaptureBackend
from edgeexit.camera.live import LiveSource
from edgeexit.camera.opencv import StreamBackend, UsbBackend
from edgeexit.camera.playback import PlaybackSource, open_recording
from edgeexit.camera.rpicam import CsiBackend, CsiSensor, list_csi_sensors
from edgeexit.camera.source import Clock, FrameSource
from edgeexit.config.camera import CameraSettings
from edgeexit.errors import EdgeExitError


def open_source(
    settings: CameraSettings, clock: Clock = time.monotonic, root: Path = Path("/")
) -> FrameSource:
    """Return the source that `settings` specify. USB device paths are resolved under `root`.

    A file or directory that cannot be played raises `EdgeExitError`. A camera or stream never
    raises: it starts at the first `read`, and reports failures in `state` and `error`.
    """
    if settings.kind == "file":
        return PlaybackSource(open_recording(settings), settings, clock)
    return LiveSource(BackendFactory(settings, root).open_backend, settings, clock)


class BackendFactory:
    """Repeats device discovery on each attempt, as a USB camera may be replugged or renumbered."""

    def __init__(self, settings: CameraSettings, root: Path) -> None:
        self._settings = settings
        self._root = root
        self._sensors: dict[int, CsiSensor] = {}

    def open_backend(self, fps: float) -> CaptureBackend:
        """Open the camera at `fps` frames per second. This may block for seconds."""
        settings = self._settings
        if settings.kind == "stream":
            return StreamBackend(settings)
        if settings.kind != "usb":
            # Cached: listing is as slow as starting, and CSI cameras are not hot-pluggable.
            self._sensors = self._sensors or list_csi_sensors()
            if self._sensors or settings.kind == "csi":
                camera_index = int(settings.address.partition(":")[2] or 0)
                return CsiBackend(settings, fps, camera_index, self._sensors.get(camera_index))
        return UsbBackend(settings, fps, self._find_usb_device())

    def _find_usb_device(self) -> Path:
        if self._settings.address.startswith("/"):
            return self._root / self._settings.address.lstrip("/")
        # A Pi's codecs are /dev/video* nodes too, but have no entry in by-id.
        if devices := sorted((self._root / "dev/v4l/by-id").glob("*-video-index0")):
            return devices[0]
        if self._settings.kind == "usb":
            raise EdgeExitError("No USB camera was found. Plug one in.")
        raise EdgeExitError(
            "No camera was found. Plug in a USB camera, check the CSI camera's cable and that "
            "this user is in the group 'video', or set source to a stream, a video or a directory."
        )
