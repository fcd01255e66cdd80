import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and fork")

INTERRUPT_SCRIPT = """
import sys
from pathlib import Path
from bench.interrupts.runner import interrupt_job
{patch}
for name, signal_count in {jobs}.items():
    counts = interrupt_job(name, Path(sys.argv[1], name), signal_count, 0)
    print(*(key for key in counts if counts[key]))
"""
NON_ATOMIC_WRITE = """
from edgeexit.deploy import content
def write_in_place(path):
    return [path.open("wb") for _ in range(50)][-1]
content.atomic_write = write_in_place
"""
SIGNAL_SCRIPT = """
import signal, time
from edgeexit.cli import main
from edgeexit.cli.calibrate import calibrate

def raise_over_signal():
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        raise ValueError("a library's own error")

class SignalInFinalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

calibrate.callback = lambda **_: [{}() and None, [time.sleep(0.01) for _ in range(3000)]]
main(["calibrate", "any", "--data", "."])
"""


def run_python(script, *arguments):
    """Run `script` in a new process, because one with a test runner's threads must not fork."""
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600
    )


def test_interrupt_job_on_real_commands_finds_no_fault(tmp_path):
    result = run_python(
        INTERRUPT_SCRIPT.format(patch="", jobs={"calibrate": 3, "install": 15}), tmp_path
    )
    assert result.stdout.splitlines() == ["interrupted"] * 2, result.stderr


def test_interrupt_job_with_non_atomic_write_reports_half_written(tmp_path):
    result = run_python(
        INTERRUPT_SCRIPT.format(patch=NON_ATOMIC_WRITE, jobs={"install": 6}), tmp_path
    )
    assert "half_written" in result.stdout, result.stderr


@pytest.mark.parametrize("signal_source", ["raise_over_signal", "SignalInFinalizer"])
def test_command_with_masked_signal_aborts_without_traceback(signal_source):
    result = run_python(SIGNAL_SCRIPT.format(signal_source))
    assert (result.returncode, result.stderr.strip()) == (1, "Aborted!")
