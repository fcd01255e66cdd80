"""Completion in real shells, set up by the lines in docs/cli.md."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.shell_completion import ShellComplete

from edgeexit.cli import COMMANDS, main
from tests.terminal import Terminal

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A directory with the command on the path, and files to complete."""
    program = tmp_path / "bin" / "edgeexit"
    program.parent.mkdir()
    program.write_text(
        f'#!/bin/sh\nPYTHONPATH="{ROOT}" exec "{sys.executable}" -c '
        '"from edgeexit.cli import main; main(prog_name=\'edgeexit\')" "$@"\n'
    )
    program.chmod(0o755)
    (tmp_path / "photos").mkdir()
    (tmp_path / "my birds.edgeexit").touch()
    (tmp_path / "edgeexit.toml").write_text('model = "general"\n[modes.night]\nmax_fps = 1\n')
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def get_setup_line(shell):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    return re.search(rf"^(.*={shell}_source .*?) +#", MANUAL, re.MULTILINE)[1]


def list_completions(line):
    *arguments, prefix = line.split(" ")
    items = ShellComplete(main, {}, "edgeexit", "").get_completions(arguments, prefix)
    return [item.value if item.type == "plain" else f"<{item.type}>" for item in items]


@pytest.mark.parametrize(
    ("shell", "flags", "init_command"),
    [("bash", "--norc", ":"), ("zsh", "-f", "autoload -U compinit; compinit -uD")],
)
def test_completion_in_terminal_expands_arguments(home, shell, flags, init_command):
    setup = get_setup_line(shell)
    with Terminal([shell, flags, "-i"], home) as terminal:
        terminal.send_text(f"{init_command}; {setup}; echo $((6*7))ready\n")
        terminal.expect_output("42ready")
        for prefix, expected in [
            ("pre\tmy\tpho\t --mode s\t", "predict|my birds.edgeexit|photos|--mode|survival"),
            ("info gen\t", "info|general"),
            ("mode n\t", "mode|night"),
        ]:
            # Ctrl-A turns the completed line into one that only prints its words.
            terminal.send_text(f"edgeexit {prefix}\x01printf '%s|' \n")
            assert terminal.expect_output(r"edgeexit\|(.*)\|")[1].replace("/", "") == expected


def test_completion_in_fish_lists_modes_and_files(home):
    script = (
        f"{get_setup_line('fish')}; complete -C 'edgeexit mode n'; complete -C 'edgeexit info my'"
    )
    output = subprocess.check_output(["fish", "--no-config", "-c", script], text=True)
    assert [line.split("\t")[0] for line in output.splitlines()] == ["night", "my birds.edgeexit"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("ca", ["calibrate", "capture"]),
        ("nonsense ca", ["calibrate", "capture"]),
        ("bench ", ["<file>"]),
        ("bench f", ["fashion"]),
        ("provision --model g", ["general"]),
        ("bench --mode e", ["eco"]),
        ("mode -c gone.toml ", ["auto", "full", "balanced", "eco", "survival", "pause"]),
        ("export --preprocess i", ["imagenet"]),
    ],
)
def test_completion_of_partial_line_lists_expected_values(home, line, expected):
    assert list_completions(line) == expected


def test_model_completion_with_matching_file_prefers_files(home):
    (home / "my birds.edgeexit").unlink()
    assert list_completions("info ") == ["fashion", "general"]
    (home / "garden.edgeexit").touch()
    assert list_completions("info g") == ["<file>"]


@pytest.mark.parametrize("name", COMMANDS)
def test_completion_of_every_path_parameter_lists_files(home, name):
    context = click.Context(main)
    for parameter in main.get_command(context, name).params:
        if re.search("PATH|FILE|DIR|MODEL|SOURCE|BOOT", parameter.make_metavar(context)):
            assert [item.type for item in parameter.shell_complete(context, "ph")] in (
                ["file"],
                ["dir"],
            )


@pytest.mark.parametrize("line", ["", "predict ", "predict x --mode ", "mode ", "export --"])
def test_completion_imports_no_large_library(home, line):
    environment = os.environ | {
        "COMP_WORDS": f"edgeexit {line}",
        "COMP_CWORD": str(line.count(" ") + 1),
        "_EDGEEXIT_COMPLETE": "bash_complete",
        "PYTHONPROFILEIMPORTTIME": "1",
    }
    result = subprocess.run(
        ["edgeexit"], env=environment, capture_output=True, text=True, check=True
    )
    imported = {row.rsplit("|", 1)[-1].strip() for row in result.stderr.splitlines()}
    assert result.stdout.strip()
    assert "click" in imported
    assert not imported & {"numpy", "cv2", "onnxruntime", "rich"}
