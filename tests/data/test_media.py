"""Detecting a file's format from its content, and reading all of its frames."""

import io
import json
import os
import shutil
import subprocess

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edgeexit import EdgeExitError
from edgeexit.cli import main
from edgeexit.data.datasets import read_labelled_images, scan_classes
from edgeexit.data.images import read_image
from edgeexit.data.inputs import read_inputs, read_unlabelled_images

LEVELS = [20, 80, 140, 200]


def create_frames(size=(176, 144)):
    return [Image.new("RGB", size, (level,) * 3) for level in LEVELS]


def encode_image(image, image_format="JPEG", **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def create_noise_image():
    return Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 56, 3), np.uint8))


def assert_all_frames_read(directory):
    _, indices, frames = zip(*read_inputs([directory], 32), strict=True)
    assert indices == (0, 1, 2, 3), frames
    assert [frame.mean() for frame in frames] == pytest.approx(LEVELS, abs=5)
    assert len(list(read_unlabelled_images([directory], 100, 32))) == len(LEVELS)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg encodes the samples")
@pytest.mark.parametrize(
    "suffix",
    [".ts", ".m2ts", ".3gp", ".h264", ".wmv", ".mjpeg", ".flv", ".mp4", ".mkv", ".avi", ".vob"],
)
def test_read_inputs_video_under_any_name_yields_every_frame(tmp_path, suffix):
    path = tmp_path / f"clip{suffix}"
    command = ["ffmpeg", "-v", "error", "-f", "image2pipe", "-i", "-", "-pix_fmt", "yuv420p", path]
    frames = b"".join(encode_image(frame, "PNG") for frame in create_frames())
    subprocess.run(command, input=frames, check=True)
    for name in (path.name.upper(), "clip", "clip.jpg", "clip.txt", os.fsdecode(b"caf\xe9.mp4")):
        path = path.rename(tmp_path / name)
        assert_all_frames_read(tmp_path)


@pytest.mark.parametrize("image_format", ["GIF", "WEBP", "PNG", "TIFF"])
def test_read_inputs_animation_or_pages_yields_every_frame(tmp_path, image_format):
    first, *others = create_frames()
    first.save(tmp_path / "frames", image_format, save_all=True, append_images=others)
    assert_all_frames_read(tmp_path)


@pytest.mark.parametrize("name", ["a.mjpeg", "a.jpg"])
@pytest.mark.parametrize(
    ("prefix", "suffix"),
    [(b"", b""), (b"", bytes(31)), (b"--frame\r\nContent-Type: image/jpeg\r\n\r\n", b"\r\n")],
)
def test_read_inputs_jpeg_stream_yields_every_frame(tmp_path, name, prefix, suffix):
    thumbnail = encode_image(Image.new("RGB", (8, 8)))
    frames = [encode_image(frame, comment=thumbnail) for frame in create_frames()]
    (tmp_path / name).write_bytes(b"".join(prefix + frame + suffix for frame in frames))
    assert_all_frames_read(tmp_path)


def test_read_inputs_jpeg_stream_with_a_truncated_frame_yields_the_others_and_an_error(tmp_path):
    frame = encode_image(create_noise_image())
    (tmp_path / "a.mjpeg").write_bytes(frame * 2 + frame[:-500] + frame)
    *frames, (_, _, error) = read_inputs([tmp_path], 32)
    assert len(frames) == 3
    assert "only 3 frames" in str(error)


def test_read_inputs_photo_with_auxiliary_images_yields_one_still(tmp_path):
    first, *others = create_frames()
    first.save(tmp_path / "stereo.jpg", "MPO", save_all=True, append_images=others)
    preview = first.resize((16, 16))
    (tmp_path / "preview.jpg").write_bytes(encode_image(first) + encode_image(preview))
    (tmp_path / "trailer.jpg").write_bytes(encode_image(first) + b"\xff\xd8\xff maker data")
    first, preview = first.copy(), preview.copy()  # without the JPEG encoder's settings
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    first.save(tmp_path / "pyramid.tif", save_all=True, append_images=[preview])
    records = list(read_inputs([tmp_path], 200))
    assert [(index, image.shape) for _, index, image in records] == [(None, (144, 176, 3))] * 4


