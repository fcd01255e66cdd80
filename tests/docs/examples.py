"""Extraction of the examples in the manual and in `--help`."""

import re
import shlex
import textwrap
from itertools import takewhile
from pathlib import Path

import pytest
from click.testing import CliRunner

from edgeexit.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("models/*.md"))]
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
SHELL_LANGUAGES = ("", "sh", "bash", "console")
_COMMAND = re.compile(
    r"(?:^|&& )(?:\$ )?(?:sudo )?(?:\S*/|python3? -m )?edgeexit( .*)", re.MULTILINE
)


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def find_blocks(*languages):
    """Yield (block ID, text) for each code block in one of `languages`."""
    for page in PAGES:
        for number, (language, text) in enumerate(CODE_BLOCK.findall(page.read_text("utf-8")), 1):
            if language in languages:
                yield f"{get_page_id(page)}-{number}", textwrap.dedent(text)


def create_block_params(*languages):
    return [pytest.param(text, id=block_id) for block_id, text in find_blocks(*languages)]


def find_commands(script):
    """Yield the argv of each edgeexit command in a shell `script`."""
    for line in _COMMAND.findall(script.replace("\\\n", "")):
        # Brackets mark optional arguments, and a backslash separates a Windows path.
        argv = shlex.split(re.sub(r"[\[\]]", "", line).replace("\\", "/"), comments=True)
        yield list(takewhile(lambda argument: argument not in ("|", ">", ">>", "&&", "&"), argv))


def find_help_examples(*command):
    help_text = CliRunner().invoke(main, [*command, "--help"]).stdout
    examples = re.search(r"^  Examples?:\n(.*?)\n\n", help_text, re.DOTALL | re.MULTILINE)
    return list(find_commands(textwrap.dedent(examples[1]))) if examples else []
