from dataclasses import replace

import numpy as np
import pytest

import edgeexit
from edgeexit.cascade.outliers import generate_outliers
from edgeexit.runtime.executor import SegmentExecutor
from edgeexit.training import (
    Examples,
    Framing,
    TrainingSet,
    adjust,
    copies,
    default_recipe,
    frozen,
    search,
    train,
)
from tests.training.tiny import SHAPES, create_shapes_set, create_tiny_recipe, shapes


@pytest.fixture
def small_pool(monkeypatch):
    monkeypatch.setattr(frozen, "POOL", {"mobilenetv3-small": (Framing(32), Framing(96))})


def create_edge_examples(count, seed):
    """Half of the images are brighter at the left or the right, by class. The rest are noise."""
    rng, targets = np.random.default_rng(seed), np.arange(count) % 2
    images = rng.integers(0, 160, (count, 6, 6, 3), np.uint8).repeat(4, 1).repeat(4, 2)
    for image, target in zip(images[: count // 2], targets, strict=False):
        image[:, 12 * target :][:, :12] += 60
    order = rng.permutation(count)
    return Examples(images[order], targets[order])


def test_train_default_recipe_on_few_easy_images_exits_early_without_training(
    tmp_path, small_pool, log_messages, monkeypatch
):
    for module in (copies, search):
        monkeypatch.setattr(module, "MIN_CALIBRATION_COUNT", 400)
    data = TrainingSet(SHAPES, shapes(75, 0), shapes(15, 1))
    bundle = train(data, tmp_path / "m.edgeexit", precision="fp32")
    assert not any("Training" in message for message in log_messages)
    assert len(bundle.trace) == 400
    model, new = edgeexit.load(tmp_path / "m.edgeexit"), shapes(150, 2)
    assert model.engine == "litert"
    assert model.manifest.copy_fraction == pytest.approx(1 - 90 / 400)
    predictions = [model.predict(image) for image, _ in new]
    assert np.mean([SHAPES.index(p.top[0][0]) for p in predictions] == new.targets) > 0.97
    assert np.mean([prediction.exit == 1 for prediction in predictions]) > 0.5
    assert model.plan("balanced").expected.exit_fractions[-1] > 0.13
    assert model.plan("balanced").expected.ms < 0.7 * model.timings[-1]
    outliers = generate_outliers(200)[150:]
    assert np.mean([model.predict(image).outcome == "unknown" for image in outliers]) > 0.9


def test_build_frozen_bundle_exits_of_one_stage_reuse_activations_and_histograms(monkeypatch):
    monkeypatch.setattr(frozen, "POOL", {"mobilenetv3-small": (Framing(32),)})
    data = create_shapes_set()
    exits = frozen.create_pool(data.training)[2:5]
    assert [exit.depth for exit in exits] == [4, 4, 5]
    result = search.SearchResult(exits, True, default_recipe())
    bundle = search.build_frozen_bundle(data, result, "int8", "pi3b+")
    first, second, third = bundle.manifest.segments
    assert len(bundle.manifest.inputs) == 1
    assert second.macs < first.macs / 4
    assert {"histogram_1", "histogram_2"} < set(third.reads)
    trace = SegmentExecutor(bundle).record_trace(shapes(60, 2))
    assert (trace.probabilities.argmax(-1) == trace.targets).mean(1).min() > 0.9


def test_train_fine_tuning_with_few_validation_images_calibrates_on_copies(tmp_path):
    passes = tuple(replace(stage, replaceable=True) for stage in create_tiny_recipe().passes)
    bundle = train(create_shapes_set(), tmp_path / "m", create_tiny_recipe(passes=passes), "fp32")
    assert bundle.trace.copy_fraction == pytest.approx(1 - 60 / 800)
    balanced = bundle.manifest.modes["balanced"]
    assert balanced.caution is None
    assert 0.2 < balanced.expected.exit_fractions[-1] < 0.8


def test_search_frozen_stages_classes_that_mirror_each_other_disable_mirroring(small_pool):
    data = TrainingSet(("left", "right"), create_edge_examples(760, 0), create_edge_examples(40, 1))
    result = search.search_frozen_stages(data, replace(default_recipe(), familiar_directions=0))
    assert not result.is_sufficient
    assert not result.recipe.augmentation.mirror


@pytest.mark.parametrize("option", [{"epochs": 2}, {"size": 64}, {"wanted": ["a"]}, {"width": 0.5}])
def test_adjust_option_that_needs_training_disables_the_search(option):
    assert all(stage.replaceable for stage in adjust(default_recipe()).passes)
    assert not any(stage.replaceable for stage in adjust(default_recipe(), **option).passes)


def test_append_copies_keeps_originals_first_and_repeats_each_equally():
    originals = shapes(30, 0)
    examples, indices = copies.append_copies(originals, default_recipe().augmentation, (0,), False)
    assert np.array_equal(examples.images[7], originals.images[7])
    assert np.array_equal(examples.targets, originals.targets[indices])
    assert np.ptp(np.bincount(indices)) == 1
    assert np.array_equal(examples.images[99], examples.images[99])
    assert not np.array_equal(examples.images[99], originals.images[indices[99]])