@pytest.mark.parametrize("image_format", ["GIF", "WEBP", "PNG", "TIFF"])
def test_read_inputs_truncated_animation_reports_an_error(tmp_path, image_format):
    first, *others = (create_noise_image().rotate(angle) for angle in (0, 10, 20))
    content = encode_image(first, image_format, save_all=True, append_images=others)
    (tmp_path / "cut").write_bytes(content[: len(content) * 5 // 6])
    *_, (_, _, error) = read_inputs([tmp_path], 32)
    assert isinstance(error, EdgeExitError)
    assert "cut" in str(error)


JPEG_OPTIONS = [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"subsampling": 0}]


@pytest.mark.parametrize("options", JPEG_OPTIONS)
@pytest.mark.parametrize("missing_bytes", [1, 2])
def test_read_image_jpeg_without_end_marker_equals_the_complete_file(
    tmp_path, options, missing_bytes
):
    content = encode_image(create_noise_image(), **options)
    (tmp_path / "whole.jpg").write_bytes(content)
    (tmp_path / "cut.jpg").write_bytes(content[:-missing_bytes])
    for min_side in (None, 8):
        whole, cut = (read_image(tmp_path / name, min_side) for name in ("whole.jpg", "cut.jpg"))
        assert np.array_equal(whole, cut)


def test_read_image_jpeg_truncated_at_a_restart_marker_raises(tmp_path):
    content = encode_image(create_noise_image(), restart_marker_rows=1)
    (tmp_path / "cut.jpg").write_bytes(content[: content.rindex(b"\xff\xd1")])
    with pytest.raises(EdgeExitError, match=r"cut\.jpg"):
        read_image(tmp_path / "cut.jpg")


@given(missing_bytes=st.integers(4, 1500), restart_rows=st.integers(0, 1))
def test_read_image_jpeg_without_some_data_raises(tmp_path_factory, missing_bytes, restart_rows):
    path = tmp_path_factory.getbasetemp() / "cut.jpg"
    content = encode_image(create_noise_image(), restart_marker_rows=restart_rows)
    path.write_bytes(content[:-missing_bytes])
    with pytest.raises(EdgeExitError, match=r"cut\.jpg"):
        read_image(path)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    ("name", "channels"),
    [("a.png", 1), ("a.png", 3), ("a.tiff", 1), ("a.tiff", 3), ("a.pgm", 1), ("a.ppm", 3)],
)
def test_read_image_sensor_data_in_16_bits_equals_8_bits(tmp_path, bit_depth, name, channels):
    expected = np.asarray(create_noise_image())[..., :channels]
    cv2.imwrite(str(tmp_path / name), expected.astype(np.uint16) << (bit_depth - 8))
    assert np.abs(read_image(tmp_path / name).astype(int) - expected).max() <= 1


@pytest.mark.parametrize("channels", [1, 3])
def test_read_image_dark_full_range_16_bits_stays_dark(tmp_path, channels):
    expected = np.asarray(create_noise_image())[..., :channels] // 20
    cv2.imwrite(str(tmp_path / "a.png"), expected.astype(np.uint16) * 257)
    assert (read_image(tmp_path / "a.png") == expected).all()


def test_read_image_float_tiff_names_the_file(tmp_path):
    Image.new("F", (8, 8)).save(tmp_path / "depth.tiff")
    with pytest.raises(EdgeExitError, match=r"depth\.tiff holds floats"):
        read_image(tmp_path / "depth.tiff")


def test_scan_classes_any_suffix_reads_images_and_names_videos(tmp_path, log_messages):
    (directory := tmp_path / "fox").mkdir()
    for name in ("1.jpe", "2", "3.dng"):
        (directory / name).write_bytes(encode_image(create_noise_image(), "TIFF"))
    (directory / "4.MTS").write_bytes((b"\0\0\0\0G" + bytes(187)) * 8)
    (directory / "notes.txt").write_text("BMW\nP1 is the first camera")
    images = list(read_labelled_images(scan_classes(tmp_path).list_with_targets(["fox"]), 32))
    assert len(images) == 2
    [message] = log_messages
    assert "4.MTS is a video" in message


def test_predict_mixed_directory_counts_read_and_skipped_files(colour_path, tmp_path):
    first, *others = create_frames()
    first.save(tmp_path / "photo", "JPEG")
    first.save(tmp_path / "animation.gif", save_all=True, append_images=others)
    (tmp_path / "damaged.jpg").write_text("Not found")
    (tmp_path / "playlist.m3u8").write_text("#EXTM3U\n#EXTINF:1,\nanimation.gif\n")
    (tmp_path / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    os.mkfifo(tmp_path / "pipe")

    result = CliRunner().invoke(main, ["predict", str(colour_path), str(tmp_path)])

    assert (result.exit_code, len(result.stdout.splitlines())) == (1, 5)
    assert result.stderr.splitlines()[-2:] == [
        "Read 1 image and 1 video (4 frames), with 1 error.",
        "Skipped 2 files in no supported image or video format: "
        f"{tmp_path / 'pipe'}, {tmp_path / 'playlist.m3u8'}.",
    ]


@pytest.mark.parametrize("as_json", [False, True])
def test_predict_control_characters_in_names_are_escaped(colour_path, tmp_path, as_json):
    stem = "a\x1b]0;title\x07\n\x9b2J\u202e é\u200c"
    create_frames()[0].save(tmp_path / f"{stem}.png")
    for suffix in (".jpg", ".txt"):
        (tmp_path / f"{stem}{suffix}").write_text("text")

    arguments = ["predict", str(colour_path), str(tmp_path), *["--json"] * as_json]
    result = CliRunner().invoke(main, arguments, color=True)

    assert not set(result.output) & set("\x1b\x07\x9b\u202e")
    assert (len(result.stdout.splitlines()), len(result.stderr.splitlines())) == (1, 3)
    if as_json:
        assert json.loads(result.stdout)["source"] == str(tmp_path / f"{stem}.png")
    else:
        assert "a\\x1b]0;title\\x07\\n\\x9b2J\\u202e é\u200c.png: " in result.stdout
