import time
from datetime import datetime

import cv2
import numpy as np
import pytest

from edgeexit.config.loader import load_config
from edgeexit.service.teaching.jobs import JobStore, create_job
from edgeexit.storage.dataset import ImageStore
from tests.camera.fakes import write_video
from tests.models import COLOURS, create_colour_image
from tests.service.harness import create_garden_scene, run_cli, write_config
from tests.waiting import wait_until

pytestmark = pytest.mark.usefixtures("two_operating_points")
TWO_REGIONS = (
    "regions = {left = {area = [0, 0, 0.5, 1]}, Right = {area = [0.5, 0.25, 0.25, 0.5]}}\n"
)


def read_images(state_dir, label):
    image_store = ImageStore(state_dir)
    return [
        cv2.imread(str(image_store.find_image(entry.id)))
        for entry in image_store.list_entries(label)
    ]


def is_colour(image, name):
    return np.abs(np.median(image, axis=(0, 1)) - COLOURS[name]).max() < 8


def run_in_steps(harness, seconds, step=0.25):
    """Run in steps, so that the writer thread keeps up with the virtual clock."""
    for _ in range(round(seconds / step)):
        harness.run_for(step)
        time.sleep(0.002)


def test_capture_through_service_saves_region_crops(live_service):
    live_service.image = np.hstack([create_colour_image("red"), create_colour_image("blue")])
    path = live_service.start(TWO_REGIONS).path
    assert "left, Right" in run_cli(path, "capture", "sky").stderr
    result = run_cli(path, "capture", "sky", "-n", "2", "--region", "right")
    assert result.stdout == f"{live_service.state_dir}/teaching/labelled\n"
    images = read_images(live_service.state_dir, "sky")
    assert [(image.shape, is_colour(image, "blue")) for image in images] == [
        ((24, 32, 3), True)
    ] * 2


def test_capture_without_service_or_model_crops_motion_like_service(tmp_path, harness):
    frames = [create_garden_scene()] * 10 + [create_garden_scene(("red", 100))] * 8
    video = write_video(tmp_path / "clip.avi", frames).name
    crops = "[motion]\ncrops = true\n"
    path = write_config(tmp_path, f'model = "none.edgeexit"\n{crops}[camera]\nsource = "{video}"')
    assert "Took 2 of 5" in run_cli(path, "capture", "robin", "-n", "5").stderr

    harness.image = create_garden_scene()
    harness.start(crops)
    JobStore(harness.state_dir).submit_job(
        create_job(load_config(harness.path), "served", None, 1, None)
    )
    run_in_steps(harness, 3)
    assert not read_images(harness.state_dir, "served")
    (prediction,) = harness.run_for(1, create_garden_scene(("red", 100)))[-1].predictions
    harness.run_until(lambda: read_images(harness.state_dir, "served"))
    for image in read_images(harness.state_dir, "robin") + read_images(harness.state_dir, "served"):
        assert image.shape[:2] == pytest.approx(
            (prediction.box.height, prediction.box.width), abs=4
        )
        assert is_colour(image[10:-10, 10:-10], "red")


def test_job_spans_its_duration_and_survives_restart(harness):
    harness.start('mode = "eco"')
    job_store, image_store = JobStore(harness.state_dir), ImageStore(harness.state_dir)
    job = create_job(load_config(harness.path), None, None, 4, 120)
    job_store.submit_job(job)
    harness.run_until(lambda: job_store.get_captured_count(job) == 3)
    assert "already" in run_cli(harness.path, "capture", "other").stderr
    times = [
        datetime.strptime(entry.id[:19], "%Y%m%d-%H%M%S-%f")
        for entry in image_store.list_entries(None)
    ]
    assert (times[2] - times[0]).total_seconds() >= 58
    harness.stop()
    harness.start('mode = "eco"').run_until(lambda: not job_store.get_active_job())
    run_in_steps(harness, 40, 4)
    harness.stop()  # Completes any pending write.
    assert len(image_store.list_entries(None)) == 4


def test_capture_stop_cancels_job(harness):
    job_store = JobStore(harness.start().state_dir)
    job = create_job(load_config(harness.path), "a", None, 100, 3000)
    job_store.submit_job(job)
    harness.run_for(2)
    # The virtual clock is stopped, so that a slow write does not make a second image due.
    wait_until(lambda: job_store.get_captured_count(job))
    assert run_cli(harness.path, "capture", "--stop").exit_code == 0
    assert not job_store.get_active_job()
    run_in_steps(harness, 64, 4)
    harness.stop()  # Completes any pending write.
    assert len(read_images(harness.state_dir, "a")) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "one of LABEL"), (["a/b"], "cannot name a directory"), (["a", "--over", "24"], "a unit")],
)
def test_capture_invalid_arguments_error_names_cause(tmp_path, arguments, cause):
    result = run_cli(write_config(tmp_path), "capture", *arguments)
    assert result.exit_code
    assert cause in result.stderr


def test_collector_stores_uncertain_images_once_and_only_if_enabled(harness):
    image_store = ImageStore(harness.state_dir)
    harness.start().run_for(12, "ood")
    harness.edit_config("[teaching]\nkeep_unsure = 5")
    harness.run_until(lambda: image_store.list_entries(None))
    run_in_steps(harness, 24, 2)
    harness.run_for(12, "green")
    assert [entry.predicted_label for entry in image_store.list_entries(None)] == ["red"]
    harness.image = np.full((48, 64, 3), (106, 108, 107), np.uint8)
    harness.run_until(lambda: len(image_store.list_entries(None)) == 2)
    assert image_store.list_entries(None)[1].confidence < 0.8
