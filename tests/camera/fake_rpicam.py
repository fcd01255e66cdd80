"""A fake rpicam-vid. `FakeCsiCamera` in fakes.py installs and configures it.

It uses only the standard library, so that it starts quickly.
"""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

SENSOR_PATH = "/base/soc/i2c0mux/i2c@1/imx219@10"
V4L2_ERROR = (
    "[0:00:52.243] [982] ERROR V4L2 v4l2_videodevice.cpp:1047 "
    "/dev/video0[13:cap]: Unable to set format:"
)
NOT_CONFIGURED = "ERROR: *** failed to configure streams ***"
STARTUP_ERRORS = {
    "missing": "ERROR: *** no cameras available ***",
    "busy": "Pipeline handler in use by another process\n"
    f"ERROR: *** failed to acquire camera {SENSOR_PATH} ***",
    "busy-v4l2": f"{V4L2_ERROR} Device or resource busy\n{NOT_CONFIGURED}",
    "bad-format": f"{V4L2_ERROR} Invalid argument\n{NOT_CONFIGURED}",
}
# By sensor size: each mode's size, and the origin and size of its crop.
MODES = {
    "3280x2464": [
        ("640x480", "(1000, 752)/1280x960"),
        ("1640x1232", "(0, 0)/3280x2464"),
        ("1920x1080", "(680, 692)/1920x1080"),
        ("3280x2464", "(0, 0)/3280x2464"),
    ],
    "4608x2592": [
        ("1536x864", "(768, 432)/3072x1728"),
        ("2304x1296", "(0, 0)/4608x2592"),
        ("4608x2592", "(0, 0)/4608x2592"),
    ],
    "2592x1944": [
        ("640x480", "(16, 0)/2560x1920"),
        ("1296x972", "(0, 0)/2592x1944"),
        ("1920x1080", "(348, 434)/1928x1080"),
        ("2592x1944", "(0, 0)/2592x1944"),
    ],
    "1456x1088": [("1456x1088", "(0, 0)/1456x1088")],
}


def print_stderr(text):
    print(text, file=sys.stderr, flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--list-cameras", "-n", "--flush", "--hflip", "--vflip"):
        parser.add_argument(flag, action="store_true")
    for option in "-t -o --codec --mode --camera --ev --autofocus-mode --lens-position".split():  # noqa: SIM905
        parser.add_argument(option)
    parser.add_argument("--width", type=int, default=640)
    parser.add_argument("--height", type=int, default=480)
    parser.add_argument("--framerate", type=float, default=30)
    arguments, unknown = parser.parse_known_args()
    if unknown:
        print_stderr(f"ERROR: *** unrecognised option '{unknown[0]}' ***")
        sys.exit(255)
    return arguments


def create_frame(directory, control, width, height, frame_index):
    if control["image"]:
        return bytearray((directory / control["image"]).read_bytes())
    y, u, v = control["yuv"]
    if frame_index < control["dark_frames"]:
        y = y * (frame_index + 1) // (control["dark_frames"] + 1)
    stride = -(-width // control["align"]) * control["align"]

    def create_plane(value, scale):
        row = bytes([value]) * (width // scale) + bytes((stride - width) // scale)
        return row * (height // scale)

    return bytearray(create_plane(y, 1) + create_plane(u, 2) + create_plane(v, 2))


def write_in_chunks(frame):
    remaining = memoryview(frame)
    for size in (1, 4099, len(frame) // 3):
        remaining = remaining[os.write(1, remaining[:size]) :]
    while remaining:
        remaining = remaining[os.write(1, remaining) :]


def stream_frames(directory, arguments):
    started_at = time.monotonic()
    size = f"{arguments.width}x{arguments.height}"
    print_stderr(
        f"INFO Camera camera.cpp:1215 configuring streams: (0) {size}-YUV420/sYCC (1) 1640x1232"
    )
    for frame_index in range(sys.maxsize):
        control = json.loads((directory / "control.json").read_text())
        fault = control["fault"]
        if fault in STARTUP_ERRORS:
            print_stderr(STARTUP_ERRORS[fault])
            sys.exit(255)
        frame = create_frame(directory, control, arguments.width, arguments.height, frame_index)
        # The first pixel simulates sensor noise. The second gives the image some contrast.
        frame[0] = 0 if fault == "frozen" else os.urandom(1)[0]
        frame[1] = 255
        if fault == "partial":
            write_in_chunks(frame[: len(frame) // 2])
            sys.exit(1)
        if fault == "cable":
            print_stderr("Camera frontend has timed out!")
            print_stderr("ERROR: Device timeout detected, attempting a restart!!!")
        elif fault == "hung":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if os.getppid() == 1:
                return
        elif frame_index >= control["withheld_frames"]:
            write_in_chunks(frame)
            print_stderr(
                f"#{frame_index} ({arguments.framerate:.2f} fps) exp 33251.00 ag 8.00"
                + control["stderr_text"]
            )
        time.sleep(max(0, started_at + (frame_index + 1) / arguments.framerate - time.monotonic()))


def main():
    directory = Path(sys.argv.pop(1))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with (directory / "calls.jsonl").open("a") as calls:
        calls.write(json.dumps(sys.argv[1:]) + "\n")
    arguments = parse_arguments()
    control = json.loads((directory / "control.json").read_text())
    print_stderr("[0:00:41.208] [1024]  INFO Camera camera_manager.cpp:327 libcamera v0.4.0")
    if not arguments.list_cameras:
        stream_frames(directory, arguments)
    elif control["fault"] == "missing":
        print("No cameras available!")
    else:
        print("Available cameras\n-----------------")
        print(f"0 : imx219 [{control['sensor']} 10-bit RGGB] ({SENSOR_PATH})")
        for index, (size, crop) in enumerate(control["modes"] or MODES.get(control["sensor"], [])):
            heading = "" if index else "Modes: 'SRGGB10_CSI2P' :"
            print(f"{heading:>28} {size} [30.00 fps - {crop} crop]")


if __name__ == "__main__":
    main()
