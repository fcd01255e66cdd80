"""`edgeexit capture`"""

from contextlib import closing
from pathlib import Path

import click

from edgeexit.cli import options
from edgeexit.errors import EdgeExitError
from edgeexit.progress import logger, track_progress


@click.command()
@click.argument("label", required=False)
@options.config
@click.option("--count", "-n", default=20, show_default=True, help="The number of images.")
@click.option("--over", metavar="TIME", help="Spread them evenly over this duration, such as 24h.")
@click.option("--region", metavar="NAME", help="The region to crop, if the config has several.")
@click.option("--unlabelled", is_flag=True, help="Omit LABEL, and label them on the web page.")
@click.option("--stop", is_flag=True, help="Cancel the service's capture job.")
def capture(
    label: str | None,
    config: Path | None,
    count: int,
    over: str | None,
    region: str | None,
    unlabelled: bool,
    stop: bool,
) -> None:
    """Collect images of LABEL from the camera, for training.

    They are cropped as for classification, and saved in one directory per class, under the path
    that is printed. A running service captures them, and continues if this terminal closes.
    Without a service, no model is needed.

    \b
    Example:
      edgeexit capture "door open"
      edgeexit capture "door closed" --count 100 --over 24h
    """
    from edgeexit.config.loader import find_config, load_config
    from edgeexit.config.values import Duration
    from edgeexit.service.teaching.jobs import JobStore, create_job, run_job
    from edgeexit.storage.dataset import ImageStore

    if (label is not None) + unlabelled + stop != 1:
        raise click.UsageError("Give one of LABEL, --unlabelled and --stop.")
    try:
        seconds = Duration.parse(over) if over is not None else None
    except ValueError as error:
        raise click.BadParameter(f"{error}.", param_hint="--over") from None
    settings = load_config(find_config(config))
    if stop:
        JobStore(settings.state_dir).cancel_job()
        return
    job = create_job(settings, label, region, count, seconds)
    store = ImageStore(settings.state_dir)
    with closing(run_job(settings, job)) as images:
        captured_count = sum(1 for _ in track_progress(images, "Collecting", count))
    if not captured_count:
        raise EdgeExitError("No image was taken: the source ended, or the job was cancelled.")
    totals = ", ".join(f"{name} {total}" for name, total in store.count_images().items())
    logger.info(f"Took {captured_count} of {count}. Labelled so far: {totals or 'none'}.")
    click.echo(store.unlabelled_directory if unlabelled else store.labelled_directory)
