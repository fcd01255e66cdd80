import zlib

import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from edgeexit.bundle.manifest import Input
from edgeexit.runtime.preprocess import resize_image, resize_into

SIDES = st.integers(1, 300)


@given(
    height=SIDES,
    width=SIDES,
    size=st.integers(1, 64),
    is_grey=st.booleans(),
    is_grey_target=st.booleans(),
)
def test_resize_into_any_shape_fills_buffer_in_place(height, width, size, is_grey, is_grey_target):
    image = np.full((height, width) if is_grey else (height, width, 3), 77, np.uint8)
    buffer = np.zeros((1, size, size, 1 if is_grey_target else 3), np.uint8)
    resize_into(image, buffer[0])
    assert (buffer == 77).all()


def test_resize_into_same_size_copies_unchanged():
    colour = np.random.default_rng(0).integers(0, 255, (5, 7, 3), np.uint8)
    for image, channels in ((colour, 3), (colour[..., 0], 1)):
        target = np.zeros((5, 7, channels), np.uint8)
        resize_into(image, target)
        assert (target.squeeze() == image).all()


def test_resize_image_large_frame_is_close_to_area_average():
    coarse = np.random.default_rng(0).integers(0, 255, (30, 60, 3), np.uint8)
    frame = cv2.resize(coarse, (1920, 1080), interpolation=cv2.INTER_CUBIC)
    exact = cv2.resize(frame, (96, 96), interpolation=cv2.INTER_AREA)
    assert np.abs(resize_image(frame, 96, 96).astype(int) - exact).mean() < 2


@given(height=SIDES, width=SIDES, crop=st.floats(0.1, 1), keep_aspect=st.booleans())
def test_select_region_any_image_gives_centred_crop(height, width, crop, keep_aspect):
    rows, columns = np.indices((height, width))
    model_input = Input("image", 40, 20, 3, crop=crop, keep_aspect=keep_aspect)
    region = model_input.select_region(np.dstack([rows, columns]))
    centre = region.mean(axis=(0, 1))
    assert np.abs(centre - (np.array([height, width]) - 1) / 2).max() <= 0.5
    expected_width = crop * (min(width, 2 * height) if keep_aspect else width)
    expected_height = expected_width / 2 if keep_aspect else crop * height
    assert np.abs(np.subtract(region.shape[:2], (expected_height, expected_width))).max() <= 1


def test_resize_into_gives_the_same_bytes_on_every_processor():
    """The checksums are those of x86 and of an emulated Cortex-A53."""
    image = (np.arange(192 * 234 * 3) ** 2 % 251).astype(np.uint8).reshape(192, 234, 3)
    targets = [np.zeros((size, size, 3), np.uint8) for size in (96, 160)]
    for target in targets:
        resize_into(image, target)
    assert [zlib.crc32(target) for target in targets] == [2240835401, 4285502064]
