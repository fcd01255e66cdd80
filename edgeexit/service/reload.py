"""Reloading the config and the model in the background, when their files change."""

from concurrent.futures import Future
from pathlib import Path

from edgeexit.camera import open_source
from edgeexit.config.loader import load_config
from edgeexit.errors import EdgeExitError
from edgeexit.files import FileWatcher
from edgeexit.service.control import ControlServer
from edgeexit.service.models.loading import ActiveConfig, load_configured_model
from edgeexit.service.models.manager import ModelManager, WorkerPool


class ConfigReloader:
    """Loads the config at `path`, and passes each model that it loads to `models`.

    A failed reload sets `error` and changes nothing else. Call all but `request_reload` from the
    loop's thread.
    """

    def __init__(self, path: Path, workers: WorkerPool) -> None:
        self._config_watcher, self._workers = FileWatcher(path), workers
        self._config, loaded_model = workers.run_task(lambda: _load_active_config(path, None))
        self.models = ModelManager(loaded_model, workers)
        self.error: str | None = None
        self._watch_model_file()
        self._is_requested = False
        self._pending_load: Future[ActiveConfig] | None = None

    @property
    def latest(self) -> ActiveConfig:
        """The last config that loaded, with the manager's current model."""
        return ActiveConfig(self._config, self.models.current)

    @property
    def is_loading(self) -> bool:
        return self._pending_load is not None

    def request_reload(self) -> None:
        """Schedule a reload. It is safe in a signal handler, and from any thread."""
        self._is_requested = True

    def start_reload(self) -> None:
        """Start a reload if one was requested or a file has changed, and none is running."""
        if self._config_watcher.has_changed() | self._model_watcher.has_changed():
            self._is_requested = True
        if self._is_requested and not self._pending_load:
            self._is_requested = False
            path = self._config_watcher.path
            self._pending_load = self._workers.submit(_load_active_config, path, self.latest)

    def finish_reload(self) -> bool:
        """Collect a completed reload, and return whether it succeeded."""
        if not (self._pending_load and self._pending_load.done()):
            return False
        future, self._pending_load = self._pending_load, None
        try:
            self._config, loaded_model = future.result()
        except Exception as error:  # No edit of the config may stop the service.
            self.error = f"{error} The old settings stay active."
            return False
        self.error = None
        self.models.swap_model(loaded_model)
        self._watch_model_file()
        return True

    def _watch_model_file(self) -> None:
        self._model_watcher = FileWatcher(Path(self._config.model), self.models.current.signature)


def check_config(path: Path) -> ActiveConfig:
    """Raise `EdgeExitError` unless the config at `path` loads, with its own model and source."""
    active_config = _load_active_config(path, None)
    if error := active_config.loaded_model.error:
        raise EdgeExitError(error)
    open_source(active_config.config.camera).close()
    return active_config


def _load_active_config(path: Path, current: ActiveConfig | None) -> ActiveConfig:
    config = load_config(path)
    if current and config.state_dir.resolve() != current.config.state_dir.resolve():
        ControlServer(config.state_dir).close()  # It raises if another service uses the directory.
    if current and config.camera != current.config.camera and config.camera.kind == "file":
        open_source(config.camera).close()
    loaded_model = load_configured_model(config, current.loaded_model if current else None)
    return ActiveConfig(config, loaded_model)
