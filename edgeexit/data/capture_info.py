"""When and with which camera an image was taken, from its EXIF data or its file name."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image

_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)([-_.:]?)(0[1-9]|1[0-2])\2(0[1-9]|[12]\d|3[01])")
_MIN_DATED_FRACTION = 0.8


def read_source_keys(paths: Sequence[Path]) -> tuple[str, ...]:
    """Return keys that sort the images by camera and then day, or () if few have a date."""
    keys = tuple(map(_read_source_key, paths))
    return keys if sum(map(bool, keys)) >= _MIN_DATED_FRACTION * len(keys) else ()


def _read_source_key(path: Path) -> str:
    camera = taken_at = ""
    with suppress(OSError, ValueError, SyntaxError), Image.open(path) as image:
        exif = image.getexif()
        details = exif.get_ifd(ExifTags.IFD.Exif)
        camera = f"{exif.get(ExifTags.Base.Model)} {details.get(ExifTags.Base.BodySerialNumber)}"
        taken_at = str(details.get(ExifTags.Base.DateTimeOriginal))
    date = _DATE.search(taken_at) or _DATE.search(path.stem)
    return f"{camera} {date[1]}{date[3]}{date[4]}" if date else ""
