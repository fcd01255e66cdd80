"""Check each mode's `max_loss` over random calibration and test splits of unseen images.

python -m bench.promises flowers.edgeexit flowers-test --name flowers
"""

from pathlib import Path

import click
import numpy as np

from bench.support.results import save_result
from bench.support.timing import load_labelled_images
from edgeexit.bundle.archive import read_bundle
from edgeexit.config.modes import GOALS
from edgeexit.policy.replay import Replay
from edgeexit.runtime.calibration import calibrate_bundle
from edgeexit.runtime.executor import SegmentExecutor


@click.command(help=__doc__)
@click.argument("model_path", type=Path)
@click.argument("test_directory", type=Path)
@click.option("--name", required=True, help="Names the saved result.")
@click.option("--splits", default=20, help="Number of random splits.")
def main(model_path: Path, test_directory: Path, name: str, splits: int) -> None:
    bundle = read_bundle(model_path)
    labels, timings = bundle.manifest.labels, [s.ms for s in bundle.manifest.segments]
    trace = SegmentExecutor(bundle).record_trace(
        zip(*load_labelled_images(test_directory, labels), strict=True)
    )
    rng = np.random.default_rng(0)
    results = []
    for _ in range(splits):
        calibration, test = map(trace.take, np.array_split(rng.permutation(len(trace)), 2))
        manifest = calibrate_bundle(bundle, calibration, timings).manifest
        replay = Replay(test, timings, manifest.stop_rule)
        results.append(
            {n: replay.compute_expected(mode.thresholds) for n, mode in manifest.modes.items()}
        )

    full_replay = Replay(trace, timings, bundle.manifest.stop_rule)
    metrics: dict[str, object] = {"images": len(trace), "splits": splits}
    for mode, goal in GOALS.items():
        losses = [100 * (split["full"].accuracy - split[mode].accuracy) for split in results]
        is_correct = full_replay.compute_outcomes(bundle.manifest.modes[mode].thresholds).is_correct
        metrics[mode] = {
            "promised loss": goal.max_loss,
            "mean loss": round(float(np.mean(losses)), 2),
            "its standard error": round(float(np.std(losses, ddof=1)) / splits**0.5, 2),
            "90th percentile loss": round(float(np.percentile(losses, 90)), 2),
            "speed-up": round(float(np.mean([s["full"].ms / s[mode].ms for s in results])), 2),
            "recall as shipped": {
                label: round(float(is_correct[trace.targets == index].mean()), 3)
                for index, label in enumerate(labels)
            },
        }
    save_result(f"promises-{name}", metrics)


if __name__ == "__main__":
    main()
