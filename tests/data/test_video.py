import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

from edgeexit import EdgeExitError
from edgeexit.camera import open_source
from edgeexit.config.camera import CameraSettings
from edgeexit.data.video import read_video

FRAME_COUNT = 30


def write_noise_video(path):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 10, (64, 48))
    for frame in np.random.default_rng(0).integers(0, 255, (FRAME_COUNT, 48, 64, 3), np.uint8):
        writer.write(frame)
    writer.release()
    data = path.read_bytes()
    return move_index_to_front(data) if path.suffix == ".mov" else data


def move_index_to_front(mp4):
    """Return `mp4` in the fast-start layout, which is still playable when truncated."""
    media, index = mp4.index(b"mdat") - 4, mp4.rindex(b"moov") - 4
    moov = bytearray(mp4[index:])
    table = moov.index(b"stco") + 8
    offsets = np.frombuffer(moov, ">u4", int.from_bytes(moov[table : table + 4]), table + 4)
    offsets += len(moov)
    return mp4[:media] + moov + mp4[media:index]


def count_frames_before_error(path, message):
    frames = []
    with pytest.raises(EdgeExitError, match=message):
        frames.extend(read_video(path))
    return len(frames)


@pytest.mark.parametrize("name", ["a.avi", "a.mkv", "a.mov"])
def test_read_video_truncated_file_yields_its_frames_and_then_raises(tmp_path, name):
    path = tmp_path / name
    content = write_noise_video(path)
    for intact in (content, content + b"\x7f\xff\xff\xffmakers add trailers"):
        path.write_bytes(intact)
        assert len(list(read_video(path))) == FRAME_COUNT
    path.write_bytes(content[: len(content) * 2 // 3])
    assert 15 < count_frames_before_error(path, f"The end of .*{name} is missing") < 25


def test_read_video_undeclared_size_is_not_truncation(tmp_path):
    data = bytearray(write_noise_video(tmp_path / "a.mkv"))
    size = data.index(b"\x18\x53\x80\x67") + 4
    data[size : size + 8] = b"\x01" + b"\xff" * 7
    (tmp_path / "a.mkv").write_bytes(data)
    assert len(list(read_video(tmp_path / "a.mkv"))) == FRAME_COUNT


def test_read_video_corrupt_section_is_skipped(tmp_path, caplog):
    data = bytearray(write_noise_video(tmp_path / "a.mov"))
    tenth = len(data) // 10
    data[3 * tenth : 4 * tenth] = bytes(tenth)
    (tmp_path / "a.mov").write_bytes(data)
    assert 24 < count_frames_before_error(tmp_path / "a.mov", "Part of .* is damaged") < FRAME_COUNT
    with open_source(CameraSettings(source=str(tmp_path / "a.mov"))) as source:
        assert 24 < sum(1 for _ in iter(source.read, None)) < FRAME_COUNT
    assert caplog.text.count("is damaged") == 1


def test_open_ffmpeg_corrupt_file_prints_nothing(tmp_path):
    """In a new process: its log level is fixed at its first use, and other tests write videos."""
    (tmp_path / "bad.mp4").write_bytes(bytes(5000))
    code = "import sys; from edgeexit.data.video import open_ffmpeg; open_ffmpeg(sys.argv[1])"
    command = [sys.executable, "-c", code, tmp_path / "bad.mp4"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
