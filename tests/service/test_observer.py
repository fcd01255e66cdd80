"""Dispatching hooks to observers, and collecting their errors."""

import logging

from edgeexit.service.health import HealthRegistry
from edgeexit.service.observer import Observer, ObserverGroup
from tests.service.live_service import write_relabelled_model


class HookRecorder(Observer):
    def __init__(self):
        self.calls = []

    def on_config(self, config):
        self.calls.append(("config", config.mode))

    def on_model(self, model):
        self.calls.append(("model", *model.labels))


def test_dispatch_failing_observer_does_not_stop_the_others(caplog):
    class FailingObserver(Observer):
        def on_tick(self):
            raise RuntimeError("broken")

    class TickCounter(Observer):
        tick_count = 0

        def on_tick(self):
            self.tick_count += 1

    with caplog.at_level(logging.ERROR):
        ObserverGroup([FailingObserver(), counter := TickCounter()]).dispatch(Observer.on_tick)
    assert counter.tick_count == 1
    assert "FailingObserver.on_tick failed" in caplog.text


def test_on_model_is_called_at_start_and_swap_but_not_after_tuning(harness, two_operating_points):
    harness.start('mode = "full"', [recorder := HookRecorder()])
    harness.run_until(lambda: harness.service.active_config.loaded_model.is_tuned)
    harness.edit_config('mode = "eco"')
    write_relabelled_model(harness.directory / "colours.edgeexit", ["sky", "grass", "brick"])
    harness.run_until(lambda: len(recorder.calls) >= 4)
    assert recorder.calls == [
        ("config", "full"),
        ("model", "blue", "green", "red"),
        ("config", "eco"),
        ("model", "sky", "grass", "brick"),
    ]


def test_health_registry_new_errors_are_listed_in_order_and_logged_once(caplog):
    observer = Observer()
    observer.component_errors = {"mqtt": "No broker.", "web": ""}
    health = HealthRegistry(ObserverGroup([observer]))
    health.register_component("camera", lambda: "No camera.", should_log=False)
    health.register_component("config", lambda: None)
    health.register_component("log", lambda: "No disk.")
    health.poll()
    health.poll()
    assert list(health.errors) == ["camera", "log", "mqtt"]
    assert caplog.messages == ["No disk.", "No broker."]
    observer.component_errors = {}
    health.poll()
    assert health.errors == {"camera": "No camera.", "log": "No disk."}
