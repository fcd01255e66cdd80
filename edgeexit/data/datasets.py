"""Labelled images: in memory, in a directory per class, or in a zip of such directories."""

import hashlib
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgeexit.bundle.manifest import MAX_CLASSES
from edgeexit.data.images import (
    ImageArray,
    find_files,
    find_images,
    is_image_file,
    list_visible_entries,
    read_image,
)
from edgeexit.data.media import detect_media_type, is_image_path
from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.files import create_scratch_directory
from edgeexit.names import get_name_key, is_valid_name, normalize_name
from edgeexit.progress import logger, track_progress

UNCHECKED_ZIP_BYTES = 2**28
"""A zip that extracts to at most this size may have any compression ratio."""
_MAX_COMPRESSION_RATIO = 100
"""Images barely compress, so a zip with a higher ratio contains something else."""
_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_MAX_DIRECTORY_DEPTH = 8


class ImageSequence(Protocol):
    """BGR or greyscale images by index: a list, an array, or `LazyImages`."""

    def __getitem__(self, index: int, /) -> ImageArray: ...


@dataclass(frozen=True)
class LazyImages:
    """An `ImageSequence` that calls `load_image` on each access."""

    load_image: Callable[[int], ImageArray]

    def __getitem__(self, index: int) -> ImageArray:
        return self.load_image(index)


@dataclass(frozen=True)
class Examples:
    """Images with their classes. Iteration yields (image, target) pairs."""

    images: ImageSequence
    targets: NDArray[Any]
    """The class index of each image."""

    def __len__(self) -> int:
        return len(self.targets)

    def __iter__(self) -> Iterator[tuple[ImageArray, int]]:
        return ((self.images[index], int(target)) for index, target in enumerate(self.targets))

    def take(self, indices: NDArray[Any]) -> "Examples":
        """Return the examples at `indices`, without loading or copying their images."""
        return Examples(
            LazyImages(lambda index: self.images[indices[index]]), self.targets[indices]
        )

    def sample_balanced(self, max_count: int) -> "Examples":
        """Return up to `max_count` examples, as `sample_balanced_indices` selects them."""
        return self.take(sample_balanced_indices(self.targets, max_count))


