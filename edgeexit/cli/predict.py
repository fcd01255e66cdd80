import gc
from collections import Counter
from pathlib import Path
from typing import Any

import click

from edgeexit.cli import completion, options


@click.command()
@options.model
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option(
    "--mode",
    default="balanced",
    show_default=True,
    shell_complete=completion.complete_model_modes,
    help="full, balanced, eco or survival.",
)
@options.add_goal_options
@click.option(
    "--deadline-ms",
    type=click.FloatRange(0),
    metavar="MS",
    help="The time limit per decoded image. The best prediction within it is returned.",
)
@options.threads
@options.engine
@options.as_json
def predict(
    model: str,
    paths: tuple[Path, ...],
    mode: str,
    deadline_ms: float | None,
    threads: int,
    engine: str,
    as_json: bool,
    **goal: Any,
) -> None:
    """Classify images, directories and videos.

    MODEL is a bundle's path or an embedded model's name. A file that cannot be read is reported and
    skipped, and the exit status is then 1. The last lines count the files read and skipped. A path
    that does not exist is a usage error: nothing is classified, and the exit status is 2.

    \b
    Example:
      edgeexit predict flowers.edgeexit garden/ --mode eco --only roses,tulips --json
    """
    gc.set_threshold(100_000)  # the imports make many objects, and no garbage
    from edgeexit.runtime.startup import load_in_parallel

    loaded_model = load_in_parallel(model, threads, engine)

    from msgspec import to_builtins

    from edgeexit.cli.output import print_json, print_line
    from edgeexit.data.inputs import describe_skipped_files, read_inputs
    from edgeexit.errors import EdgeExitError
    from edgeexit.names import escape_controls, to_printable
    from edgeexit.progress import logger

    plan = options.create_plan(loaded_model, mode, **goal)
    counts, skipped_paths = Counter[str](), list[Path]()
    # Prefetching would compete for the CPU with an inference that has a deadline.
    prefetch, min_side = deadline_ms is None, loaded_model.manifest.min_decode_side
    for path, frame, image in read_inputs(paths, min_side, prefetch, skipped_paths.append):
        if isinstance(image, EdgeExitError):
            logger.info(f"Error: {escape_controls(str(image))}")
            counts["error"] += 1
            continue
        counts["image" if frame is None else "frame"] += 1
        counts["video"] += frame == 0
        prediction = loaded_model.predict(image, plan, deadline_ms=deadline_ms)
        source = to_printable(str(path))
        if as_json:
            position = {} if frame is None else {"frame": frame}
            print_json({"source": source, **position, **to_builtins(prediction)})
        else:
            location = source if frame is None else f"{source} frame {frame}"
            label = prediction.label or f"{prediction.outcome} (top class: {prediction.top[0][0]})"
            cost = f"exit {prediction.exit}, {prediction.ms:.3g} ms"
            print_line(f"{location}: {label} {prediction.confidence:.0%}, {cost}")
    logger.info(_describe_counts(counts))
    if skipped_paths:
        logger.info(describe_skipped_files(skipped_paths))
    if counts["error"]:
        raise SystemExit(1)


def _describe_counts(counts: Counter[str]) -> str:
    images, videos, frames, errors = (
        f"{counts[noun]} {noun}{'s' * (counts[noun] != 1)}"
        for noun in ("image", "video", "frame", "error")
    )
    inputs = f"{images} and {videos} ({frames})" if counts["video"] else images
    return f"Read {inputs}{f', with {errors}' if counts['error'] else ''}."
