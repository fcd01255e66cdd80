"""Uploaded models: activating one, and rolling back to the previous one."""

import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, Protocol

import msgspec
from msgspec import Struct

from edgeexit.config.loader import load_config
from edgeexit.errors import EdgeExitError
from edgeexit.files import atomic_write
from edgeexit.service.health import HealthRegistry
from edgeexit.service.models.loading import ActiveConfig
from edgeexit.service.models.smoke_test import run_smoke_test
from edgeexit.storage.dataset import check_free_space
from edgeexit.storage.snapshots import make_safe_filename

_ACTIVATION_TIMEOUT_S = 120


class ModelHost(Protocol):
    """What the store needs of a running service."""

    path: Path
    active_config: ActiveConfig
    health: HealthRegistry
    is_stopping: bool

    def save_setting(self, key: str, value: object) -> None: ...


class _SwapFile(Struct):
    version: Literal[1]
    old: str
    new: str


class ModelStore:
    """Keeps the active upload and the previous one. It never overwrites a user's file.

    Its methods wait for the loop, so call them from another thread, one at a time.
    """

    def __init__(self, host: ModelHost) -> None:
        self._host = host
        self._directory = host.active_config.config.state_dir / "uploads"
        self._swap_path = self._directory / "previous.json"

    @property
    def previous_model(self) -> str | None:
        """The model that `roll_back` activates."""
        with suppress(OSError, msgspec.DecodeError, EdgeExitError):
            swap = msgspec.json.decode(self._swap_path.read_bytes(), type=_SwapFile)
            # An edit or `install --model` may have activated a third model since the swap.
            configured_model = self._read_model_setting()
            for model in (swap.new, swap.old):
                if not _is_same_path(model, configured_model):
                    return model
        return None

    def create_upload_path(self, name: str, size_bytes: int) -> Path:
        """Return a new path for an upload. Call `delete_unused_uploads` after trying it."""
        self._directory.mkdir(parents=True, exist_ok=True)
        check_free_space(self._directory, size_bytes)
        stem = make_safe_filename(Path(name).stem)
        return self._directory / f"{stem}.{secrets.token_hex(3)}.edgeexit"

    def activate_model(self, model: str, display_name: str) -> None:
        """Smoke-test `model`, save it in the config, and wait until the service has loaded it.

        On a failure, restore the config and raise `EdgeExitError`.
        """
        previous_model = self.previous_model
        run_smoke_test(self._host.path, model, display_name)
        old_model = self._read_model_setting()
        self._save_swap(old_model, model)
        try:
            self._save_model_setting(model)
            self._wait_until_active(model)
        except EdgeExitError:
            self._save_swap(previous_model or old_model, old_model)
            self._save_model_setting(old_model)
            raise

    def roll_back(self) -> None:
        if (previous_model := self.previous_model) is None:
            raise EdgeExitError("There is no earlier model to go back to.")
        self.activate_model(previous_model, Path(previous_model).name)

    def delete_unused_uploads(self) -> None:
        """Delete every upload but the configured, the running and the previous model."""
        with suppress(EdgeExitError, OSError):
            running_model = self._host.active_config.loaded_model.name
            used_models = {self._read_model_setting(), running_model, self.previous_model}
            used_paths = {Path(model).resolve() for model in used_models if model}
            for path in self._directory.glob("*.??????.edgeexit"):
                if path.resolve() not in used_paths:
                    path.unlink()

    def _read_model_setting(self) -> str:
        return load_config(self._host.path).model

    def _save_model_setting(self, model: str) -> None:
        config_directory = self._host.path.parent
        if Path(model).is_relative_to(config_directory):
            model = os.path.relpath(model, config_directory)  # The directory stays relocatable.
        self._host.save_setting("model", model)

    def _save_swap(self, old_model: str, new_model: str) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        with atomic_write(self._swap_path) as file:
            file.write(msgspec.json.encode(_SwapFile(1, old_model, new_model)))

    def _wait_until_active(self, model: str) -> None:
        deadline = time.monotonic() + _ACTIVATION_TIMEOUT_S
        while not _is_same_path(self._host.active_config.config.model, model):
            if time.monotonic() > deadline or self._host.is_stopping:
                config_error = self._host.health.errors.get("config")
                raise EdgeExitError(
                    config_error or "The service did not load the model. Try again."
                )
            time.sleep(0.05)
        if error := self._host.active_config.loaded_model.error:
            raise EdgeExitError(error)


def _is_same_path(first: str, second: str) -> bool:
    return Path(first).resolve() == Path(second).resolve()
