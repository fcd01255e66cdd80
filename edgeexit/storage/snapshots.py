"""Event images, in a directory per label, under a size cap that retains each label's best."""

import hashlib
import heapq
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import cv2
import msgspec
from cv2.typing import MatLike

from edgeexit.files import TEMPORARY_PREFIX, atomic_write, remove_stale_temporaries
from edgeexit.storage.permissions import DIRECTORY_MODE, deny_other_users
from edgeexit.storage.schema import DropReason

SNAPSHOT_DIRECTORY_NAME = "snapshots"
_JPEG_QUALITY = 85
# The name holds the time and the confidence, so the cap needs no index of the files.
_NAME = re.compile(r"(\d{8})-(\d{6})-(\d{3})_[\w-]*_(\d{3})\.jpg")
_SCORES_FILE = "scores.json"
_PROTECTED_PER_LABEL = 5
# Fractions of the cap.
_BEST_FRACTION, _RUNNER_UP_FRACTION = 0.5, 0.2
_START_TRIM_FRACTION, _END_TRIM_FRACTION = 0.98, 0.96
_MAX_DELETIONS_PER_SCAN = 5000
# A save visits enough files to finish a scan before the last 2% of the cap are used.
_MIN_COST_PER_SAVE = 64
_VISIT_COST, _DELETION_COST = 1, 16
_BATCH_BUDGET_S, _OVER_CAP_BUDGET_S = 0.01, 0.03
_MAX_FUTURE_S = 30 * 86_400


class _File(NamedTuple):
    rank: int
    """A heap of these drops the lowest first."""
    name: str
    size_bytes: int


def make_safe_filename(text: str) -> str:
    """Return a short file name for a user's text; different texts get different names."""
    safe_text = re.sub(r"[^\w-]+", "-", text)[:40]
    return (
        text
        if safe_text == text
        else f"{safe_text}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
    )


def format_filename_timestamp(timestamp: float) -> str:
    """Return `timestamp` in UTC, to the millisecond, as a sortable part of a file name."""
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y%m%d-%H%M%S-%f")[:-3]


