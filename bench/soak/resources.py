"""Measuring a process's memory, threads, file descriptors and children, to detect leaks."""

import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

MAX_GROWTH_MB = 5.0
_STABLE_SAMPLE_COUNT, _SAMPLE_INTERVAL_S = 10, 0.1
# Python gives the OS its thread names from 3.14. Earlier versions count every pool thread.
_EXTRA_POOL_THREAD = re.compile(r"_[1-9]\d*$")


class ResourceUsage(NamedTuple):
    resident_mb: float
    private_mb: float
    """Excludes library pages, whose eviction by the kernel could hide a leak."""
    threads: list[str]
    """Counts each `ThreadPoolExecutor` once, because it adds threads on demand up to its limit."""
    file_descriptors: list[str]
    children: list[str]

    def get_totals(self) -> dict[str, float]:
        return {
            name: len(value) if isinstance(value, list) else value
            for name, value in self._asdict().items()
        }


def read_usage(process: psutil.Process) -> ResourceUsage:
    """Return the current usage of `process`, with a description of each counted resource."""
    root, memory = Path(f"/proc/{process.pid}"), process.memory_info()
    sockets = {
        str(connection.fd): f"{connection.family.name} socket {connection.status}"
        for connection in process.net_connections("all")
    }

    def describe_descriptor(path: Path) -> str:
        return sockets.get(path.name) or str(path.readlink())

    def read_name(path: Path) -> str:
        return (path / "comm").read_text().strip()

    children = [Path(f"/proc/{child.pid}") for child in process.children(recursive=True)]
    threads = _describe_entries(list((root / "task").iterdir()), read_name)
    return ResourceUsage(
        resident_mb=round(memory.rss / 1e6, 1),
        private_mb=round((memory.rss - memory.shared) / 1e6, 1),
        threads=[name for name in threads if not _EXTRA_POOL_THREAD.search(name)],
        file_descriptors=_describe_entries(list((root / "fd").iterdir()), describe_descriptor),
        children=_describe_entries(children, read_name),
    )


def _describe_entries(paths: list[Path], describe: Callable[[Path], str]) -> list[str]:
    descriptions = []
    for path in paths:
        with suppress(FileNotFoundError, ProcessLookupError):  # It ended after it was listed.
            descriptions.append(describe(path))
    return sorted(descriptions)


def find_growth(usage: ResourceUsage, baselines: Sequence[ResourceUsage]) -> list[str]:
    """Describe each resource of which `usage` has more than the largest of `baselines`."""
    if not baselines:
        return []
    messages = []
    for name, total in usage.get_totals().items():
        baseline = max(baselines, key=lambda candidate: candidate.get_totals()[name])
        limit = baseline.get_totals()[name]
        message = f"{name} grew from {limit} to {total}"
        if name.endswith("_mb"):
            if total - limit >= MAX_GROWTH_MB:
                messages.append(message)
        elif total > limit:
            added = Counter(getattr(usage, name)) - Counter(getattr(baseline, name))
            messages.append(f"{message}, by {list(added.elements())}")
    return messages


def measure_idle_usage(
    process: psutil.Process, baselines: Sequence[ResourceUsage], timeout_s: float
) -> ResourceUsage:
    """Return the usage of an idle `process`, once it is stable and within `baselines`.

    A resource that is being released disappears within `timeout_s` even on a loaded machine,
    whereas a leaked one is still in the last sample, which is returned after `timeout_s`.
    """
    deadline, usage, stable_count = time.monotonic() + timeout_s, read_usage(process), 0
    while time.monotonic() < deadline:
        time.sleep(_SAMPLE_INTERVAL_S)
        previous, usage = usage, read_usage(process)
        is_stable = not usage.children and (
            (usage.threads, usage.file_descriptors) == (previous.threads, previous.file_descriptors)
        )
        stable_count = stable_count + 1 if is_stable else 0
        if stable_count >= _STABLE_SAMPLE_COUNT and not find_growth(usage, baselines):
            break
    return usage
