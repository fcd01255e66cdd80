"""The images collected for training: a directory per label, and one for unlabelled images."""

import os
import re
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote

import cv2
from cv2.typing import MatLike
from msgspec import Struct, field

from edgeexit.data.images import find_images, is_ignored_name, is_image_file, list_visible_entries
from edgeexit.errors import EdgeExitError
from edgeexit.files import atomic_write
from edgeexit.names import get_name_key, normalize_name, to_printable
from edgeexit.storage.permissions import DIRECTORY_MODE
from edgeexit.storage.snapshots import format_filename_timestamp

MIN_FREE_BYTES = 200e6
MAX_LABEL_LENGTH = 60
# Windows, where the zip may be extracted, forbids these in a directory name.
_FORBIDDEN = re.compile(r'[/\\:*?"<>|]|^\.|\.$')
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
# Persian, Indic scripts and emoji are spelt with these, though they print nothing.
_JOINERS = re.compile("(?<=.)[\u200c\u200d]")
_JPEG_QUALITY = 92
_ID = r"\d{8}-\d{6}-\d{3}-[0-9a-f]{4}"
# The name of an uncertain image also holds the confidence and the predicted class.
_NAME = re.compile(rf"({_ID})(?:_(\d{{3}})_([\w%.~-]*))?\.jpg")
_MAX_CLASS_NAME_LENGTH = 200
# Global, because the loop and the web server each have an `ImageStore` of the same directories.
_lock = threading.Lock()


def check_free_space(directory: Path, size_bytes: int) -> None:
    """Raise if writing `size_bytes` leaves under `MIN_FREE_BYTES` for the log and the system."""
    if shutil.disk_usage(directory).free - size_bytes < MIN_FREE_BYTES:
        raise EdgeExitError(
            f"Under {MIN_FREE_BYTES / 1e6:.0f} MB would be left free in {directory}. "
            "Download the images and delete some, or free space elsewhere on the disk."
        )


def make_owned_directory(directory: Path) -> None:
    """Create `directory` with its parent's owner, so that it stays writable after `sudo`."""
    if not directory.is_dir():
        make_owned_directory(directory.parent)
        directory.mkdir(DIRECTORY_MODE, exist_ok=True)
        with suppress(OSError):
            owner = directory.parent.stat()
            os.chown(directory, owner.st_uid, owner.st_gid, follow_symlinks=False)


def validate_label(text: str) -> str:
    """Return `text` as a label that is a valid directory name on every system, or raise."""
    label = normalize_name(text)
    if not label or len(label) > MAX_LABEL_LENGTH:
        raise EdgeExitError(f"A label takes 1 to {MAX_LABEL_LENGTH} characters. Choose another.")
    if _FORBIDDEN.search(label):
        raise EdgeExitError(
            f'{label!r} cannot name a directory. Choose a label without / \\ : * ? " < > |, '
            "or a dot at either end."
        )
    if _RESERVED.match(label) or is_ignored_name(label):
        raise EdgeExitError(
            f"Some systems keep the directory name {label!r}. Choose another label."
        )
    if not _JOINERS.sub("", label).isprintable():
        raise EdgeExitError(f"{label!r} holds an invisible character. Type the label again.")
    return label


class ImageNotFoundError(EdgeExitError):
    pass


class ImageEntry(Struct):
    id: str
    """The capture time in UTC, and a few random digits. Relabelling does not change it."""
    label: str | None
    predicted_label: str | None = field(default=None, name="guess")
    confidence: float | None = None
    """With `predicted_label`, the model's prediction for an uncertain image."""


