"""Fit the target board's cost model on the simulated Pi, and check it on other networks.

python -m bench.costs fit      # on random networks; rewrites the package's coefficients
python -m bench.costs check    # on each segment of five real architectures
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import click
import numpy as np
import onnx
from scipy.optimize import nnls

from bench.pi import simulator
from bench.support.bundles import write_single_input_bundle
from bench.support.networks import CLASS_COUNT, create_random_network
from bench.support.results import save_result
from edgeexit.bundle.archive import Bundle, read_bundle
from edgeexit.bundle.manifest import Input
from edgeexit.cascade.costs import estimate_segment_times
from edgeexit.cascade.tracing import trace_network
from edgeexit.data.datasets import Examples
from edgeexit.files import atomic_write
from edgeexit.graph.cost_model import COEFFICIENTS_PATH, count_work
from edgeexit.graph.lowering import lower_graph
from edgeexit.progress import logger, track_progress
from edgeexit.training import adjust, default_recipe
from edgeexit.training.folding import remove_parametrizations
from edgeexit.training.network import BranchedNetwork, PassNetwork

ARCHITECTURES = {
    "mobilenetv2": 96,
    "mobilenetv3": 128,
    "mobilenetv3-small": 128,
    "resnet18": 96,
    "cnn-2": 28,
}
"""The input size of each architecture."""
_NARROW_NETWORK_COUNT, _WIDE_NETWORK_COUNT = 90, 30
_LABELS = tuple(map(str, range(CLASS_COUNT)))

work_option = click.option("--work", type=Path, default="work/costs", help="Cache directory.")


def measure_networks(
    builders: Mapping[str, Callable[[], onnx.ModelProto]], work: Path
) -> dict[Path, list[float]]:
    """Return the simulated segment times of each network's bundles, in fp32 and in int8."""
    work.mkdir(parents=True, exist_ok=True)
    images = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    examples, paths = Examples(images, np.arange(len(images))), []
    for name, build in track_progress(builders.items(), "Building networks", len(builders)):
        build_once = cache(build)
        for precision in ("fp32", "int8"):
            paths.append(work / f"{name}-{precision}.edgeexit")
            if not paths[-1].exists():
                write_single_input_bundle(build_once(), _LABELS, examples, precision, paths[-1])
    if unmeasured := [path for path in paths if not path.with_suffix(".json").exists()]:
        jobs = [("time_segments", [str(path)]) for path in unmeasured]
        for path, times in zip(
            unmeasured, simulator.run_module("bench.pi.jobs", jobs), strict=True
        ):
            path.with_suffix(".json").write_text(json.dumps(times))
    return {path: json.loads(path.with_suffix(".json").read_text()) for path in paths}


def _build_random(seed: int) -> onnx.ModelProto:
    rng = np.random.default_rng([seed, 1])
    if seed >= _NARROW_NETWORK_COUNT:  # as a network's last segments: many weights, few pixels
        size, width_factor = int(rng.choice([6, 8, 12, 16, 24])), int(rng.choice([2, 3, 4]))
        return create_random_network(seed, size, 10 ** rng.uniform(5.5, 7.3), width_factor)
    size = int(rng.choice([24, 32, 48, 64, 96, 128, 160]))
    return create_random_network(seed, size, max_macs=10 ** rng.uniform(5.5, 7.7))


def _build_architecture(name: str) -> onnx.ModelProto:
    size = ARCHITECTURES[name]
    recipe = adjust(replace(default_recipe(name), pretrained=False), size=size, exits=3)
    network = BranchedNetwork([PassNetwork(recipe, recipe.passes[0], CLASS_COUNT)])
    remove_parametrizations(network)
    return trace_network(network.prepare_export(), [Input("picture", size, size, 3)])


def _count_bundle_work(bundle: Bundle) -> dict[str, float]:
    return count_work(lower_graph(bundle.graphs[0]), bundle.manifest.inputs)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@work_option
def fit(work: Path) -> None:
    seeds = range(_NARROW_NETWORK_COUNT + _WIDE_NETWORK_COUNT)
    builders = {f"random-{n}": partial(_build_random, n) for n in seeds}
    times = measure_networks(builders, work)
    rows = [_count_bundle_work(read_bundle(path)) for path in times]
    kinds = sorted(set().union(*rows))
    # Dividing each row by its time makes least squares minimize the relative error.
    counts = np.array([[row.get(kind, 0) for kind in kinds] for row in rows]) / [*times.values()]
    norms = np.linalg.norm(counts, axis=0).clip(1e-12)
    ms_per_unit = nnls(counts / norms, np.ones(len(rows)))[0] / norms
    coefficients = {
        kind: float(f"{1e6 * ms:.4g}") for kind, ms in zip(kinds, ms_per_unit, strict=True)
    }
    with atomic_write(COEFFICIENTS_PATH) as file:
        file.write(json.dumps(coefficients, indent=2).encode() + b"\n")
    errors = np.abs(counts @ ms_per_unit - 1)
    logger.info(f"Error on {len(rows)} graphs: mean {errors.mean():.1%}, worst {errors.max():.1%}.")


@main.command()
@work_option
def check(work: Path) -> None:
    builders = {f"{n}@{size}": partial(_build_architecture, n) for n, size in ARCHITECTURES.items()}
    times = measure_networks(builders, work)
    rows, errors = {}, []
    for path, simulated in times.items():
        predicted = estimate_segment_times(read_bundle(path))
        rows[path.stem] = {
            "simulated_ms": " ".join(f"{ms:.3g}" for ms in simulated),
            "predicted_ms": " ".join(f"{ms:.3g}" for ms in predicted),
        }
        errors += np.abs(np.divide(predicted, simulated) - 1).tolist()
    summary = {"mean_error": round(np.mean(errors), 3), "worst_error": round(max(errors), 3)}
    save_result("costs", {"timed_on": simulator.DESCRIPTION, **summary, "networks": rows})


if __name__ == "__main__":
    main()
