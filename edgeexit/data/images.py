"""Finding image files, and decoding them to upright 8-bit BGR arrays."""

from __future__ import annotations

import io
import os
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeexit.data.media import HEIF_SUFFIXES, detect_media_type, is_image_path
from edgeexit.errors import EdgeExitError
from edgeexit.names import get_natural_sort_key

if TYPE_CHECKING:
    from PIL.Image import Image

ImageArray = NDArray[np.uint8]

MAX_PIXELS = 60_000_000
"""The limit on the decoded size. A JPEG that is decoded at a reduced scale may be larger."""
REDUCE_ABOVE_PIXELS = 16_000_000
"""A larger image is downscaled towards `min_side` immediately after decoding."""

_REDUCIBLE_MODES = ("L", "RGB", "RGBA")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
_JPEG_TEST_ENDINGS = (
    b"\xff\xd9",
    b"".join(b"\xaa" * 512 + bytes([0xFF, 0xD0 + index]) for index in range(8)) + b"\xff\xd9",
)
"""The end marker alone, and after filler that is longer than an MCU and has each restart marker."""
# Thumbnail and trash directories that file managers and NAS devices create.
_IGNORED_NAMES = {"__macosx", "@eadir", "#recycle", "$recycle.bin"}
_WARNINGS_LOCK = threading.Lock()
_PAGE_ERRORS = (LookupError, TypeError, struct.error)
"""Pillow converts these for a file's first page only."""


def read_image(path: Path, min_side: int | None = None) -> ImageArray:
    """Return the image at `path`, or raise `EdgeExitError` if it is unreadable.

    With `min_side`, a large JPEG is decoded at a reduced scale, which is several times as fast.
    Both sides stay at least `min_side` pixels long.
    """
    with translate_image_errors(path), open_image(path) as image:
        return decode_image(image, path, min_side)


