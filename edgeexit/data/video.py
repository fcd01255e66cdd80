"""Reading the frames of a video file."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np

from edgeexit.data.images import MAX_PIXELS, ImageArray
from edgeexit.data.media import IMAGE_SUFFIXES
from edgeexit.errors import EdgeExitError
from edgeexit.names import to_printable

_MAX_CONSECUTIVE_FAILURES = 300
"""This many consecutive failed grabs count as the end of the video."""
_MATROSKA_SIGNATURE, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


def open_ffmpeg(source: Path | str, *parameters: int) -> cv2.VideoCapture:
    """Open a file, or a stream by its address. `parameters` alternate OpenCV keys and values."""
    # FFmpeg's and OpenCV's log messages contain URLs, including their passwords.
    os.environ["OPENCV_FFMPEG_LOGLEVEL"] = "-8"
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    # An absolute path is never parsed as a protocol, as "concat:a.mp4" or "12:30.mp4" would be.
    address = str(source.absolute()) if isinstance(source, Path) else source
    with ExitStack() as stack:
        # OpenCV crashes on a name that is not valid UTF-8, and FFmpeg trusts an image's suffix.
        if isinstance(source, Path) and (
            to_printable(address) != address or source.suffix.lower() in IMAGE_SUFFIXES
        ):
            address = f"/dev/fd/{stack.enter_context(source.open('rb')).fileno()}"
        capture = cv2.VideoCapture(address, cv2.CAP_FFMPEG, parameters)
    if capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT) > MAX_PIXELS:
        capture.release()
        raise EdgeExitError(
            f"{source if isinstance(source, Path) else 'The stream'} has over "
            f"{MAX_PIXELS // 10**6} million pixels a frame. Use a lower resolution."
        )
    return capture


def grab_next_frame(capture: cv2.VideoCapture) -> int | None:
    """Move to the next readable frame, and return the number skipped, or None at the end."""
    # OpenCV does not distinguish a corrupt frame from the end of the file.
    return next((count for count in range(_MAX_CONSECUTIVE_FAILURES) if capture.grab()), None)


def count_frames(path: Path) -> int:
    """Count packets without decoding them, as a Pi camera's .h264 file declares no length."""
    capture = open_ffmpeg(path, cv2.CAP_PROP_FORMAT, -1)
    count = sum(iter(capture.grab, False))
    capture.release()
    return count


def read_video(path: Path) -> Iterator[ImageArray]:
    """Yield every readable frame, upright and in BGR order; then raise if any were corrupt."""
    capture = open_ffmpeg(path)
    frame_count, is_damaged = 0, False
    try:
        while (skipped_count := grab_next_frame(capture)) is not None:
            is_valid, frame = capture.retrieve()
            is_damaged = is_damaged or skipped_count > 0 or not is_valid
            if is_valid:
                frame_count += 1
                yield np.asarray(frame, np.uint8)
    finally:
        capture.release()
    if not frame_count:
        raise EdgeExitError(f"{path} holds no readable video. Save it again as H.264 MP4.")
    # The declared frame count is unreliable: it is too high in trimmed and variable-rate files.
    if _read_declared_size(path) > path.stat().st_size:
        raise EdgeExitError(
            f"The end of {path} is missing, after {frame_count} frames. Copy it again."
        )
    if is_damaged:
        raise create_damage_error(path, frame_count)


def create_damage_error(path: Path, frame_count: int) -> EdgeExitError:
    return EdgeExitError(
        f"Part of {path} is damaged: only {frame_count} frames could be read. Copy it again."
    )


def _read_declared_size(path: Path) -> int:
    """Return the minimum byte count that an AVI, Matroska or MP4 declares; 0 for a raw stream."""
    with path.open("rb") as file:
        header = file.read(256)
        if header.startswith(b"RIFF"):
            size = int.from_bytes(header[4:8], "little")
            return 0 if size == 2**32 - 1 else 8 + size
        if header.startswith(_MATROSKA_SIGNATURE) and (
            segment := header.partition(_MATROSKA_SEGMENT)[2]
        ):
            # A variable-length integer: leading zeros give its length, and all ones mean unknown.
            length = 9 - segment[0].bit_length()
            unknown = 2 ** (7 * length) - 1
            size = int.from_bytes(segment[:length]) & unknown
            return 0 if size == unknown else len(header) - len(segment) + length + size
        offset = declared_size = 0
        while header[4:8].isalpha():  # An MP4 is a sequence of boxes, each with a size and a type.
            size = int.from_bytes(header[:4])
            size = int.from_bytes(header[8:16]) if size == 1 else size
            if not 8 <= size < 2**48:
                break
            offset += size
            declared_size = offset if header[4:8] in (b"mdat", b"moof") else declared_size
            file.seek(min(offset, path.stat().st_size))
            header = file.read(16)
        return declared_size