class SnapshotStore:
    """The images in `directory`. Names are relative to it; other files there are ignored.

    Only the cap deletes a snapshot. It scans the directory in short batches, in `save` and `poll`,
    and its memory does not grow with the number of files.
    """

    def __init__(
        self, directory: Path, count_dropped: Callable[[DropReason], None] = lambda _: None
    ) -> None:
        self.directory = directory
        self.error: str | None = None
        self._count_dropped = count_dropped
        self._max_bytes = math.inf
        self._used_bytes = math.inf  # until the first scan
        self._trim: Iterator[int] | None = None
        self._saved_during_trim: dict[str, int] = {}
        self._newest_name = ""
        self._scores = _load_scores(directory / _SCORES_FILE)

    @property
    def is_trimming(self) -> bool:
        return self._trim is not None

    @staticmethod
    def make_name(label: str, region: str, timestamp: float, confidence: float) -> str:
        time_text = format_filename_timestamp(timestamp)
        file_name = f"{time_text}_{make_safe_filename(region)}_{round(confidence * 100):03}.jpg"
        return f"{make_safe_filename(label)}/{file_name}"

    @staticmethod
    def read(state_dir: Path, name: str | None) -> bytes | None:
        """Return a snapshot's JPEG, or None if it was deleted or `name` is invalid."""
        if name and re.fullmatch(rf"[\w-]+/{_NAME.pattern}", name):
            with suppress(OSError):
                return (state_dir / SNAPSHOT_DIRECTORY_NAME / name).read_bytes()
        return None

    def save(self, name: str, image: MatLike, max_mb: float, confidence: float = 0.0) -> bool:
        """Write a BGR image, and return whether that succeeded; if not, see `error`.

        To replace a snapshot with a better frame, pass its `name` and the frame's `confidence`.
        """
        jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()
        path, previous_bytes = self.directory / name, 0
        with suppress(OSError):
            previous_bytes = path.stat().st_size
        try:
            for directory in (self.directory, path.parent):
                directory.mkdir(DIRECTORY_MODE, parents=True, exist_ok=True)
            self._write_file(path, jpeg)
        except OSError as error:
            self._set_error(error)
            if not previous_bytes:
                self._count_dropped("snapshots_unwritten")
            return False
        self.error, self._max_bytes = None, max_mb * 1e6
        self._used_bytes += len(jpeg) - previous_bytes
        self._raise_score(name, round(confidence * 100))
        if not previous_bytes:
            self._newest_name = name
        if not self._trim and self._used_bytes > self._max_bytes * _START_TRIM_FRACTION:
            self._trim = self._trim_to_cap()
        if self._trim:
            self._saved_during_trim[name] = len(jpeg)
        self._trim_batch(_MIN_COST_PER_SAVE)
        return True

    def poll(self) -> None:
        """Do a batch of any trim in progress. Call it a few times a second."""
        self._trim_batch(min_cost=0)

    def _trim_batch(self, min_cost: int) -> None:
        """Advance the trim until the time budget is spent and the steps add up to `min_cost`."""
        if self._trim is None:
            return
        is_over_cap = self._used_bytes > self._max_bytes
        deadline = time.monotonic() + (_OVER_CAP_BUDGET_S if is_over_cap else _BATCH_BUDGET_S)
        try:
            for cost in accumulate(self._trim):
                if cost >= min_cost and time.monotonic() > deadline:
                    return
        except OSError as error:
            self._set_error(error)
        self._trim, self._saved_during_trim = None, {}

    def _write_file(self, path: Path, content: bytes) -> None:
        # A label's directory is too large to search for stale temporary files.
        with atomic_write(path, temporary_directory=self.directory) as file:
            deny_other_users(Path(file.name))
            file.write(content)

    def _set_error(self, error: OSError) -> None:
        self.error = (
            f"Cannot save snapshots in {self.directory}: {error.strerror}. "
            "Check the free space and the permissions."
        )

    def _raise_score(self, name: str, percent: int) -> None:
        """Record a confidence above the one in `name`, if it is among its label's highest."""
        label, _, file_name = name.partition("/")
        if percent > int(Path(name).stem[-3:]):
            previous = self._scores.get(label, {})
            ranked = sorted((previous | {file_name: percent}).items(), key=lambda item: -item[1])
            self._scores[label] = dict(ranked[:_PROTECTED_PER_LABEL])
            if self._scores[label] != previous:
                with suppress(OSError):  # Without it, the confidence in the name ranks the file.
                    self._write_file(
                        self.directory / _SCORES_FILE, msgspec.json.encode(self._scores)
                    )

    def _trim_to_cap(self) -> Iterator[int]:
        """Delete the oldest files that are not protected. Yield the cost of each step."""
        while True:
            oldest, best = list[_File](), list[list[_File]]()
            yield from self._scan_directory(oldest, best)
            if self._used_bytes <= self._max_bytes * _START_TRIM_FRACTION:
                return
            protected = _select_protected(best, self._max_bytes)
            has_deleted = False
            for _, name, size_bytes in sorted(oldest, reverse=True):
                if self._used_bytes <= self._max_bytes * _END_TRIM_FRACTION:
                    return
                if name not in protected and name not in self._saved_during_trim:
                    with suppress(FileNotFoundError):
                        (self.directory / name).unlink()
                        self._count_dropped("snapshots_at_cap")
                    self._used_bytes, has_deleted = self._used_bytes - size_bytes, True
                    yield _DELETION_COST
            if not has_deleted or self._used_bytes <= self._max_bytes * _END_TRIM_FRACTION:
                return

    def _scan_directory(self, oldest: list[_File], best: list[list[_File]]) -> Iterator[int]:
        """Measure the directory. Fill the heap `oldest`, and `best` with a ranking per label."""
        label_directories = [path for path in self.directory.iterdir() if _is_label_directory(path)]
        max_oldest = _MAX_DELETIONS_PER_SCAN + _PROTECTED_PER_LABEL * len(label_directories)
        max_valid_time, scanned_bytes = self._get_max_valid_time(), 0
        for directory in label_directories:
            label, label_best = directory.name, list[_File]()
            for match, size_bytes in _list_snapshots(directory):
                name, file_time = f"{label}/{match[0]}", int("".join(match.group(1, 2, 3)))
                if name not in self._saved_during_trim:
                    scanned_bytes += size_bytes
                    # A file from a clock that was far ahead would otherwise never become old.
                    age = -file_time if file_time <= max_valid_time else 10**17 - file_time
                    _push_bounded(oldest, _File(age, name, size_bytes), max_oldest)
                percent = self._scores.get(label, {}).get(match[0], int(match[4]))
                _push_bounded(label_best, _File(percent, name, size_bytes), _PROTECTED_PER_LABEL)
                yield _VISIT_COST
            best.append(sorted(label_best, reverse=True))
            if scores := self._scores.get(label):
                self._scores[label] = {
                    name: score for name, score in scores.items() if (directory / name).exists()
                }
        self._used_bytes = scanned_bytes + sum(self._saved_during_trim.values())

    def _get_max_valid_time(self) -> float:
        if not (match := _NAME.search(self._newest_name)):
            return math.inf
        newest = datetime.fromisoformat(match[1]).replace(tzinfo=UTC).timestamp()
        return int(format_filename_timestamp(newest + _MAX_FUTURE_S).replace("-", ""))


def _load_scores(path: Path) -> dict[str, dict[str, int]]:
    """Return, by label and file name, the confidence in percent of replaced snapshots."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, dict[str, int]])
    except (OSError, ValueError, msgspec.DecodeError):
        return {}


def _is_label_directory(path: Path) -> bool:
    return os.access(path, os.R_OK | os.X_OK) and path.is_dir()


def _list_snapshots(directory: Path) -> Iterator[tuple[re.Match[str], int]]:
    """Yield each snapshot's parsed file name and size. The user may delete files meanwhile."""
    with suppress(FileNotFoundError), os.scandir(directory) as entries:
        for entry in entries:
            if match := _NAME.fullmatch(entry.name):
                with suppress(FileNotFoundError):
                    yield match, entry.stat().st_size
            elif entry.name.startswith(TEMPORARY_PREFIX):
                remove_stale_temporaries(directory)


def _push_bounded(heap: list[_File], file: _File, max_length: int) -> None:
    (heapq.heappush if len(heap) < max_length else heapq.heappushpop)(heap, file)


def _select_protected(best: list[list[_File]], max_bytes: float) -> set[str]:
    """Return the names that outlive newer files: every label's best, then the runners-up.

    Both are limited to a fraction of the cap, so that many labels cannot displace recent files.
    """
    by_position: defaultdict[int, list[_File]] = defaultdict(list)
    for ranking in best:
        for position, file in enumerate(ranking):
            by_position[position].append(file)
    protected, protected_bytes = set(), 0
    for position, files in sorted(by_position.items()):
        limit = max_bytes * (_RUNNER_UP_FRACTION if position else _BEST_FRACTION)
        for file in sorted(files, key=lambda file: file.name.partition("/")[2], reverse=True):
            if protected_bytes + file.size_bytes <= limit:
                protected.add(file.name)
                protected_bytes += file.size_bytes
    return protected
