"""How often the two engines, and x86 and ARM, give the same top class in `balanced`.

python -m bench.parity flowers.edgeexit flowers-test general imagenette-val

The arguments are pairs of a model and a directory of images. ARM is the emulated Cortex-A53.
"""

from pathlib import Path

import click
import numpy as np

from bench.pi import simulator
from bench.pi.jobs import Prediction, classify_images
from bench.support.results import save_result
from edgeexit.data.images import find_images


def measure_agreement(first: list[Prediction], second: list[Prediction]) -> float:
    return round(float(np.mean(np.array(first)[:, 0] == np.array(second)[:, 0])), 4)


@click.command(help=__doc__)
@click.argument("pairs", nargs=-1, required=True)
def main(pairs: tuple[str, ...]) -> None:
    if len(pairs) % 2:
        raise click.UsageError("Give a directory of images after each model.")
    rows = {}
    for model, directory in zip(pairs[::2], map(Path, pairs[1::2]), strict=True):
        arguments = (model, "balanced", [str(path) for path in find_images(directory)])
        on_litert = classify_images(*arguments, engine="litert")
        on_onnxruntime = classify_images(*arguments, engine="onnxruntime")
        jobs = [("classify_images", arguments)]
        (on_arm,) = simulator.run_module("bench.pi.jobs", jobs, is_timed=False)
        rows[f"{Path(model).stem} on {directory.name}"] = {
            "images": len(on_litert),
            "LiteRT and onnxruntime": measure_agreement(on_litert, on_onnxruntime),
            "x86 and ARM": measure_agreement(on_litert, on_arm),
        }
    save_result("parity", {"same top class": rows})


if __name__ == "__main__":
    main()
