import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeexit.config.camera import CameraSettings, MotionSettings


@pytest.mark.parametrize(
    ("source", "kind", "name"),
    [
        (" Auto ", "auto", "auto"),
        ("CSI:1", "csi", "csi:1"),
        (0, "usb", "/dev/video0"),
        ("2", "usb", "/dev/video2"),
        ("/dev/v4l/by-id/cam", "usb", "/dev/v4l/by-id/cam"),
        ("RTSP://me:p@ss@Door.local:554/live", "stream", "rtsp://Door.local:554"),
        ("http://[::1]:81/user=me_password=x", "stream", "http://[::1]:81"),
        ("rtsp://me:12/34@door/live", "stream", "rtsp://***"),
        ("clips/me@home 12:30.mp4", "file", "clips/me@home 12:30.mp4"),
        ("12:30/what?.mp4", "file", "12:30/what?.mp4"),
        ("2026.10.01/cam:1.mp4", "file", "2026.10.01/cam:1.mp4"),
    ],
)
def test_camera_settings_source_gives_kind_and_name(source, kind, name):
    camera = CameraSettings(source=source)
    assert (camera.kind, camera.name) == (kind, name)


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from(
        [
            "rtsp://me:{}@door/live",
            "http://door:81/video?user=me&password={}",
            "rtsp:/me:{}@door/live",
            "rtsp//me:{}@door/live",
            "me:{}@door/live",
            "door:80/video.cgi?user=a&pwd={}",
            "door/video.cgi?user=a&key={}",
            "//door/video.cgi?auth={}",
            "door:554/user=a_password={}_channel=1",
            "door:8080/{}/stream",
            "192.168.1.9/{}/stream",
            "[::1]:81/{}",
            "door.local/{}",
            "ftp://me:{}@door",
        ]
    ),
    st.text("@/?#:%& \\x1", max_size=4),
)
def test_camera_settings_any_address_form_hides_the_password(template, middle):
    try:
        camera = CameraSettings(source=template.format(f"zq{middle}zq"))
        output = repr(camera) + camera.name
    except ValueError as error:
        output = str(error)
    assert "zq" not in output


@pytest.mark.parametrize(
    "options", ["--ev 1 --tuning-file 'a b'", ["--ev 1", "--tuning-file", "a b"]]
)
def test_camera_settings_options_accept_a_string_or_a_list(options):
    camera = msgspec.convert({"options": options}, CameraSettings)
    assert camera.arguments == ["--ev", "1", "--tuning-file", "a b"]


@pytest.mark.parametrize(
    ("struct", "table", "message"),
    [
        (CameraSettings, {"source": " "}, "source is empty"),
        (CameraSettings, {"options": "--width=100"}, "Use the setting width"),
        (CameraSettings, {"options": "--codec h264"}, "Remove it"),
        (CameraSettings, {"options": "--info-text 'a"}, "never closed"),
        (CameraSettings, {"crop": [0.5, 0, 0.8, 1]}, "leaves the frame"),
        (CameraSettings, {"rotate": 45}, "rotate"),
        (MotionSettings, {"masks": [[0, 0, 0, 1]]}, "is empty"),
        (MotionSettings, {"threshold": float("nan")}, "threshold"),
    ],
)
def test_settings_invalid_value_is_named(struct, table, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        msgspec.convert(table, struct)
