import cv2
import numpy as np
import pytest

from edgeexit.camera import open_source
from edgeexit.config.camera import CameraSettings
from edgeexit.errors import EdgeExitError
from tests.camera.fakes import read_until, write_video


def create_barcode(number):
    bits = [255 * (number >> bit & 1) for bit in range(8)]
    return np.broadcast_to(np.repeat(bits, 16)[None, :, None], (32, 128, 3)).astype(np.uint8)


def read_barcode(frame):
    return sum(1 << bit for bit in range(8) if frame.picture[16, 16 * bit + 8, 0] > 127)


@pytest.fixture
def video_path(tmp_path):
    return write_video(tmp_path / "12:30 clip.MP4", [create_barcode(n) for n in range(100)], fps=10)


@pytest.fixture
def directory(tmp_path):
    for number in (1, 2, 10):
        cv2.imwrite(str(tmp_path / f"image {number}.PNG"), create_barcode(number))
    return tmp_path


def open_playback(path, clock, **settings):
    return open_source(CameraSettings(source=str(path), **settings), clock)


def test_playback_video_yields_every_frame_with_its_timestamp(video_path, clock):
    with open_playback(video_path, clock) as source:
        frames = [(frame.time, read_barcode(frame)) for frame in iter(source.read, None)]
        assert frames == [(pytest.approx(n / 10), n) for n in range(100)]
        assert (source.is_live, source.state, source.frame_count) == (False, "ended", 100)


def test_playback_loop_keeps_timestamps_increasing(video_path, clock):
    with open_playback(video_path, clock, loop=True, realtime=False) as source:
        times = [source.read().time for _ in range(250)]
    assert times == pytest.approx([n / 10 for n in range(250)])


def test_playback_image_accessed_after_next_read_raises(video_path, clock):
    with open_playback(video_path, clock) as source:
        first, _ = source.read(), source.read()
        with pytest.raises(RuntimeError):
            read_barcode(first)


def test_playback_realtime_yields_the_current_frame(video_path, clock):
    start = clock.now
    with open_playback(video_path, clock, realtime=True) as source:
        assert read_barcode(source.read(0)) == 0
        assert source.read(0.01) is None
        for elapsed, number in [(0.15, 1), (0.55, 5), (6.07, 60), (50, 99)]:
            clock.now = start + elapsed
            frame = source.read(30)
            assert read_barcode(frame) == number
            assert frame.time == pytest.approx(start + number / 10)
        assert source.read(0) is None
        assert source.state == "ended"


def test_playback_loop_defaults_to_realtime_and_seeks_over_long_gaps(video_path, clock):
    with open_playback(video_path, clock, loop=True) as source:
        source.read(0)
        for number in (43, 86, 29):
            clock.now += 86_400 + 4.3
            frame = source.read(30)
            assert read_barcode(frame) == pytest.approx(number, abs=1)
            assert frame.time == pytest.approx(clock.now, abs=0.11)


def test_playback_directory_uses_natural_order_and_skips_corrupt_images(directory, clock, caplog):
    (directory / "image 3.jpg").write_bytes(b"cut short")
    with open_playback(directory, clock, loop=True, realtime=False, fps=2) as source:
        frames = [(frame.time, read_barcode(frame)) for frame in (source.read() for _ in range(6))]
    assert frames == [(0, 1), (0.5, 2), (1.5, 10), (2, 1), (2.5, 2), (3.5, 10)]
    assert len(caplog.messages) == 1


def test_playback_directory_loops_in_realtime(directory, clock):
    with open_playback(directory, clock, loop=True) as source:
        numbers = []
        for step in (0, 1, 1, 1, 3001):
            clock.now += step
            numbers.append(read_barcode(source.read(30)))
    assert numbers == [1, 2, 10, 1, 2]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"rotate": 90}, [[4, 1], [5, 2], [6, 3]]),
        ({"rotate": 180}, [[6, 5, 4], [3, 2, 1]]),
        ({"flip": "horizontal"}, [[3, 2, 1], [6, 5, 4]]),
        ({"flip": "vertical"}, [[4, 5, 6], [1, 2, 3]]),
        ({"crop": (0.33, 0.5, 0.67, 0.5)}, [[5, 6]]),
        ({"rotate": 270, "flip": "horizontal", "crop": (0, 0, 0.5, 1)}, [[6], [5], [4]]),
    ],
)
def test_playback_orientation_rotates_then_flips_then_crops(tmp_path, clock, settings, expected):
    cv2.imwrite(str(tmp_path / "one.png"), np.array([[1, 2, 3], [4, 5, 6]], np.uint8))
    with open_playback(tmp_path / "one.png", clock, **settings) as source:
        assert source.read().picture[..., 0].tolist() == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [("absent.mp4", "does not exist"), ("bad.mp4", "no frame"), ("", "no frame")],
)
def test_open_source_unplayable_path_raises(tmp_path, clock, name, message):
    (tmp_path / "bad.mp4").write_bytes(bytes(5000))
    with pytest.raises(EdgeExitError, match=message):
        open_playback(tmp_path / name, clock)


def test_playback_real_video_yields_every_frame(shared_data, clock):
    path = shared_data / "video/car-detection.mp4"
    with open_playback(path, clock) as source:
        times = [frame.time for frame in iter(source.read, None)]
    assert len(times) == cv2.VideoCapture(str(path)).get(cv2.CAP_PROP_FRAME_COUNT)
    assert np.diff(times) == pytest.approx(0.08)


@pytest.mark.parametrize("realtime", [False, True])
@pytest.mark.parametrize("is_directory", [False, True])
def test_playback_looped_path_removed_fails_and_recovers(tmp_path, clock, is_directory, realtime):
    path = tmp_path / ("images" if is_directory else "clip.mp4")
    if is_directory:
        path.mkdir()
        cv2.imwrite(str(path / "one.png"), create_barcode(7))
    else:
        write_video(path, [create_barcode(7)] * 3, fps=1)

    def advance_clock(condition):
        clock.now += 1
        return condition

    with open_playback(path, clock, loop=True, realtime=realtime) as source:
        first = source.read()
        path.rename(tmp_path / "elsewhere")
        read_until(source, lambda _: advance_clock(source.state != "running"))
        assert (source.state, "missing" in source.error) == ("failed", True)
        (tmp_path / "elsewhere").rename(path)
        frame = read_until(source, lambda frame: frame)
        assert (read_barcode(frame), source.state, source.error) == (7, "running", None)
        assert frame.time > first.time
