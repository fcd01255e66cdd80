"""The smoke test of a model. It runs in a child process, which contains a crash or a hang."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from edgeexit.config.loader import load_config
from edgeexit.errors import EdgeExitError
from edgeexit.service.models.loading import load_checked_model

TIMEOUT_S = 120
_REJECTED_EXIT_CODE = 3


def run_smoke_test(config_path: Path, model: str, display_name: str) -> None:
    """Raise `EdgeExitError` unless `model` loads, predicts, and suits the config.

    The error message calls the model `display_name`.
    """
    # -P keeps the working directory off the path, so that the child imports this same package.
    command = [sys.executable, "-P", "-m", __name__, str(config_path), model]
    try:
        process = subprocess.run(
            command,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUTF8": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise EdgeExitError(
            f"The smoke test of {display_name} timed out after {TIMEOUT_S} s. Use a smaller model."
        ) from None
    if process.returncode == _REJECTED_EXIT_CODE:
        raise EdgeExitError(process.stdout.strip().replace(model, display_name))
    if process.returncode:
        raise EdgeExitError(
            f"{display_name} crashed, or ran out of memory, in its smoke test. "
            "Use a smaller model, or train it again."
        )


def _check_model(config_path: str, model: str) -> int:
    with suppress(OSError):  # The out-of-memory killer must pick this process, not the service.
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        load_checked_model(model, load_config(Path(config_path)))
    except EdgeExitError as error:
        print(error)
        return _REJECTED_EXIT_CODE
    return 0


if __name__ == "__main__":
    sys.exit(_check_model(*sys.argv[1:]))
