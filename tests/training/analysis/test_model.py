import dataclasses
import shutil
import tracemalloc

import cv2
import numpy as np
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from edgeexit.bundle.archive import Bundle, write_bundle
from edgeexit.cli import main
from edgeexit.policy.trace import Trace
from edgeexit.runtime.calibration import calibrate_bundle
from edgeexit.runtime.executor import SegmentExecutor
from edgeexit.training.analysis.model import evaluate_model, record_traces, render_model_report
from tests.models import (
    TIMINGS,
    create_colour_image,
    generate_labelled_images,
    get_colour_bundle,
    write_colour_directory,
)
from tests.training.analysis.pages import ParsedPage


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_colour_directory(tmp_path_factory.mktemp("colours"), 150)


def run_analyze(*arguments):
    return CliRunner().invoke(main, ["analyze", *map(str, arguments)], catch_exceptions=False)


def create_report(tmp_path, *arguments):
    result = run_analyze(*arguments, "-o", tmp_path / "report.html")
    assert result.exit_code == 0, result.output
    return ParsedPage((tmp_path / "report.html").read_text(encoding="utf-8")), result.stderr


def evaluate_bundle(bundle, traces):
    return evaluate_model(bundle.manifest, bundle.trace, traces, TIMINGS[: len(bundle.graphs)])


def test_evaluate_model_any_batch_size_matches_live_predictions(colour_model):
    bundle, examples = get_colour_bundle(), list(generate_labelled_images(200, seed=5))
    traces = list(record_traces(SegmentExecutor(bundle), examples, max_batch_size=64))
    assert list(map(len, traces)) == [64, 64, 64, 8]
    evaluation = evaluate_bundle(bundle, traces)
    for result in evaluation.modes:
        predictions = [
            (colour_model.predict(image, result.name), target) for image, target in examples
        ]
        is_correct = [
            prediction.top[0][0] == colour_model.labels[target]
            for prediction, target in predictions
        ]
        exit_indices = np.array([prediction.exit - 1 for prediction, _ in predictions])
        assert result.accuracy == pytest.approx(np.mean(is_correct))
        assert result.exit_fractions == pytest.approx(np.bincount(exit_indices, minlength=3) / 200)
        assert result.ms == pytest.approx(np.cumsum(TIMINGS)[exit_indices].mean())
    assert evaluation.curve[0] == pytest.approx([sum(TIMINGS), evaluation.is_correct[-1].mean()])
    assert evaluation.curve == pytest.approx(
        evaluate_bundle(bundle, [SegmentExecutor(bundle).record_trace(examples)]).curve
    )


def test_model_report_shows_each_exit_and_is_self_contained(
    tmp_path, colour_path, colour_model, data_directory
):
    page, _ = create_report(tmp_path, colour_path, "--data", data_directory)
    blue = [list(colour_model.refine(path)) for path in (data_directory / "blue").iterdir()]
    first, last = (
        np.array(
            [
                sum(steps[index].top[0][0] == label for steps in blue)
                for label in colour_model.labels
            ]
        )
        for index in (0, -1)
    )
    reported_rows = [
        [int(cell.replace("·", "0").replace("\N{MINUS SIGN}", "-")) for cell in row[1:]]
        for row in page.rows
        if row[0] == "blue"
    ]
    assert (reported_rows[0], reported_rows[1], reported_rows[-1]) == (
        list(first),
        list(first - last),
        list(last),
    )
    assert any(url.startswith("data:image/jpeg") for url in page.urls)
    assert all(url.startswith(("data:", "#")) for url in page.urls)
    assert not page.tags & {"script", "link"}
    assert str(data_directory.parent) not in page.text


def test_model_report_mislabelled_image_after_corrupt_file_is_top_error(
    tmp_path, colour_path, data_directory
):
    data_directory = shutil.copytree(data_directory, tmp_path / "copy")
    (data_directory / "blue" / "0 corrupt.png").write_bytes(b"not an image")
    cv2.imwrite(str(data_directory / "green" / "mislabelled.png"), create_colour_image("red"))
    page, stderr = create_report(tmp_path, colour_path, "--data", data_directory)
    assert "0 corrupt.png" in stderr
    assert "Measured on 151 images" in page.text
    assert (
        "directory. 100% confidence True: green Predicted: red green/mislabelled.png" in page.text
    )


