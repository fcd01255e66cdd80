"""Changing the config and the model of a running service."""

import gc
import weakref
from contextlib import contextmanager

import pytest

from edgeexit.errors import EdgeExitError
from edgeexit.policy.trace import SparseTrace
from edgeexit.runtime.model import Model
from edgeexit.service.models import timings
from edgeexit.service.web.preview import PreviewEncoder
from tests.models import get_colour_bundle, write_colour_model
from tests.service.harness import create_scene, run_cli, run_cli_json, write_config
from tests.service.live_service import write_relabelled_model
from tests.waiting import wait_until


def write_french_model(path):
    write_relabelled_model(path, ["bleu", "vert", "rouge"])


@contextmanager
def track_instances(kind):
    """Yield a list that, after the block, has a weak reference to each new instance of `kind`."""

    def find_instances():
        return [instance for instance in gc.get_objects() if type(instance) is kind]

    existing_instances, references = find_instances(), []
    yield references
    for instance in find_instances():
        if not any(instance is existing for existing in existing_instances):
            references.append(weakref.ref(instance))


def get_label(harness):
    return harness.status.regions["frame"].label


def start_and_tune(harness, text=""):
    """Run until the last good model is saved, and return the configured model's path."""
    harness.start(text).run_for(2, "red")
    harness.run_until((harness.state_dir / "last-good.edgeexit").exists)
    return harness.directory / "colours.edgeexit"


def test_mode_command_running_service_switches_and_keeps_its_state(harness):
    harness.start().run_for(2, "red")
    assert run_cli(harness.path, "mode", "ECO").stdout == "eco\n"
    harness.run_until(lambda: harness.status.mode == "eco")
    harness.run_for(5)
    assert run_cli_json(harness.path, "status")["active_mode"] == "eco"
    assert len(harness.events) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mode = eco", "`mode`"),
        ('mdoe = "eco"', "mode"),
        ('only = ["rde"]', "red"),
        ('[events]\nbackground = "emty"', "events.background"),
        ('[camera]\nsource = "gone.mp4"', "gone.mp4"),
    ],
)
def test_reload_invalid_config_keeps_the_old_settings(harness, text, expected, caplog):
    harness.start('mode = "full"')
    write_config(harness.directory, text)
    harness.run_until(lambda: harness.status.problems)
    assert len(harness.run_for(2)) == pytest.approx(30, abs=1)
    status = run_cli_json(harness.path, "status")
    assert status["mode"] == "full"
    assert expected in str(status["problems"])
    assert caplog.text.count(expected) >= 1
    harness.edit_config('mode = "eco"')
    harness.run_until(lambda: not harness.status.problems)


def test_reload_new_model_is_activated(harness):
    write_french_model(start_and_tune(harness))
    harness.run_until(lambda: get_label(harness) == "rouge")
    harness.run_until(lambda: harness.status.problems == {})


def test_reload_new_model_resets_the_baseline_state(harness):
    harness.image = create_scene("red")
    model = start_and_tune(harness, 'mode = "eco"')
    harness.run_for(200)
    write_french_model(model)
    harness.run_until(lambda: get_label(harness) == "rouge")
    harness.run_for(70)
    harness.run_for(6, "ood")
    assert harness.events[-1].outcome == "unknown"


def test_reload_replaced_model_is_freed_with_automatic_gc_disabled(harness):
    write_config(harness.directory)  # Writing the model creates traces of its own.
    with track_instances(SparseTrace) as references:
        model = start_and_tune(harness)
    (trace,) = references
    gc.disable()
    try:
        write_french_model(model)
        harness.run_until(lambda: trace() is None)
    finally:
        gc.enable()


def test_reload_replaced_web_server_is_freed(live_service):
    with track_instances(PreviewEncoder) as references:
        live_service.start().send_request("/api/view")
    # Listing the objects later would keep them alive while the service collects.
    (encoder,) = references
    live_service.write_config(web="enabled = false")
    wait_until(lambda: encoder() is None)


