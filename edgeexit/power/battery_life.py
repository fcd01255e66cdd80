"""Battery life of a model and a config: the inputs that `simulation` needs, and its result."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec import structs

from edgeexit.bundle.costs import DEFAULT_TARGET, estimate_timings, normalize_target
from edgeexit.power import OperatingPoint, find_board
from edgeexit.power.meter import BOARDS
from edgeexit.power.simulation import Scenario, SimulationResult, simulate_modes

if TYPE_CHECKING:
    from edgeexit.config.power import BoardName, RateLimit
    from edgeexit.config.settings import Config
    from edgeexit.config.values import Duration
    from edgeexit.runtime.model import Model
    from edgeexit.runtime.planner import Plan

DEFAULT_CAPACITY_WH = 37.0  # a 10,000 mAh power bank
# A target without an entry, such as the 3B, has no power model, and uses that of the 3B+.
_BOARDS_BY_TARGET: dict[str, BoardName] = {"zero2w": "zero2w"}
_DEFAULT_BOARD: BoardName = "3b+"


def override_power_settings(
    config: Config, capacity_wh: float | None, run_for: Duration | None, target: str | None
) -> Config:
    """Return `config` with each argument that is not None in place of its `[power]` setting.

    The result always has a capacity, `DEFAULT_CAPACITY_WH` if neither gives one.
    """
    battery = config.power.battery
    battery = structs.replace(
        battery,
        capacity_wh=capacity_wh or battery.capacity_wh or DEFAULT_CAPACITY_WH,
        run_for=run_for or battery.run_for,
    )
    power = structs.replace(config.power, battery=battery)
    if target is not None:
        board_name = _BOARDS_BY_TARGET.get(normalize_target(target), _DEFAULT_BOARD)
        power = structs.replace(power, board=board_name)
    return structs.replace(config, power=power)


def estimate_battery_life(
    model: Model,
    config: Config,
    scenario: Scenario,
    target: str | None = None,
    slowdown: float | None = None,
) -> list[SimulationResult]:
    """Simulate `scenario` in each mode of `config`, with the costs of `estimate_mode_costs`."""
    return simulate_modes(scenario, config, *estimate_mode_costs(model, config, target, slowdown))


def estimate_mode_costs(
    model: Model, config: Config, target: str | None = None, slowdown: float | None = None
) -> tuple[dict[str, tuple[OperatingPoint, RateLimit]], list[OperatingPoint]]:
    """Return the fixed modes and the operating points of `auto`, solved for the simulated board.

    This replaces the timings of `model` with the stored ones multiplied by `slowdown`, or else
    with the cost model's estimate for `target`, which defaults to the board of `config`.
    """
    if slowdown:
        model.set_timings([segment.ms * slowdown for segment in model.manifest.segments])
    else:
        board = find_board(config.power)
        targets = {BOARDS[name].name: key for key, name in _BOARDS_BY_TARGET.items()}
        target = target or targets.get(board.name, DEFAULT_TARGET)
        timings = estimate_timings(model.manifest, target)
        model.set_timings([ms * board.time_ratio for ms in timings])

    fixed_modes = config.get_fixed_modes()
    mode_costs = {
        name: (_to_operating_point(model.plan(mode.goal)), mode.rate_limit)
        for name, mode in fixed_modes.items()
    }
    auto_plans = model.ladder(fixed_modes["balanced"].goal, fixed_modes["survival"].goal)
    return mode_costs, [_to_operating_point(plan) for plan in auto_plans]


def _to_operating_point(plan: Plan) -> OperatingPoint:
    return OperatingPoint(plan.expected.accuracy, plan.expected.ms)
