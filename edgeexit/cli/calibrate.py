from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from edgeexit.cli import options

if TYPE_CHECKING:
    from edgeexit.config.modes import StopRule


@click.command()
@options.model
@options.add_data_options
@click.option("-o", "--output", type=options.PATH, help="The bundle to write. Default: MODEL.")
@options.stop_rule
def calibrate(
    model: str,
    data: tuple[Path, ...],
    unlabelled: bool,
    output: Path | None,
    stop_rule: StopRule | None,
) -> None:
    """Recalibrate a model's thresholds on your own images.

    Use images that the model was not trained on. Without labels, the modes are calibrated for
    agreement with the whole network. It does not need torch. A bundle that is overwritten is
    backed up in the same directory.

    \b
    Example:
      edgeexit calibrate garden.edgeexit --data from-the-camera/
      edgeexit calibrate general --data morning.mp4 -o garden.edgeexit
    """
    from edgeexit import embedded
    from edgeexit.bundle.archive import check_output_path, read_bundle, write_bundle_with_backup
    from edgeexit.cli.tables import print_calibrated_modes
    from edgeexit.data.inputs import has_class_directories
    from edgeexit.errors import EdgeExitError
    from edgeexit.progress import logger
    from edgeexit.runtime.calibration import calibrate_on_directory, calibrate_on_unlabelled

    path = embedded.locate_bundle(model)
    if output is None and path.parent == embedded.EMBEDDED_DIRECTORY:
        raise EdgeExitError(f"'{model}' is an embedded model. Name an output file with -o.")
    output = check_output_path(output or path)
    bundle = read_bundle(path)
    old_measure = bundle.manifest.measure
    if not unlabelled and has_class_directories(data, bundle.manifest.labels):
        bundle = calibrate_on_directory(bundle, data[0], stop_rule)
    else:
        bundle = calibrate_on_unlabelled(bundle, data, stop_rule)
    loses_labels = old_measure == "accuracy" != bundle.manifest.measure
    backup_tag = "labelled" if loses_labels and output.resolve() == path.resolve() else "previous"
    write_bundle_with_backup(bundle, output, backup_tag)
    logger.info(f"Wrote {output}.")
    print_calibrated_modes(bundle)
