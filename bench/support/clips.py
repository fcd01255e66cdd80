"""Synthetic clips of labelled photos, with sensor noise and brightness drift."""

import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from cv2.typing import MatLike

from edgeexit.camera import Box
from edgeexit.data.images import find_images, read_image
from edgeexit.data.pixels import FrameImage, YuvImage, convert_to_bgr

FPS = 15


class Photo(NamedTuple):
    path: Path
    label: str


class ClipFrame(NamedTuple):
    """A frame and its ground truth, whose fields are None while no photo is visible."""

    time: float
    image: FrameImage
    photo_index: int | None = None
    label: str | None = None
    box: Box | None = None


def list_labelled_photos(
    directory: Path, max_count: int | None = None, seed: int = 0
) -> list[Photo]:
    """Return the photos of a directory per class, shuffled."""
    photos = [Photo(path, path.parent.name) for path in find_images(directory)]
    random.Random(seed).shuffle(photos)
    return photos[:max_count]


class NoisySensor:
    """Adds Gaussian noise, and varies the brightness by `drift` with a period of about a minute."""

    def __init__(
        self, size: tuple[int, int], noise: float = 4.0, drift: float = 0.2, seed: int = 0
    ) -> None:
        self._rng = np.random.default_rng(seed)
        self._shape = (size[1], size[0], 3)
        self._drift = drift
        # Slicing this pool at a random offset is much faster than drawing noise for each frame.
        pool = self._rng.normal(0, noise, 2 * math.prod(self._shape))
        self._noise = pool.round().astype(np.int8)

    def expose(self, scene: MatLike, time: float) -> MatLike:
        brightness_offset = 0.75 * math.sin(2 * math.pi * time / 60) + 0.25 * math.sin(
            2 * math.pi * time / 11
        )
        lit_scene = cv2.convertScaleAbs(scene, alpha=1 + self._drift * brightness_offset)
        start = self._rng.integers(lit_scene.size)
        noise = self._noise[start : start + lit_scene.size].reshape(self._shape)
        return cv2.add(lit_scene, noise, dtype=cv2.CV_8U)


def encode_i420(image: MatLike) -> bytes:
    """Return a BGR image as the full-range I420 frame that `rpicam-vid` would send."""
    luma, v, u = cv2.split(cv2.cvtColor(image, cv2.COLOR_BGR2YCrCb))
    u, v = (cv2.resize(plane, None, fx=0.5, fy=0.5) for plane in (u, v))
    return luma.tobytes() + u.tobytes() + v.tobytes()


def convert_to_yuv(image: MatLike) -> YuvImage:
    """Return a BGR image as a CSI camera's source gives it."""
    return YuvImage.from_i420(encode_i420(image), image.shape[1], image.shape[0])


def generate_slideshow(
    photos: Sequence[Photo], size: tuple[int, int] = (640, 480), seconds: float = 2.0, seed: int = 0
) -> Iterator[ClipFrame]:
    """Yield each photo filling the frame for `seconds`."""
    sensor = NoisySensor(size, seed=seed)
    frames_per_photo = round(seconds * FPS)
    for photo_index, photo in enumerate(photos):
        scene = cv2.resize(read_image(photo.path), size)
        for frame_index in range(
            photo_index * frames_per_photo, (photo_index + 1) * frames_per_photo
        ):
            time = frame_index / FPS
            yield ClipFrame(
                time, sensor.expose(scene, time), photo_index, photo.label, Box(0, 0, *size)
            )


def generate_small_subjects(
    photos: Sequence[Photo],
    background: MatLike,
    size: tuple[int, int] = (1280, 720),
    width: int = 160,
    visible_s: float = 2.0,
    gap_s: float = 2.0,
    seed: int = 0,
) -> Iterator[ClipFrame]:
    """Yield each photo, `width` pixels wide, at a random position on a still background.

    Each is visible for `visible_s`, with `gap_s` of empty background before and after it.
    """
    sensor, rng = NoisySensor(size, seed=seed), random.Random(seed)
    empty = cv2.resize(background, size)

    def generate_scenes() -> Iterator[tuple[float, ClipFrame]]:
        yield gap_s, ClipFrame(0, empty)
        for photo_index, photo in enumerate(photos):
            image = read_image(photo.path)
            height = min(size[1], round(width * image.shape[0] / image.shape[1]))
            left, top = rng.randint(0, size[0] - width), rng.randint(0, size[1] - height)
            box, scene = Box(left, top, width, height), empty.copy()
            box.cut(scene)[:] = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
            yield visible_s, ClipFrame(0, scene, photo_index, photo.label, box)
            yield gap_s, ClipFrame(0, empty)

    frame_index = 0
    for seconds, frame in generate_scenes():
        for _ in range(round(seconds * FPS)):
            time = frame_index / FPS
            yield frame._replace(time=time, image=sensor.expose(convert_to_bgr(frame.image), time))
            frame_index += 1


def convert_frames(frames: Iterator[ClipFrame], yuv: bool) -> Iterator[ClipFrame]:
    """Yield `frames` as a CSI camera gives them if `yuv` is set, and otherwise unchanged."""
    for frame in frames:
        yield frame._replace(image=convert_to_yuv(convert_to_bgr(frame.image))) if yuv else frame


def compute_iou(first: Box, second: Box) -> float:
    """Return the intersection of two boxes over their union."""
    overlap_width = max(0, min(first.right, second.right) - max(first.left, second.left))
    overlap_height = max(0, min(first.bottom, second.bottom) - max(first.top, second.top))
    intersection = overlap_width * overlap_height
    return intersection / (first.width * first.height + second.width * second.height - intersection)
