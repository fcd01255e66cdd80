"""The interface that the runtime needs of an inference engine."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from numpy.typing import NDArray

Buffers = Mapping[str, NDArray[Any]]
"""Contiguous arrays, by tensor name."""


class Engine(Protocol):
    """One graph, loaded from its file's bytes. Any number of bindings may run it at once."""

    @property
    def name(self) -> str:
        """The engine's key in `ENGINES`."""

    def bind(self, reads: Buffers, writes: Buffers) -> Callable[[], None]:
        """Return a call that computes `writes` from `reads`. The caller keeps the arrays."""
