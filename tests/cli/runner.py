"""Running `edgeexit` commands in the test's process."""

import json

from click.testing import CliRunner

from edgeexit.cli import main


def run_cli(*arguments, exit_code=0):
    """Return the result of `edgeexit ARGUMENTS`, after asserting its `exit_code`."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def parse_json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]
