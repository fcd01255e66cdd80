"""Loading and checking a model, planning each mode, and keeping a last good copy."""

import filecmp
import logging
import os
import shutil
import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from edgeexit import memory
from edgeexit.config.modes import GOALS, Goal
from edgeexit.config.settings import Config
from edgeexit.embedded import locate_bundle
from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.files import FileSignature, atomic_write, get_file_signature
from edgeexit.names import get_name_key
from edgeexit.runtime.executor import create_noise_frame
from edgeexit.runtime.model import Model, load
from edgeexit.runtime.planner import Plan
from edgeexit.service.models.timings import apply_timings

log = logging.getLogger(__name__)

_LAST_GOOD_FILE_NAME = "last-good.edgeexit"
_ORIGIN_FILE_NAME = "last-good.origin"


@dataclass(frozen=True)
class LoadedModel:
    """A model with a plan for each mode. It is immutable, so a worker can build its successor."""

    model: Model
    name: str
    signature: FileSignature
    """Of the configured model's file, at the last attempt to load it."""
    plans: dict[str, Plan]
    operating_points: list[Plan]
    """From `balanced` to `survival`. Until `is_tuned`, there are only those two."""
    is_timed: bool = False
    is_tuned: bool = False
    error: str | None = None
    """Why this is not the configured model."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Held while the model runs, so that timing it never overlaps a frame."""

    def has_same_bundle(self, other: "LoadedModel") -> bool:
        """Return whether both come from one load, and so differ at most in plans and threads."""
        return self.model.manifest is other.model.manifest


class ActiveConfig(NamedTuple):
    """A config, and a model that has been checked against it."""

    config: Config
    loaded_model: LoadedModel


def load_configured_model(config: Config, current: LoadedModel | None = None) -> LoadedModel:
    """Return `config.model`, reusing `current` if its file and engine are unchanged.

    If it fails to load, return `current` or the last good model, with `error` set.
    """
    signature = get_file_signature(Path(config.model))
    is_same_engine = current and current.model.requested_engine == config.engine
    if current and is_same_engine and current.signature == signature and not current.error:
        return _update_plans(current, config)
    try:
        return load_checked_model(config.model, config, signature)
    except EdgeExitError as error:
        # At start-up, a missing path that has never been loaded is a typo, not a failed update.
        if current is None and not Path(config.model).is_file() and not _has_model_run(config):
            raise
        try:
            fallback = _update_plans(current, config) if current else load_last_good_model(config)
        except EdgeExitError:
            raise error from None
        message = f"{error} The last good model runs instead."
        return replace(fallback, signature=signature, error=message)


def load_last_good_model(config: Config) -> LoadedModel:
    path = config.state_dir / _LAST_GOOD_FILE_NAME
    return load_checked_model(str(path), config, get_file_signature(Path(config.model)))


def load_checked_model(name: str, config: Config, signature: FileSignature = ()) -> LoadedModel:
    """Load `name`. Raise `EdgeExitError` unless every exit runs and the labels suit `config`."""
    with memory.tune_for_loading():
        model = load(name, config.threads, config.engine)
    list(model.refine(create_noise_frame()))
    plans = _create_plans(model, config)
    return LoadedModel(model, name, signature, plans, [plans["balanced"], plans["survival"]])


def tune_model(loaded_model: LoadedModel, config: Config, threads: int) -> LoadedModel:
    """Do the work that is too slow for start-up: timings, operating points and `threads`."""
    model = loaded_model.model
    if not loaded_model.is_timed:
        apply_timings(model, config.state_dir, loaded_model.lock)
        _save_last_good(loaded_model, config.state_dir)
    if not loaded_model.is_tuned:
        plans = _create_plans(model, config)
        for name, plan in plans.items():
            if plan.caution and plan.goal != GOALS.get(name):
                log.warning("Mode %s: %s", name, plan.caution)
        points = model.ladder(plans["balanced"].goal, plans["survival"].goal)
        loaded_model = replace(
            loaded_model, plans=plans, operating_points=points, is_timed=True, is_tuned=True
        )
    if threads != model.threads:
        with memory.tune_for_loading():
            loaded_model = replace(loaded_model, model=model.with_threads(threads))
    memory.collect_garbage()
    return loaded_model


def _update_plans(loaded_model: LoadedModel, config: Config) -> LoadedModel:
    plans = _create_plans(loaded_model.model, config)
    if _get_goals(plans) == _get_goals(loaded_model.plans):
        return loaded_model
    points = [plans["balanced"], plans["survival"]]
    return replace(loaded_model, plans=plans, operating_points=points, is_tuned=False)


def _create_plans(model: Model, config: Config) -> dict[str, Plan]:
    names = [*model.labels, *model.manifest.groups, *config.groups]
    for label in config.events.background:
        if get_name_key(label) not in map(get_name_key, names):
            raise EdgeExitError(
                f"`events.background`: the model has no label '{label}'. "
                f"{suggest_names(label, names)}"
            )
    try:
        return {name: model.plan(mode.goal) for name, mode in config.get_fixed_modes().items()}
    except EdgeExitError as error:
        raise EdgeExitError(f"`only` or `groups`: {error}") from None


def _get_goals(plans: dict[str, Plan]) -> dict[str, Goal]:
    return {name: plan.goal for name, plan in plans.items()}


def _has_model_run(config: Config) -> bool:
    """Return whether the last good model is a copy of `config.model`."""
    with suppress(OSError):
        return (config.state_dir / _ORIGIN_FILE_NAME).read_bytes() == os.fsencode(config.model)
    return False


def _save_last_good(loaded_model: LoadedModel, state_dir: Path) -> None:
    copy = state_dir / _LAST_GOOD_FILE_NAME
    try:
        path = locate_bundle(loaded_model.name)
        if loaded_model.error or (copy.exists() and filecmp.cmp(path, copy, shallow=False)):
            return
        with atomic_write(state_dir / _ORIGIN_FILE_NAME) as file:
            file.write(os.fsencode(loaded_model.name))
        with path.open("rb") as source, atomic_write(copy) as file:
            shutil.copyfileobj(source, file)
            if get_file_signature(Path(loaded_model.name)) != loaded_model.signature:
                raise EdgeExitError("its file has changed since it was loaded")
    except (OSError, EdgeExitError) as error:
        log.info("No fallback copy of the model is saved: %s", error)
