from concurrent.futures import ThreadPoolExecutor

import pytest

from edgeexit.config.editor import edit_config, set_mode, set_value
from edgeexit.config.loader import load_config
from edgeexit.errors import EdgeExitError

TEXT = """\
# The porch
model = "general"
Mode = "auto"   # change me

[camera]   # the CSI camera
source = "csi"
"""


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "edgeexit.toml"
    path.write_text(TEXT)
    return path


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_set_mode_changes_only_the_mode(path, line_end):
    path.write_bytes(TEXT.replace("\n", line_end).encode())
    path.chmod(0o600)
    assert set_mode(path, " ECO") == "eco"
    assert path.read_bytes().decode() == TEXT.replace("auto", "eco").replace("\n", line_end)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("line", ["", 'Mode = "mistyped"'])
def test_set_mode_missing_or_invalid_mode_is_replaced(path, line):
    path.write_text(TEXT.replace('Mode = "auto"', line))
    set_mode(path, "survival")
    assert load_config(path).mode == "survival"
    assert "# the CSI camera" in path.read_text()


@pytest.mark.parametrize(
    ("text", "name"), [(TEXT, "turbo"), (TEXT, 'eco"\nthreads = "2'), (TEXT + "[oops", "eco")]
)
def test_set_mode_invalid_input_leaves_the_file_unchanged(path, text, name):
    path.write_text(text)
    with pytest.raises(EdgeExitError):
        set_mode(path, name)
    assert path.read_text() == text
    assert list(path.parent.iterdir()) == [path]


def test_set_mode_during_another_edit_waits_for_the_lock(path):
    with ThreadPoolExecutor(1) as pool:
        with edit_config(path):
            future = pool.submit(set_mode, path, "eco")
            with pytest.raises(TimeoutError):
                future.result(0.2)
            path.write_text(TEXT.replace("csi", "usb"))
        future.result(30)
    config = load_config(path)
    assert (config.mode, config.camera.source) == ("eco", "usb")


@pytest.mark.parametrize(
    "trailing_text",
    [
        "",
        "camera.fps = 1  # no line end",
        "teaching.unsure_below = 0.5",
        "Teaching = {}",
        "[TEACHING]\nKeep-Unsure = 1",
        "[teaching]\n[web]",
    ],
)
def test_set_value_any_table_spelling_finds_the_table(path, trailing_text):
    path.write_text(f'model = "general"\n{trailing_text}')
    set_value(path, "teaching.keep_unsure", 5)
    assert load_config(path).teaching.keep_unsure == 5


def test_set_value_parent_that_is_no_table_is_named(path):
    path.write_text('model = "general"\nteaching = 3')
    with pytest.raises(EdgeExitError, match="`teaching`: expected a table"):
        set_value(path, "teaching.keep_unsure", 5)
