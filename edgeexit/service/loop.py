"""The service's loop: it processes each frame when due, and runs a housekeeping tick in between."""

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, Self

from msgspec import structs

from edgeexit.camera import FrameSource, open_source
from edgeexit.config.camera import CameraSettings
from edgeexit.config.power import PowerSettings
from edgeexit.config.settings import Config
from edgeexit.data.pixels import FrameImage
from edgeexit.errors import EdgeExitError
from edgeexit.power import Sensors
from edgeexit.runtime.inference import Answer
from edgeexit.service.clock import WallClock
from edgeexit.service.control import ControlServer
from edgeexit.service.health import HealthRegistry
from edgeexit.service.models.manager import WorkerPool
from edgeexit.service.observer import Observer, ObserverGroup
from edgeexit.service.pipeline import Camera, CameraPipeline
from edgeexit.service.power import OperatingState, PowerController, select_operating_state
from edgeexit.service.reload import ConfigReloader
from edgeexit.service.status import Status
from edgeexit.service.storage import Storage
from edgeexit.service.telemetry import Telemetry

log = logging.getLogger(__name__)

_TICK_S = 0.25


class Dependencies(NamedTuple):
    """The clocks and the hardware, which tests and benchmarks replace."""

    clock: Callable[[], float] = time.monotonic
    wall_clock: Callable[[], float] = time.time
    """For timestamps and the schedule only: on a Pi it jumps."""
    sleep: Callable[[float], None] = time.sleep
    open_source: Callable[[CameraSettings], FrameSource] = open_source
    open_sensors: Callable[[PowerSettings], Sensors] = Sensors


_DEFAULT_DEPENDENCIES = Dependencies()


