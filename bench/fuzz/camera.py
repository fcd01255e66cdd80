"""Fuzzes the CSI camera source: the camera list, log and frames that `rpicam-vid` writes.

Every frame that is read must be one that was sent, and never parts of two.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from unittest.mock import patch

import numpy as np

from bench.fuzz.cases import FuzzCase, install_program
from bench.fuzz.mutate import mutate_bytes, mutate_encoded, mutate_text
from edgeexit.camera import MotionGate, open_source
from edgeexit.camera.source import log as source_log
from edgeexit.config.camera import CameraSettings, MotionSettings
from edgeexit.data.pixels import YuvImage
from edgeexit.errors import EdgeExitError

_SCRIPT = '[ "$1" = --list-cameras ] && exec cat listing\ncat log >&2\nexec cat frames'
_LISTING = """Available cameras
-----------------
0 : imx219 [3280x2464 10-bit RGGB] (/base/soc/i2c0mux/i2c@1/imx219@10)
    Modes: 'SRGGB10_CSI2P' : 640x480 [206.65 fps - (1000, 752)/1280x960 crop]
1 : imx708 [4608x2592 10-bit RGGB] (/base/axi/i2c@80000/imx708@1a)
"""
_LOGS = (
    "#1 (15.00 fps) exp 33251.00 ag 8.00 dg 1.00\n",
    "INFO Camera camera.cpp:1215 configuring streams: (0) 128x96-YUV420 (1) 1640x1232-SBGGR10\n",
    "ERROR: *** no cameras available ***\n",
    "ERROR: *** failed to acquire camera /base/soc ***\n",
    "ERROR: *** unrecognised option '--focus' ***\n",
    "ERROR: Device timeout detected, attempting a restart!!!\n",
)
_FRAME_BYTES = 128 * 96 * 3 // 2


@contextmanager
def open_target(directory: Path) -> Iterator[FuzzCase]:
    def run_case(rng: Random) -> None:
        listing = _LISTING
        for _ in range(rng.choice([0, 1, 2, 6])):
            listing = mutate_text(rng, listing)
        log = b"".join(
            mutate_encoded(rng, line) if rng.random() < 0.7 else line.encode()
            for line in rng.choices(_LOGS, [10, 5, 1, 1, 2, 1], k=rng.randint(0, 4))
        )
        frames = mutate_bytes(rng, rng.randbytes(_FRAME_BYTES * rng.choice([0, 1, 2, 3, 9])))
        for name, content in {"listing": listing.encode(), "log": log, "frames": frames}.items():
            (directory / name).write_bytes(content)
        settings = CameraSettings(
            source=rng.choice(["csi", "csi:1"]),
            width=rng.choice([32, 128, 128, 129]),
            height=rng.choice([None, None, 33, 96]),
            settle_seconds=rng.choice([0, 0, 0.1]),
            timeout_seconds=600,
        )
        _check_frames(settings, frames)

    install_program(directory, "rpicam-vid", _SCRIPT)
    with (
        patch.dict(os.environ, PATH=f"{directory}{os.pathsep}{os.defpath}"),
        patch.object(source_log, "disabled", True),
    ):
        yield run_case


def _check_frames(settings: CameraSettings, sent: bytes) -> None:
    gate, frame_count = MotionGate(MotionSettings()), 0
    with open_source(settings) as source:
        while source.state != "failed":
            if frame := source.read(0.002):
                height, width = frame.picture.shape[:2]
                size = width * height * 3 // 2
                sent_frames = (
                    sent[offset : offset + size] for offset in range(0, len(sent) - size + 1, size)
                )
                images = (YuvImage.from_i420(data, width, height) for data in sent_frames)
                assert any(np.array_equal(frame.picture, image.to_bgr()) for image in images)
                gate.check(frame.image, frame.time)
                frame_count += 1
    # The source catches every exception, and reports an unexpected one as "failed with".
    assert "failed with" not in (source.error or ""), source.error
    if not frame_count:
        raise EdgeExitError(source.error)
