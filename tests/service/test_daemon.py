"""The service's systemd notifications."""

import os
import signal
import socket

import cv2
import pytest

from edgeexit.service import reload
from edgeexit.service.loop import Service
from edgeexit.service.observer import Observer
from tests.models import create_colour_image
from tests.service.harness import ServiceProcess, write_config
from tests.waiting import TIMEOUT_S, wait_until


def receive_until(systemd, prefix):
    """Return the messages up to the first that starts with `prefix`."""
    messages = []

    def receive_message():
        messages.append(systemd.recv(4096).decode())
        return messages[-1].startswith(prefix)

    # The socket's timeout is no limit, because the watchdog messages keep arriving.
    wait_until(receive_message, interval=0)
    return messages


@pytest.fixture
def systemd():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("")
        listener.settimeout(TIMEOUT_S)
        yield listener


def test_notifier_start_pause_reload_restart_and_stop_are_sent(tmp_path, systemd):
    cv2.imwrite(str(tmp_path / "red.png"), create_colour_image("red"))
    camera = '[camera]\nsource = "red.png"\nloop = true'
    config = write_config(tmp_path, f'mode = "pause"\n{camera}')
    address = "@" + systemd.getsockname()[1:].decode()
    unit_environment = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "200000"}
    with ServiceProcess(config, env=os.environ | unit_environment) as service:
        receive_until(systemd, "READY=1")
        receive_until(systemd, "STATUS=pause")
        receive_until(systemd, "WATCHDOG=1")

        config.write_text("broken")
        service.process.send_signal(signal.SIGHUP)
        receive_until(systemd, "RELOADING=1\nMONOTONIC_USEC=")
        receive_until(systemd, "READY=1")
        assert "The old settings stay" in receive_until(systemd, "STATUS=pause: /")[-1]

        write_config(tmp_path, f'state_dir = "elsewhere"\n{camera}')
        assert "STOPPING=1" not in receive_until(systemd, "STATUS=balanced")
        service.process.send_signal(signal.SIGTERM)
        receive_until(systemd, "STOPPING=1")
        assert service.process.wait(TIMEOUT_S) == 0


def test_on_tick_first_model_still_loading_is_called(tmp_path, monkeypatch):
    class Watchdog(Observer):
        tick_count = 0

        def on_tick(self):
            self.tick_count += 1

    def load_after_tick(*arguments):
        wait_until(lambda: watchdog.tick_count)
        return load_model(*arguments)

    watchdog, load_model = Watchdog(), reload.load_configured_model
    monkeypatch.setattr(reload, "load_configured_model", load_after_tick)
    with Service(write_config(tmp_path), [watchdog]):
        assert watchdog.tick_count
