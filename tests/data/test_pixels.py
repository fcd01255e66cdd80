import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.support.clips import convert_to_yuv
from edgeexit.camera.geometry import orient_image
from edgeexit.config.camera import CameraSettings
from edgeexit.data.pixels import YuvImage, scale_to_bgr
from edgeexit.errors import EdgeExitError
from edgeexit.runtime.model import Model
from edgeexit.runtime.preprocess import resize_into
from tests.camera.fakes import ORANGE_BGR, ORANGE_YUV
from tests.camera.scenes import create_background
from tests.models import create_colour_image, get_colour_bundle

NOISE = YuvImage.from_i420(np.random.default_rng(0).bytes(48 * 32 * 3 // 2), 48, 32)


@st.composite
def draw_slice(draw, length):
    start = draw(st.integers(0, length - 1))
    return slice(start, draw(st.integers(start + 1, length + 2)))


@pytest.mark.parametrize(("yuv", "bgr"), [((16, 128, 128), 16), (ORANGE_YUV, ORANGE_BGR)])
def test_to_bgr_any_color_is_full_range(yuv, bgr):
    data = bytes([yuv[0]] * 16 + [yuv[1]] * 4 + [yuv[2]] * 4)
    assert (YuvImage.from_i420(data, 4, 4).to_bgr() == bgr).all()


@settings(derandomize=True, deadline=None)
@given(draw_slice(32), draw_slice(48), st.integers(1, 40))
def test_crop_any_window_equals_the_crop_of_the_converted_frame(rows, columns, size):
    crop, expected = NOISE[rows, columns], NOISE.to_bgr()[rows, columns]
    assert crop.shape == expected.shape
    assert np.array_equal(crop.to_bgr(), expected)
    assert np.array_equal(crop.copy()[-1:, -1:].to_bgr(), expected[-1:, -1:])
    assert scale_to_bgr(crop, size, 7).shape == (7, size, 3)


def test_copy_reused_buffer_keeps_the_pixels():
    buffer = bytearray([50] * 16 + [128] * 8)
    copy = YuvImage.from_i420(buffer, 4, 4).copy()
    buffer[:16] = bytes(16)
    assert (copy.to_bgr() == 50).all()


@pytest.mark.parametrize("size", [28, 96, 160, 224])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("window", [np.s_[:, :], np.s_[31:451, 111:531], np.s_[201:260, 300:381]])
def test_resize_into_yuv_matches_bgr(size, channels, window):
    image = convert_to_yuv(create_background())[window]
    actual, expected = np.zeros((2, size, size, channels), np.uint8)
    resize_into(image, actual)
    resize_into(image.to_bgr(), expected)
    assert cv2.absdiff(actual, expected).mean() < 3


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("flip", ["none", "horizontal", "vertical"])
def test_orient_image_yuv_matches_bgr(rotate, flip):
    camera = CameraSettings(rotate=rotate, flip=flip, crop=(0.1, 0.2, 0.7, 0.5))
    expected = orient_image(NOISE.to_bgr(), camera)
    assert cv2.absdiff(orient_image(NOISE, camera).to_bgr(), expected).max() <= 2


def test_model_yuv_image_is_classified_and_an_empty_crop_is_refused():
    model, image = Model(get_colour_bundle()), convert_to_yuv(create_colour_image("red"))
    assert model.predict(image).label == "red"
    assert [prediction.label for prediction in model.refine(image)] == ["red"] * 3
    with pytest.raises(EdgeExitError, match="empty"):
        model.predict(image[5:5, :])