class ImageStore:
    """Thread-safe. Only `delete_image` removes a labelled image."""

    def __init__(self, state_dir: Path) -> None:
        self.labelled_directory = state_dir / "teaching" / "labelled"
        self.unlabelled_directory = state_dir / "teaching" / "unlabelled"

    def add_image(self, image: MatLike, timestamp: float, label: str | None) -> None:
        with _lock:  # Another thread may be removing the directory after emptying it.
            self._write_image(image, self._get_directory(label) / f"{_create_id(timestamp)}.jpg")

    def add_uncertain_image(
        self,
        image: MatLike,
        timestamp: float,
        predicted_class: str,
        confidence: float,
        max_count: int,
    ) -> None:
        """Store `image` if it is among the `max_count` least confident, and evict the excess."""
        percent, quoted = round(confidence * 100), quote(predicted_class, safe="")
        predicted_class = quoted if len(quoted) <= _MAX_CLASS_NAME_LENGTH else ""
        path = (
            self.unlabelled_directory
            / f"{_create_id(timestamp)}_{percent:03}_{predicted_class}.jpg"
        )
        with _lock:
            stored = [
                (int(match[2]), match[0])
                for match in _match_image_names(self.unlabelled_directory)
                if match[2]
            ]
            # On a tie the older image is evicted, so that the set follows changes of the scene.
            stored.sort(key=lambda item: (-item[0], item[1]))
            if len(stored) >= max_count and percent > stored[-max_count][0]:
                return
            self._write_image(image, path)
            for _, name in stored[: max(0, len(stored) + 1 - max_count)]:
                (self.unlabelled_directory / name).unlink(missing_ok=True)

    def count_images(self) -> dict[str, int]:
        """Return the image count of each label, including files that the user copied in."""
        counts = {
            normalize_name(directory.name): len(_find_nested_images(directory))
            for directory in self._list_label_directories()
        }
        return {label: count for label, count in counts.items() if count}

    def list_entries(self, label: str | None) -> list[ImageEntry]:
        """Return the images of `label`, newest first; or with None, the unlabelled images.

        Those are oldest first, so that a new image does not move the others on the page.
        """
        directory = self._get_directory(label)
        label = label and normalize_name(directory.name)
        names = sorted(
            _match_image_names(directory), key=lambda name: name[1], reverse=label is not None
        )
        return [
            ImageEntry(
                image_id,
                label,
                unquote(class_name or "") or None,
                int(percent) / 100 if percent else None,
            )
            for image_id, percent, class_name in (name.groups() for name in names)
        ]

    def find_image(self, image_id: str) -> Path:
        if re.fullmatch(_ID, image_id):
            for directory in (self.unlabelled_directory, *self._list_label_directories()):
                if (path := directory / f"{image_id}.jpg").is_file():
                    return path
            for path in self.unlabelled_directory.glob(f"{image_id}_*.jpg"):
                return path
        raise ImageNotFoundError(
            "The image no longer exists. A less confident one may have replaced it."
        )

    def relabel_image(self, image_id: str, label: str | None) -> None:
        with _lock:
            path, directory = self.find_image(image_id), self._get_directory(label)
            make_owned_directory(directory)
            path.rename(directory / f"{image_id}.jpg")
            self._remove_if_empty(path.parent)

    def delete_image(self, image_id: str) -> None:
        with _lock:
            path = self.find_image(image_id)
            path.unlink()
            self._remove_if_empty(path.parent)

    def list_labelled_files(self) -> Iterator[tuple[str, Path]]:
        """Yield (archive name, path) for every labelled image, including copied-in files."""
        for directory in self._list_label_directories():
            for path in _find_nested_images(directory):
                parts = map(to_printable, path.relative_to(directory).parts)
                yield "/".join([normalize_name(directory.name), *parts]), path

    def _list_label_directories(self) -> list[Path]:
        entries = (
            list_visible_entries(self.labelled_directory)
            if self.labelled_directory.is_dir()
            else []
        )
        return [Path(entry.path) for entry in entries if entry.is_dir()]

    def _get_directory(self, label: str | None) -> Path:
        """`train` treats "Robin" and "robin" as one class, so they share a directory."""
        if label is None:
            return self.unlabelled_directory
        matches = (
            directory
            for directory in self._list_label_directories()
            if get_name_key(directory.name) == get_name_key(label)
        )
        return next(matches, None) or self.labelled_directory / validate_label(label)

    def _remove_if_empty(self, directory: Path) -> None:
        if directory != self.unlabelled_directory:
            with suppress(OSError):
                directory.rmdir()

    def _write_image(self, image: MatLike, path: Path) -> None:
        jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1]
        try:
            make_owned_directory(path.parent)
            check_free_space(path.parent, jpeg.size)
            with atomic_write(path) as file:
                file.write(jpeg.tobytes())
        except OSError as error:
            raise EdgeExitError(
                f"Cannot save images in {path.parent}: {error.strerror}. "
                "Check the free space and the permissions."
            ) from None


def _create_id(timestamp: float) -> str:
    return f"{format_filename_timestamp(timestamp)}-{secrets.token_hex(2)}"


def _list_image_names(directory: Path) -> list[str]:
    try:
        with os.scandir(directory) as files:
            return [
                file.name
                for file in files
                if is_image_file(file) and not is_ignored_name(file.name)
            ]
    except FileNotFoundError:  # Its last image may have been deleted just now.
        return []


def _find_nested_images(directory: Path) -> list[Path]:
    """Return the images that `train` would find, those in subdirectories included."""
    try:
        return find_images(directory)
    except (FileNotFoundError, EdgeExitError):  # Its last image may have been deleted just now.
        return []


def _match_image_names(directory: Path) -> list[re.Match[str]]:
    return [match for name in _list_image_names(directory) if (match := _NAME.fullmatch(name))]
