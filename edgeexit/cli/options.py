"""Options that several commands share."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from edgeexit.bundle.costs import DEFAULT_TARGET, TARGETS
from edgeexit.cli import completion
from edgeexit.engines.registry import AUTO, ENGINE_CHOICES
from edgeexit.errors import EdgeExitError
from edgeexit.names import get_name_key
from edgeexit.progress import logger, show_spinner

if TYPE_CHECKING:
    from edgeexit.runtime.model import Model
    from edgeexit.runtime.planner import Plan

Command = TypeVar("Command", bound=Callable[..., Any])

# A copy of `config.modes.StopRule`, whose import would load msgspec for `--help`.
STOP_RULES = ("top", "entropy", "agreement", "entropic-agreement", "evidence")

TARGET_NAMES = ", ".join(TARGETS)

PATH = click.Path(path_type=Path)
FILE = click.Path(dir_okay=False, path_type=Path)

model = click.argument("model", shell_complete=completion.complete_models)
config = click.option(
    "--config",
    "-c",
    type=FILE,
    envvar="EDGEEXIT_CONFIG",
    help="The TOML file. Default: $EDGEEXIT_CONFIG, ./edgeexit.toml, /etc/edgeexit/edgeexit.toml.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
THREAD_COUNT = click.IntRange(1, 64)
threads = click.option(
    "--threads", type=THREAD_COUNT, default=1, show_default=True, help="Inference threads."
)
engine = click.option(
    "--engine",
    type=click.Choice(ENGINE_CHOICES, case_sensitive=False),
    default=AUTO,
    show_default=True,
    help="The inference engine. auto selects the fastest one that can load each segment.",
)
target = click.option(
    "--target",
    metavar="BOARD",
    default=DEFAULT_TARGET,
    show_default=True,
    help=f"The board to estimate latency for: {TARGET_NAMES}. The default also suits a Pi 4 or 5.",
)
stop_rule = click.option(
    "--stop-rule",
    type=click.Choice(STOP_RULES, case_sensitive=False),
    help="The confidence criterion of an exit. Default: the best one in calibration.",
)
_GOAL_OPTIONS = (
    click.option(
        "--max-loss",
        type=click.FloatRange(0, 100),
        metavar="POINTS",
        help="Maximum accuracy loss, in percentage points. It overrides the mode's.",
    ),
    click.option(
        "--budget-ms",
        type=click.FloatRange(0, min_open=True),
        metavar="MS",
        help="Mean latency per image on this machine, instead of an accuracy loss.",
    ),
    stop_rule,
    click.option(
        "--unknown-percent",
        type=click.FloatRange(0, 50),
        metavar="PERCENT",
        help="In-distribution images that may be rejected as unknown. Default: 3; 0 disables it.",
    ),
    click.option(
        "--only",
        multiple=True,
        metavar="LABEL,...",
        help="The labels or groups to report. Other images are ignored, and exit earlier.",
    ),
    click.option(
        "--recall-loss",
        type=click.FloatRange(0, 100),
        metavar="POINTS",
        help="Maximum recall loss on the labels of --only, in percentage points. Default: 1.",
    ),
    click.option(
        "--answer-groups",
        is_flag=True,
        default=None,
        help="Predict a group when confident of the group, but not of the class.",
    ),
)


def add_data_options(command: Command) -> Command:
    """Add `--data` and `--unlabelled`."""
    command = click.option(
        "--unlabelled", is_flag=True, help="The directories in --data are not classes."
    )(command)
    return click.option(
        "--data",
        required=True,
        multiple=True,
        metavar="PATH",
        type=PATH,
        help="One directory per class; or unlabelled images and videos, repeated as needed.",
    )(command)


def add_goal_options(command: Command) -> Command:
    """Add an option for each field of `Goal`, to be passed to `create_plan`."""
    for option in reversed(_GOAL_OPTIONS):
        command = option(command)
    return command


def create_plan(model: Model, mode: str, only: tuple[str, ...], **options: Any) -> Plan:
    """Return the plan of `mode`, with the `Goal` fields in `only` and `options` overridden."""
    from msgspec.structs import replace

    overrides = {name: value for name, value in options.items() if value is not None}
    if "budget_ms" in overrides:
        model.retime()
        overrides.setdefault("max_loss", None)
    if only:
        overrides["only"] = _split_labels(only, (*model.labels, *model.manifest.groups)) or only
    plan = model.plan(replace(model.plan(mode).goal, **overrides))
    if plan.caution and overrides:
        logger.info(plan.caution)
    return plan


def _split_labels(texts: Iterable[str], known_names: Iterable[str]) -> tuple[str, ...]:
    """Split each of `texts` at commas, unless it is one of `known_names`, which may hold commas."""
    known_keys = set(map(get_name_key, known_names))
    names = (
        name
        for text in texts
        for name in ([text] if get_name_key(text) in known_keys else text.split(","))
    )
    return tuple(name for name in names if name.strip())


@contextmanager
def require_train_extra(task_name: str) -> Iterator[None]:
    """Turn a `ModuleNotFoundError` into an error that says `task_name` needs the train extra."""
    # torch reads this at import. Its threads otherwise busy-wait at barriers for so long that one
    # other busy process makes training several times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    try:
        with show_spinner("Loading torch"):
            yield
    except ModuleNotFoundError as error:
        raise EdgeExitError(
            f"{task_name} needs {error.name}, which is in the train extra. "
            "In edgeexit's directory, run: pip install '.[train]'"
        ) from None