def test_model_report_markup_in_labels_and_file_names_is_escaped(tmp_path, data_directory):
    label, name = "<b onclick=x>{{ 6*7 }}&amp;", '"><script>.png'
    bundle = get_colour_bundle()
    manifest = replace(bundle.manifest, labels=("blue", "green", label), groups={})
    write_bundle(dataclasses.replace(bundle, manifest=manifest), tmp_path / "<video>.edgeexit")
    data_directory = shutil.copytree(data_directory, tmp_path / "<audio>")
    (data_directory / "red").rename(data_directory / label)
    for path in list((data_directory / label).iterdir()):
        path.rename(path.with_name(path.stem + name))
    page, _ = create_report(tmp_path, tmp_path / "<video>.edgeexit", "--data", data_directory)
    assert all(text in page.text for text in (label, name, "<video>", "<audio>"))
    assert not page.tags & {"script", "video", "audio"}


def test_model_report_without_data_shows_validation_results(tmp_path, colour_path, colour_model):
    page, _ = create_report(tmp_path, colour_path)
    assert page.get_row("eco")[0] == f"{colour_model.plan('eco').expected.accuracy:.1%}"
    assert "900 validation images" in page.text


def test_model_report_single_exit_omits_difference():
    bundle = get_colour_bundle()
    manifest = replace(bundle.manifest, segments=bundle.manifest.segments[:1])
    single = Bundle(manifest, bundle.graphs[:1])
    single = calibrate_bundle(
        single, SegmentExecutor(single).record_trace(generate_labelled_images(30)), [1.0], "top"
    )
    page = ParsedPage(
        render_model_report("single", evaluate_bundle(single, [single.trace]), None, [])
    )
    assert "1 exit," in page.text
    assert "Difference" not in page.text


def test_model_report_excess_accuracy_loss_is_flagged():
    bundle = get_colour_bundle()
    wrong_probabilities = bundle.trace.probabilities.copy()
    wrong_probabilities[0] = np.roll(wrong_probabilities[0], 1, axis=-1)
    pages = [
        render_model_report("m", evaluate_bundle(bundle, [trace]), None, [])
        for trace in (
            bundle.trace,
            dataclasses.replace(bundle.trace, probabilities=wrong_probabilities),
        )
    ]
    assert ["exceeds its loss limit" in page for page in pages] == [False, True]


def test_evaluate_model_does_not_retain_probabilities():
    manifest = replace(get_colour_bundle().manifest, labels=tuple(map(str, range(1000))), groups={})

    def create_batch(seed):
        scores = np.random.default_rng(seed).random((3, 100, 1000), "f4")
        return Trace(scores / 500, scores[..., 0].copy(), np.arange(100, dtype="i4"))

    def measure_peak_bytes(batch_count):
        tracemalloc.start()
        try:
            evaluate_model(
                manifest, create_batch(0), map(create_batch, range(batch_count)), TIMINGS
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # One image's probabilities take 12,000 bytes.
    assert (measure_peak_bytes(13) - measure_peak_bytes(3)) / 1000 < 300


def test_model_report_thousand_classes_lists_top_confusions_in_small_tables():
    targets = np.repeat(np.arange(1000, dtype=np.int32), np.where(np.arange(1000) == 777, 5, 1))
    predicted_classes = np.stack(
        [np.where(targets == 777, 12, (targets + targets % 2) % 1000), *[targets] * 2]
    )
    trace = Trace(
        np.eye(1000, dtype="f4")[predicted_classes],
        np.zeros(predicted_classes.shape, "f4"),
        targets,
    )
    bundle = get_colour_bundle()
    manifest = replace(bundle.manifest, labels=tuple(f"c{n}" for n in range(1000)), groups={})
    html = render_model_report("m", evaluate_model(manifest, trace, [trace], TIMINGS), None, [])
    page = ParsedPage(html)
    assert ["c777", "c12", "5", "0"] in page.rows
    assert max(map(len, page.rows)) <= 12
    assert len(html) < 200_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mobilnetv2"], "mobilenetv2"),
        (["missing.edgeexit"], "There is no model missing.edgeexit"),
        (["MobileNetV2"], "needs --data"),
        (["mine.edgeexit", "--size", "64"], "Omit --size"),
        (["mine.edgeexit", "--preprocess", "raw"], "defines its preprocessing"),
        (["resnet18", "--data", "missing"], "missing is not a directory"),
        (["mine.edgeexit", "-o", "mine.edgeexit"], "is not an HTML file"),
    ],
)
def test_analyze_invalid_input_prints_message_and_changes_no_file(
    tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    for name in ("old.html", "mine.edgeexit"):
        (tmp_path / name).write_text("unchanged")
    result = run_analyze("-o", "old.html", *arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["unchanged", "unchanged"]
