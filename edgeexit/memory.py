"""Tuning glibc's allocator. With another C library, these functions leave the allocator alone."""

import ctypes
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_DEFAULT_MMAP_THRESHOLD_BYTES, _DEFAULT_MMAP_MAX = 128 * 1024, 65_536
_MAX_FRAME_BYTES, _MAX_TRAINING_STEP_BYTES = 32 * 2**20, 2**30
_loading_lock = threading.Lock()


def use_single_arena() -> None:
    """Let every thread reuse memory that another has freed. Call it before starting any."""
    _call_libc("mallopt", _M_ARENA_MAX, 1)


@contextmanager
def tune_for_loading() -> Iterator[None]:
    """Return large blocks to the system while a model loads, and reuse them afterwards.

    Loading frees several times the model's size, which the heap would retain permanently. Frames
    are the opposite case: mapping fresh pages for each one costs more than converting it.
    """
    with _loading_lock:
        _call_libc("mallopt", _M_MMAP_THRESHOLD, _DEFAULT_MMAP_THRESHOLD_BYTES)
        trim_heap()
        try:
            yield
        finally:
            _tune_for_frames()


@contextmanager
def tune_for_training() -> Iterator[None]:
    """Reuse the memory of each step's tensors. Remapping it takes up to 25% of the CPU time."""
    _call_libc("mallopt", _M_MMAP_MAX, 0)
    _call_libc("mallopt", _M_TRIM_THRESHOLD, _MAX_TRAINING_STEP_BYTES)
    try:
        yield
    finally:
        _call_libc("mallopt", _M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        _tune_for_frames()


def trim_heap() -> None:
    """Return the heap's free pages to the system."""
    _call_libc("malloc_trim", 0)


def collect_garbage() -> None:
    """Free reference cycles, then trim. An idle service may not trigger a collection for days."""
    gc.collect()
    trim_heap()


def _tune_for_frames() -> None:
    trim_heap()
    _call_libc("mallopt", _M_MMAP_THRESHOLD, _MAX_FRAME_BYTES)
    _call_libc("mallopt", _M_TRIM_THRESHOLD, _MAX_FRAME_BYTES)


def _call_libc(function_name: str, *arguments: int) -> None:
    with suppress(AttributeError, TypeError):
        getattr(ctypes.CDLL(None), function_name)(*arguments)
