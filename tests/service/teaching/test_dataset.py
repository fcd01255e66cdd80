import io
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor, wait

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeexit.data.datasets import find_splits, scan_classes
from edgeexit.errors import EdgeExitError
from edgeexit.service.teaching.archive import stream_zip
from edgeexit.storage import dataset
from edgeexit.storage.dataset import ImageStore, validate_label

IMAGE = np.zeros((8, 8, 3), np.uint8)


def export_and_extract(image_store, directory):
    with zipfile.ZipFile(
        io.BytesIO(b"".join(stream_zip(image_store.list_labelled_files())))
    ) as archive:
        assert archive.testzip() is None
        assert not any(member.flag_bits & 8 for member in archive.infolist())
        archive.extractall(directory)
    return directory


@given(st.text(max_size=70) | st.sampled_from(["train", "@eaDir", "..", "NUL.x", "鳥" * 60]))
def test_label_is_rejected_or_reaches_training_unchanged(tmp_path_factory, text):
    directory = tmp_path_factory.mktemp("image_store")
    image_store = ImageStore(directory)
    try:
        label = validate_label(text)
    except EdgeExitError:
        with pytest.raises(EdgeExitError):
            image_store.add_image(IMAGE, 0, text)
        assert not list(directory.iterdir())
    else:
        image_store.add_image(IMAGE, 0, text)
        assert list(scan_classes(export_and_extract(image_store, directory / "set")).files) == [
            label
        ]
        assert not find_splits(directory / "set")


def test_add_image_equivalent_labels_use_one_directory(tmp_path):
    image_store = ImageStore(tmp_path)
    for label in ("Mésange bleue", " me\u0301sange  BLEUE "):
        image_store.add_image(IMAGE, 0, label)
    assert image_store.count_images() == {"Mésange bleue": 2}


@given(st.lists(st.integers(0, 100), max_size=12), st.integers(1, 5))
def test_add_uncertain_image_over_limit_evicts_only_most_confident(
    tmp_path_factory, percents, max_count
):
    image_store = ImageStore(tmp_path_factory.mktemp("image_store"))
    image_store.add_image(IMAGE, 0, None)
    image_store.add_uncertain_image(IMAGE, 0, "a/b", 0.99, max_count)
    (entry,) = [item for item in image_store.list_entries(None) if item.predicted_label == "a/b"]
    image_store.relabel_image(entry.id, "robin")
    for time, percent in enumerate(percents, 1):
        image_store.add_uncertain_image(IMAGE, time, "wren", percent / 100, max_count)
    captured, *uncertain = image_store.list_entries(None)
    assert (
        sorted(round(entry.confidence * 100) for entry in uncertain) == sorted(percents)[:max_count]
    )
    assert captured.predicted_label is None
    assert image_store.count_images() == {"robin": 1}


def test_api_manually_added_images_are_counted_and_downloaded(live_service):
    directory = live_service.state_dir / "teaching" / "labelled" / "robin"
    directory.mkdir(parents=True)
    for name in ("IMG_1.JPG", "._IMG_1.JPG", "notes.txt"):
        (directory / name).write_bytes(b"image")
    live_service.start()
    assert live_service.send_request("/api/teaching").json["labels"] == {"robin": 1}
    with zipfile.ZipFile(
        io.BytesIO(live_service.send_request("/api/pictures.zip").body)
    ) as archive:
        assert archive.namelist() == ["robin/IMG_1.JPG"]


def test_dataset_images_in_a_labels_subdirectories_are_counted_and_downloaded(tmp_path):
    image_store = ImageStore(tmp_path)
    names = ["robin/1.jpg", "robin/phone/1.jpg", "robin/phone/winter/2.jpg"]
    for name in [*names, "robin/.thumbnails/1.jpg"]:
        (image_store.labelled_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (image_store.labelled_directory / name).write_bytes(
            cv2.imencode(".jpg", IMAGE)[1].tobytes()
        )
    assert image_store.count_images() == {"robin": 3}
    with zipfile.ZipFile(
        io.BytesIO(b"".join(stream_zip(image_store.list_labelled_files())))
    ) as archive:
        assert archive.namelist() == names


def test_add_image_full_disk_raises_and_deletes_nothing(tmp_path, monkeypatch):
    image_store = ImageStore(tmp_path)
    image_store.add_image(IMAGE, 0, "robin")
    usage = shutil.disk_usage(tmp_path)._replace(free=150e6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(EdgeExitError, match="Under 200 MB"):
        image_store.add_image(IMAGE, 1, "robin")
    assert image_store.count_images() == {"robin": 1}


def test_stream_zip_image_deleted_during_download_is_skipped(tmp_path):
    image_store = ImageStore(tmp_path)
    for time in range(3):
        image_store.add_image(IMAGE, time, "robin")
    chunks = stream_zip(image_store.list_labelled_files())
    first = next(chunks)
    image_store.delete_image(image_store.list_entries("robin")[0].id)
    assert len(zipfile.ZipFile(io.BytesIO(first + b"".join(chunks))).namelist()) == 2


@pytest.mark.parametrize(
    ("label", "cause"),
    [("Aux", "Some systems keep"), ("a\u200bb", "invisible"), ("\u200d", "invisible")],
)
def test_validate_label_invalid_label_error_names_cause(label, cause):
    with pytest.raises(EdgeExitError, match=cause):
        validate_label(label)


@pytest.mark.parametrize(
    "label", ["\u0628\u0633\u062a\u0647\u200c\u0634\u062f\u0647", "\U0001f408\u200d\u2b1b"]
)
def test_validate_label_accepts_zero_width_joiners(label):
    assert validate_label(label) == label


def test_stream_zip_includes_manually_added_images(tmp_path):
    image_store = ImageStore(tmp_path)
    image_store.add_image(IMAGE, 0, "robin")
    (captured_path,) = (image_store.labelled_directory / "robin").iterdir()
    for name in ("IMG_1.JPG", "._IMG_1.JPG"):
        shutil.copy(captured_path, captured_path.with_name(name))
    captured_path.with_name("notes.txt").write_text("Taken in May")
    extracted = export_and_extract(image_store, tmp_path / "set") / "robin"
    assert {path.name for path in extracted.iterdir()} == {captured_path.name, "IMG_1.JPG"}


def test_add_image_concurrent_deletion_of_last_image_loses_nothing(tmp_path, monkeypatch):
    image_store, other_store = ImageStore(tmp_path), ImageStore(tmp_path)
    image_store.add_image(IMAGE, 0, "robin")
    (old,) = image_store.list_entries("robin")
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(
            dataset,
            "check_free_space",
            lambda *_: wait([pool.submit(other_store.delete_image, old.id)], 0.2),
        )
        image_store.add_image(IMAGE, 1, "robin")
    assert [entry.id == old.id for entry in image_store.list_entries("robin")] == [False]
