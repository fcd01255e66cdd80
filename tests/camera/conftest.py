import pytest

from bench.support.clips import convert_to_yuv
from tests.camera.fakes import FakeClock, FakeCsiCamera


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture(params=["bgr", "yuv"])
def convert(request):
    """A function that converts a BGR array to each pixel format that sources produce."""
    return convert_to_yuv if request.param == "yuv" else lambda image: image


@pytest.fixture
def csi_camera(tmp_path, monkeypatch):
    camera = FakeCsiCamera(tmp_path / "bin")
    monkeypatch.setenv("PATH", camera.path)
    return camera
