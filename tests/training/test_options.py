from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import edgeexit
from edgeexit import EdgeExitError
from edgeexit.cli.train import train as train_command
from edgeexit.training import Exit, Pass, adjust, build_backbone, default_recipe, fit_network
from edgeexit.training.batches import ImageBatcher
from tests.training.tiny import create_shapes_set, create_tiny_recipe, shapes

BRANCH, LAST = Exit("pool1", codewords=8, regions=2), Exit("pool2", codewords=8)
GROUPS = {"round": ("disc", "ring")}


def create_one_pass_recipe(*exits, **changes):
    passes = (Pass(16, 1, exits),)
    return create_tiny_recipe(
        passes=passes, **{"fewest_steps": 20, "familiar_directions": 0} | changes
    )


def fit_shapes(recipe, directory):
    data = replace(create_shapes_set(), groups=GROUPS)
    return fit_network(data, recipe, directory)


def flatten_backbone(network):
    layers = torch.nn.Sequential(*network.passes[0].body.layers.values())
    return torch.cat([tensor.flatten().float() for tensor in layers.state_dict().values()])


@torch.no_grad()
def predict_probabilities(network, examples, exit):
    images = ImageBatcher(examples, 16, 3, torch.device("cpu")).create_batch(
        np.arange(len(examples))
    )
    return network(images)[f"probabilities_{exit}"]


def measure_accuracy(network, exit):
    examples = shapes(90, 2)
    return (
        predict_probabilities(network, examples, exit).argmax(1).numpy() == examples.targets
    ).mean()


def test_exit_weight_zero_trains_the_head_only(tmp_path):
    last = replace(LAST, hierarchical=False)
    branches = [replace(BRANCH, weight=0), replace(BRANCH, weight=0, wanted=("ring",)), BRANCH]
    detached, other, attached = (
        fit_shapes(create_one_pass_recipe(b, last, fewest_steps=60), tmp_path) for b in branches
    )
    assert torch.equal(flatten_backbone(detached), flatten_backbone(other))
    assert not torch.equal(flatten_backbone(detached), flatten_backbone(attached))
    assert measure_accuracy(detached, 1) > 0.7


def test_exits_only_regime_keeps_backbone_and_predictions(tmp_path):
    recipe = adjust(create_one_pass_recipe(BRANCH, LAST, fewest_steps=60), regime="exits-only")
    plain, branched = fit_shapes(recipe.start, tmp_path / "a"), fit_shapes(recipe, tmp_path / "b")
    assert torch.equal(flatten_backbone(plain), flatten_backbone(branched))
    examples = shapes(30, 2)
    torch.testing.assert_close(
        predict_probabilities(plain, examples, 1), predict_probabilities(branched, examples, 2)
    )
    assert measure_accuracy(branched, 1) > 0.7


@pytest.mark.parametrize("regime", ["pre-trained", "fine-tuned"])
def test_regime_second_stage_continues_from_the_first(tmp_path, regime, log_messages):
    recipe = adjust(create_one_pass_recipe(BRANCH, LAST), regime=regime)
    first = fit_shapes(recipe.start, tmp_path)
    second = fit_shapes(recipe, tmp_path)
    assert log_messages.count("Resuming cnn-1 at 16 px.") == 1
    assert len(first.branches) == (1 if regime == "pre-trained" else 2)
    assert not torch.equal(flatten_backbone(first), flatten_backbone(second))
    still = fit_shapes(replace(recipe, learning_rate=0), tmp_path)
    stems = (n.branches[0].layers[0][0].weight for n in (still, first))
    assert torch.equal(*stems)
    assert torch.equal(
        flatten_backbone(second), flatten_backbone(fit_shapes(recipe, tmp_path / "afresh"))
    )


def test_exits_only_regime_different_heads_reuse_cached_features(tmp_path):
    recipe = adjust(create_one_pass_recipe(BRANCH, LAST), regime="exits-only")
    other = replace(recipe, passes=(Pass(16, 1, (Exit("pool1", "gap"), replace(LAST, weight=2))),))
    for item in (recipe, other):
        fit_shapes(item, tmp_path)
    assert len(list(tmp_path.glob("*/features-*"))) == 1
    fit_shapes(replace(recipe, start=replace(recipe.start, learning_rate=1e-4)), tmp_path)
    assert len(list(tmp_path.glob("*/features-*"))) == 2


