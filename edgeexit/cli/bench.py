from pathlib import Path
from typing import Any

import click

from edgeexit.cli import completion, options

_DEFAULT_THREAD_COUNTS = (1, 2, 4)


def _parse_thread_counts(
    ctx: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> list[int]:
    tokens = " ".join(texts).replace(",", " ").split()
    return sorted({options.THREAD_COUNT(token, option, ctx) for token in tokens})


@click.command()
@click.argument("model", default="general", shell_complete=completion.complete_models)
@click.option(
    "--data",
    metavar="DIR",
    type=options.PATH,
    help="Images to measure accuracy on, one directory per class.",
)
@click.option(
    "--mode",
    "modes",
    multiple=True,
    shell_complete=completion.complete_model_modes,
    help="A mode to measure; all by default.",
)
@click.option(
    "--threads",
    multiple=True,
    metavar="N,...",
    callback=_parse_thread_counts,
    help="Thread counts. Default: 1 with --data, otherwise 1, 2 and 4, up to the core count.",
)
@click.option(
    "--against",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="An .onnx or .tflite model to time as a baseline.",
)
@click.option(
    "--against-size",
    type=click.IntRange(1, 4096),
    metavar="PIXELS",
    help="The input size of the --against model, if its shape is dynamic.",
)
@click.option("--plot", metavar="FILE", type=options.PATH, help="Plot the modes, as .png or .svg.")
@click.option(
    "--config", "-c", type=options.FILE, help="A config whose [power] sets sensors and watts."
)
@options.engine
@options.add_goal_options
@options.as_json
def bench(
    model: str,
    data: Path | None,
    modes: tuple[str, ...],
    threads: list[int],
    against: Path | None,
    against_size: int | None,
    plot: Path | None,
    config: Path | None,
    engine: str,
    as_json: bool,
    **goal: Any,
) -> None:
    """Measure each mode's speed and energy.

    The baseline is the same network without exits.

    MODEL is 'general' by default. Accuracy is measured only with --data. Without it, synthetic
    frames follow the exit distribution of the model's validation images. The report is Markdown,
    for pasting into a bug report.

    \b
    Example:
      edgeexit bench
      edgeexit bench flowers.edgeexit --data flowers-test/ --plot flowers.png
      edgeexit bench flowers.edgeexit --against mine.tflite --threads 1,4
    """
    import os
    from functools import partial

    import cv2

    from edgeexit.benchmark.baselines import load_user_baseline
    from edgeexit.benchmark.plot import check_plot_path, plot_report
    from edgeexit.benchmark.report import open_labelled_directory, run_benchmark
    from edgeexit.cli.output import print_json
    from edgeexit.cli.tables import print_benchmark_report
    from edgeexit.config.loader import load_config
    from edgeexit.config.power import PowerSettings
    from edgeexit.names import get_name_key
    from edgeexit.progress import logger
    from edgeexit.runtime.model import load

    if against_size and not against:
        raise click.UsageError("--against-size requires --against. Add the baseline model.")
    plot = plot and check_plot_path(plot)
    power = load_config(config).power if config else PowerSettings()
    max_threads = 1 if data else os.cpu_count() or 1
    threads = threads or [count for count in _DEFAULT_THREAD_COUNTS if count <= max_threads]
    cv2.setNumThreads(0)  # as in the service, so that OpenCV adds no threads to the count
    loaded_model = load(model, threads[0], engine)
    mode_names = [get_name_key(mode) for mode in modes or loaded_model.manifest.modes]
    report = run_benchmark(
        loaded_model,
        {name: options.create_plan(loaded_model, name, **goal) for name in mode_names},
        open_labelled_directory(data, loaded_model.manifest) if data else None,
        threads,
        power,
        partial(load_user_baseline, against, size=against_size) if against else None,
    )
    (print_json if as_json else print_benchmark_report)(report)
    if plot:
        plot_report(report, plot)
        logger.info(f"Wrote {plot}.")
