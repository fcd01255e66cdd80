import sys
from pathlib import Path

from edgeexit import progress
from tests.terminal import Terminal

SLOW_STEPS = """
from edgeexit.progress import show_spinner, track_progress
with show_spinner("Fetching [bold]"):
    input()
for _ in track_progress([1, 2], "Writing", 2):
    input()
"""


def test_progress_on_terminal_shows_spinner_and_bar():
    with Terminal([sys.executable, "-c", SLOW_STEPS], Path(__file__).parents[1]) as terminal:
        terminal.expect_output(r"Fetching \[bold\] . \d:\d\d:\d\d")
        terminal.send_text("\n\n")
        terminal.expect_output("Writing .* 50%")


def test_progress_without_terminal_logs_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_S", -1)
    with progress.show_spinner("Fetching"):
        assert list(progress.track_progress("a", "Writing", 1)) == ["a"]
    assert capsys.readouterr().err == "Writing: 1 of 1, 0 s left\n"
