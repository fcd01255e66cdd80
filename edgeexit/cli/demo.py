import click


@click.command()
def demo() -> None:
    """See what early exit saves, on an embedded model and sample.

    \b
    Example:
      edgeexit demo
    """
    import numpy as np

    from edgeexit.benchmark.report import BenchmarkDataset, run_benchmark
    from edgeexit.cli.output import print_table
    from edgeexit.cli.tables import CORRECT_NOTE, EXITS_NOTE, print_metrics
    from edgeexit.data.datasets import Examples
    from edgeexit.embedded import FASHION_SAMPLE
    from edgeexit.runtime.model import load

    model = load("fashion")
    with np.load(FASHION_SAMPLE) as arrays:
        sample = Examples(arrays["pictures"], arrays["targets"])
    click.echo(
        f"Classifying {len(sample)} test images from Fashion-MNIST (Zalando, MIT licence).\n"
        "Inference stops at the first confident exit. The first image to stop at each exit:\n"
    )
    rows_by_exit: dict[int, list[str]] = {}
    for image, target in sample:
        prediction = model.predict(image)
        row = [
            model.labels[target],
            prediction.label or prediction.outcome,
            f"{prediction.confidence:.0%}",
        ]
        rows_by_exit.setdefault(
            prediction.exit, [str(prediction.exit), *row, f"{prediction.ms:.2f}"]
        )
    print_table(
        ["exit", "label", "prediction", "confidence", "ms"],
        sorted(rows_by_exit.values()),
        text_column_count=3,
    )

    plans = {name: model.plan(name) for name in model.manifest.modes}
    report = run_benchmark(model, plans, BenchmarkDataset("Fashion-MNIST", lambda: sample))
    click.echo(
        f"\nAll images, in each mode, on one thread of {report.machine}, with {model.engine}:\n"
    )
    score_columns = ["accuracy", "correct", "unknown"]
    print_metrics(report, [*score_columns, "FPS", "p50 ms", "p99 ms", "M MACs", "exits"])
    click.echo(
        "\n'accuracy' scores the most probable class, even if the outcome is 'unknown'.\n"
        f"{CORRECT_NOTE}\n{EXITS_NOTE}"
    )
    (full, balanced, *_), [baseline] = report.modes, report.baselines
    click.echo(
        f"\nEarly exit made 'balanced' {balanced.speed_up:.1f}x as fast as the same network "
        f"without exits,\nwith {balanced.accuracy:.1%} accuracy against {baseline.accuracy:.1%}. "
        f"It saved {1 - (balanced.macs or 0) / (full.macs or 1):.0%} of the MACs of 'full'.\n"
        "To train on your images, one directory per class: edgeexit train DIR -o my.edgeexit"
    )
