"""Every command in the manual and in `--help` is parsed, and run unless it is slow or acts on
the machine."""

import re
import shutil
from datetime import datetime
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from edgeexit.cli import COMMANDS, main
from edgeexit.storage.database import EventDatabase
from tests.docs.examples import (
    PAGES,
    ROOT,
    SHELL_LANGUAGES,
    find_blocks,
    find_commands,
    find_help_examples,
    get_page_id,
    read_prose,
)
from tests.service.samples import create_interval

FAST_COMMANDS = {"calibrate", "capture", "info", "mode", "predict", "report", "simulate", "status"}
SOURCE_BY_SUFFIX = {".edgeexit": "garden.edgeexit", ".jpg": "photo.jpg", ".mp4": "clip.mp4"}

DOCUMENTED = [argv for _, text in find_blocks(*SHELL_LANGUAGES) for argv in find_commands(text)]
DOCUMENTED += [argv for command in ([], *zip(COMMANDS)) for argv in find_help_examples(*command)]
EXAMPLES = {" ".join(argv): argv for argv in DOCUMENTED}


def parse_command(argv):
    main.get_command(click.Context(main), argv[0]).make_context(argv[0], argv[1:])


def create_input(argument):
    """Create the directory, file or day of the log that `argument` names."""
    if argument.endswith("/"):
        shutil.copytree("photos", argument)
    elif Path(argument).suffix in SOURCE_BY_SUFFIX:
        shutil.copy(SOURCE_BY_SUFFIX[Path(argument).suffix], argument)
    elif re.fullmatch(r"\d{4}-\d\d-\d\d", argument):
        database = EventDatabase(Path("state"), 1)
        database.add_interval(
            create_interval(datetime.fromisoformat(f"{argument} 12:00").timestamp())
        )
        database.close()


@pytest.fixture
def accept_any_path(monkeypatch):
    monkeypatch.setattr(click.Path, "convert", lambda _self, value, *_: Path(value))


@pytest.mark.parametrize("command", COMMANDS)
def test_command_has_help_example_and_reference_row(command):
    assert command in [argv[0] for argv in find_help_examples(command)]
    assert re.search(rf"^\| [^|]*`{command}\b", (ROOT / "docs/cli.md").read_text("utf-8"), re.M)


@pytest.mark.usefixtures("accept_any_path")
@pytest.mark.parametrize("example", EXAMPLES)
def test_example_parses(example):
    parse_command(EXAMPLES[example])


@pytest.mark.usefixtures("accept_any_path")
def test_example_with_unknown_option_fails_to_parse():
    script = "sudo .venv/bin/edgeexit doctor \\\n  [--gone] > out  # a comment\nls edgeexit x"
    [argv] = find_commands(script)
    assert argv == ["doctor", "--gone"]
    with pytest.raises(click.NoSuchOption):
        parse_command(argv)


@pytest.mark.parametrize(
    "example", [key for key, argv in EXAMPLES.items() if argv[0] in FAST_COMMANDS]
)
def test_example_of_fast_command_succeeds(example, example_directory):
    for argument in EXAMPLES[example]:
        if not Path(argument).exists():
            create_input(argument)
    result = CliRunner().invoke(main, EXAMPLES[example], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_inline_commands_use_existing_options(page):
    prose = read_prose(page)
    for command, rest in re.findall(r"`(?:sudo )?edgeexit ([a-z]+)([^`]*)`", prose):
        params = main.get_command(click.Context(main), command).params
        flags = {flag for param in params for flag in param.opts + param.secondary_opts}
        assert set(re.findall(r"--[\w-]+", rest)) <= flags | {"--help"}


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_documented_scripts_exist(page):
    for module in re.findall(
        r"(?:`|python -m )((?:bench|export)(?:\.\w+)+)", page.read_text("utf-8")
    ):
        path = ROOT.joinpath(*module.split("."))
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module


@pytest.mark.parametrize("command", COMMANDS)
def test_cli_reference_names_every_option(command):
    reference = (ROOT / "docs/cli.md").read_text("utf-8")
    documented = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", reference))
    params = main.get_command(click.Context(main), command).params
    options = [param for param in params if isinstance(param, click.Option)]
    missing = [
        option.name
        for option in options
        if documented.isdisjoint(option.opts + option.secondary_opts)
    ]
    assert missing == []
