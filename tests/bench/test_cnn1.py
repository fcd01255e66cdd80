import numpy as np
import torch

from bench.peers.cnn1 import PaperExit, fit_first_exit
from edgeexit.training import Examples, TrainingSet


def test_paper_exit_with_trained_weights_matches_network_probabilities():
    images = np.random.default_rng(0).integers(0, 256, (96, 28, 28), np.uint8)
    targets = np.arange(96) % 2
    images[targets == 1, :14] //= 4
    examples = Examples(images, targets)
    network = fit_first_exit(TrainingSet(("even", "dim"), examples, examples), 8, epochs=3)
    batch = torch.from_numpy(images)
    with torch.no_grad():
        expected = network(batch[..., None])["probabilities_1"]
        actual = PaperExit(network)(batch[:, None]).softmax(1)
    assert expected.std(0).min() > 0.01
    assert torch.allclose(actual, expected, atol=1e-4)
