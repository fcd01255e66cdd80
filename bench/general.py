"""Compare `general` with the deployed int8 MobileNetV2-224, on a simulated Pi 3B+.

python -m bench.general imagenette-val imagenet-1perclass ood-dtd

The second directory calibrates the baseline's int8 ranges, as it did those of `general`.
"""

from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

import edgeexit
from bench.pi import simulator
from bench.pi.measurement import measure_models
from bench.support.results import save_result
from bench.support.timing import load_images
from edgeexit.benchmark.baselines import NO_EXITS
from edgeexit.data.datasets import scan_classes
from edgeexit.embedded import locate_bundle
from edgeexit.export.adopt import adopt

_MODES = ("full", "balanced", "eco")


def compare_paired(is_correct: NDArray[Any], baseline: NDArray[Any]) -> dict[str, object]:
    """Return the difference in points, with its 95% interval."""
    differences = 100 * (is_correct.astype(float) - baseline)
    mean, margin = differences.mean(), 1.96 * differences.std(ddof=1) / len(differences) ** 0.5
    return {
        "points": round(mean, 1),
        "interval": [round(mean - margin, 1), round(mean + margin, 1)],
    }


@click.command(help=__doc__)
@click.argument("imagenette", type=Path)
@click.argument("one_per_class", type=Path)
@click.argument("textures", type=Path)
@click.option("--work", type=Path, default="work/general", help="Directory for generated files.")
def main(imagenette: Path, one_per_class: Path, textures: Path, work: Path) -> None:
    model, baseline = edgeexit.load("general"), work / "mobilenetv2.edgeexit"
    if not baseline.exists():
        work.mkdir(parents=True, exist_ok=True)
        adopt("mobilenetv2_100.ra_in1k", baseline, one_per_class, passes=[], precision="int8")
    cases = {"baseline": (baseline, NO_EXITS)} | {m: (locate_bundle("general"), m) for m in _MODES}
    files = scan_classes(imagenette).list_with_targets(model.labels)
    results = dict(zip(cases, measure_models(list(cases.values()), files), strict=True))
    rows = {
        name: {
            "accuracy": round(float(result.is_correct.mean()), 3),
            "ms": round(result.ms, 1),
            "speed-up": round(results["baseline"].ms / result.ms, 2),
            "exit shares": [round(fraction, 3) for fraction in result.exit_fractions],
            "against the baseline": compare_paired(
                result.is_correct, results["baseline"].is_correct
            ),
        }
        for name, result in results.items()
    }

    def measure_unknown_fraction(directory: Path) -> float:
        outcomes = [model.predict(image).outcome for image in load_images(directory)]
        return round(float(np.mean(np.equal(outcomes, "unknown"))), 3)

    save_result(
        "general",
        {
            "timed on": simulator.DESCRIPTION,
            "MB": round(locate_bundle("general").stat().st_size / 1e6, 2),
            "imagenette": {"images": len(files), **rows},
            "unknown": {
                "imagenette": measure_unknown_fraction(imagenette),
                "textures": measure_unknown_fraction(textures),
            },
        },
    )


if __name__ == "__main__":
    main()
