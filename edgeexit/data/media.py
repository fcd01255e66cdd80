"""Detecting whether a file is an image or a video, from its signature."""

import re
from pathlib import Path
from typing import Literal

MediaType = Literal["jpeg", "image", "video"]
"""A "jpeg" may be a stream of JPEG frames, and an "image" may be animated or have pages."""

HEIF_SUFFIXES = {".heic", ".heif"}
IMAGE_SUFFIXES = {
    *HEIF_SUFFIXES,
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"),
    *(".ppm", ".pgm"),
}
_VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".wmv", ".flv", ".mpg", ".mpeg"),
    *(".ts", ".mts", ".m2ts", ".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"),
}
_EXCLUDED_SUFFIXES = {
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".pef", ".srw", ".thm"),
    *(".m4a", ".m4b", ".mka", ".wma"),
}
"""Raw photos, cameras' thumbnails and audio, which share a container with images or videos."""

_HEADER_BYTES = 1024
# FFmpeg's own probe would also accept text, and playlists that name other files or hosts.
_SIGNATURES: dict[MediaType, tuple[bytes, ...]] = {
    "jpeg": (
        rb"\xff\xd8\xff",
        rb"\s{0,4}--.{1,300}?\r\n\r\n\xff\xd8\xff",  # a saved multipart HTTP stream
    ),
    "image": (
        rb"\x89PNG\r\n",
        rb"GIF8[79]a",
        rb"RIFF....WEBP",
        rb"II[*+]\0|MM\0[*+]",  # TIFF
        rb"BM....\0\0\0\0",
        rb"P[1-6]\s+(?:#[^\n]*\n\s*)*\d+\s+\d+\s",  # Netpbm
        rb"....ftyp(?:avi[fs]|hei[cxms]|hev[cx]|m[is]f1)",
    ),
    "video": (
        rb"....ftyp|\0...(?:moov|mdat|wide|free|styp)",  # MP4, 3GP, QuickTime
        rb"RIFF....AVI ",
        rb"\x1a\x45\xdf\xa3",  # Matroska, WebM
        rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",  # ASF, WMV
        rb"\x06\x0e\x2b\x34\x02\x05",  # MXF
        rb"FLV\x01|DKIF\0|DHAV|YUV4MPEG2 |OggS.{0,200}\x80theora",
        rb"\0\0\x01[\xb0\xb3\xba]",  # MPEG program and elementary streams
        rb"\0{2,3}\x01[\x06\x09\x27\x40\x46\x47\x67]",  # H.264 and H.265, in Annex B
        # MPEG transport streams: a sync byte every 188 bytes, or 192 with AVCHD's timestamps.
        rb"(?=.*\0)(?:(?:G.{187}){3}G|....(?:G.{191}){3}G)",
    ),
}
_PATTERNS = {
    media_type: re.compile(b"|".join(signatures), re.DOTALL)
    for media_type, signatures in _SIGNATURES.items()
}


def detect_media_type(path: Path) -> MediaType | None:
    """Return the type of the content at `path`, or None if it is neither image nor video.

    The suffix is the fallback for unknown content, so that a corrupt file is reported when read.
    """
    suffix = path.suffix.lower()
    if suffix in _EXCLUDED_SUFFIXES:
        return None
    header = _read_header(path)
    for media_type, pattern in _PATTERNS.items():
        if pattern.match(header):
            return media_type
    return "image" if suffix in IMAGE_SUFFIXES else "video" if suffix in _VIDEO_SUFFIXES else None


def is_image_path(path: Path) -> bool:
    """Return whether `path` is an image. The file is opened only if its suffix is unknown."""
    suffix = path.suffix.lower()
    return suffix in IMAGE_SUFFIXES or (
        suffix not in _VIDEO_SUFFIXES and detect_media_type(path) in ("jpeg", "image")
    )


def _read_header(path: Path) -> bytes:
    try:
        if not path.is_file():  # Reading a pipe would block, or consume its data.
            return b""
        with path.open("rb", buffering=0) as file:
            return file.read(_HEADER_BYTES)
    except OSError:
        return b""
