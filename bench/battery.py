"""Check that `auto` lasts `run_for`, uses the charge, and beats every fixed mode that lasts.

python -m bench.battery flowers.edgeexit
"""

from itertools import product
from pathlib import Path

import click
from msgspec import structs

import edgeexit
from bench.support.results import save_result
from edgeexit.config.power import BatterySettings, PowerSettings
from edgeexit.config.settings import Config
from edgeexit.config.values import Duration
from edgeexit.power.battery_life import estimate_mode_costs
from edgeexit.power.profiles import Profile
from edgeexit.power.simulation import Scenario, SimulationResult, simulate_modes

WINTER_SUN = Profile((8, 10, 14, 16), (0.5, 1.5, 0.5, 0))
SUMMER_SUN = Profile((6, 9, 15, 18), (2, 5, 2, 0))
BACKUPS = Profile((1, 3, 12, 13), (75, 0, 50, 0))
MODEM = Profile((7, 19), (0.4, 0.1))

# Scenarios with a `run_for` for which `balanced` runs out early and `survival` does not.
SCENARIOS = {
    "power bank": (Scenario(capacity_wh=37), "14h"),
    "power bank, tight": (Scenario(capacity_wh=37), "15h"),
    "part charged": (Scenario(capacity_wh=74, start_percent=60), "16h"),
    "quick scene": (Scenario(capacity_wh=37, scene_s=5), "14h"),
    "slow scene": (Scenario(capacity_wh=37, scene_s=600), "14h"),
    "other processes": (Scenario(capacity_wh=74, load_cpu_percent=BACKUPS), "25h"),
    "modem that the model omits": (Scenario(capacity_wh=74, load_watts=MODEM), "25h"),
    "winter sun": (Scenario(capacity_wh=100, solar_watts=WINTER_SUN), "44h"),
    "summer sun": (Scenario(capacity_wh=60, start_hour=18, solar_watts=SUMMER_SUN), "60h"),
    "a week": (Scenario(capacity_wh=430, hours=240), "7d"),
}
MODEL_ERRORS = (-0.1, 0.1)


def evaluate_run(results: list[SimulationResult], hours: float) -> dict[str, object]:
    *fixed, auto = results
    balanced = next(result for result in fixed if result.mode == "balanced")
    lasting = [result for result in fixed if result.hours >= hours]
    baseline = max(lasting, key=lambda result: result.right_hours, default=None)
    beats_baseline = baseline is None or auto.right_hours > baseline.right_hours
    return {
        "balanced_hours": balanced.hours,
        "auto_hours": auto.hours,
        "auto_left_percent": auto.left_percent,
        "auto_right_percent": round(100 * auto.right_hours / hours, 1),
        "best_lasting_mode": baseline and baseline.mode,
        "its_right_percent": baseline and round(100 * baseline.right_hours / hours, 1),
        "balanced_runs_out": balanced.hours < hours,
        "met": auto.hours >= hours and auto.left_percent < 10 and beats_baseline,
    }


@click.command(help=__doc__)
@click.argument("name", metavar="MODEL")
def main(name: str) -> None:
    config = Config(model=name, power=PowerSettings(board="3b+"))
    modes, operating_points = estimate_mode_costs(edgeexit.load(name), config)

    runs = []
    for (scenario_name, (scenario, run_for_text)), error in product(
        SCENARIOS.items(), MODEL_ERRORS
    ):
        run_for = Duration.parse(run_for_text)
        battery = BatterySettings(capacity_wh=scenario.capacity_wh, run_for=run_for)
        results = simulate_modes(
            structs.replace(scenario, model_error=error),
            structs.replace(config, power=structs.replace(config.power, battery=battery)),
            modes,
            operating_points,
        )
        setting = {"profile": scenario_name, "run_for": run_for_text, "model_error": error}
        runs.append({**setting, **evaluate_run(results, run_for / 3600)})
    save_result("battery", {"model": Path(name).name, "runs": runs})


if __name__ == "__main__":
    main()