@dataclass(frozen=True)
class TrainingSet:
    labels: tuple[str, ...]
    training: Examples
    validation: Examples
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    credit: str = ""
    source_keys: tuple[str, ...] = ()
    """Each image's camera and day, in the order of `merge_splits`. Empty if they are unknown."""
    training_originals: ImageSequence | None = None
    """The images of `training` as a device reads them, if those are downscaled copies."""

    def merge_splits(self) -> Examples:
        """Return the training images, followed by the validation images."""
        first, count = self.training_originals or self.training.images, len(self.training)
        images = LazyImages(lambda i: first[i] if i < count else self.validation.images[i - count])
        return Examples(images, np.concatenate([self.training.targets, self.validation.targets]))

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 digest of `labels` and of the training images and targets."""
        digest = hashlib.sha256(repr((self.labels, self.training.targets.tolist())).encode())
        for image, _ in self.training:
            digest.update(image.tobytes())
        return digest.hexdigest()


def sample_balanced_indices(targets: NDArray[Any], max_count: int) -> NDArray[np.intp]:
    """Return up to `max_count` sorted indices into `targets`, subsampling large classes first."""
    shuffled = np.random.default_rng(0).permutation(len(targets))
    by_class = shuffled[np.argsort(targets[shuffled], kind="stable")]
    sorted_targets = targets[by_class]
    rank = np.empty(len(targets), np.intp)
    rank[by_class] = np.arange(len(targets)) - np.searchsorted(sorted_targets, sorted_targets)
    return np.sort(shuffled[np.argsort(rank[shuffled], kind="stable")[:max_count]])


def sample_balanced_files(
    files: Sequence[tuple[Path, int]], max_count: int
) -> list[tuple[Path, int]]:
    """Return up to `max_count` (path, target) pairs, as `sample_balanced_indices` selects them."""
    targets = np.array([target for _, target in files])
    return [files[index] for index in sample_balanced_indices(targets, max_count)]


@dataclass
class LabelledFiles:
    """The files of each class, and the classes of each group, by name."""

    files: dict[str, list[Path]] = field(default_factory=dict)
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def list_with_targets(self, labels: Sequence[str]) -> list[tuple[Path, int]]:
        """Return each file with the index of its class in `labels`."""
        find_class, pairs = create_class_lookup(labels), []
        for name, paths in self.files.items():
            if (target := find_class(name)) is None:
                raise EdgeExitError(
                    f"The directory {paths[0].parent} names no class of the model. "
                    f"Rename or remove it. {suggest_names(name, labels)}"
                )
            pairs += [(path, target) for path in paths]
        return pairs


def create_class_lookup(labels: Sequence[str]) -> Callable[[str], int | None]:
    """Return a function that maps a directory name to its index in `labels`, or to None.

    It accepts the spellings of public datasets, such as "English_springer" and
    "217_English_springer" for the label at index 217.
    """
    indices = {get_name_key(label): index for index, label in enumerate(labels)}

    def find_class(name: str) -> int | None:
        key = get_name_key(name.replace("_", " "))
        prefix, _, suffix = key.partition(" ")
        index = indices.get(get_name_key(name), indices.get(key))
        if index is None and suffix and prefix.isdecimal() and int(prefix) < len(labels):
            label = re.sub(r"\W", "", get_name_key(labels[int(prefix)]))
            return int(prefix) if label.startswith(re.sub(r"\W", "", suffix)) else None
        return index

    return find_class


def find_splits(root: Path) -> dict[str, Path]:
    """Return the "train", "val" and "test" directories of `root`; empty if it is not split."""
    if not root.is_dir():
        raise EdgeExitError(
            f"{root} is not a directory. Give one that holds a directory per class."
        )
    # A directory named "train" that directly contains images (of trains) is a class.
    return {
        _SPLIT_ALIASES[get_name_key(directory.name)]: directory
        for directory in _list_subdirectories(root)
        if get_name_key(directory.name) in _SPLIT_ALIASES
        and (not _count_direct_images(directory) or _has_stray_images(directory))
        and find_images(directory)
    }


def scan_held_out_split(root: Path, split_names: Sequence[str]) -> LabelledFiles:
    """Scan the first of `split_names` that `root` has, or `root` itself if it is not split."""
    splits = find_splits(root)
    directory = next((splits[name] for name in split_names if name in splits), None)
    if splits and directory is None:
        raise EdgeExitError(
            f"{root} has no {' or '.join(split_names)} directory. "
            "Name the directory of classes to use, with images that the model was not trained on."
        )
    return scan_classes(directory or root)


def scan_training_split(root: Path) -> tuple[Path, LabelledFiles]:
    """Return the training directory, which is `root` or its "train" split, and its classes."""
    splits = find_splits(root)
    if splits and "train" not in splits:
        raise EdgeExitError(
            f"{root} has no train directory. Add one, or name the directory of classes."
        )
    directory = splits.get("train", root)
    classes = scan_classes(directory)
    if len(classes.files) < 2:
        raise EdgeExitError(
            f"{directory} holds 1 class ({next(iter(classes.files))}), and a model takes at "
            "least 2. Give the directory that has a directory per class."
        )
    return directory, classes


def scan_classes(root: Path) -> LabelledFiles:
    """Scan `root`: a directory that contains images is a class, and its parents are groups."""
    classes = LabelledFiles()
    directories_by_key: dict[str, Path] = {}
    directories = list(islice(_find_class_directories(root, _MAX_DIRECTORY_DEPTH), MAX_CLASSES + 1))
    if len(directories) > MAX_CLASSES:
        raise EdgeExitError(
            f"{root} holds over {MAX_CLASSES} classes. Merge some, or give the directory that "
            "has a directory per class."
        )
    for directory in directories:
        *groups, label = names = [normalize_name(n) for n in directory.relative_to(root).parts]
        if not all(map(is_valid_name, names)):
            raise EdgeExitError(f"{str(directory)!r} has a blank or invisible name. Rename it.")
        if (other := directories_by_key.setdefault(get_name_key(label), directory)) != directory:
            raise EdgeExitError(
                f"{other} and {directory} both name the class '{label}'. Rename one or, if they "
                "are not classes, move their images up into the class directory."
            )
        # Videos are included, so that the reader reports them as skipped.
        classes.files[label] = [
            path for path in find_files(directory) if is_image_path(path) or detect_media_type(path)
        ]
        for group in dict.fromkeys(groups):
            classes.groups[group] = (*classes.groups.get(group, ()), label)
    if not classes.files:
        raise EdgeExitError(
            f"{root} has no directories of images. Put each class's images in a directory named "
            f"after it, such as {root / 'robin' / '1.jpg'}."
        )
    return classes


def read_labelled_images(
    files: Sequence[tuple[Path, int]], min_side: int
) -> Iterator[tuple[ImageArray, int]]:
    """Yield (image, target) for each of `files`. An unreadable file is logged and skipped."""
    for path, target in track_progress(files, "Reading images", len(files)):
        try:
            yield read_image(path, min_side), target
        except EdgeExitError as error:
            logger.info(f"Skipped: {error}")


def _find_class_directories(parent: Path, remaining_depth: int) -> Iterator[Path]:
    for directory in _list_subdirectories(parent):
        entries = list_visible_entries(directory)
        image_names = [entry.name for entry in entries if is_image_file(entry)]
        if len(image_names) < len(entries) and _has_stray_images(directory):
            raise EdgeExitError(
                f"{directory} could be a group of classes or a class with subdirectories, as it "
                f"holds both directories and {image_names[0]}. For a group, remove that image; "
                "for a class, move the subdirectories' images up beside it."
            )
        if image_names:
            yield directory
        elif remaining_depth:
            yield from _find_class_directories(directory, remaining_depth - 1)
        else:
            raise EdgeExitError(
                f"{directory} is nested over {_MAX_DIRECTORY_DEPTH} deep. Move its classes up."
            )


def _list_subdirectories(directory: Path) -> list[Path]:
    return [Path(entry) for entry in list_visible_entries(directory) if entry.is_dir()]


def _count_direct_images(directory: Path) -> int:
    return sum(map(is_image_file, list_visible_entries(directory)))


def _has_stray_images(directory: Path) -> bool:
    """Return whether `directory` has 1 or 2 images, such as a cover, and 2+ image directories."""
    return (
        0 < _count_direct_images(directory) <= 2
        and sum(bool(find_images(child)) for child in _list_subdirectories(directory)) > 1
    )


@contextmanager
def open_as_directory(path: Path, scratch_root: Path) -> Iterator[Path]:
    """Yield `path` or, if it is a zip file, a temporary extraction of it under `scratch_root`."""
    if not path.is_file():
        yield path
        return
    with create_scratch_directory(scratch_root) as scratch_directory:
        directory = scratch_directory / path.name
        directory.mkdir()
        _extract_zip(path, directory)
        # Zipping a directory, rather than its contents, adds a level.
        while len(entries := list_visible_entries(directory)) == 1:
            if not (entries[0].is_dir() and _list_subdirectories(Path(entries[0]))):
                break
            directory = Path(entries[0])
        yield directory


def _extract_zip(path: Path, directory: Path) -> None:
    try:
        # macOS and Linux write UTF-8 names without setting the UTF-8 flag.
        with zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:
            size = sum(member.file_size for member in archive.infolist())
            if size > max(UNCHECKED_ZIP_BYTES, _MAX_COMPRESSION_RATIO * path.stat().st_size):
                raise EdgeExitError(
                    f"{path} would grow to {size / 1e9:.1f} GB, over {_MAX_COMPRESSION_RATIO} "
                    "times its size. If that is expected, unzip it and give the directory."
                )
            if size > shutil.disk_usage(directory).free:
                raise EdgeExitError(
                    f"{path} needs {size / 1e9:.1f} GB beside the output. Free some space."
                )
            archive.extractall(directory)
    except UnicodeDecodeError as error:
        raise EdgeExitError(
            f"{path} has the name {error.object.decode(errors='replace')!r} in an encoding that it "
            "does not state. Unzip it on the computer that made it, and give the directory."
        ) from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise EdgeExitError(
            f"Cannot unpack {path} ({error}). Give a directory of classes, or an intact zip of one."
        ) from None
