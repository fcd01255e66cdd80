import warnings
from itertools import islice

import cv2
import numpy as np
import pytest

from edgeexit import EdgeExitError
from edgeexit.data import inputs
from edgeexit.data.inputs import read_inputs


@pytest.fixture
def directory(tmp_path):
    """Sixty images whose pixel values equal their file numbers. Number 30 is corrupt."""
    for number in range(60):
        suffix = "png" if number % 7 == 0 else "JPG"
        cv2.imwrite(str(tmp_path / f"{number}.{suffix}"), np.full((8, 8, 3), number, np.uint8))
    (tmp_path / "30.JPG").write_text("junk")
    (tmp_path / "empty").mkdir()
    return tmp_path


@pytest.mark.parametrize("prefetch", [True, False])
def test_read_inputs_yields_images_and_errors_in_order(directory, prefetch):
    filters = list(warnings.filters)
    *records, (_, _, last_error) = read_inputs([directory, directory / "empty"], 8, prefetch)
    assert [int(path.stem) for path, _, _ in records] == list(range(60))
    for path, _, image in records:
        if path.stem == "30":
            assert isinstance(image, EdgeExitError)
        else:
            assert abs(image.mean() - int(path.stem)) < 1
    assert "holds no images" in str(last_error)
    assert warnings.filters == filters


@pytest.mark.parametrize(("prefetch", "max_read_count"), [(True, 11), (False, 3)])
def test_read_inputs_prefetches_only_a_few_jpegs(directory, monkeypatch, prefetch, max_read_count):
    read_paths = []
    monkeypatch.setattr(inputs, "read_image", lambda path, _: read_paths.append(path))
    reader = read_inputs([directory], 8, prefetch)
    list(islice(reader, 3))
    reader.close()
    assert 3 <= len(read_paths) <= max_read_count
    assert [path.stem for path in read_paths if path.suffix == ".png"] == ["0"]
