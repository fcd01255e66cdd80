"""The interface of a fuzz target, and the evaluation of one seeded input."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np

from edgeexit.bundle.archive import Bundle
from edgeexit.errors import EdgeExitError
from tests import models

PARSERS = ("bundle", "config", "sensors", "camera", "api")
"""Modules of this package, whose context manager `open_target(directory)` yields a `FuzzCase`."""
FuzzCase = Callable[[Random], None]
"""Generates, parses and uses one input. It raises `EdgeExitError` if the input is rejected."""
_MAX_LINE_LENGTH = 1000


@contextmanager
def open_cases(parser: str) -> Iterator[Callable[[int], bool]]:
    """Yield a function from a seed to whether its input is accepted. Any exception is a fault."""
    open_target = import_module(f"bench.fuzz.{parser}").open_target
    with TemporaryDirectory() as directory, open_target(Path(directory)) as run_case:

        def is_accepted(seed: int) -> bool:
            try:
                run_case(Random(seed))
            except EdgeExitError as error:
                check_message(str(error))
                return False
            return True

        yield is_accepted


def check_message(message: str) -> None:
    """Assert that an error `message` has a readable length and no control characters."""
    assert len(message) > 10, f"no sentence: {message!r}"
    for line in message.split("\n"):
        assert len(line) <= _MAX_LINE_LENGTH, f"a line of {len(line)} characters"
        assert line.isprintable(), f"control characters in {line!r}"


def create_small_bundle() -> Bundle:
    """Return the tests' model, which has three exits and loads in milliseconds."""
    bundle: Bundle = models.get_colour_bundle()
    assert bundle.trace
    # On a short trace, a new goal is solved quickly.
    return replace(bundle, trace=bundle.trace.take(np.arange(60)))


def install_program(directory: Path, name: str, script: str) -> None:
    """Write the shell `script` as a fake program `name`, which is in and runs in `directory`."""
    (directory / name).write_text(f'#!/bin/sh\ncd "{directory}"\n{script}\n')
    (directory / name).chmod(0o755)
