"""The embedded `general` model, as it ships."""

import io
import zipfile
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

import edgeexit
from edgeexit.bundle.archive import read_bundle
from edgeexit.embedded import locate_bundle


@pytest.fixture(scope="module")
def general():
    return edgeexit.load("general")


def test_general_is_small_with_distinct_modes_and_valid_groups(general):
    bundle = read_bundle(locate_bundle("general"))
    assert max(sum(map(len, graphs)) for graphs in (bundle.graphs, bundle.lowered_graphs)) <= 10e6
    times = [general.plan(mode).expected.ms for mode in ("full", "balanced", "eco", "survival")]
    assert all(slower > 1.1 * faster for slower, faster in pairwise(times))
    groups = general.manifest.groups
    assert [len(groups[name]) for name in ("dog", "cat", "bird")] == [118, 5, 59]
    assert {"school bus", "pickup", "moped"} < set(groups["vehicle"])
    # A label would join the group of its name: the amphibian in ImageNet is a vehicle.
    assert not set(groups) & set(general.labels)


@pytest.mark.parametrize("level", [0, 128, 255])
def test_general_blank_frame_is_unknown(general, level):
    assert general.predict(np.full((480, 640, 3), level, np.uint8)).outcome == "unknown"


def test_general_real_photos_are_mostly_correct(general, shared_data):
    with zipfile.ZipFile(shared_data / "imagenette-val.zip") as archive:
        names = [name for name in archive.namelist() if name.endswith(".jpg")][::12]
        answers = [general.predict(Image.open(io.BytesIO(archive.read(name)))) for name in names]
    is_correct = [
        a.label == general.labels[int(n[:3])] for a, n in zip(answers, names, strict=True)
    ]
    assert np.mean(is_correct) > 0.55  # 71% on the whole set; this sample has only 42 images.
