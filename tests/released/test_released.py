"""Files stored by release 0.1.0 open whole, and give that release's results.

The files in `data/` represent what users have stored, so never update them. The commit that added
them has their generator, `tests/released/generate.py`, which runs only on that release's code.
"""

import json
import subprocess

import numpy as np
import pytest

from tests.released import results
from tests.released.results import DATA_DIRECTORY


def load_expected(name):
    return json.loads((DATA_DIRECTORY / f"{name}.json").read_text())


def assert_contains(actual, expected, path="result"):
    """Compare recursively. `actual` may have additional keys, as later releases add some."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path} lacks {key}"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=0, abs=1e-4), path
    else:
        assert actual == expected, path


def assert_released_predictions(name, path, inputs):
    actual, expected = results.get_bundle_results(path, inputs), load_expected(name)
    assert actual["label_digest"] == expected["label_digest"]
    assert actual["precisions"] == expected["precisions"]
    # int8 kernels round differently on each CPU family.
    is_quantised = "int8" in expected["precisions"]
    tolerance = 0.03 if is_quantised else 1e-3
    for exit_pairs in zip(actual["top_by_exit"], expected["top_by_exit"], strict=True):
        for actual_top, expected_top in zip(*exit_pairs, strict=True):
            for label, probability in expected_top.items():
                # A label outside the top five is at most as probable as the fifth.
                actual_probability = actual_top.get(label, min(actual_top.values()))
                assert actual_probability == pytest.approx(probability, abs=tolerance), label
    for goal, decisions in expected["decisions"].items():
        agreement = np.mean(np.array(actual["decisions"][goal]) == decisions)
        assert agreement >= (0.95 if is_quantised else 1), goal


@pytest.fixture
def deployment_root(tmp_path):
    return results.copy_deployment(tmp_path.resolve() / "deployment")


@pytest.mark.parametrize(
    ("name", "input_kind"), [("fp32", "images"), ("int8", "images"), ("vector", "vectors")]
)
def test_load_released_bundle_gives_released_predictions(name, input_kind):
    inputs = list(np.load(DATA_DIRECTORY / "inputs.npz")[input_kind])
    assert_released_predictions(name, DATA_DIRECTORY / f"{name}.edgeexit", inputs)


@pytest.mark.parametrize("name", results.EMBEDDED_IMAGE_COUNTS)
def test_load_released_embedded_bundle_gives_released_predictions(name, tmp_path):
    try:
        path, images = results.extract_embedded_bundle(name, tmp_path)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"needs git history with commit {results.RELEASED_COMMIT}")
    assert_released_predictions(name, path, images)


def test_load_config_with_every_released_key_gives_released_values():
    actual = results.get_config_results(DATA_DIRECTORY / "every-key.toml")
    assert_contains(actual, load_expected("every-key"))


def test_report_on_released_log_gives_released_results(deployment_root):
    assert_contains(results.get_report_results(deployment_root), load_expected("report"))


def test_status_and_csv_on_released_state_give_released_results(deployment_root):
    assert_contains(results.get_offline_results(deployment_root), load_expected("offline"))


def test_serve_on_released_state_keeps_images_models_and_log(deployment_root):
    expected_report = load_expected("report")
    actual = results.get_service_results(deployment_root, expected_report["events"])
    assert_contains(actual, load_expected("service"))
    assert_contains(results.get_report_results(deployment_root), expected_report)