def test_reload_damaged_model_is_rejected_and_other_changes_apply(harness):
    model = start_and_tune(harness)
    model.write_bytes(model.read_bytes()[:900])
    harness.run_until(lambda: "damaged" in harness.status.problems.get("model", ""))
    harness.edit_config('mode = "full"')
    harness.run_for(2, "blue")
    assert get_label(harness) == "blue"

    harness.stop()
    harness.start().run_for(2, "green")
    assert get_label(harness) == "green"
    assert "last good model" in harness.status.problems["model"]

    write_french_model(model)
    harness.run_until(lambda: get_label(harness) == "vert" and not harness.status.problems)


def test_reload_model_without_a_selected_label_is_rejected(harness):
    write_french_model(start_and_tune(harness, 'only = "red"'))
    harness.run_until(lambda: "no label or group 'red'" in harness.status.problems.get("model", ""))
    assert get_label(harness) == "red"
    harness.edit_config('only = "rouge"')
    harness.run_until(lambda: get_label(harness) == "rouge")


def test_roll_back_model_failing_on_frames_restores_last_good(harness, monkeypatch):
    predict_many = Model.predict_many

    def fail_for_new_model(model, *arguments, **options):
        if "rouge" in model.labels:
            raise RuntimeError("out of memory")
        return predict_many(model, *arguments, **options)

    monkeypatch.setattr(Model, "predict_many", fail_for_new_model)
    write_french_model(start_and_tune(harness))
    harness.run_until(lambda: "out of memory" in harness.status.problems.get("model", ""))
    harness.run_for(2, "blue")
    assert get_label(harness) == "blue"


def test_start_mistyped_model_path_fails_despite_last_good(harness):
    start_and_tune(harness)
    harness.stop()
    with pytest.raises(EdgeExitError, match="There is no model"):
        harness.start('model = "colurs.edgeexit"')


def test_timings_are_measured_once_and_after_the_first_prediction(harness, monkeypatch):
    frame_counts, measure_timings = [], timings.measure_timings

    def record_and_measure(*arguments):
        frame_counts.append(len(harness.results))
        return measure_timings(*arguments)

    monkeypatch.setattr(timings, "measure_timings", record_and_measure)
    calibrated_ms = Model(get_colour_bundle()).plan().expected.ms
    expected_ms = []
    for _ in range(2):
        harness.start()
        harness.run_until(lambda: harness.status.expected_ms != calibrated_ms)
        expected_ms.append(harness.status.expected_ms)
        harness.stop()
    assert len(frame_counts) == 1
    assert frame_counts[0] > 0
    assert expected_ms[0] == expected_ms[1]


def test_reload_new_goals_and_threads_apply(harness):
    harness.start('mode = "eco"').run_for(1, "ood")
    assert harness.results[-1].predictions[0].prediction.outcome == "unknown"
    harness.edit_config(
        'mode = "eco"\nthreads = 2\nunknown_percent = 0\nstop_rule = "Entropy"\n'
        "[modes.eco]\nmax_loss = 0\nbudget_ms = 0.00001"
    )
    harness.run_until(lambda: harness.status.threads == 2)
    prediction = harness.run_for(2)[-1].predictions[0].prediction
    assert (prediction.label, prediction.exit) == ("red", 1)


def test_start_deleted_model_runs_last_good(harness, tmp_path):
    model = write_colour_model(tmp_path / "mine.edgeexit")
    text = f"model = '{model}'"
    start_and_tune(harness, text)
    harness.stop()
    model.unlink()
    harness.start(text).run_for(2, "green")
    assert get_label(harness) == "green"
    assert "last good model" in harness.status.problems["model"]


def test_config_engine_change_reloads_model_and_shows_in_status(harness):
    harness.start('model = "fashion"')
    assert "Engine    litert" in run_cli(harness.path, "status").stdout
    harness.edit_config('model = "fashion"\nengine = "onnxruntime"')
    assert run_cli_json(harness.path, "status")["engine"] == "onnxruntime"


def test_reload_new_state_dir_stops_for_a_restart_before_the_next_frame(harness):
    service = harness.start('mode = "full"').service
    write_french_model(harness.directory / "french.edgeexit")
    write_config(harness.directory, 'model = "french.edgeexit"\nstate_dir = "elsewhere"')
    harness.image = create_scene("red")

    def run_step():
        service.run_step()
        return service.is_stopping

    wait_until(run_step)
    assert service.needs_restart
    labels = {prediction.label for result in harness.results for _, _, prediction in result.fresh}
    assert "rouge" not in labels
