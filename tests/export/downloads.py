"""Tiny copies of the papers' data sets, laid out as their downloads are."""

import gzip
import pickle

import cv2
import numpy as np

from edgeexit.embedded import FASHION_SAMPLE
from export.datasets import FER_LABELS


def load_fashion_sample(count):
    with np.load(FASHION_SAMPLE) as sample:
        return sample["pictures"][:count], sample["targets"][:count].astype(np.uint8)


def write_idx(directory, count=500, packed=False):
    images, targets = load_fashion_sample(count)
    for split in ("train", "t10k"):
        for name, header, values in (("images-idx3", 16, images), ("labels-idx1", 8, targets)):
            data, path = bytes(header) + values.tobytes(), directory / f"{split}-{name}-ubyte"
            if packed:
                data, path = gzip.compress(data), path.with_suffix(".gz")
            path.write_bytes(data)
    return directory


def create_tinted_images(count):
    """Return RGB images of 32 px, with a colour for each class."""
    images, targets = load_fashion_sample(count)
    colours = np.random.default_rng(0).uniform(0.1, 1, (10, 1, 1, 3))
    padded = np.pad(images, ((0, 0), (2, 2), (2, 2)))[..., None]
    return ((padded // 2 + 127) * colours[targets]).astype(np.uint8), targets


def write_cifar(directory, count=150):
    images, targets = create_tinted_images(count)
    batches = {f"data_batch_{n + 1}": slice(n, None, 5) for n in range(5)}
    for name, rows in {**batches, "test_batch": slice(60)}.items():
        planes = images[rows].transpose(0, 3, 1, 2).reshape(-1, 3072)
        (directory / name).write_bytes(
            pickle.dumps({b"data": planes, b"labels": targets[rows].tolist()})
        )
    return directory


def write_fer(directory, count=70):
    for split in ("train", "test"):
        for index, (image, target) in enumerate(zip(*load_fashion_sample(count), strict=True)):
            path = directory / split / FER_LABELS[target % 7] / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(path), cv2.resize(image, (48, 48)))
    return directory
