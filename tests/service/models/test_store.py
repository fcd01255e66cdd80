"""Uploading a model, its smoke test, and rolling back."""

import dataclasses
import socket
import sys

import onnx
import pytest

from edgeexit.bundle.archive import Bundle, write_bundle
from edgeexit.config.editor import set_value
from edgeexit.config.loader import load_config
from edgeexit.errors import EdgeExitError
from edgeexit.service.models import smoke_test, store
from tests.models import get_colour_bundle
from tests.service.live_service import write_relabelled_model
from tests.waiting import wait_until


def upload_model(live_service, path, name="mine.edgeexit"):
    return live_service.send_request(f"/api/model?name={name}", "PUT", path.read_bytes())


def list_uploads(live_service):
    return [path for path in live_service.state_dir.glob("uploads/*") if path.suffix != ".json"]


def test_upload_valid_model_is_activated_and_can_be_rolled_back(live_service, tmp_path):
    original = live_service.start().directory / "colours.edgeexit"
    original_bytes = original.read_bytes()
    new_model = write_relabelled_model(tmp_path / "new.edgeexit", ["sky", "grass", "brick"])
    response = upload_model(live_service, new_model, "..%2F..%2Fmine.edgeexit").json
    assert load_config(live_service.path).model == response["model"]
    assert [*map(str, list_uploads(live_service))] == [response["model"]]
    live_service.show_scene("green", "grass")
    assert live_service.send_request("/api/model/rollback", "POST").json == {
        "model": str(original),
        "previous_model": response["model"],
    }
    live_service.show_scene("green")
    assert 'model = "colours.edgeexit"' in live_service.path.read_text()
    assert original.read_bytes() == original_bytes


def test_upload_rejected_by_service_is_undone_and_last_two_remain(live_service, monkeypatch):
    monkeypatch.setattr(store, "run_smoke_test", lambda *_: None)
    model = live_service.start().directory / "colours.edgeexit"
    last_two = [upload_model(live_service, model).json["model"] for _ in range(3)][1:]
    assert "damaged" in upload_model(live_service, live_service.path).json["error"]
    wait_until(lambda: live_service.service.active_config.config.model == last_two[1])
    assert live_service.send_request("/api/teaching").json["previous_model"] == last_two[0]
    assert {*map(str, list_uploads(live_service))} == {*last_two}


def test_upload_bundle_with_external_data_is_rejected(live_service, tmp_path, monkeypatch):
    bundle = get_colour_bundle()
    graph = onnx.load_from_string(bundle.graphs[0])
    onnx.external_data_helper.convert_model_to_external_data(graph, location="w", size_threshold=0)
    onnx.external_data_helper.write_external_data_tensors(graph, str(tmp_path))
    graphs = (graph.SerializeToString(), *bundle.graphs[1:])
    write_bundle(Bundle(bundle.manifest, graphs, bundle.trace), tmp_path / "external.edgeexit")
    monkeypatch.chdir(tmp_path)
    original_bytes = live_service.start().path.read_bytes()
    response = upload_model(live_service, tmp_path / "external.edgeexit")
    assert (response.status, "cannot run the model" in response.json["error"]) == (400, True)
    assert (live_service.path.read_bytes(), list_uploads(live_service)) == (original_bytes, [])
    live_service.show_scene("red")


def test_upload_oversized_truncated_or_invalid_body_leaves_no_file(live_service):
    def send_headers(length_header):
        client = socket.create_connection(("127.0.0.1", live_service.port), 30)
        client.sendall(b"PUT /api/model HTTP/1.1\r\nHost: localhost\r\n%b\r\n\r\n" % length_header)
        return client

    original_bytes = live_service.start().path.read_bytes()
    for length_header, status in (b"Content-Length: 100000001", b" 413 "), (b"X: y", b" 411 "):
        with send_headers(length_header) as client:
            assert status in client.recv(999)
    with send_headers(b"Content-Length: 1000") as client:
        client.sendall(b"PK")
        wait_until(lambda: list_uploads(live_service))
        assert live_service.send_request("/api/model/rollback", "POST").status == 409
    wait_until(lambda: live_service.send_request("/api/model/rollback", "POST").status != 409)
    response = upload_model(live_service, live_service.path, "notes.txt")
    assert response.json["error"].startswith("notes.txt is damaged, or is no edgeexit model")
    assert (live_service.path.read_bytes(), list_uploads(live_service)) == (original_bytes, [])


@pytest.mark.parametrize(
    ("script", "cause"), [("kill -9 $$", "crashed"), ("exec sleep 60", "timed out")]
)
def test_smoke_test_crash_or_timeout_raises(tmp_path, monkeypatch, script, cause):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.setattr(smoke_test, "TIMEOUT_S", 0.1 if "sleep" in script else 60)
    with pytest.raises(EdgeExitError, match=cause):
        smoke_test.run_smoke_test(tmp_path, "model", "mine")


def test_roll_back_after_install_returns_to_the_replaced_upload(live_service, monkeypatch):
    monkeypatch.setattr(store, "run_smoke_test", lambda *_: None)
    original = live_service.start().directory / "colours.edgeexit"
    uploaded_model = upload_model(live_service, original).json["model"]
    third_model = write_relabelled_model(
        live_service.directory / "third.edgeexit", ["sky", "grass", "brick"]
    )
    set_value(live_service.path, "model", third_model.name)
    live_service.show_scene("green", "grass")
    assert live_service.send_request("/api/model/rollback", "POST").json == {
        "model": uploaded_model,
        "previous_model": str(third_model),
    }


def test_upload_damaged_tflite_member_is_refused_and_old_model_stays(live_service, tmp_path):
    lowered_graphs = (b"\x08\0\0\0TFL3" + bytes(range(64)), None, None)
    path = tmp_path / "damaged.edgeexit"
    write_bundle(dataclasses.replace(get_colour_bundle(), lowered_graphs=lowered_graphs), path)
    assert ".tflite member" in upload_model(live_service.start(), path).json["error"]
    assert list_uploads(live_service) == []
    live_service.show_scene("green")