@pytest.mark.parametrize("regime", ["joint", "fine-tuned", "exits-only"])
def test_coarse_exit_separates_groups_only(tmp_path, regime):
    recipe = adjust(create_one_pass_recipe(BRANCH, LAST, fewest_steps=60), coarse=1, regime=regime)
    network, examples = fit_shapes(recipe, tmp_path), shapes(60, 2)
    disc, bars, ring = predict_probabilities(network, examples, 1).T
    torch.testing.assert_close(disc, ring)
    assert ((bars > 0.5).numpy() == (examples.targets == 1)).mean() > 0.9
    assert measure_accuracy(network, 2) > 0.8


@pytest.mark.parametrize(("selected", "weights"), [(" Ring", (1, 1, 2)), ("round", (2, 1, 2))])
def test_adjust_selected_classes_have_double_weight(tmp_path, selected, weights):
    """Where images tell nothing, the loss is least at the classes' weighted frequencies."""
    data = replace(create_shapes_set(), groups=GROUPS)
    blank = replace(data.training, images=np.zeros((90, 16, 16, 3), np.uint8))
    recipe = create_one_pass_recipe(
        Exit("pool1", "gap"), LAST, fewest_steps=150, batch_size=90, weight_decay=0
    )
    recipe = adjust(replace(recipe, frozen=True, cached_gb=1e-4), wanted=[selected])
    recipe = replace(recipe, augmentation=replace(recipe.augmentation, dusk=0))
    network = fit_network(replace(data, training=blank, validation=blank), recipe, tmp_path)
    first = predict_probabilities(network, blank.sample_balanced(1), 1)[0].log()
    # Calibration then softens the exit, which keeps the order and the ties.
    relative = (first - first.min()) / (first.max() - first.min())
    np.testing.assert_allclose(relative, np.array(weights) - 1, atol=0.15)
    assert recipe.passes[0].exits[-1].wanted == ()


@pytest.mark.parametrize("name", ["cnn-3", "small-resnet10", "mobilenetv2", "mobilenetv3-small"])
def test_build_backbone_half_width_halves_channels_and_trains(name):
    whole, half = (build_backbone(name, 32, 3, False, width) for width in (1, 0.5))
    assert 2 * half.output_channels(32)[-1] == whole.output_channels(32)[-1]
    layers = torch.nn.Sequential(*half.layers.values()).train()
    layers(torch.rand(4, 3, 32, 32)).sum().backward()
    assert next(layers.parameters()).grad.any()


def test_adjust_width_disables_pretraining():
    assert not adjust(default_recipe(), width=0.5).pretrained
    assert adjust(default_recipe()) == default_recipe()


def test_adjust_size_keeps_last_pass_and_regime_adds_exits():
    assert adjust(default_recipe(), size=128).passes == (Pass(128, 8),)
    assert len(adjust(default_recipe(), regime="fine-tuned").passes[0].exits) == 4


