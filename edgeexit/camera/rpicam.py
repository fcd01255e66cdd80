"""The capture backend for CSI cameras, which reads raw frames from `rpicam-vid`."""

import os
import re
import signal
import subprocess
import threading
from collections import deque
from contextlib import suppress
from functools import partial
from typing import IO, NamedTuple, cast

from edgeexit.camera.backend import CaptureBackend, FrameDecoder
from edgeexit.config.camera import CameraSettings
from edgeexit.data.pixels import YuvImage
from edgeexit.errors import EdgeExitError

PROGRAM = "rpicam-vid"
_WIDTH_ALIGNMENT = 128  # No Pi pads rows whose width is a multiple of this.
_LIST_TIMEOUT_SECONDS = 10
_MIN_CROP_FRACTION = 0.99  # Of the largest crop's area: binning may trim a few rows.
_MAX_LINE_BYTES = 1000
_STALL_PATTERN = re.compile(r"frontend has timed out|Device timeout detected")
_STREAM_SIZE_PATTERN = re.compile(r"configuring streams: \(0\) (\d+x\d+)-YUV420")
_SENSOR_PATTERN = re.compile(
    r"^(\d{1,3}) : \S+ \[(\d{2,5})x(\d{2,5})\b.*((?:\n[ \t].*)*)", re.MULTILINE
)
_MODE_PATTERN = re.compile(r"\b(\d{2,5})x(\d{2,5}) \[.*\)/([1-9]\d{1,4})x([1-9]\d{1,4}) crop\]")
_LIBCAMERA_ERROR_PATTERN = re.compile(r"\] ERROR \S+ \S+ (.+)")
_ERROR_MESSAGES = {
    re.compile(r"no cameras available", re.IGNORECASE): (
        "No CSI camera was found. Check both ends of its cable with the power off, "
        "and that this user is in the group 'video'."
    ),
    re.compile(r"in use by another process|failed to acquire camera|Device or resource busy"): (
        "The CSI camera is busy. Stop the other program that is using it."
    ),
    _STALL_PATTERN: (
        "The CSI camera has stopped sending frames. Check its cable and the power supply."
    ),
}


class CsiSensor(NamedTuple):
    width: int
    height: int
    uncropped_modes: tuple[tuple[int, int], ...] = ()
    """The width and height of each mode with the full field of view, in ascending order."""


