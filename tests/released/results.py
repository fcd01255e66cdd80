"""Reading stored files through edgeexit's interfaces.

The JSON files in `data/` hold what these functions returned on release 0.1.0.
"""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
import urllib.request
import zipfile
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

import cv2
import msgspec
import numpy as np

import edgeexit
from edgeexit.config.loader import load_config
from edgeexit.power import RunProgressFile
from tests.waiting import TIMEOUT_S, wait_until

RELEASED_COMMIT = "77ce6ee"
DATA_DIRECTORY = Path(__file__).with_name("data")
ROOT_PLACEHOLDER = "@ROOT@"
FILES_WITH_ABSOLUTE_PATHS = ("state/last-good.origin", "state/uploads/previous.json")
LOG_END = "2026-03-04"
EMBEDDED_IMAGE_COUNTS = {"fashion": 40, "general": 8}
GOALS = {
    "full": "full",
    "balanced": "balanced",
    "no rejection, 0.5": edgeexit.Goal(max_loss=0.5, unknown_percent=0),
    "no rejection, 10": edgeexit.Goal(max_loss=10, unknown_percent=0),
}
_EDGEEXIT = [sys.executable, "-m", "edgeexit"]
_PROCESS_OPTIONS = {"cwd": Path(edgeexit.__file__).parents[1], "text": True}


def read_released_file(name):
    """Return a file of `edgeexit/embedded` at the released commit, from git."""
    command = ["git", "show", f"{RELEASED_COMMIT}:edgeexit/embedded/{name}"]
    return subprocess.check_output(command, cwd=DATA_DIRECTORY, stderr=subprocess.DEVNULL)


def extract_embedded_bundle(name, directory):
    """Write a released embedded bundle into `directory`. Return its path and its test images."""
    path = directory / f"{name}.edgeexit"
    path.write_bytes(read_released_file(path.name))
    sample = np.load(io.BytesIO(read_released_file("fashion-sample.npz")))
    images = sample["pictures"][: EMBEDDED_IMAGE_COUNTS[name]]
    if name == "general":  # Tinted, so that the channel order matters.
        images = (images[..., None] * [0.4, 0.7, 1.0]).astype(np.uint8)
    return path, list(images)


def get_bundle_results(path, inputs):
    model = edgeexit.load(path)
    return {
        "label_digest": sha256("\n".join(model.labels).encode()).hexdigest(),
        "precisions": [segment.precision for segment in model.manifest.segments],
        "top_by_exit": [[dict(answer.top) for answer in model.refine(x)] for x in inputs],
        "decisions": {
            name: [f"{a.outcome} {a.label} {a.exit}" for a in model.predict_many(inputs, goal)]
            for name, goal in GOALS.items()
        },
    }


def get_config_results(path):
    config = load_config(path)
    modes = {
        name: {"goal": mode.goal, "pace": mode.rate_limit, "deadline_ms": mode.deadline_ms}
        for name, mode in config.get_fixed_modes().items()
    }
    text = msgspec.json.encode(
        {"config": config, "modes": modes},
        enc_hook=lambda value: float(value) if isinstance(value, float) else str(value),
    )
    return _parse_json(text.decode(), path.parent)


def copy_deployment(root):
    """Copy the stored config and state directory to `root`."""
    shutil.copytree(DATA_DIRECTORY / "deployment", root)
    shutil.copy(DATA_DIRECTORY / "fp32.edgeexit", root)
    for name in FILES_WITH_ABSOLUTE_PATHS:
        (root / name).write_text((root / name).read_text().replace(ROOT_PLACEHOLDER, str(root)))
    return root


def run_command(root, *arguments):
    command = [*_EDGEEXIT, *arguments, "--config", root / "edgeexit.toml"]
    return subprocess.check_output(
        command, env=os.environ | {"TZ": "UTC"}, timeout=TIMEOUT_S, **_PROCESS_OPTIONS
    )


def get_report_results(root):
    def get_report(*arguments):
        return run_command(root, "report", "--until", LOG_END, *arguments)

    return {
        "summary": json.loads(get_report("--json")),
        "last_days": json.loads(get_report("--json", "--since", "2026-03-02")),
        "events": [json.loads(line) for line in get_report("--events", "--json").splitlines()],
    }


def get_offline_results(root):
    """Return what is read from a state directory with no service running."""
    run = RunProgressFile(root / "state" / "run.json").load()
    return {
        "intervals": list(csv.DictReader(run_command(root, "report", "--csv").splitlines())),
        "status": _parse_json(run_command(root, "status", "--json"), root),
        "battery_run_elapsed_s": run.elapsed_s,
    }


@contextmanager
def run_service(root):
    """Run `edgeexit serve` on a still image. Yield a function that sends it an HTTP request."""
    (root / "frames").mkdir(exist_ok=True)
    cv2.imwrite(str(root / "frames" / "0.png"), np.full((48, 64, 3), (60, 200, 60), np.uint8))
    (root / "battery.txt").write_text("80 discharging\n")

    def get_page_url():
        assert process.poll() is None, "edgeexit serve has exited"
        with suppress(subprocess.CalledProcessError):  # There is no log before the first start.
            return json.loads(run_command(root, "status", "--json"))["page"]

    def send_request(path, method="GET", body=None):
        request = urllib.request.Request(f"{page_url.rstrip('/')}/api/{path}", body, method=method)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=120) as response:
            return response.read()

    command = [*_EDGEEXIT, "serve", "--config", root / "edgeexit.toml"]
    with subprocess.Popen(command, **_PROCESS_OPTIONS) as process:
        try:
            page_url = wait_until(get_page_url, 120, 0.2)
            yield send_request
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(TIMEOUT_S)
            process.kill()  # No effect if it has exited.
    assert process.returncode == 0


def get_service_results(root, events):
    """Return what a service that starts on the state directory serves of it."""
    with run_service(root) as send_request:
        teaching = _parse_json(send_request("teaching").decode(), root)
        # The service resumes the capture job, so its progress changes.
        assert teaching["capture"].pop("taken") >= 1
        del teaching["labels"][teaching["capture"]["label"]]
        with zipfile.ZipFile(io.BytesIO(send_request("pictures.zip"))) as archive:
            archived_names = sorted(n for n in archive.namelist() if not n.startswith("green/"))
        return {
            "teaching": teaching,
            "labelled": json.loads(send_request("pictures?label=red")),
            "unlabelled": json.loads(send_request("pictures")),
            "archived_names": archived_names,
            "snapshot_digests": {
                name: sha256(send_request(f"snapshots/{name}")).hexdigest()
                for name in (event["snapshot"] for event in events)
                if name
            },
            "rollback": _parse_json(send_request("model/rollback", "POST").decode(), root),
        }


def _parse_json(text, root):
    return json.loads(text.replace(str(root), ROOT_PLACEHOLDER))
