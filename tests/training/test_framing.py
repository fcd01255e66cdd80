import numpy as np
import pytest

import edgeexit
from edgeexit.training import Augmentation, Examples, Exit, Framing, Pass, TrainingSet, train
from tests.training.tiny import create_tiny_recipe

STILL = Augmentation(mirror=False, smallest_crop=1, degrees=0, light=0, dusk=0, infrared=0)


def create_examples(count, seed, border_side):
    """The class shows in the colour of the border if there is one, or else of the whole image."""
    rng, targets = np.random.default_rng(seed), np.arange(count) % 2
    images = rng.integers(0, 60, (count, 32, 32, 3), np.uint8)
    images[np.arange(count), ..., 2 * targets] += 150
    if border_side:
        images[:, border_side:-border_side, border_side:-border_side] = 100
    return Examples(images, targets)


@pytest.mark.parametrize(
    ("border_side", "validation_count", "expected"),
    [(0, 200, (24, 0.5)), (4, 200, (32, 1.0)), (0, 60, (32, 1.0))],
)
def test_train_takes_smaller_framing_only_if_validation_supports_it(
    border_side, validation_count, expected, tmp_path
):
    validation = create_examples(validation_count, 1, border_side)
    data = TrainingSet(("blue", "red"), create_examples(64, 0, border_side), validation)
    stage = Pass(32, 1, (Exit("pool1", codewords=8),), framings=(Framing(24, 0.5),))
    recipe = create_tiny_recipe(passes=(stage,), augmentation=STILL)
    (model_input,) = train(data, tmp_path / "m.edgeexit", recipe, "fp32").manifest.inputs
    assert (model_input.width, model_input.crop) == expected
    model = edgeexit.load(tmp_path / "m.edgeexit")
    assert [model.predict(image).top[0][0] for image in validation.images[:2]] == ["blue", "red"]
