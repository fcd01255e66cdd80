"""States, events and snapshots, through the running service."""

import shutil

import cv2
import numpy as np
import pytest

from tests.service.harness import ServiceHarness, create_garden_scene, create_scene


def get_exits(result):
    return [prediction.exit for _, _, prediction in result.fresh]


def get_event_states(harness):
    return [(event.region, event.label or event.outcome) for event in harness.events]


@pytest.mark.parametrize("mode", ["balanced", "eco"])
def test_event_two_second_appearance_is_logged_once(harness, mode):
    harness.start(f'mode = "{mode}"')
    for index in range(6):
        harness.run_for(5 + index * 0.17, "ood")  # Vary the phase relative to the idle rate.
        harness.run_for(2, "red")
    harness.run_for(6, "ood")
    assert get_event_states(harness) == [("frame", "red")] * 6
    assert [event.id for event in harness.announced_events] == [
        event.id for event in harness.events
    ]
    assert all(1 < event.seconds < 5 for event in harness.events)


def test_event_background_label_counts_as_empty(harness):
    harness.image = create_scene("green")
    harness.start('[events]\nbackground = "Green"')
    for name in ("green", "red", "green", "ood", "green"):
        harness.run_for(2, name)
    assert get_event_states(harness) == [("frame", "red"), ("frame", "unknown")]
    assert [state for _, state in harness.states] == ["empty", "red", "empty", "unknown", "empty"]


def test_event_unknown_subject_in_labelled_scene_is_logged(harness):
    harness.image = create_scene("green")
    harness.start().run_for(20)
    harness.run_for(3, "ood")
    harness.run_for(3, "green")
    assert [name for _, name in get_event_states(harness)] == ["green", "unknown", "green"]


def test_event_label_outside_only_is_not_logged(harness):
    harness.start('only = "warm"\n[groups]\nwarm = ["red"]')
    harness.run_for(3, "blue")
    assert harness.status.regions["frame"].outcome == "ignored"
    harness.run_for(3, "red")
    harness.edit_config('only = ["blue"]')
    harness.run_for(3, "blue")
    assert get_event_states(harness) == [("frame", "red"), ("frame", "blue")]


def test_state_camera_failure_is_unavailable_until_recovery(harness):
    harness.start().run_for(2, "red")
    harness.image = None
    harness.run_for(5)
    assert harness.status.regions["frame"].outcome == "unavailable"
    assert harness.status.problems == {"camera": "The camera is gone."}
    harness.run_for(2, "red")
    assert [name for _, name in get_event_states(harness)] == ["red", "unavailable", "red"]
    assert harness.events[1].seconds == pytest.approx(5, abs=0.5)
    assert harness.status.problems == {}


def test_snapshot_better_frame_replaces_the_first(harness):
    harness.start('mode = "full"').run_for(5)
    harness.run_for(2, np.full((48, 64, 3), (106, 106, 108), np.uint8))
    first = harness.events[0]
    harness.run_for(1, "red")
    harness.run_for(3, "ood")
    (event,) = harness.events
    assert (event.id, event.label) == (first.id, "red")
    assert event.confidence > first.confidence
    (path,) = (harness.state_dir / "snapshots").glob("*/*")
    assert path == harness.state_dir / "snapshots" / event.snapshot
    assert np.abs(cv2.imread(str(path)).astype(int) - create_scene("red")).max() < 5


def test_regions_have_independent_gates_states_and_events(harness):
    def create_split_scene(left_name, right_name):
        return np.hstack([create_scene(left_name), create_scene(right_name)])

    harness.image = create_split_scene("blue", "green")
    harness.start(
        "deadline_ms = 50\n[regions.gate]\narea = [0, 0, 0.5, 1]\n"
        '[regions."bird bath"]\narea = [0.5, 0, 0.5, 1]\n'
    )
    harness.run_until(lambda: (harness.state_dir / "timings.json").exists())
    results = harness.run_for(2, create_split_scene("blue", "red"))
    assert {prediction.region for prediction in results[0].fresh} == {"bird bath"}
    assert get_event_states(harness) == [
        ("gate", "blue"),
        ("bird bath", "green"),
        ("bird bath", "red"),
    ]


def test_regions_shared_deadline_limits_every_region(harness):
    config = 'mode = "full"\n[regions.a]\narea = [0, 0, 0.5, 1]\n[regions.b]\n'
    harness.image = create_scene("red")
    assert get_exits(harness.start(config).run_for(1)[-1]) == [3, 3]
    harness.edit_config("deadline_ms = 0.0001\n" + config)
    assert get_exits(harness.run_for(1)[-1]) == [1, 1]


@pytest.mark.parametrize("mode", ["balanced", "eco"])
def test_crops_known_or_unknown_subject_gives_one_event_each(harness, mode):
    harness.image = create_garden_scene()
    harness.start(f'mode = "{mode}"\n[motion]\ncrops = true')
    for name, left in (("red", 20), ("ood", 100), ("blue", 180), ("blue", 60)):
        harness.run_for(4.3, create_garden_scene())
        results = harness.run_for(2, create_garden_scene((name, left)))
        (prediction,) = results[-1].predictions
        assert abs(prediction.box.left - left) <= 4
        assert 34 <= prediction.box.width <= 48
    harness.run_for(4, create_garden_scene())
    assert [name for _, name in get_event_states(harness)] == ["red", "unknown", "blue", "blue"]
    for event in harness.events:
        assert (
            cv2.imread(str(harness.state_dir / "snapshots" / event.snapshot)).shape
            == create_garden_scene().shape
        )


