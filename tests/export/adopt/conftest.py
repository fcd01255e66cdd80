import cv2
import pytest

from tests.export.adopt.networks import colour_network, save
from tests.models import generate_labelled_images, write_colour_directory


@pytest.fixture(scope="session")
def network_file(tmp_path_factory):
    return save(colour_network(), tmp_path_factory.mktemp("network") / "colours.onnx")


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    return write_colour_directory(tmp_path_factory.mktemp("labelled"), 90)


@pytest.fixture(scope="session")
def unlabelled(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unlabelled")
    for index, (image, _) in enumerate(generate_labelled_images(500, seed=2)):
        cv2.imwrite(str(directory / f"{index}.png"), image)
    return directory
