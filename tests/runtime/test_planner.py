import dataclasses

import numpy as np
from click.testing import CliRunner
from msgspec.structs import replace

import edgeexit
from edgeexit import Goal
from edgeexit.bundle.archive import write_bundle
from edgeexit.cli.info import info
from tests.models import create_colour_image, get_colour_bundle


def test_plan_after_set_timings_follows_them_and_is_valid_on_other_threads(colour_model):
    goal = Goal(budget_ms=2)
    before = colour_model.plan(goal)
    colour_model.set_timings([ms * 1.6 for ms in colour_model.timings])
    after = colour_model.plan(goal)
    assert max(before.expected.ms, after.expected.ms) <= 2
    assert after.expected.exit_fractions[0] > before.expected.exit_fractions[0]
    assert colour_model.with_threads(2).predict(create_colour_image("red"), after).label == "red"


def test_ladder_between_two_modes_decreases_in_small_steps(colour_model):
    plans = colour_model.ladder("balanced", "survival")
    assert (plans[0], plans[-1]) == (colour_model.plan("balanced"), colour_model.plan("survival"))
    ms = np.array([plan.expected.ms for plan in plans])
    assert ((ms[1:] < ms[:-1]) & (ms[1:] > 0.9 * ms[:-1])).all()


def test_info_bundle_without_correct_share_keeps_its_thresholds_and_reports_them(tmp_path):
    bundle, path = get_colour_bundle(), tmp_path / "old.edgeexit"
    modes = {
        name: replace(mode, expected=replace(mode.expected, correct_fraction=None))
        for name, mode in bundle.manifest.modes.items()
    }
    stored = modes["balanced"].thresholds
    stored = replace(stored, rejection=stored.rejection_if_cut_short)
    modes["balanced"] = replace(modes["balanced"], thresholds=stored)
    write_bundle(dataclasses.replace(bundle, manifest=replace(bundle.manifest, modes=modes)), path)

    result = CliRunner().invoke(info, [str(path)])

    assert edgeexit.load(path).plan("balanced").thresholds == stored
    expected = bundle.manifest.modes["full"].expected
    [full_row] = [line.split() for line in result.stdout.splitlines() if line.startswith("full")]
    assert full_row[1:3] == [f"{expected.accuracy:.1%}", f"{expected.correct_fraction:.1%}"]
    assert expected.correct_fraction < expected.accuracy
    assert "thresholds of balanced may reject" in result.stderr
