"""`edgeexit simulate`"""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edgeexit.bundle.costs import DEFAULT_TARGET
from edgeexit.cli import completion, options
from edgeexit.cli.output import print_json, print_table
from edgeexit.errors import EdgeExitError
from edgeexit.progress import logger, show_spinner

if TYPE_CHECKING:
    from edgeexit.config.values import Duration
    from edgeexit.power.simulation import SimulationResult


_MAX_DAYS = 366
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")


def _parse_duration(_context: object, _option: object, text: str | None) -> "Duration | None":
    from edgeexit.config.values import Duration

    try:
        seconds = None if text is None else Duration.parse(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None
    if seconds and not 1 <= seconds <= _MAX_DAYS * 86_400:
        raise click.BadParameter(f"Give between 1s and {_MAX_DAYS}d.")
    return seconds


def _reject_nan(_context: object, _option: object, value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise click.BadParameter("Give a number.")
    return value


@click.command()
@click.argument("model", required=False, shell_complete=completion.complete_models)
@options.config
@click.option(
    "--capacity-wh",
    type=click.FloatRange(0.1, 1e6),
    callback=_reject_nan,
    help="Battery capacity. [default: the config's, or 37: a 10,000 mAh power bank]",
)
@click.option("--run-for", callback=_parse_duration, help="How long auto must last, such as 14h.")
@click.option(
    "--charge",
    type=click.FloatRange(1, 100),
    callback=_reject_nan,
    default=100,
    show_default=True,
    help="The initial charge, in percent.",
)
@click.option("--solar", type=options.FILE, help="A CSV file with the columns time,watts.")
@click.option(
    "--load", type=options.FILE, help="Other loads: a CSV file with time, and watts or cpu (%)."
)
@click.option(
    "--start", type=click.IntRange(0, 23), default=8, show_default=True, help="The initial hour."
)
@click.option(
    "--start-day",
    type=click.Choice(_WEEKDAYS, case_sensitive=False),
    default="mon",
    show_default=True,
    help="The day of the week, for a schedule.",
)
@click.option("--until", callback=_parse_duration, help="When to stop. [default: 7d, or --run-for]")
@click.option(
    "--scene",
    callback=_parse_duration,
    default="30s",
    show_default=True,
    help="The mean time between changes of the true label.",
)
@click.option(
    "--target",
    metavar="BOARD",
    help=f"The board to simulate: {options.TARGET_NAMES}. "
    f"[default: the config's, or {DEFAULT_TARGET}]",
)
@click.option(
    "--slowdown",
    type=click.FloatRange(0.01, 1000),
    callback=_reject_nan,
    help="Use the model's stored latencies, multiplied by this, instead of the estimate.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def simulate(
    model: str | None,
    config: Path | None,
    capacity_wh: float | None,
    run_for: "Duration | None",
    charge: float,
    solar: Path | None,
    load: Path | None,
    start: int,
    start_day: str,
    until: "Duration | None",
    scene: "Duration",
    target: str | None,
    slowdown: float | None,
    as_json: bool,
) -> None:
    """Estimate how long a battery would last in each mode.

    The real governor runs `auto` on a virtual clock. The model, the modes, the schedule and
    [power] come from the config, if there is one. MODEL replaces its model, which is otherwise
    'general'.

    \b
    Example:
      edgeexit simulate --run-for 14h
      edgeexit simulate garden.edgeexit --capacity-wh 37 --run-for 14h --solar sun.csv
    """
    import edgeexit
    from edgeexit.config.loader import DEFAULT_PATHS, load_config
    from edgeexit.config.settings import Config
    from edgeexit.power import find_board, simulation
    from edgeexit.power.battery_life import estimate_battery_life, override_power_settings
    from edgeexit.power.profiles import Profile, read_profiles

    config = config or next(filter(Path.exists, DEFAULT_PATHS), None)
    settings = load_config(config) if config else Config(model="general")
    settings = override_power_settings(settings, capacity_wh, run_for, target)
    battery = settings.power.battery
    capacity_wh = battery.capacity_wh
    assert capacity_wh is not None
    if charge <= battery.critical_percent:
        raise EdgeExitError(
            f"A charge of {charge:g}% is already critical. "
            f"Give --charge above {battery.critical_percent:g}."
        )
    if until and until < (battery.run_for or 0):
        raise EdgeExitError(f"--until {until} ends before run_for ({battery.run_for}). Raise it.")
    loads = read_profiles(load, "load") if load else {}
    scenario = simulation.Scenario(
        capacity_wh=capacity_wh,
        start_percent=charge,
        start_hour=start,
        start_weekday=_WEEKDAYS.index(start_day),
        hours=(until or max(7 * 86_400, battery.run_for or 0)) / 3600,
        scene_s=scene,
        solar_watts=read_profiles(solar, "solar")["watts"] if solar else Profile(),
        load_watts=loads.get("watts", Profile()),
        load_cpu_percent=loads.get("cpu", Profile()),
    )
    board, model_name = find_board(settings.power), model or settings.model
    with show_spinner("Simulating"):
        results = estimate_battery_life(
            edgeexit.load(model_name), settings, scenario, target, slowdown
        )

    run_for_hours = battery.run_for / 3600 if battery.run_for else None
    if as_json:
        parameters = {"model": model_name, "board": board.name, "capacity_wh": capacity_wh}
        print_json({**parameters, "run_for_hours": run_for_hours, "modes": results})
        return
    logger.info(
        f"Estimates for {Path(model_name).name} on a {board.name}, with {charge:g}% of "
        f"{capacity_wh:g} Wh and the {f'settings of {config}' if config else 'default settings'}."
    )
    _print_results(results, run_for_hours)
    if settings.schedule:
        logger.info(
            f"The schedule applies to every mode, from {start_day} {start}:00. "
            "Paused time does not count as correct."
        )


def _print_results(results: "list[SimulationResult]", run_for_hours: float | None) -> None:
    window_hours = run_for_hours or max(result.hours for result in results)
    print_table(
        ["mode", "hours", "watts", "frames", "classified", "accuracy", "correct", "charge left"],
        (
            [
                result.mode,
                f"{'' if result.ran_out else '>'}{result.hours:.1f}",
                f"{result.watts:.2f}",
                f"{result.frames:,}",
                f"{result.classified:,}",
                "-" if result.accuracy is None else f"{result.accuracy:.1%}",
                f"{result.right_hours / window_hours:.1%}",
                f"{result.left_percent:.0f}%",
            ]
            for result in results
        ),
    )
    logger.info(
        f"correct: the fraction of the first {window_hours:.1f} h in which the prediction is true."
    )
    if run_for_hours:
        logger.info(f"charge left: after {window_hours:.1f} h, or when the mode ran out.")
    if results[-1].warning:
        logger.info(results[-1].warning)
