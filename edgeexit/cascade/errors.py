"""Reporting a library's failure on a user's network."""

from collections.abc import Iterator
from contextlib import contextmanager

from edgeexit.errors import EdgeExitError


@contextmanager
def wrap_errors(cause: str, remedy: str) -> Iterator[None]:
    """Raise any exception of the block as one message, with `cause`, its text and `remedy`."""
    try:
        yield
    except EdgeExitError:
        raise
    except Exception as error:  # onnx, onnxruntime and torch share no other base
        while error.__cause__ is not None and isinstance(error.__cause__, Exception):
            error = error.__cause__
        detail = " ".join(str(error).split())[:300]
        raise EdgeExitError(f"{cause} ({detail}). {remedy}") from None
