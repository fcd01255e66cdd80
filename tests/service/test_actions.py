import base64
import json
import sys
import threading

import psutil
import pytest

from edgeexit.config.settings import MAX_REGIONS
from edgeexit.service.actions import dispatch, webhook
from tests.service.live_service import write_relabelled_model
from tests.waiting import TIMEOUT_S

pytestmark = pytest.mark.usefixtures("two_operating_points")
RECORD_SCRIPT = """
import json, sys
event = json.load(sys.stdin)
event["jpeg"] = open(event["snapshot_file"], "rb").read(2).hex()
print(json.dumps(event), file=open("events.jsonl", "a"))
"""


@pytest.fixture(autouse=True)
def long_stop_timeout(monkeypatch):
    """Make `harness.stop()` wait for every queued action, even on a loaded machine."""
    monkeypatch.setattr(dispatch, "STOP_TIMEOUT_S", TIMEOUT_S)


def format_action(command, extra_lines=""):
    return f"[[on_event]]\ncommand = {json.dumps(command)}\n{extra_lines}\n"


def read_lines(path):
    return path.read_text().splitlines() if path.exists() else []


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for_error(harness, text):
    harness.run_until(lambda: text in harness.status.problems.get("on_event", ""))


def test_command_receives_event_and_snapshot_without_shell_expansion(harness):
    label = "$(touch pwned); `touch pwned`"
    write_relabelled_model(harness.directory / "colours.edgeexit", ["blue", label, "red"])
    action = format_action([sys.executable, "-c", RECORD_SCRIPT], f'timeout = "{TIMEOUT_S}s"')
    harness.start(action).run_for(2, "green")
    harness.stop()
    (event,) = map(json.loads, read_lines(harness.directory / "events.jsonl"))
    assert (event["id"], event["label"], event["jpeg"]) == (harness.events[0].id, label, "ffd8")
    assert not (harness.directory / "pwned").exists()


def test_dispatcher_filters_by_labels_regions_and_cooldown(harness):
    def format_logging_action(name, extra_lines):
        return format_action(["sh", "-c", f"cat >> {name}"], extra_lines)

    harness.start(
        "regions = {a = {}, b = {}}\n"
        + format_logging_action("cool", 'labels = ["COOL", "unavailable"]\nregions = "A"')
        + format_logging_action("red", 'labels = "red"\nregions = "b"\ncooldown = "7s"')
    )
    for name in ("red", "green", "red", "blue", "red"):
        harness.run_for(2, name)
    harness.image = None
    harness.run_for(1)
    harness.stop()
    received = {
        name: [*map(json.loads, read_lines(harness.directory / name))] for name in ("cool", "red")
    }
    assert [(event["region"], event["label"]) for event in received["cool"]] == [
        ("a", label) for label in ("green", "blue", None)
    ]
    assert [event["label"] for event in received["red"]] == ["red", "red"]


def test_command_timeout_kills_process_and_children(harness):
    script = "sleep 600 & echo $! > child; wait"
    harness.start(format_action(["sh", "-c", script], 'timeout = "3s"')).run_for(2, "green")
    wait_for_error(harness, "The command sh timed out after 3s")
    child = int((harness.directory / "child").read_text())
    harness.run_until(lambda: has_exited(child))


def test_command_hung_blocks_neither_frames_nor_shutdown(harness, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_QUEUE_LENGTH", 2)
    monkeypatch.setattr(dispatch, "STOP_TIMEOUT_S", 0.1)
    harness.start(format_action("sleep 600", 'timeout = "10m"'))
    for name in ("red", "green") * 3:
        harness.run_for(1, name)
    assert len(harness.events) == 6
    wait_for_error(harness, "sleep cannot keep up")


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (format_action("./missing --token=x"), "Cannot run the command missing: No such file"),
        (format_action("false"), "failed with status 1"),
        (format_action("true", 'labels = "gren"'), "The nearest are: green"),
        (format_action("true", 'regions = "door"'), "no region 'door'"),
    ],
)
def test_action_error_is_reported_in_status(harness, action, cause):
    harness.start(action).run_for(2, "green")
    wait_for_error(harness, cause)


def test_webhook_posts_and_retries_but_follows_no_redirect(harness, webhook_server, monkeypatch):
    monkeypatch.setattr(webhook, "RETRY_DELAYS_S", (0, 0))
    url = f"http://me:p%40ss@127.0.0.1:{webhook_server.server_port}/é secret?a=1"
    webhook_server.status_codes += [503, 429]
    harness.start(f'[[on_event]]\nwebhook = "{url}"\nheaders = {{X-Token = "t"}}').run_for(
        2, "green"
    )
    harness.run_until(lambda: len(webhook_server.posts) == 3)
    path, headers, event = webhook_server.posts[-1]
    assert (path, headers["X-Token"], event["label"]) == ("/%C3%A9%20secret?a=1", "t", "green")
    assert base64.b64decode(headers["Authorization"].split()[1]) == b"me:p@ss"

    webhook_server.status_codes.append(307)
    harness.run_for(2, "red")
    wait_for_error(harness, "The webhook at 127.0.0.1 failed: it returned HTTP 307.")
    assert len(webhook_server.posts) == 4
    harness.run_for(2, "blue")
    harness.run_until(lambda: not harness.status.problems)


def test_webhook_slow_during_burst_in_all_regions_loses_no_event(
    harness, webhook_server, monkeypatch
):
    is_unblocked, handle_event = threading.Event(), webhook.WebhookHandler.handle_event
    monkeypatch.setattr(
        webhook.WebhookHandler,
        "handle_event",
        lambda *args: is_unblocked.wait(TIMEOUT_S) and handle_event(*args),
    )
    regions = "".join(f"regions.r{number} = {{}}\n" for number in range(MAX_REGIONS))
    harness.start(
        f'{regions}[[on_event]]\nwebhook = "http://127.0.0.1:{webhook_server.server_port}"'
    )
    for name in ("red", "green", "blue"):
        harness.run_for(1, name)
    is_unblocked.set()
    harness.stop()
    assert len(webhook_server.posts) == len(harness.events) == 3 * MAX_REGIONS


def test_worker_unexpected_exception_handles_next_event(harness, webhook_server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(webhook.WebhookHandler, "handle_event", lambda *_: 1 / 0)
        harness.start(
            f'[[on_event]]\nwebhook = "http://127.0.0.1:{webhook_server.server_port}"'
        ).run_for(2, "green")
        wait_for_error(harness, "ZeroDivisionError")
    harness.run_for(2, "red")
    harness.run_until(lambda: webhook_server.posts and not harness.status.problems)
