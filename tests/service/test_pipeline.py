"""Frame scheduling: in every mode through the running service, and `FrameScheduler` alone."""

import itertools

import pytest

from edgeexit.config.power import RateLimit
from edgeexit.service.pipeline import FrameScheduler
from tests.service.harness import MONDAY_NOON


def count_classified(results):
    return sum(bool(result.fresh) for result in results)


def test_pipeline_full_classifies_all_frames_and_balanced_skips_static_ones(harness):
    results = harness.start('mode = "full"').run_for(20)
    assert count_classified(results) == len(results) == pytest.approx(300, abs=1)
    harness.edit_config('mode = "balanced"')
    results = harness.run_for(20)
    assert len(results) == pytest.approx(300, abs=1)
    assert 1 <= count_classified(results) <= 3


def test_pipeline_eco_uses_idle_rate_and_bursts_on_motion(harness):
    harness.start('mode = "eco"').run_for(10)
    assert len(harness.run_for(20)) == pytest.approx(20, abs=1)
    burst_frame_count = sum(len(harness.run_for(1, name)) for name in ["red", "blue"] * 10)
    assert burst_frame_count == pytest.approx(40, abs=2)
    harness.run_for(10)
    assert harness.status.fps == pytest.approx(1.1, abs=0.4)


def test_pipeline_survival_processes_every_ten_seconds_with_camera_off(harness):
    harness.start('mode = "survival"')
    times = [result.time for result in harness.run_for(102)]
    assert [end - start for start, end in itertools.pairwise(times)] == pytest.approx(
        [10] * 9, abs=0.1
    )
    assert not harness.camera.is_powered
    assert harness.status.fps == pytest.approx(0.1, rel=0.15)


def test_pipeline_custom_mode_uses_its_rate_limit(harness):
    harness.start('mode = "Night watch"\n[modes.night-watch]\nlike = "full"\nmax_fps = 0.5')
    results = harness.run_for(20)
    assert count_classified(results) == len(results) == 10
    assert harness.status.mode == "night-watch"


@pytest.mark.parametrize(
    ("rate_limit", "delays"),
    [(RateLimit(max_fps=50), [0, 0, 0, 0.05]), (RateLimit(max_fps=0.1, camera_off=True), [2.5])],
)
def test_scheduler_jitter_or_slow_camera_start_keeps_frame_rate(rate_limit, delays):
    scheduler, now, times = FrameScheduler(), 0.0, []
    for delay in itertools.islice(itertools.cycle(delays), 401):
        now += scheduler.get_delay(rate_limit, now) + delay
        scheduler.record_frame(rate_limit, now, is_active=False)
        times.append(now)
    assert 400 / (times[-1] - times[0]) == pytest.approx(rate_limit.max_fps, rel=0.01)


def test_scheduler_long_stall_is_not_caught_up():
    scheduler, rate_limit = FrameScheduler(), RateLimit(max_fps=2)
    scheduler.record_frame(rate_limit, 0, is_active=False)
    scheduler.record_frame(rate_limit, 60, is_active=False)
    assert scheduler.get_delay(rate_limit, 60) == pytest.approx(0.5, abs=0.11)


def test_schedule_periods_change_mode_and_pause(harness):
    harness.start(
        'mode = "full"\n'
        '[[schedule]]\nfrom = "12:00:10"\nto = "12:00:20"\nmode = "eco"\n'
        '[[schedule]]\nfrom = 12:00:20\nto = "12:00:40"\nmode = "Pause"\n'
    )
    harness.run_for(14, "red")
    assert (harness.status.mode, harness.status.active_mode) == ("full", "eco")
    harness.run_for(6)
    assert harness.run_for(18) == []
    assert not harness.camera.is_powered
    assert harness.status.regions["frame"].outcome == "paused"
    assert len(harness.run_for(3)) > 20
    harness.stop()
    modes = [mode for mode, _ in itertools.groupby(interval.mode for interval in harness.intervals)]
    assert modes == ["full", "eco", "pause", "full"]


@pytest.mark.parametrize("step_s", [-MONDAY_NOON, -3600, 86400 * 400])
def test_pipeline_clock_step_changes_no_frame_rate_or_duration(harness, step_s):
    harness.start('mode = "eco"').run_for(10, "red")
    harness.wall_offset += step_s
    assert len(harness.run_for(10)) == pytest.approx(10, abs=1)
    harness.stop()
    assert sum(interval.seconds for interval in harness.intervals) == pytest.approx(21, abs=0.1)
    assert harness.events[0].seconds == pytest.approx(18, abs=1.5)