def test_crops_subject_that_is_intermittently_unknown_gives_one_event(harness):
    harness.image = create_garden_scene()
    harness.start("[motion]\ncrops = true").run_for(3)
    for name in ("ood", "red", "ood", "red"):
        harness.run_for(2, create_garden_scene((name, 100)))
    harness.run_for(2, create_garden_scene())
    assert get_event_states(harness) == [("frame", "red")]
    assert harness.events[0].seconds == pytest.approx(8, abs=0.3)


def test_crops_persistent_unknown_subject_does_not_merge_two_events(harness):
    harness.image = create_garden_scene()
    harness.start("[motion]\ncrops = true").run_for(3)
    for _ in range(2):
        harness.run_for(2, create_garden_scene(("red", 20), ("ood", 180)))
        harness.run_for(12, create_garden_scene(("ood", 180)))
    assert [name for _, name in get_event_states(harness)].count("red") == 2


def test_event_early_subject_leaving_gives_no_unknown_event(harness):
    harness.start().run_for(2, "ood")
    harness.run_for(6, "red")
    harness.run_for(8, "ood")
    assert get_event_states(harness) == [("frame", "red")]


def test_state_working_camera_is_available_from_first_frame(harness):
    harness.image = create_scene("ood")
    harness.start('mode = "survival"').run_for(3)
    assert harness.status.regions["frame"].outcome == "unknown"


@pytest.mark.parametrize("gap", ["failure", "pause"])
def test_snapshot_after_gap_uses_no_earlier_frame(harness, gap):
    faint_red = np.full((48, 64, 3), (106, 106, 108), np.uint8)
    harness.start('mode = "full"').run_for(2, "red")
    if gap == "pause":
        harness.edit_config('mode = "pause"')
        harness.image = create_scene("ood")
        harness.edit_config('mode = "full"')
        harness.run_for(3)
    else:
        harness.image = None
        harness.run_for(2)
    harness.run_for(2, faint_red)
    first, *_, last = harness.events
    assert first.label == last.label == "red"
    assert last.confidence < first.confidence
    assert (
        np.abs(cv2.imread(str(harness.state_dir / "snapshots" / last.snapshot)) - 106.0).max() < 5
    )


def test_event_camera_failed_from_start_is_logged_once(harness):
    harness.image = None
    harness.start().run_for(5)
    harness.run_for(2, "red")
    assert [name for _, name in get_event_states(harness)] == ["unavailable", "red"]


def test_snapshot_replaced_by_a_better_frame_keeps_its_published_name(harness):
    harness.start('mode = "full"').run_for(5)
    harness.run_for(2, np.full((48, 64, 3), (106, 106, 108), np.uint8))
    harness.run_for(1, "red")
    harness.run_for(3, "ood")
    (announced,), (logged,) = harness.announced_events, harness.events
    assert logged.confidence > announced.confidence
    image = cv2.imread(str(harness.state_dir / "snapshots" / announced.snapshot))
    assert np.abs(image.astype(int) - create_scene("red")).max() < 5


def test_snapshot_of_relabelled_event_keeps_both_names(harness):
    harness.image = create_garden_scene()
    harness.start("[motion]\ncrops = true").run_for(3)
    for name in ("ood", "red"):
        harness.run_for(2, create_garden_scene((name, 100)))
    assert [event.snapshot.partition("/")[0] for event in harness.announced_events] == [
        "unknown",
        "red",
    ]
    assert all(
        (harness.state_dir / "snapshots" / event.snapshot).exists()
        for event in harness.announced_events
    )


def interrupt_service(harness, gap, seconds, next_scene):
    if gap == "pause":
        harness.edit_config('mode = "pause"')
        harness.run_for(1)
    else:
        harness.stop()
    harness.now += seconds
    harness.image = create_scene(next_scene)
    if gap == "pause":
        harness.edit_config("")
    else:
        harness.start()


@pytest.mark.parametrize("gap", ["pause", "restart"])
def test_event_same_subject_after_a_gap_is_resumed(harness, gap):
    harness.start().run_for(3, "red")
    for _ in range(2):
        interrupt_service(harness, gap, 3600, "red")
        harness.run_for(3)
        assert [event.seconds for event in harness.events] == [None]
    harness.stop()
    (event,) = harness.events
    assert [announced.id for announced in harness.announced_events] == [event.id]
    assert event.time + event.seconds == pytest.approx(harness.wall_offset + harness.now, abs=1)


@pytest.mark.parametrize("gap", ["pause", "restart"])
@pytest.mark.parametrize(
    ("seconds", "next_scene", "expected"),
    [(60, "blue", ["red", "blue", "red"]), (60, "ood", ["red"] * 2), (1e6, "red", ["red"] * 2)],
)
def test_event_changed_scene_or_long_gap_is_not_resumed(
    harness, gap, seconds, next_scene, expected
):
    harness.start().run_for(3, "red")
    interrupt_service(harness, gap, seconds, next_scene)
    gap_end = harness.now
    harness.run_for(5)
    harness.run_for(3, "red")
    assert [event.label for event in harness.events] == expected
    assert harness.events[0].seconds < gap_end - seconds


def restart_after_kill(harness, scene_name):
    """Run a second service on a copy of the live files, which is what SIGKILL leaves."""
    restarted = ServiceHarness(harness.directory / "killed")
    shutil.copytree(harness.state_dir, restarted.state_dir)
    restarted.now, restarted.image = harness.now, create_scene(scene_name)
    restarted.start().stop()
    return restarted.events


def test_event_that_ended_before_a_kill_is_not_resumed(harness):
    harness.start().run_for(3, "red")
    harness.run_for(3, "ood")
    assert [event.label for event in restart_after_kill(harness, "red")] == ["red", "red"]


def test_event_cut_by_a_kill_gets_its_last_saved_duration(harness):
    harness.start('mode = "eco"').run_for(200, "red")
    assert 140 <= restart_after_kill(harness, "ood")[0].seconds <= 200
