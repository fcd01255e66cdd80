import shutil

import cv2
import pytest

from edgeexit.service.loop import Service
from tests.camera.fakes import write_video
from tests.models import create_colour_image, write_colour_directory
from tests.service.harness import write_config
from tests.service.live_service import write_relabelled_model

ANIMALS = ("bird", "cat", "fox")
CONFIG = '[camera]\nsource = "clip.mp4"\n[power]\n[power.battery]\ncapacity_wh = 1'


@pytest.fixture(scope="session")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    write_relabelled_model(directory / "garden.edgeexit", ANIMALS)
    write_relabelled_model(directory / "flowers.edgeexit", ("daisy", "roses", "tulips"))
    photos = write_colour_directory(directory / "photos", 12)
    for colour, animal in zip(sorted(photos.iterdir()), ANIMALS, strict=True):
        colour.rename(photos / animal)
    cv2.imwrite(str(directory / "photo.jpg"), create_colour_image("red"))
    write_video(
        directory / "clip.mp4",
        [create_colour_image("red")] * 4 + [create_colour_image("blue")] * 4,
        2,
    )
    (directory / "sun.csv").write_text("time,watts\n06:00,0.1\n18:00,0\n")
    with Service(write_config(directory, CONFIG)) as service:
        service.run()
    return directory


@pytest.fixture
def example_directory(template_directory, tmp_path, monkeypatch):
    """Change to a directory with the files that the examples name, and a service log."""
    directory = shutil.copytree(template_directory, tmp_path / "examples")
    monkeypatch.chdir(directory)
    monkeypatch.delenv("EDGEEXIT_CONFIG", raising=False)
    return directory
