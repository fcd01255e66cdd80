"""Training branched networks. Needs the `train` extra."""

from edgeexit.bundle.manifest import Input
from edgeexit.data.datasets import Examples, TrainingSet
from edgeexit.training.augment import Augmentation
from edgeexit.training.backbones import build_backbone
from edgeexit.training.checkpoint import checkpoints_in
from edgeexit.training.custom import export_module, fit_module
from edgeexit.training.network import Normalise
from edgeexit.training.options import adjust
from edgeexit.training.pipeline import fit_network, train
from edgeexit.training.recipe import Exit, Framing, Pass, Recipe, Schedule, default_recipe

__all__ = [
    "Augmentation",
    "Examples",
    "Exit",
    "Framing",
    "Input",
    "Normalise",
    "Pass",
    "Recipe",
    "Schedule",
    "TrainingSet",
    "adjust",
    "build_backbone",
    "checkpoints_in",
    "default_recipe",
    "export_module",
    "fit_module",
    "fit_network",
    "train",
]
