import time

TIMEOUT_S = 60
"""The limit of every wait. Only a failing test reaches it, even on a loaded machine."""


def wait_until(condition, timeout=TIMEOUT_S, interval=0.01):
    """Poll `condition` every `interval` seconds, and return its first true result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(interval)
    return result
