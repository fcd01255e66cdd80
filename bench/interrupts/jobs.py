"""The commands to interrupt, each with tiny inputs and a previous output to replace.

A job writes only under the `root` directory that it is given. Its inputs are outside `root`.
"""

import shutil
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import click

from edgeexit.cli import main
from edgeexit.deploy import installer, layout, package
from tests import models
from tests.deploy import cards, fakes

_MODEL = "model.edgeexit"


class Job(NamedTuple):
    prepare: Callable[[Path], object]
    """Writes the previous output."""
    run: Callable[[Path], object]
    list_required_files: Callable[[Path], list[Path]]
    """Returns the files that the current output needs in order to work."""
    consecutive_interrupts: int = 1
    """The number of interrupted runs before each complete run."""


def _run_edgeexit(*argv: object) -> None:
    main([str(argument) for argument in argv], "edgeexit")


def _create_model_job(command: Callable[[Path], list[object]]) -> Job:
    return Job(
        lambda root: models.write_colour_model(root / _MODEL),
        lambda root: _run_edgeexit(*command(root / _MODEL)),
        lambda root: [root / _MODEL],
        consecutive_interrupts=3,
    )


@contextmanager
def open_train_job(inputs: Path) -> Iterator[Job]:
    from tests.training.tiny import create_tiny_recipe  # Imports torch.

    recipe = create_tiny_recipe(fewest_steps=10)
    images = models.write_colour_directory(inputs / "images", 60)
    archive = shutil.make_archive(str(images), "zip", images)
    with patch("edgeexit.training.default_recipe", lambda *_, **__: recipe):
        yield _create_model_job(lambda model: ["train", archive, "-o", model])


@contextmanager
def open_export_job(inputs: Path) -> Iterator[Job]:
    from tests.export.adopt import networks  # Imports onnx.

    source = networks.save(networks.colour_network(), inputs / "network.onnx")
    images = models.write_colour_directory(inputs / "images", 90)
    options = ["--data", images, "--preprocess", "minus-one-to-one", "--no-first-look"]
    yield _create_model_job(lambda model: ["export", source, "-o", model, *options])


@contextmanager
def open_calibrate_job(inputs: Path) -> Iterator[Job]:
    images = models.write_colour_directory(inputs / "images", 60)
    yield _create_model_job(lambda model: ["calibrate", model, "--data", images])


@contextmanager
def open_provision_job(inputs: Path) -> Iterator[Job]:
    wheels = cards.write_wheel(inputs / "wheels", "lens").parent

    def run_provision(root: Path, version: str) -> None:
        with _use_version(inputs, version) as config:
            _run_edgeexit("provision", root / "boot", "--config", config, "--wheels", wheels)

    def prepare_card(root: Path) -> None:
        cards.write_card(root / "boot", "bookworm-stock")
        run_provision(root, "old")
        # Restore Imager's files, so that the next run edits those too.
        cards.write_card(root / "boot", "bookworm-stock")

    def list_required_files(root: Path) -> list[Path]:
        directory = root / "boot" / layout.CARD_DIRECTORY
        return [directory / _read_model_path(directory / layout.CONFIG.name)]

    yield Job(prepare_card, lambda root: run_provision(root, "new"), list_required_files)


@contextmanager
def open_install_job(inputs: Path) -> Iterator[Job]:
    def run_install(root: Path, version: str) -> None:
        @click.command()
        def install_in_root() -> None:
            with _use_version(inputs, version) as config:
                installer.install(fakes.FakeHost(root), config)

        # The real command would install on this machine.
        with patch.object(main, "get_command", lambda *_: install_in_root):
            _run_edgeexit("install")

    def list_required_files(root: Path) -> list[Path]:
        path = fakes.FakeHost(root).resolve_path
        release = [
            path(layout.CURRENT_RELEASE / name) for name in (".complete", "edgeexit/__init__.py")
        ]
        return [*release, path(layout.UNIT), path(_read_model_path(path(layout.CONFIG)))]

    yield Job(
        lambda root: run_install(root, "old"),
        lambda root: run_install(root, "new"),
        list_required_files,
    )


@contextmanager
def _use_version(inputs: Path, version: str) -> Iterator[Path]:
    """Install from a small package, and yield a config. Both vary by `version`."""
    config, source = inputs / f"{version}.toml", inputs / version / "edgeexit/__init__.py"
    if not config.exists():
        fakes.write_small_package(inputs / version).write_text(f"# {version}")
        models.write_colour_model(config.with_suffix(".edgeexit"))
        config.write_text(f'model = "{version}.edgeexit"\nweb.password = "a long password"\n')
    with patch.object(package, "PACKAGE_DIRECTORY", source.parent):
        yield config


def _read_model_path(config: Path) -> str:
    with suppress(OSError, KeyError, tomllib.TOMLDecodeError):
        return str(tomllib.loads(config.read_text())["model"])
    return "/a model that the config names"


JOBS = {
    "train": open_train_job,
    "export": open_export_job,
    "calibrate": open_calibrate_job,
    "provision": open_provision_job,
    "install": open_install_job,
}