def decode_image(image: Image, source: Path | io.BytesIO, min_side: int | None) -> ImageArray:
    """Return the current frame of `image`, which was opened from `source`."""
    from PIL import Image  # Imported lazily: the camera service does not need Pillow.

    if min_side:
        image.draft(None, (min_side, min_side))
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    page_index = image.tell()
    # Pillow keeps only the high byte of 16-bit colour, which loses most of 10 or 12 bits.
    is_16_bit_color = image.mode in ("RGB", "RGBA") and any(
        ";16" in str(tile[3]) or "65535" in str(tile[3]) for tile in getattr(image, "tile", ())
    )
    try:
        image.load()  # The slow step runs outside the lock, so threads decode in parallel.
    except OSError:
        if image.format != "JPEG" or not (repaired := _load_unterminated_jpeg(source, min_side)):
            raise
        image = repaired
    is_large = image.width * image.height > REDUCE_ABOVE_PIXELS
    if min_side and is_large and image.mode in _REDUCIBLE_MODES:
        # Each later step copies the image, and four copies would exhaust a Pi's memory.
        image = image.reduce(max(min(image.size) // min_side, 1))
    with _suppress_warnings():
        pixels = convert_from_pillow(image, str(source))
    if is_16_bit_color and pixels.max() < 2 ** (_SENSOR_BIT_DEPTHS[-2] - 8):
        content = np.frombuffer(_read_bytes(source), np.uint8)
        flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
        is_decoded, pages = cv2.imdecodemulti(content, flags, range=(page_index, page_index + 1))
        if is_decoded and pages[0].dtype == np.uint16:
            return _scale_to_8_bits(pages[0])
    return pixels


def _read_bytes(source: Path | io.BytesIO) -> bytes:
    if isinstance(source, io.BytesIO):
        return source.getvalue()
    return source.read_bytes() if source.is_file() else b""  # A pipe cannot be read twice.


def _load_unterminated_jpeg(source: Path | io.BytesIO, min_side: int | None) -> Image | None:
    """Return a JPEG that lacks only its end marker; None if image data is missing too.

    libjpeg silently fills in missing data. The file is complete if the filler changes no pixel.
    """
    content, images = _read_bytes(source).removesuffix(b"\xff"), []
    for ending in _JPEG_TEST_ENDINGS:
        image = open_image(io.BytesIO(content + ending))
        if min_side:
            image.draft(None, (min_side, min_side))
        image.load()
        images.append(image)
    return images[0] if images[0].tobytes() == images[1].tobytes() else None


def _scale_to_8_bits(pixels: NDArray[Any]) -> ImageArray:
    """Scale by the smallest sensor bit depth that fits `pixels`: files rarely declare theirs."""
    pixels = pixels.clip(0, 65535)
    is_full_range = not (pixels % 257).any()  # Editors widen 8 bits by this factor.
    used_bits = 16 if is_full_range else int(pixels.max()).bit_length()
    bit_depth = next(depth for depth in _SENSOR_BIT_DEPTHS if depth >= used_bits)
    return np.asarray(pixels >> (bit_depth - 8), np.uint8)


@contextmanager
def translate_image_errors(path: Path) -> Iterator[None]:
    """Convert Pillow's exceptions for a bad file to an `EdgeExitError` that names `path`."""
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except MemoryError:
        raise EdgeExitError(f"{path} does not fit in memory. Scale it down first.") from None
    except Image.DecompressionBombError:
        raise EdgeExitError(
            f"{path} has over {MAX_PIXELS // 10**6} million pixels. Scale it down first."
        ) from None
    except UnidentifiedImageError:
        if detect_media_type(path) == "video":
            raise EdgeExitError(f"{path} is a video. Save its frames as JPEG or PNG.") from None
        raise EdgeExitError(
            f"{path} is not an image, or is damaged. Save it again as JPEG or PNG."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, *_PAGE_ERRORS) as error:
        cause = getattr(error, "strerror", None) or str(error).strip()
        raise EdgeExitError(f"Cannot read {path}: {cause}. Check or replace the file.") from None


def convert_from_pillow(image: Image, name: str = "The image") -> ImageArray:
    """Return `image` as BGR, with its EXIF orientation applied and composited over white."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise EdgeExitError(f"{name} holds floats of unknown range. Convert it to 8 bits.")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey to white.
        image = Image.fromarray(_scale_to_8_bits(np.asarray(image)))
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    rgb = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    return np.asarray(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), np.uint8)


def compress_image(image: ImageArray) -> bytes:
    """Return `image` as a nearly lossless JPEG, for caching thousands of images in memory."""
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 95])[1].tobytes()


def decompress_image(jpeg: bytes) -> ImageArray:
    return np.asarray(cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR), np.uint8)


def is_ignored_name(name: str) -> bool:
    return name.startswith(".") or name.lower() in _IGNORED_NAMES


def is_image_file(entry: os.DirEntry[str]) -> bool:
    return entry.is_file() and is_image_path(Path(entry))


def list_visible_entries(directory: Path) -> list[os.DirEntry[str]]:
    """Return the entries of `directory` that are not hidden or ignored, in natural sort order."""
    with os.scandir(directory) as entries:
        visible = [entry for entry in entries if not is_ignored_name(entry.name)]
    return sorted(visible, key=lambda entry: (get_natural_sort_key(entry.name), entry.name))


def find_images(directory: Path) -> list[Path]:
    """Return every image file under `directory`, in natural sort order."""
    return list(filter(is_image_path, find_files(directory)))


def find_files(directory: Path) -> Iterator[Path]:
    """Yield every visible file under `directory`, in natural sort order."""
    return _walk_directory(directory, frozenset())


def _walk_directory(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    resolved = directory.resolve()
    if resolved in ancestors:  # A symlink cycle.
        return
    for entry in list_visible_entries(directory):
        path = directory / entry.name
        if entry.is_dir():
            yield from _walk_directory(path, ancestors | {resolved})
        else:
            yield path


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppress Pillow's warnings of large images, which `MAX_PIXELS` limits, and bad metadata."""
    # Warning filters are global, so concurrent threads would restore each other's.
    with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
        yield


def open_image(source: Path | io.BytesIO) -> Image:
    """Read the header of the image in `source`, regardless of its suffix."""
    from PIL import Image, UnidentifiedImageError

    with _suppress_warnings():
        try:
            return Image.open(source, formats=_FORMATS)
        except UnidentifiedImageError:
            if not isinstance(source, Path):
                raise
            # Phones also save HEIC under the name .jpg. Its decoder is optional and slow to import.
            if not find_spec("pillow_heif"):
                if source.suffix.lower() in HEIF_SUFFIXES:
                    raise EdgeExitError(
                        f"{source} is a HEIC photo. Run 'pip install pillow-heif', or save it as "
                        "JPEG."
                    ) from None
                raise
        import_module("pillow_heif").register_heif_opener()
        return Image.open(source, formats=["HEIF"])