def list_csi_sensors() -> dict[int, CsiSensor]:
    """Return the CSI sensors by camera index. Empty if `rpicam-vid` is missing or times out."""
    try:
        listing = subprocess.run(
            [PROGRAM, "--list-cameras"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_LIST_TIMEOUT_SECONDS,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    sensors = {
        int(index): CsiSensor(int(width), int(height), _parse_uncropped_modes(modes))
        for index, width, height, modes in _SENSOR_PATTERN.findall(listing)
    }
    # The sensor's aspect ratio sets the frame size, so an implausible one is ignored.
    return {
        index: sensor for index, sensor in sensors.items() if max(sensor[:2]) < 4 * min(sensor[:2])
    }


def _parse_uncropped_modes(listing: str) -> tuple[tuple[int, int], ...]:
    crop_areas = [
        ((int(width), int(height)), int(crop_width) * int(crop_height))
        for width, height, crop_width, crop_height in _MODE_PATTERN.findall(listing)
    ]
    min_area = _MIN_CROP_FRACTION * max((area for _, area in crop_areas), default=0)
    return tuple(sorted({size for size, area in crop_areas if area >= min_area}))


class CsiBackend(CaptureBackend):
    """A running `rpicam-vid`. Its output has no frame delimiters, so a short read is fatal."""

    decodes_lazily = True

    def __init__(
        self, settings: CameraSettings, fps: float, camera_index: int, sensor: CsiSensor | None
    ) -> None:
        self._width, self._height = _compute_frame_size(settings, sensor)
        command = [PROGRAM, "-t", "0", "-n", "--codec", "yuv420", "--flush", "-o", "-"]
        command += ["--width", str(self._width), "--height", str(self._height)]
        command += ["--framerate", f"{fps:g}"]
        if camera_index:
            command += ["--camera", str(camera_index)]
        modes = sensor.uncropped_modes if sensor else ()
        if modes and not any(option.partition("=")[0] == "--mode" for option in settings.arguments):
            # By default rpicam-vid selects the mode nearest the frame size, which usually crops.
            width, height = next((mode for mode in modes if mode[0] >= self._width), modes[-1])
            command += ["--mode", f"{width}:{height}"]
        try:
            self._process = subprocess.Popen(
                command + settings.arguments,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pipesize=1 << 20,
                # In a new group it gets no Ctrl-C, and `interrupt` also kills its children.
                process_group=0,
            )
        except OSError as error:
            raise EdgeExitError(
                f"The CSI camera needs {PROGRAM}, which did not start ({error.strerror}). "
                "Run: sudo apt install rpicam-apps-lite"
            ) from None
        self._stdout = cast(IO[bytes], self._process.stdout)
        self._frame_bytes = b""
        self._requested_size = self._actual_size = f"{self._width}x{self._height}"
        self._stderr_lines: deque[str] = deque(maxlen=20)
        self._stderr_thread = threading.Thread(
            target=self._drain_stderr, name="camera-log", daemon=True
        )
        self._stderr_thread.start()

    def grab_frame(self) -> None:
        byte_count = self._width * self._height * 3 // 2
        self._frame_bytes = self._stdout.read(byte_count)
        if self._actual_size != self._requested_size:
            raise EdgeExitError(
                f"The CSI camera sends {self._actual_size} frames, but {self._requested_size} "
                "was requested. Set another width, and remove any option that changes the size."
            )
        if len(self._frame_bytes) < byte_count:
            self._stderr_thread.join(1.0)
            raise EdgeExitError(self._describe_failure())

    def retrieve_frame(self) -> FrameDecoder:
        return partial(YuvImage.from_i420, self._frame_bytes, self._width, self._height)

    def interrupt(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.interrupt()
        self._process.wait()
        self._stdout.close()

    def _drain_stderr(self) -> None:
        """Read stderr continuously, because even a normal run logs enough to fill the pipe."""
        with cast(IO[bytes], self._process.stderr) as stderr:
            while raw_line := stderr.readline(_MAX_LINE_BYTES):
                line = raw_line.decode(errors="replace").strip()
                self._stderr_lines.append(line)
                if match := _STREAM_SIZE_PATTERN.search(line):
                    self._actual_size = match[1]
                if _STALL_PATTERN.search(line):
                    self.interrupt()  # rpicam-vid would retry indefinitely.

    def _describe_failure(self) -> str:
        lines = list(self._stderr_lines)
        for pattern, message in _ERROR_MESSAGES.items():
            if any(map(pattern.search, lines)):
                return message
        errors = [line for line in lines if line.startswith("ERROR")]
        detail = f": {errors[-1].removeprefix('ERROR').strip(':* ')}" if errors else ""
        if causes := _LIBCAMERA_ERROR_PATTERN.findall("\n".join(lines)):
            detail += f" ({causes[-1]})"
        return f"{PROGRAM} stopped{detail}. Check the camera's cable and its options."


def _compute_frame_size(settings: CameraSettings, sensor: CsiSensor | None) -> tuple[int, int]:
    """Return the next aligned width and a height, in the configured or else the sensor's shape."""
    width = -(-settings.width // _WIDTH_ALIGNMENT) * _WIDTH_ALIGNMENT
    if settings.height:
        height_ratio = settings.height / settings.width
    else:
        height_ratio = sensor.height / sensor.width if sensor else 3 / 4
    return width, round(width * height_ratio / 2) * 2