@pytest.mark.parametrize(
    ("name", "count", "layers"),
    [
        ("small-resnet18", 2, ["block4"]),
        ("small-resnet18", 8, [f"block{n}" for n in range(1, 8)]),
        ("resnet18", 4, ["layer1", "layer2", "layer3"]),
        ("mobilenetv2", 3, ["blocks.2", "blocks.4"]),
        ("cnn-1", 1, []),
    ],
)
def test_adjust_exits_are_evenly_spaced(name, count, layers):
    (pass_recipe,) = adjust(default_recipe(name), exits=count).passes
    assert [exit.after for exit in pass_recipe.exits[:-1]] == layers


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"exits": 4}, "cannot have 4 exits"),
        ({"exits": 2, "exit_weights": (1, 2, 3)}, "3 weights for 2 exits"),
        ({"exit_weights": (0, 0)}, "not all 0"),
        ({"exit_weights": (-1, 2)}, "0 or more"),
        ({"exit_weights": (1, float("nan"))}, "0 or more"),
        ({"regime": "fine tuned"}, "fine-tuned"),
        ({"regime": "pre-trained", "exits": 1}, "needs branches"),
        ({"coarse": 3}, "2 exits before its last"),
        ({"coarse": 1}, "needs groups"),
        ({"wanted": ["rung"]}, "no label or group 'rung'"),
        ({"width": 0}, "width is 0"),
        ({"width": float("nan")}, "width is nan"),
        ({"epochs": float("nan")}, "epochs is nan"),
        ({"size": 8}, "too few"),
    ],
)
def test_adjust_invalid_option_is_refused_before_training(tmp_path, options, cause):
    with pytest.raises(EdgeExitError, match=cause):
        fit_network(
            create_shapes_set(), adjust(default_recipe("cnn-1"), **options), tmp_path / "resume"
        )
    assert not list(tmp_path.iterdir())


def test_fit_network_start_of_another_size_is_refused(tmp_path):
    start = replace(create_one_pass_recipe(LAST), passes=(Pass(20, 1, (LAST,)),))
    with pytest.raises(EdgeExitError, match="same backbone, size"):
        fit_shapes(create_one_pass_recipe(BRANCH, LAST, start=start), tmp_path)


def test_train_command_all_options_reach_the_model(tmp_path):
    for number, (image, target) in enumerate(shapes(90, 0)):
        directory = tmp_path / "photos" / ("round/disc", "bars", "round/ring")[target]
        directory.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(directory / f"{number}.png"), image)
    options = "--backbone small-resnet10 --width 0.125 --size 12 --epochs 1 --regime Pre-Trained"
    arguments = [str(tmp_path / "photos"), "-o", str(tmp_path / "m.edgeexit"), *options.split()]
    arguments += ["--exit-weights", "0.3, 0.3, 0.4", "--coarse", "1", "--wanted", "Ring, bars"]
    result = CliRunner().invoke(train_command, [*arguments, "--precision", "fp32"])
    assert result.exit_code == 0, result.output
    model = edgeexit.load(tmp_path / "m.edgeexit")
    assert model.manifest.source["backbone"].startswith("small-resnet10 at width 0.125")
    first, _, last = model.refine(shapes(1, 5).images[0])
    assert dict(first.top)["disc"] == pytest.approx(dict(first.top)["ring"])
    assert last.top[0][0] == "disc"


def test_ood_score_at_middle_exit_separates_ood_images(tmp_path):
    exits = (Exit("blocks.3", regions=2), Exit("blocks.4"))
    recipe = replace(default_recipe("mobilenetv2"), passes=(Pass(64, 1, exits),), fewest_steps=20)
    network = fit_network(create_shapes_set(), replace(recipe, batch_size=8), tmp_path)
    known = np.array([cv2.resize(image, (64, 64)) for image, _ in shapes(30, 2)])
    patches = np.random.default_rng(0).integers(0, 255, (30, 8, 8, 3), np.uint8)
    ood_images = np.array([cv2.resize(patch, (64, 64)) for patch in patches])
    with torch.no_grad():
        known_outputs, ood_outputs = (
            network(torch.from_numpy(images)) for images in (known, ood_images)
        )
    for name in ("unfamiliarity_1", "unfamiliarity_2"):
        assert ood_outputs[name].quantile(0.1) > known_outputs[name].quantile(0.9)


@pytest.mark.parametrize("head", ["sparse", "sparse-patches"])
def test_sparse_head_on_frozen_backbone_learns(tmp_path, head):
    branch = replace(BRANCH, head=head)
    network = fit_shapes(
        adjust(create_one_pass_recipe(branch, LAST, fewest_steps=60), regime="exits-only"), tmp_path
    )
    assert measure_accuracy(network, 1) > 0.8
    memberships = network.branches[0].head.pooling.compute_membership(torch.rand(2, 32, 7, 7))
    assert memberships.shape[-1] == (7 if head == "sparse" else 5)
    assert memberships.min() == 0
