"""Reading files with several frames: videos, MJPEG streams, animations and multi-page TIFFs."""

from __future__ import annotations

import io
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from edgeexit.data import video
from edgeexit.data.images import ImageArray, decode_image, open_image, translate_image_errors
from edgeexit.data.media import MediaType
from edgeexit.errors import EdgeExitError

if TYPE_CHECKING:
    from PIL.Image import Image

_START_OF_IMAGE, _END_OF_IMAGE, _START_OF_SCAN = b"\xff\xd8\xff", b"\xff\xd9", 0xDA
_MAX_FRAME_GAP_BYTES = 4096
"""Between the first two frames of a stream: padding, or a multipart boundary with its headers."""
_AUXILIARY_IMAGE_MARKERS = (b"MPF\0", b"ns.google.com/photos")
"""In a photo's header: the JPEGs that follow are its previews, depth maps or gain maps."""
_TIFF_SUBFILE_TYPE, _TIFF_THUMBNAIL_OR_MASK = 254, 0b101


@dataclass(frozen=True)
class FrameReader:
    count_frames: Callable[[], int]
    read_frames: Callable[[], Iterator[ImageArray]]
    """Yields every readable frame, and then raises EdgeExitError if any were corrupt."""


def create_frame_reader(
    path: Path, media_type: MediaType | None, min_side: int
) -> FrameReader | None:
    """Return a reader of the frames at `path`, or None if it holds a still image."""
    if media_type == "video":
        return FrameReader(partial(video.count_frames, path), partial(video.read_video, path))
    if media_type is None or not path.is_file():
        return None
    with translate_image_errors(path):
        if media_type == "jpeg":
            if not _is_jpeg_stream(path):
                return None
            return FrameReader(
                partial(_count_jpeg_frames, path), partial(_read_jpeg_frames, path, min_side)
            )
        with open_image(path) as image:
            page_indices = _list_page_indices(image)
    if len(page_indices) < 2:
        return None
    return FrameReader(page_indices.__len__, partial(_read_pages, path, page_indices, min_side))


def _list_page_indices(image: Image) -> list[int]:
    if image.format == "HEIF":  # Its other images are burst alternatives or depth maps.
        return [0]
    indices = []
    for index in range(getattr(image, "n_frames", 1)):
        if image.format == "TIFF":
            image.seek(index)
            if getattr(image, "tag_v2", {}).get(_TIFF_SUBFILE_TYPE, 0) & _TIFF_THUMBNAIL_OR_MASK:
                continue
        indices.append(index)
    return indices


def _read_pages(path: Path, page_indices: list[int], min_side: int) -> Iterator[ImageArray]:
    with translate_image_errors(path), open_image(path) as image:
        for index in page_indices:
            image.seek(index)
            yield decode_image(image, path, min_side)


@contextmanager
def _map_file(path: Path) -> Iterator[mmap.mmap]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def _find_jpeg_spans(content: mmap.mmap) -> Iterator[tuple[int, int, int]]:
    """Yield the offsets of each JPEG's start, first scan and end."""
    start = content.find(_START_OF_IMAGE, 0)
    while start >= 0:
        # The header's segments are skipped, as they may contain a thumbnail's markers.
        scan = start + 2
        while len(segment := content[scan : scan + 4]) == 4 and segment[0] == 0xFF:
            if segment[1] == _START_OF_SCAN:
                break
            scan += 1 if segment[1] == 0xFF else 2 + int.from_bytes(segment[2:])
        next_start = content.find(_START_OF_IMAGE, scan)
        search_end = len(content) if next_start < 0 else next_start
        end_marker = content.find(_END_OF_IMAGE, scan, search_end)
        yield start, scan, search_end if end_marker < 0 else end_marker + len(_END_OF_IMAGE)
        start = next_start


def _is_jpeg_stream(path: Path) -> bool:
    from PIL import Image

    with _map_file(path) as content:
        spans = list(islice(_find_jpeg_spans(content), 2))
        start, scan, end = spans[0]
        if start:  # It follows a multipart boundary.
            return True
        if len(spans) < 2 or spans[1][0] - end > _MAX_FRAME_GAP_BYTES:
            return False
        if any(content.find(marker, start, scan) >= 0 for marker in _AUXILIARY_IMAGE_MARKERS):
            return False
        try:
            sizes = {open_image(io.BytesIO(content[span[0] : span[2]])).size for span in spans}
        except (OSError, Image.DecompressionBombError):  # A vendor trailer may contain anything.
            return False
        return len(sizes) == 1


def _count_jpeg_frames(path: Path) -> int:
    with _map_file(path) as content:
        return sum(1 for _ in _find_jpeg_spans(content))


def _read_jpeg_frames(path: Path, min_side: int) -> Iterator[ImageArray]:
    frame_count, is_damaged = 0, False
    with translate_image_errors(path), _map_file(path) as content:
        for start, _, end in _find_jpeg_spans(content):
            source = io.BytesIO(content[start:end])
            try:
                with translate_image_errors(path), open_image(source) as image:
                    frame = decode_image(image, source, min_side)
            except EdgeExitError:
                is_damaged = True
                continue
            frame_count += 1
            yield frame
    if is_damaged:
        raise video.create_damage_error(path, frame_count)
