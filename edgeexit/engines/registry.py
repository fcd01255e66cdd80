"""The table of engines, and the choice of an engine for each segment.

The config and the CLI take their choices from here, so this module must not import numpy.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal, NamedTuple

from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.names import get_name_key

if TYPE_CHECKING:
    from edgeexit.engines.base import Engine


class EngineSpec(NamedTuple):
    graph_format: str
    """The suffix of the bundle members that it loads: "onnx" or "tflite"."""
    distribution: str
    """Its name on PyPI. With underscores for hyphens, it must also be its import name."""


ENGINES = {
    "litert": EngineSpec("tflite", "ai-edge-litert"),
    "onnxruntime": EngineSpec("onnx", "onnxruntime"),
}
"""Fastest on a Pi first. Each key names a module of this package with a function `load_graph`."""
AUTO = "auto"
ENGINE_CHOICES = (AUTO, *ENGINES)

if TYPE_CHECKING:
    EngineChoice = str
else:  # A type checker accepts only literals here, but msgspec validates against the values.
    EngineChoice = Literal[ENGINE_CHOICES]


def select_engine(requested: str, graph_formats: Collection[str]) -> str:
    """Return the engine for a segment that is stored in `graph_formats`.

    That is the `requested` one if it can load the segment, or else the fastest installed one.
    """
    name = get_name_key(str(requested))
    if name not in ENGINE_CHOICES:
        suggestion = suggest_names(name, ENGINE_CHOICES, len(ENGINE_CHOICES))
        raise EdgeExitError(f"There is no engine '{requested}'. {suggestion}")
    candidates = [key for key, spec in ENGINES.items() if spec.graph_format in graph_formats]
    if name in candidates:
        candidates = [name]
    if (installed := next(filter(is_installed, candidates), None)) is None:
        raise EdgeExitError(
            f"The engine {candidates[0]} is not installed. "
            f"Run: pip install {ENGINES[candidates[0]].distribution}"
        )
    return installed


def is_installed(engine_name: str) -> bool:
    return find_spec(ENGINES[engine_name].distribution.replace("-", "_")) is not None


def get_version(engine_name: str) -> str:
    from importlib.metadata import version  # It imports the email package, which takes 2 MB.

    return version(ENGINES[engine_name].distribution)


def load_segment(graph_files: Mapping[str, bytes], threads: int, requested: str = AUTO) -> Engine:
    """Return a segment loaded on the engine that `select_engine` gives for its files."""
    engine_name = select_engine(requested, graph_files)
    return load_graph(engine_name, graph_files[ENGINES[engine_name].graph_format], threads)


def load_graph(engine_name: str, graph: bytes, threads: int) -> Engine:
    """Return `graph`, a file in the engine's format, loaded to run on `threads` cores."""
    try:
        module = import_module(f"edgeexit.engines.{engine_name}")
    except (ImportError, OSError) as error:
        raise EdgeExitError(
            f"The engine {engine_name} does not start ({error}). Choose another engine, or run: "
            f"pip install --force-reinstall {ENGINES[engine_name].distribution}"
        ) from None
    engine: Engine = module.load_graph(graph, threads)
    return engine


def join_engine_names(engine_names: Iterable[str]) -> str:
    """Return the engines of a model's segments as one name, such as "litert+onnxruntime"."""
    return "+".join(sorted(set(engine_names)))


def group_engines_by_format(joined_names: str) -> dict[str, str]:
    """Return the engines in a result of `join_engine_names`, by the graph format they load."""
    return {ENGINES[name].graph_format: name for name in joined_names.split("+")}


def create_engine_error(engine_name: str, error: Exception) -> EdgeExitError:
    """Return the error to raise for a graph that an engine cannot load or run."""
    return EdgeExitError(
        f"{engine_name} {get_version(engine_name)} cannot run the model "
        f"({' '.join(str(error).split())}). "
        f"Upgrade {ENGINES[engine_name].distribution}, or train or export the model again."
    )