class Service:
    """Runs the config at `path`. Use it as a context manager.

    Only `add_observers`, `run` and `run_step` must be called from the loop's thread.
    """

    def __init__(
        self,
        path: Path,
        observers: Sequence[Observer] = (),
        dependencies: Dependencies = _DEFAULT_DEPENDENCIES,
    ) -> None:
        self.path, self.dependencies = path, dependencies
        self.page_url: str | None = None
        """The web page's URL, while it is served."""
        self.is_stopping = False
        self.needs_restart = False
        """Whether it stopped because `state_dir` changed, and so should be started again."""
        self._group = group = ObserverGroup(observers)
        with ExitStack() as stack:
            workers = WorkerPool(lambda: group.dispatch(Observer.on_tick))
            self._reloader = ConfigReloader(path, stack.enter_context(closing(workers)))
            self._models = self._reloader.models
            self.active_config = self._reloader.latest
            config = self.active_config.config
            self._control = stack.enter_context(closing(ControlServer(config.state_dir)))
            self._camera = Camera(dependencies.open_source(config.camera))
            stack.callback(self._camera.close)
            self._power = PowerController(self.active_config, dependencies.open_sensors)
            stack.callback(self._power.close)
            wall_clock = WallClock(dependencies.clock, dependencies.wall_clock, config.power.sysfs)
            self._storage = storage = stack.enter_context(closing(Storage(config, wall_clock)))
            self._resources = stack.pop_all()
        self.database = storage.database
        self._next_tick_time = dependencies.clock()
        self.telemetry = Telemetry(storage, group, self._next_tick_time)
        self._pipeline = CameraPipeline(
            config=config,
            camera=self._camera,
            predict_batch=self._predict_batch,
            storage=storage,
            telemetry=self.telemetry,
            group=group,
            clock=dependencies.clock,
        )
        self.health = self._create_health_registry()
        self.operating_state = self._select_operating_state()
        self._published_status_key: object = None

    def __enter__(self) -> Self:
        self.database.flush()
        self._control.start(self.status, self.telemetry.request_flush, self.database.request_check)
        self._group.dispatch(Observer.on_config, self.active_config.config)
        self._group.dispatch(Observer.on_model, self.active_config.loaded_model.model)
        self._log_mode()
        return self

    def __exit__(self, *exception: object) -> None:
        self.is_stopping = True
        with self._resources:
            self._poll_clock()
            self._pipeline.regions.close()
            self._record_sample()
            self.telemetry.flush()
            self.health.poll()
            self._group.dispatch(Observer.on_stop, self.needs_restart)

    def add_observers(self, *observers: Observer) -> None:
        """Add observers that need a reference to the service. Call it before the `with`."""
        self._group.observers += observers

    def run(self) -> None:
        """Process frames until `stop` is called, or a file source ends."""
        while not self.is_stopping and self._camera.source.state != "ended":
            self.run_step()

    def run_step(self) -> None:
        """Run the tick if it is due. Then process one frame, or sleep for `_TICK_S` at most."""
        clock = self.dependencies.clock
        if clock() >= self._next_tick_time:
            self._run_tick()
            if self.needs_restart:  # The manager's model may not match `operating_state`.
                return
        start_time = clock()
        if delay_s := self._pipeline.process_due_frame(self.operating_state, start_time):
            self.dependencies.sleep(max(0.0, min(delay_s, self._next_tick_time - start_time)))
        if self._camera.source.is_powered:
            self.telemetry.record_camera_time(clock() - start_time)

    def stop(self) -> None:
        self.is_stopping = True

    def request_reload(self) -> None:
        self._reloader.request_reload()

    def switch_mode(self, name: str) -> str:
        """Save the mode `name` in the config, request a reload, and return the saved spelling."""
        from edgeexit.config.editor import set_mode  # Its TOML library takes 1 MB.

        mode = set_mode(self.path, name)
        self.request_reload()
        return mode

    def save_setting(self, key: str, value: object) -> None:
        """Save `key`, such as "teaching.keep_unsure", in the config, and request a reload."""
        from edgeexit.config.editor import set_value

        set_value(self.path, key, value)
        self.request_reload()

    def status(self) -> Status:
        """Return the status. Just after start-up, wait briefly for the first metrics."""
        self.telemetry.wait_for_metrics()
        return self.get_status()

    def get_status(self) -> Status:
        """Return the status without blocking."""
        (config, loaded_model), state = self.active_config, self.operating_state
        model, expected = loaded_model.model, state.plan.expected
        has_labels = model.manifest.measure == "accuracy"
        target_fps = self._pipeline.get_target_fps(state)
        return Status(
            **structs.asdict(self.telemetry.get_metrics()),
            running=True,
            time=self.dependencies.wall_clock(),
            mode=config.mode,
            active_mode=state.level,
            reason=state.reason,
            model=loaded_model.name,
            pid=os.getpid(),
            uptime_s=round(self.dependencies.clock() - self.telemetry.start_time, 1),
            target_fps=target_fps if target_fps < math.inf else None,
            threads=model.threads,
            engine=model.engine,
            expected_accuracy=expected.accuracy if has_labels else None,
            expected_agreement=None if has_labels else expected.accuracy,
            expected_ms=expected.ms,
            page=self.page_url,
            hours_left=self._power.budget.hours_left,
            regions=self._pipeline.regions.get_status(),
            problems=self.health.errors,
            dropped=self.database.dropped,
        )

    def _create_health_registry(self) -> HealthRegistry:
        health, storage = HealthRegistry(self._group), self._storage
        health.register_component("camera", lambda: self._camera.source.error, should_log=False)
        health.register_component("config", lambda: self._reloader.error)
        health.register_component("model", lambda: self.active_config.loaded_model.error)
        health.register_component(
            "clock", lambda: storage.clock.get_error(bool(self.active_config.config.schedule))
        )
        health.register_component("log", lambda: storage.database.error)
        health.register_component("snapshots", lambda: storage.snapshots.error)
        health.register_component("power", lambda: self._power.error)
        return health

    def _predict_batch(self, images: list[FrameImage]) -> list[Answer]:
        state = self.operating_state
        try:
            return self._models.predict_batch(images, state.plan, state.deadline_ms)
        except Exception as error:  # The engines' exceptions have no other common base class.
            self._models.roll_back(self.active_config.config, error)
            self._apply_latest_config()
            return self._predict_batch(images)

    def _run_tick(self) -> None:
        now, telemetry = self.dependencies.clock(), self.telemetry
        self._next_tick_time = now + _TICK_S
        self._poll_clock()
        self._storage.run_maintenance()
        self._poll_background_tasks()
        if now >= telemetry.next_sample_time or telemetry.is_flush_requested:
            self._record_sample()
            self._power.shut_down_if_critical(telemetry.flush, self.path.parent)
        if telemetry.is_flush_requested:
            telemetry.complete_flush_request()
        self._update_operating_state()
        self.health.poll()
        self._publish_status()
        self._group.dispatch(Observer.on_tick)

    def _poll_clock(self) -> None:
        if shift_s := self._storage.poll_clock():
            self._pipeline.regions.shift_times(shift_s)
            self.telemetry.shift_times(shift_s)

    def _poll_background_tasks(self) -> None:
        was_loading = self._reloader.is_loading
        has_changed = self._reloader.finish_reload() | self._models.finish_tuning()
        self._reloader.start_reload()
        if has_changed:
            self._apply_latest_config()
        else:
            self._models.start_tuning(self.active_config.config, self.operating_state.threads)
        if self._reloader.is_loading != was_loading and not self.needs_restart:
            self._group.dispatch(Observer.on_reload, was_loading)

    def _apply_latest_config(self) -> None:
        """Pass a reloaded config, or a swapped or tuned model, to the components and observers."""
        previous, latest = self.active_config, self._reloader.latest
        config, loaded_model = latest
        if config.state_dir != previous.config.state_dir:
            self.needs_restart = self.is_stopping = True
            return
        if config.camera != previous.config.camera:
            self._replace_source(config)
        self.active_config = latest
        self.database.max_mb = config.log.max_mb
        self._power.configure(latest)
        is_new_config = config != previous.config
        is_new_model = not loaded_model.has_same_bundle(previous.loaded_model)
        if is_new_model:
            self._pipeline.regions.reset_baselines()
            log.info("The model is now %s.", loaded_model.name)
        if is_new_model or is_new_config:
            self._pipeline.regions.configure(config)
        if is_new_config:
            self._record_sample()  # The governor then acts on the new settings at once.
            log.info("The new settings are applied.")
            self._group.dispatch(Observer.on_config, config)
        if is_new_model:
            self._group.dispatch(Observer.on_model, loaded_model.model)
        self._update_operating_state()

    def _replace_source(self, config: Config) -> None:
        try:
            source = self.dependencies.open_source(config.camera)
        except EdgeExitError as error:
            log.warning("%s The old source stays.", error)
            return
        self._record_sample()
        self._pipeline.replace_source(source, config)

    def _select_operating_state(self) -> OperatingState:
        local_time = datetime.fromtimestamp(self.dependencies.wall_clock())
        return select_operating_state(self.active_config, local_time, self._power.budget)

    def _update_operating_state(self) -> None:
        state = self._select_operating_state()
        is_new_mode = state.mode != self.operating_state.mode
        if is_new_mode:
            self._record_sample()
            self.telemetry.schedule_early_sample(self.dependencies.clock())
            self._pipeline.start_mode(self.active_config.config)
        self.operating_state = state
        self._camera.source.set_fps(state.rate_limit.max_fps)
        if is_new_mode:
            self._log_mode()

    def _record_sample(self) -> None:
        """End the telemetry sample, and run the governor on its workload."""
        now, state = self.dependencies.clock(), self.operating_state
        workload = self.telemetry.measure_workload(now, self._camera.take_frame_count(), state)
        readings, energy = self._power.update_budget(workload)
        config = self.active_config.config
        self.telemetry.close_sample(now, workload, readings, energy, state, config)

    def _publish_status(self) -> None:
        """Dispatch `on_status` after a new sample, or a change of the mode or of an error."""
        mode, level = self.active_config.config.mode, self.operating_state.level
        key = self.telemetry.next_sample_time, mode, level, self.health.errors
        if key != self._published_status_key:
            self._published_status_key = key
            self._group.dispatch(Observer.on_status, self.get_status())

    def _log_mode(self) -> None:
        mode, source = self.operating_state.mode, self._camera.source
        log.info("The mode is %s, and the source is %s.", mode, source.name)
