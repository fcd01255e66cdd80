"""Compare edgeexit with the deployed MobileNetV2 and the best static model, on a simulated Pi 3B+.

python -m bench.speed flowers-train flowers-test work/flowers

It first trains whatever WORK lacks, which takes over an hour on two cores and can be resumed.
The comparison on this machine also tries OpenVINO and ncnn if the `peers` extra is installed.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

import edgeexit
from bench.peers.engines import list_installed_engines, load_baselines
from bench.pi import simulator
from bench.pi.measurement import measure_models
from bench.speed.models import ModelCache
from bench.speed.summary import Entry, Row, compute_ratios, format_table, plot_rows
from bench.support.results import RESULTS_DIRECTORY, save_result
from bench.support.timing import load_images, load_labelled_images, time_classifiers
from bench.unknown import compute_unknown_fraction
from edgeexit.benchmark.baselines import NO_EXITS
from edgeexit.config.modes import GOALS
from edgeexit.data.datasets import Examples, scan_classes
from edgeexit.files import atomic_write

_CALIBRATION_IMAGE_COUNT, _RANKING_IMAGE_COUNT = 100, 30

Cases = dict[Entry, list[tuple[Path, str]]]
"""Each entry's bundle and mode, for every seed that it was trained with."""


def measure_on_pi(cases: Cases, files: Sequence[tuple[Path, int]]) -> list[Row]:
    # Sorted, so that each bundle is loaded once for all its modes.
    ordered = sorted(case for seeds in cases.values() for case in seeds)
    results = dict(zip(ordered, measure_models(ordered, files), strict=True))
    return [
        Row(
            entry,
            [float(results[case].is_correct.mean()) for case in seeds],
            [results[case].ms for case in seeds],
        )
        for entry, seeds in cases.items()
    ]


def measure_promises(
    bundles: Sequence[Path], test: Examples, ood_directories: Sequence[Path]
) -> tuple[float, dict[str, object]]:
    """Return `balanced`'s mean accuracy, each mode's loss, and the fractions called unknown."""
    models = [edgeexit.load(path) for path in bundles]
    images = [image for image, _ in test]
    expected = np.array(models[0].labels)[test.targets]
    is_correct = {
        mode: np.mean(
            [
                [a.top[0][0] for a in model.predict_many(images, mode)] == expected
                for model in models
            ],
            0,
        )
        for mode in GOALS
    }
    losses = {mode: 100 * (is_correct["full"] - is_correct[mode]) for mode in GOALS}
    image_sets = {"test": images} | {path.name: load_images(path) for path in ood_directories}
    return float(is_correct["balanced"].mean()), {
        "loss in points": {
            mode: {
                "bound": goal.max_loss,
                "mean": round(float(losses[mode].mean()), 2),
                "standard error": round(float(losses[mode].std() / len(images) ** 0.5), 2),
            }
            for mode, goal in GOALS.items()
            if goal.max_loss
        },
        "unknown in balanced": {
            name: [compute_unknown_fraction(model.predict_many(image_set)) for model in models]
            for name, image_set in image_sets.items()
        },
        "inputs": [list(map(str, model.manifest.inputs)) for model in models],
    }


def measure_on_host(
    bundles: Sequence[Path], deployed: Path, train_directory: Path, test_directory: Path
) -> dict[str, object]:
    """Time `balanced` interleaved with the deployed model, on its fastest engine here."""
    models = [edgeexit.load(path) for path in bundles]
    for model in models:
        model.retime()  # as the service does
    images, _ = load_labelled_images(test_directory, models[0].labels)
    training_images = load_images(train_directory)
    calibration = training_images[:: max(1, len(training_images) // _CALIBRATION_IMAGE_COUNT)]
    baselines = load_baselines(deployed, calibration, engines=list_installed_engines())
    ranking, _ = time_classifiers(baselines, images[:_RANKING_IMAGE_COUNT])
    fastest = min(ranking, key=ranking.__getitem__)
    cascades = {f"seed {index}": model.predict for index, model in enumerate(models)}
    ms, _ = time_classifiers({fastest: baselines[fastest], **cascades}, images)
    balanced_ms = float(np.mean([ms[name] for name in cascades]))
    return {
        "balanced ms": round(balanced_ms, 3),
        "deployed on": fastest,
        "deployed ms": round(ms[fastest], 3),
        "times as fast": round(ms[fastest] / balanced_ms, 2),
        "deployed ms by engine": {name: round(engine_ms, 3) for name, engine_ms in ranking.items()},
    }


@click.command(help=__doc__)
@click.argument("train_directory", type=Path)
@click.argument("test_directory", type=Path)
@click.argument("work", type=Path)
@click.option("--seeds", "seed_count", default=3)
@click.option("--static-seeds", default=1, help="For the deployed model and the sweep.")
@click.option("--deployed-epochs", default=4.0)
@click.option("--deployed-only", is_flag=True, help="Leave out the sweep of other networks.")
@click.option("--images-per-class", type=int, help="Train the cascade on a sample.")
@click.option("--ood", "ood_directories", type=Path, multiple=True, help="Images of no class.")
def main(
    train_directory: Path,
    test_directory: Path,
    work: Path,
    seed_count: int,
    static_seeds: int,
    deployed_epochs: float,
    deployed_only: bool,
    images_per_class: int | None,
    ood_directories: Sequence[Path],
) -> None:
    work.mkdir(parents=True, exist_ok=True)
    caches = [
        ModelCache(train_directory, work, seed, images_per_class) for seed in range(seed_count)
    ]
    bundles = [cache.train_cascade() for cache in caches]
    precisions = {s.precision for path in bundles for s in edgeexit.load(path).manifest.segments}
    cases: Cases = defaultdict(list)
    for mode in GOALS:
        entry = Entry("edgeexit", mode, " and ".join(sorted(precisions)))
        cases[entry] = [(path, mode) for path in bundles]
    labels = tuple(scan_classes(train_directory).files)
    images, targets = load_labelled_images(test_directory, labels)
    test = Examples(images, np.asarray(targets))
    accuracy, promises = measure_promises(bundles, test, ood_directories)
    for cache in caches[:static_seeds]:
        for path in cache.build_pool_models(test, accuracy):
            precision = edgeexit.load(path).manifest.segments[0].precision
            cases[Entry("static", path.stem, precision)].append((path, NO_EXITS))
        graphs = {("deployed", "mobilenetv2@224"): cache.train_deployed(deployed_epochs)}
        for path in () if deployed_only else cache.train_sweep():
            graphs["static", path.stem.rpartition("-")[0]] = path
        for (role, name), graph in graphs.items():
            for precision in ("int8", "fp32"):
                bundle = cache.build_static_bundle(graph, precision)
                cases[Entry(role, name, precision)].append((bundle, NO_EXITS))

    files = scan_classes(test_directory).list_with_targets(labels)
    rows, name = measure_on_pi(cases, files), f"speed-{work.name}"
    deployed = caches[0].train_deployed(deployed_epochs)
    save_result(
        name,
        {
            "timed on": simulator.DESCRIPTION,
            "images": len(files),
            "balanced": compute_ratios(rows),
            **promises,
            "rows": [row.get_metrics() for row in rows],
            "on this machine": measure_on_host(bundles, deployed, train_directory, test_directory),
        },
    )
    with atomic_write(RESULTS_DIRECTORY / f"{name}.md") as file:
        file.write(format_table(rows).encode())
    if not deployed_only:
        plot_rows(rows, f"{work.name}: {simulator.DESCRIPTION}").savefig(
            RESULTS_DIRECTORY / f"{name}.png"
        )


if __name__ == "__main__":
    main()
