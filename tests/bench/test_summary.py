from bench.speed.summary import Entry, Row, compute_ratios, format_table, plot_rows


def create_row(role, name, accuracy, ms, precision="fp32"):
    return Row(Entry(role, name, precision), [accuracy - 0.01, accuracy + 0.01], [ms])


def create_rows(balanced_accuracy):
    return [
        create_row("edgeexit", "balanced", balanced_accuracy, 2, "int8"),
        create_row("deployed", "mobilenetv2@224", 0.93, 10, "int8"),
        create_row("deployed", "mobilenetv2@224", 0.93, 24),
        create_row("static", "a@96", 0.88, 1),
        create_row("static", "b@160", 0.925, 5),
        create_row("static", "c@192", 0.94, 8),
    ]


def test_compute_ratios_selects_fastest_eligible_baselines():
    times = {
        name: pair["times as fast"] for name, pair in compute_ratios(create_rows(0.92)).items()
    }
    assert times == {"Deployed": 5, "Best static": 2.5}
    assert "| b at 160 px, LiteRT fp32 | 92.5% | 5 | 2.5x |" in format_table(create_rows(0.92))
    assert len(plot_rows(create_rows(0.92), "title").axes[0].lines) == 3


def test_compute_ratios_without_equally_accurate_model_uses_most_accurate():
    best = compute_ratios(create_rows(0.96))["Best static"]
    assert (best["baseline"], best["points more accurate"]) == ("c@192 fp32", 2)
