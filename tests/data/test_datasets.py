import unicodedata
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeexit import EdgeExitError
from edgeexit.data import datasets
from edgeexit.data.datasets import (
    find_splits,
    open_as_directory,
    sample_balanced_indices,
    scan_classes,
    scan_held_out_split,
)


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def test_scan_classes_names_are_normalized_and_match_any_spelling(tmp_path):
    classes = scan_classes(create_files(tmp_path, "me\u0301sange  bleue /1.JPG", "Robin/1.png"))
    assert list(classes.files) == ["mésange bleue", "Robin"]
    assert [target for _, target in classes.list_with_targets(["robin", "Mésange Bleue"])] == [1, 0]
    with pytest.raises(EdgeExitError, match=r"Robin names no class.*Did you mean 'robins'"):
        classes.list_with_targets(["robins", "mésange bleue"])


def test_scan_classes_nested_directories_are_groups_or_part_of_a_class(tmp_path):
    create_files(tmp_path, "bird/tit/1.jpg", "bird/tit/may/2.jpg", "bird/owl/1.jpg", "fox/1.jpg")
    classes = scan_classes(tmp_path)
    assert {name: len(files) for name, files in classes.files.items()} == {
        "owl": 1,
        "tit": 2,
        "fox": 1,
    }
    assert classes.groups == {"bird": ("owl", "tit")}


def test_scan_classes_same_name_in_two_groups_raises(tmp_path):
    with pytest.raises(EdgeExitError, match="both name the class 'day1'"):
        scan_classes(create_files(tmp_path, "cat/day1/1.jpg", "dog/day1/1.jpg"))


def test_find_splits_class_named_train_is_not_a_split(tmp_path):
    assert find_splits(create_files(tmp_path, "train/1.jpg", "bus/1.jpg")) == {}


def test_scan_held_out_split_never_selects_train(tmp_path):
    create_files(tmp_path, "Train/a/1.jpg", "Validation/b/1.jpg")
    assert list(scan_held_out_split(tmp_path, ("test", "val")).files) == ["b"]
    with pytest.raises(EdgeExitError, match="has no test directory"):
        scan_held_out_split(tmp_path, ("test",))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=80), st.integers(1, 90))
def test_sample_balanced_indices_subsamples_large_classes_first(targets, max_count):
    targets = np.array(targets)
    indices = sample_balanced_indices(targets, max_count)
    assert len(set(indices)) == len(indices) == min(max_count, len(targets))
    counts, sampled_counts = (np.bincount(t, minlength=5) for t in (targets, targets[indices]))
    assert (sampled_counts[sampled_counts < counts] >= sampled_counts.max() - 1).all()


def test_scan_classes_stray_image_in_a_split_raises(tmp_path):
    create_files(tmp_path, "train/cover.jpg", "train/owl/1.jpg", "train/tit/1.jpg")
    assert list(find_splits(tmp_path)) == ["train"]
    with pytest.raises(EdgeExitError, match=r"could be a group.*cover\.jpg"):
        scan_classes(tmp_path)


@pytest.mark.parametrize("name", [" ", "a\x1b[2Jb", " /robin"])
def test_scan_classes_blank_or_control_character_name_raises(tmp_path, name):
    (tmp_path / name).mkdir(parents=True)
    (tmp_path / name / "1.jpg").touch()
    with pytest.raises(EdgeExitError, match="blank or invisible name"):
        scan_classes(tmp_path)


def write_zip(path, names, content=b"x"):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("prefix", ["", "photos/", "../"])
def test_open_as_directory_zip_is_extracted_and_cleaned_up(tmp_path, prefix):
    path = write_zip(tmp_path / "set.zip", [f"{prefix}a/1.jpg", f"{prefix}é/2.jpg", "__MACOSX/._a"])
    with open_as_directory(path, tmp_path) as directory:
        assert (directory / "a/1.jpg").read_bytes() == (directory / "é/2.jpg").read_bytes() == b"x"
    assert list(tmp_path.iterdir()) == [path]


def test_open_as_directory_truncated_zip_or_zip_bomb_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "UNCHECKED_ZIP_BYTES", 0)
    path = write_zip(tmp_path / "set.zip", ["a/1.jpg"], bytes(10**6))
    with (
        pytest.raises(EdgeExitError, match="100 times"),
        open_as_directory(path, tmp_path),
    ):
        pass
    path.write_bytes(path.read_bytes()[:-30])
    with (
        pytest.raises(EdgeExitError, match="Cannot unpack"),
        open_as_directory(path, tmp_path),
    ):
        pass
    assert list(tmp_path.iterdir()) == [path]


def write_unflagged_zip(path, encoded_name):
    """zipfile flags every name that is not ASCII, so a placeholder is replaced afterwards."""
    placeholder = b"x" * len(encoded_name)
    content = write_zip(path, [f"{placeholder.decode()}/1.jpg", "rose/1.jpg"]).read_bytes()
    path.write_bytes(content.replace(placeholder, encoded_name))
    return path


@pytest.mark.parametrize("name", ["Ga\u0308nseblu\u0308mchen", "Gänseblümchen", "雛菊"])
def test_open_as_directory_utf8_names_without_the_flag_are_decoded(tmp_path, name):
    path = write_unflagged_zip(tmp_path / "set.zip", name.encode())
    with open_as_directory(path, tmp_path) as directory:
        assert set(scan_classes(directory).files) == {unicodedata.normalize("NFC", name), "rose"}


@pytest.mark.parametrize(("name", "encoding"), [("ромашка", "cp866"), ("雛菊", "shift_jis")])
def test_open_as_directory_names_in_an_undeclared_code_page_raise(tmp_path, name, encoding):
    path = write_unflagged_zip(tmp_path / "set.zip", name.encode(encoding))
    with (
        pytest.raises(EdgeExitError, match="does not state"),
        open_as_directory(path, tmp_path),
    ):
        pass
