"""Training and caching the models that `bench.speed` compares."""

import random
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx

from bench.speed.pool import list_frozen_models, list_trained_models, select_static_models
from bench.support.bundles import write_single_input_bundle
from edgeexit.bundle.archive import read_bundle, write_bundle
from edgeexit.bundle.manifest import Precision
from edgeexit.data.datasets import Examples, scan_classes
from edgeexit.training import Pass, TrainingSet, default_recipe, train
from edgeexit.training.dataset import load_training_set
from export.static import create_deployed_recipe, train_static

OTHER_STATIC_PASSES = (
    Pass(160, 9, backbone="mobilenetv3-small"),
    Pass(224, 8, backbone="mobilenetv3-small"),
    Pass(96, 12, backbone="mobilenetv3"),
    Pass(128, 8, backbone="mobilenetv3"),
    Pass(128, 8, backbone="mobilenetv2"),
)
"""The sweep trains these as static models, and each pass of the default recipe."""


@dataclass(frozen=True)
class ModelCache:
    """One seed's models in `work`. Each method builds its model only if the file is missing."""

    train_directory: Path
    work: Path
    seed: int
    images_per_class: int | None = None
    """Limits the images of the cascade and its pool, but not of the other models."""

    def train_cascade(self) -> Path:
        """Return the bundle that `edgeexit train` writes by default."""
        path = self.work / f"edgeexit-{self.seed}.edgeexit"
        if not path.exists():
            recipe = replace(default_recipe(), seed=self.seed)
            train(self._cascade_data, path, recipe, checkpoints=self._checkpoints)
        return path

    def build_pool_models(self, test: Examples, min_accuracy: float) -> list[Path]:
        """Return the fastest single stages of the search's pool that reach `min_accuracy`."""
        directory = self.work / f"pool-{self.seed}"
        if not directory.exists():
            recipe, data = replace(default_recipe(), seed=self.seed), self._cascade_data
            models = list(list_frozen_models(data, test, recipe))
            if "frozen" not in read_bundle(self.train_cascade()).manifest.source["training"]:
                models += list_trained_models(data, test, recipe, self._checkpoints)
            bundles = {m.name: m.build() for m in select_static_models(models, min_accuracy)}
            directory.mkdir()
            for name, bundle in bundles.items():
                write_bundle(bundle, directory / f"{name}.edgeexit")
        return sorted(directory.glob("*.edgeexit"))

    def build_static_bundle(self, graph: Path, precision: Precision) -> Path:
        """Return the plain ONNX `graph` as a bundle, lowered and quantized like a cascade."""
        path = graph.with_name(f"{graph.stem}-{precision}.edgeexit")
        if not path.exists():
            labels, training = self._data.labels, self._data.training
            write_single_input_bundle(onnx.load(graph), labels, training, precision, path)
        return path

    def train_deployed(self, epochs: float) -> Path:
        path = self.work / f"deployed-{self.seed}.onnx"
        if not path.exists():
            recipe = replace(create_deployed_recipe(epochs), seed=self.seed)
            data = load_training_set(
                self.train_directory, recipe.passes[0].size, self.seed, self.work
            )
            train_static(data, path, recipe, self._checkpoints)
        return path

    def train_sweep(self) -> list[Path]:
        stages = (*default_recipe().passes, *OTHER_STATIC_PASSES)
        return [self.train_pass(stage) for stage in stages]

    def train_pass(self, stage: Pass) -> Path:
        """Return one pass as a plain graph, trained with the default recipe and its teacher."""
        recipe = replace(default_recipe(), passes=(stage,), seed=self.seed)
        path = self.work / f"{stage.backbone or recipe.backbone}@{stage.size}-{self.seed}.onnx"
        if not path.exists():
            train_static(self._data, path, recipe, self._checkpoints)
        return path

    @property
    def _checkpoints(self) -> Path:
        """Passes train independently, so the static models and the cascade share checkpoints."""
        return self.work / f"checkpoints-{self.seed}"

    @cached_property
    def _cascade_data(self) -> TrainingSet:
        if self.images_per_class is None:
            return self._data
        directory, rng = self.work / f"sample-{self.seed}", random.Random(self.seed)
        for label, paths in scan_classes(self.train_directory).files.items():
            (directory / label).mkdir(parents=True, exist_ok=True)
            for path in rng.sample(paths, self.images_per_class):
                shutil.copy(path, directory / label)
        return load_training_set(directory, default_recipe().passes[-1].size, self.seed, self.work)

    @cached_property
    def _data(self) -> TrainingSet:
        return load_training_set(
            self.train_directory, default_recipe().passes[-1].size, self.seed, self.work
        )
