"""Reading unlabelled images from the files, directories and videos that a command is given."""

import difflib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import cv2

from edgeexit.data.datasets import create_class_lookup
from edgeexit.data.frames import FrameReader, create_frame_reader
from edgeexit.data.images import ImageArray, find_files, find_images, read_image
from edgeexit.data.media import MediaType, detect_media_type
from edgeexit.errors import EdgeExitError
from edgeexit.names import escape_controls, get_name_key
from edgeexit.progress import logger, track_progress

InputRecord = tuple[Path, int | None, ImageArray | EdgeExitError]
"""A file, a zero-based frame index (None for a still image), and the image or its read error."""

_MAX_DECODER_THREADS = 4
_MAX_LISTED_PATHS = 5
_THUMBNAIL_SIZE, _MAX_DUPLICATE_DIFFERENCE = (32, 24), 12
"""Frames are duplicates if no value of their thumbnails differs by more than this, out of 255."""
_MIN_TYPO_SIMILARITY = 0.75
_MAX_TYPO_LABELS = 50
"""Among more labels than this, any directory name is similar to one."""


def find_media(
    path: Path, on_skip: Callable[[Path], object]
) -> Iterator[tuple[Path, MediaType | None]]:
    """Yield (file, media type) for each image and video under `path`, or for the file `path`.

    `on_skip` is called with each other file of a directory.
    """
    if not path.is_dir():
        yield path, detect_media_type(path)
        return
    for file in find_files(path):
        if media_type := detect_media_type(file):
            yield file, media_type
        else:
            on_skip(file)


def describe_skipped_files(paths: Sequence[Path]) -> str:
    """Return a message with the count and the first few of `paths`, which `find_media` skipped."""
    listed = ", ".join(escape_controls(str(path)) for path in paths[:_MAX_LISTED_PATHS])
    more = f" and {len(paths) - _MAX_LISTED_PATHS} more" if paths[_MAX_LISTED_PATHS:] else ""
    noun = "file" if len(paths) == 1 else "files"
    return f"Skipped {len(paths)} {noun} in no supported image or video format: {listed}{more}."


def read_inputs(
    paths: Iterable[Path],
    min_side: int,
    prefetch: bool = True,
    on_skip: Callable[[Path], object] = lambda _: None,
) -> Iterator[InputRecord]:
    """Yield a record for every image and frame under `paths`, in order.

    With `prefetch`, a thread pool decodes the next few JPEGs. `min_side` is as for `read_image`,
    and `on_skip` as for `find_media`.
    """
    thread_count = min(os.cpu_count() or 1, _MAX_DECODER_THREADS)
    pending: deque[Callable[[], Iterable[InputRecord]]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for path in paths:
            for records, is_still_jpeg in _create_record_iterators(path, min_side, on_skip):
                # Only JPEG decodes at a reduced size. Other formats could exhaust a Pi's memory.
                if prefetch and is_still_jpeg:
                    pending.append(pool.submit(tuple, records).result)
                else:
                    pending.append(partial(iter, records))
                if len(pending) > 2 * thread_count:
                    yield from pending.popleft()()
        for get_records in pending:
            yield from get_records()


def _create_record_iterators(
    path: Path, min_side: int, on_skip: Callable[[Path], object]
) -> Iterator[tuple[Iterable[InputRecord], bool]]:
    """Yield each file's lazily decoded records, and whether the file is a still JPEG."""
    file = None
    for file, media_type in find_media(path, on_skip):
        try:
            reader = create_frame_reader(file, media_type, min_side)
        except EdgeExitError as error:
            yield [(file, None, error)], False
        else:
            yield _read_records(file, reader, min_side), media_type == "jpeg" and reader is None
    if file is None:
        message = f"{path} holds no images or videos. Check the path."
        yield [(path, None, EdgeExitError(message))], False


def _read_records(file: Path, reader: FrameReader | None, min_side: int) -> Iterator[InputRecord]:
    try:
        if reader:
            for frame_index, frame in enumerate(reader.read_frames()):
                yield file, frame_index, frame
        else:
            yield file, None, read_image(file, min_side)
    except EdgeExitError as error:
        yield file, None, error


def has_class_directories(paths: Sequence[Path], labels: Sequence[str]) -> bool:
    """Return whether `paths` is one directory with a subdirectory named after one of `labels`.

    A misspelt label also counts, so that it is reported instead of being read as unlabelled.
    """
    if len(paths) != 1 or not paths[0].is_dir():
        return False
    root, find_class = paths[0], create_class_lookup(labels)
    names = sorted({n for file in find_images(root) for n in file.relative_to(root).parts[:-1]})
    if any(find_class(name) is not None for name in names):
        return True
    keys = [get_name_key(label) for label in labels]
    return len(keys) <= _MAX_TYPO_LABELS and any(
        difflib.get_close_matches(get_name_key(name), keys, 1, _MIN_TYPO_SIMILARITY)
        for name in names
    )


@contextmanager
def suggest_unlabelled_option() -> Iterator[None]:
    """Append the remedy `--unlabelled` to an `EdgeExitError` about class directories."""
    try:
        yield
    except EdgeExitError as error:
        raise EdgeExitError(
            f"{error} If the directories are not classes, add --unlabelled."
        ) from None


def read_unlabelled_images(
    paths: Sequence[Path], max_count: int, min_side: int
) -> Iterator[ImageArray]:
    """Yield up to `max_count` images and frames, sampled evenly from all under `paths`.

    Consecutive duplicate frames are dropped, because they are not independent samples.
    """
    readers: dict[Path, FrameReader | None] = {}
    frame_counts, skipped_paths = {}, list[Path]()
    for path in paths:
        if not path.exists():
            raise EdgeExitError(f"There is no {path}. Give images, videos or directories of them.")
        for file, media_type in find_media(path, skipped_paths.append):
            try:
                reader = readers[file] = create_frame_reader(file, media_type, min_side)
                frame_counts[file] = reader.count_frames() if reader else 1
            except EdgeExitError as error:
                logger.info(f"Skipped: {error}")
    if skipped_paths:
        logger.info(describe_skipped_files(skipped_paths))
    total_count = sum(frame_counts.values())
    sample_count = min(max_count, total_count)
    selected = {index * total_count // sample_count for index in range(sample_count)}

    def read_selected_images() -> Iterator[ImageArray]:
        offset = 0
        for file, frame_count in frame_counts.items():
            try:
                if reader := readers[file]:
                    yield from _drop_duplicate_frames(
                        frame
                        for index, frame in enumerate(reader.read_frames())
                        if index < frame_count and offset + index in selected
                    )
                elif offset in selected:
                    yield read_image(file, min_side)
            except EdgeExitError as error:
                logger.info(f"Skipped: {error}")
            offset += frame_count

    has_images = False
    for image in track_progress(read_selected_images(), "Reading images", len(selected)):
        has_images = True
        yield image
    if not has_images:
        raise EdgeExitError(f"{paths[0]} holds no readable images or videos. Check the path.")


def _drop_duplicate_frames(frames: Iterator[ImageArray]) -> Iterator[ImageArray]:
    previous = None
    for frame in frames:
        current = cv2.resize(frame, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
        if (
            previous is None
            or cv2.norm(current, previous, cv2.NORM_INF) > _MAX_DUPLICATE_DIFFERENCE
        ):
            previous = current
            yield frame
