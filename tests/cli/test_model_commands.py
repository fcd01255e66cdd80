import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import get_args

import cv2
import pytest

import edgeexit
from edgeexit.cli import options
from edgeexit.config.modes import StopRule
from tests.cli.runner import parse_json_lines, run_cli
from tests.models import create_colour_image, create_ood_image, write_colour_directory


@pytest.fixture
def images(tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    for name, image in [
        ("1", create_colour_image("blue")),
        ("2", create_colour_image("red")),
        ("3", create_ood_image()),
    ]:
        cv2.imwrite(str(directory / f"{name}.png"), image)
    return directory


def test_stop_rule_choices_match_config_type():
    assert get_args(StopRule) == options.STOP_RULES


def test_demo_reports_fewer_macs_than_full_mode():
    lines = run_cli("demo").stdout.splitlines()
    rows = {
        line.split()[0]: line.split() for line in lines if line.startswith(("full", "balanced"))
    }
    assert float(rows["balanced"][1].rstrip("%")) > 88
    accuracy, correct, unknown = (float(cell.rstrip("%")) for cell in rows["balanced"][1:4])
    assert accuracy - unknown - 0.1 <= correct < accuracy
    assert float(rows["balanced"][7]) < float(rows["full"][7]) / 2
    [no_exits] = [line.split() for line in lines if line.startswith("no exits")]
    assert no_exits[2] == rows["full"][1]
    assert any("as fast as the same network without exits" in line for line in lines)


def test_help_at_80_columns_truncates_no_command_summary():
    commands = run_cli("--help").stdout.partition("Commands:")[2]
    assert "doctor" in commands
    assert "..." not in commands


def test_predict_json_prints_one_object_per_image(colour_path, images):
    predictions = parse_json_lines(
        run_cli("predict", colour_path, images, "--json", "--only", "Blue, green")
    )
    assert [(Path(row["source"]).name, row["label"], row["outcome"]) for row in predictions] == [
        ("1.png", "blue", "classified"),
        ("2.png", None, "ignored"),
        ("3.png", None, "unknown"),
    ]
    assert set(predictions[0]) == {"source", "label", "outcome", "top", "confidence", "exit", "ms"}


@pytest.mark.parametrize(
    ("flags", "label", "exit_number"),
    [
        (["--mode", "FULL"], None, 3),
        (["--mode", "full", "--deadline-ms", "0"], None, 1),
        (["--unknown-percent", "0"], "red", 1),
        (["--unknown-percent", "0", "--stop-rule", "agreement", "--mode", "eco"], "red", 2),
        (["--unknown-percent", "0", "--mode", "full", "--max-loss", "2"], "red", 1),
        (["--mode", "full", "--budget-ms", "0.0001"], None, 1),
    ],
)
def test_predict_goal_options_change_the_exit(colour_path, images, flags, label, exit_number):
    [prediction] = parse_json_lines(
        run_cli("predict", colour_path, images / "3.png", "--json", *flags)
    )
    assert (prediction["label"], prediction["exit"]) == (label, exit_number)


def test_predict_on_video_numbers_frames(colour_path, tmp_path):
    video = cv2.VideoWriter(
        str(tmp_path / "clip.AVI"), cv2.VideoWriter.fourcc(*"MJPG"), 5, (64, 48)
    )
    for colour in ("red", "green"):
        video.write(create_colour_image(colour))
    video.release()
    predictions = parse_json_lines(run_cli("predict", colour_path, tmp_path / "clip.AVI", "--json"))
    assert [(row["frame"], row["top"][0][0]) for row in predictions] == [(0, "red"), (1, "green")]


def test_predict_with_unreadable_files_and_non_utf8_names_continues(colour_path, images):
    (images / "0.jpg").write_text("junk")
    (images / "0.mp4").write_text("junk")
    shutil.copy(images / "1.png", images / os.fsdecode(b"caf\xe9.png"))
    for flags in ([], ["--json"]):
        result = run_cli("predict", colour_path, images, *flags, exit_code=1)
        assert len(result.stdout.splitlines()) == 4
        assert "0.jpg is not an image" in result.stderr
        assert "0.mp4 holds no readable video" in result.stderr


def test_calibrate_with_stop_rule_updates_bundle(colour_path, tmp_path):
    model = shutil.copy(colour_path, tmp_path / "mine.edgeexit")
    data = write_colour_directory(tmp_path / "data", 60)
    result = run_cli("calibrate", model, "--data", data, "--stop-rule", "Entropy")
    assert "60 images are too few to calibrate" in result.stderr
    assert parse_json_lines(run_cli("info", model, "--json"))[0]["stop_rule"] == "entropy"
    assert all(
        text in run_cli("info", model).stdout for text in ("blue, green, red", "survival", "cool")
    )


def test_commands_with_bad_input_print_one_line_and_change_nothing(colour_path, images, tmp_path):
    before = colour_path.read_bytes()
    shutil.copytree(images, tmp_path / "data" / "bleu")
    for arguments, message in [
        (["info", images / "1.png"], "is no edgeexit model"),
        (["predict", images / "1.png", images], "is no edgeexit model"),
        (["predict", colour_path, images, "--only", "rde"], "Did you mean 'red'"),
        (["calibrate", colour_path, "--data", tmp_path / "data"], "Did you mean 'blue'"),
        (["calibrate", "fashion", "--data", images], "with -o"),
        (["bench", colour_path, "--data", tmp_path / "none"], "is not a directory"),
        (["train", images, "-o", tmp_path / "m"], "no directories of images"),
        (["train", images, "-o", images / "1.png"], "exists and is no model"),
    ]:
        [line] = run_cli(*arguments, exit_code=1).stderr.splitlines()
        assert message in line
    assert colour_path.read_bytes() == before


def test_train_with_unknown_backbone_suggests_nearest(tmp_path):
    pytest.importorskip("timm")
    classes = write_colour_directory(tmp_path / "classes", 9)
    result = run_cli("train", classes, "-o", tmp_path / "m", "--backbone", "resnet", exit_code=1)
    [line] = result.stderr.splitlines()
    assert "Did you mean 'resnet18'" in line


def test_train_without_torch_names_the_extra(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from edgeexit.cli import main; main()"
    classes = write_colour_directory(tmp_path / "classes", 9)
    command = [sys.executable, "-c", script, "train", classes, "-o", tmp_path / "m"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "pip install '.[train]'" in result.stderr


def test_train_quick_on_real_photos_learns_classes(shared_data, tmp_path):
    pytest.importorskip("timm")
    with zipfile.ZipFile(shared_data / "flowers-test.zip") as archive:
        for label in ("daisy", "tulips"):
            names = [n for n in archive.namelist() if n.startswith(label) and n.endswith(".jpg")]
            archive.extractall(tmp_path / "train", names[:40])
            archive.extractall(tmp_path / "new", names[-60:])
    images = shutil.make_archive(tmp_path / "images", "zip", tmp_path / "train")
    table = run_cli("train", images, "-o", tmp_path / "m.edgeexit", "--quick").stdout
    assert all(text in table for text in ("weakest recall", "exits", "survival"))
    model = edgeexit.load(tmp_path / "m.edgeexit")
    correct = [model.predict(p).top[0][0] == p.parent.name for p in tmp_path.glob("new/*/*.jpg")]
    assert sum(correct) >= 0.85 * 120


def test_calibrate_without_labels_backs_up_labelled_model(colour_path, images, tmp_path):
    model = shutil.copy(colour_path, tmp_path / "mine.edgeexit")
    run_cli("calibrate", model, "--data", images)
    assert edgeexit.load(model).manifest.measure == "agreement"
    assert (tmp_path / "mine-labelled.edgeexit").read_bytes() == colour_path.read_bytes()
