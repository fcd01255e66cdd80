import edgeexit
from edgeexit.training import train
from tests.models import write_colour_model
from tests.training.tiny import SHAPES, create_shapes_set, create_tiny_recipe


def test_train_output_is_an_existing_model_keeps_that_model(tmp_path):
    path = write_colour_model(tmp_path / "m.edgeexit")
    original = path.read_bytes()
    train(create_shapes_set(), path, create_tiny_recipe(), "fp32")
    assert edgeexit.load(path).labels == tuple(SHAPES)
    assert (tmp_path / "m-previous.edgeexit").read_bytes() == original
