import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.waiting import TIMEOUT_S

# Tests run in parallel on small networks, where threads only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Some tests import onnxruntime first.

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real images and video that is kept outside the repository."""
    default = Path(__file__).parents[2] / "shared" / "data"
    directory = Path(os.environ.get("EDGEEXIT_DATA", default))
    if not directory.is_dir():
        pytest.skip("needs the real images and video: set EDGEEXIT_DATA to their directory")
    return directory


@pytest.fixture(scope="session")
def colour_path(tmp_path_factory):
    """The bundle of `tests.models`, on disk. Do not change it."""
    from tests.models import write_colour_model

    return write_colour_model(tmp_path_factory.mktemp("model") / "colours.edgeexit")


@pytest.fixture
def log_messages():
    """A list that receives each message of the progress logger."""
    from edgeexit.progress import logger

    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)


@pytest.fixture
def long_sensor_timeouts(monkeypatch):
    """Wait for each sensor's first reading, and keep readings valid if its thread is delayed."""
    monkeypatch.setattr("edgeexit.power.sensors.FIRST_READ_TIMEOUT_S", TIMEOUT_S)
    monkeypatch.setattr("edgeexit.power.sensors.MAX_AGE_POLLS", 10_000)


@pytest.fixture
def colour_model(colour_path):
    import edgeexit

    return edgeexit.load(colour_path)
