"""Plans: goals solved for one model and one set of segment timings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from edgeexit.bundle.manifest import Manifest
from edgeexit.config.modes import Goal
from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.names import get_name_key
from edgeexit.policy.labels import LabelMap
from edgeexit.policy.replay import Replay
from edgeexit.policy.solver import solve_goal
from edgeexit.policy.thresholds import Expected, Mode, Thresholds
from edgeexit.policy.trace import SparseTrace, Trace

_MAX_OPERATING_POINTS = 24
_CACHE_SIZE = 64


@dataclass(frozen=True)
class Plan:
    """A goal, its thresholds and their expected metrics. Pass it to `predict` as the mode."""

    goal: Goal
    thresholds: Thresholds
    expected: Expected
    caution: str | None
    label_map: LabelMap


class Planner:
    """Solves goals for one set of segment timings, and caches the recent plans."""

    def __init__(self, manifest: Manifest, trace: SparseTrace, timings: Sequence[float]) -> None:
        self._manifest, self._trace, self.timings = manifest, trace, tuple(timings)
        # The stored modes are valid only for the timings that they were solved for.
        self._stored_modes = manifest.modes if self.timings == manifest.timings else {}
        # A goal holds a dict and is not hashable, so its JSON is the cache key.
        self._get_plan_for_json = lru_cache(_CACHE_SIZE)(self._create_plan_for_json)
        self.get_plan_for_name = lru_cache(_CACHE_SIZE)(self._create_plan_for_name)

    def get_plan(self, goal: Goal) -> Plan:
        try:
            goal_json = msgspec.json.encode(goal, enc_hook=float)
        except TypeError:
            raise EdgeExitError(f"{goal} holds a wrong type. Give numbers and text.") from None
        return self._get_plan_for_json(goal_json)

    def solve_operating_points(self, slowest_goal: Goal, fastest_goal: Goal) -> list[Plan]:
        """Return plans between the two goals, each faster than the previous one."""
        slowest, fastest = self.get_plan(slowest_goal), self.get_plan(fastest_goal)
        replay = self._create_replay(slowest_goal)
        plans = [slowest]
        budgets = np.geomspace(slowest.expected.ms, fastest.expected.ms, _MAX_OPERATING_POINTS)
        for ms in budgets[1:-1]:
            plan = _solve_plan(replay, replace(slowest_goal, max_loss=None, budget_ms=float(ms)))
            if fastest.expected.ms < plan.expected.ms < plans[-1].expected.ms:
                plans.append(plan)
        return [*plans, fastest] if fastest.expected.ms < slowest.expected.ms else plans

    def _create_plan_for_name(self, mode_name: str, only: tuple[str, ...] | None) -> Plan:
        modes = self._manifest.modes
        if (mode := modes.get(get_name_key(mode_name))) is None:
            suggestion = suggest_names(str(mode_name), modes)
            raise EdgeExitError(f"There is no mode '{mode_name}'. {suggestion}")
        return self.get_plan(mode.goal if only is None else replace(mode.goal, only=only))

    def _create_plan_for_json(self, goal_json: bytes) -> Plan:
        try:
            goal = msgspec.json.decode(goal_json, type=Goal)
        except msgspec.ValidationError as error:
            raise EdgeExitError(f"The goal is out of range: {error}. Correct it.") from None
        for mode in self._stored_modes.values():
            if mode.goal == goal:
                label_map = LabelMap(self._manifest.labels, self._manifest.groups, goal)
                return Plan(**asdict(mode), label_map=label_map)
        return _solve_plan(self._create_replay(goal), goal)

    def _create_replay(self, goal: Goal) -> Replay:
        return _create_replay(self._manifest, self._trace.to_dense(), self.timings, goal)


def audit_stored_modes(manifest: Manifest, trace: Trace) -> tuple[dict[str, Mode], list[str]]:
    """Return the stored modes with `correct_fraction` set, and the names of the outdated ones.

    Bundles without `correct_fraction` were solved without counting early rejection as a loss. Such
    a mode is outdated if it rejects at a lower score than its goal now allows. It runs as stored.
    """
    modes, outdated_names = dict(manifest.modes), []
    for name, mode in manifest.modes.items():
        if mode.expected.correct_fraction is None:
            replay = _create_replay(manifest, trace, manifest.timings, mode.goal)
            correct_fraction = replay.compute_expected(mode.thresholds).correct_fraction
            expected = replace(mode.expected, correct_fraction=correct_fraction)
            modes[name] = replace(mode, expected=expected)
            solved = solve_goal(replay, mode.goal).thresholds
            if np.less(mode.thresholds.rejection, solved.rejection).any():
                outdated_names.append(name)
    return modes, outdated_names


def _create_replay(
    manifest: Manifest, trace: Trace, timings: Sequence[float], goal: Goal
) -> Replay:
    label_map = LabelMap(manifest.labels, manifest.groups, goal)
    return Replay(trace, timings, goal.stop_rule or manifest.stop_rule, label_map)


def _solve_plan(replay: Replay, goal: Goal) -> Plan:
    return Plan(**asdict(solve_goal(replay, goal)), label_map=replay.label_map)
