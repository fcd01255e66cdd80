import pytest

from edgeexit.runtime.model import Model
from tests.service.harness import ServiceHarness
from tests.service.live_service import Broker, LiveService, run_webhook_server


@pytest.fixture
def harness(tmp_path, long_sensor_timeouts):
    harness = ServiceHarness(tmp_path)
    yield harness
    harness.stop()


@pytest.fixture
def two_operating_points(monkeypatch):
    """Skip the intermediate operating points, which take longer to solve than most tests run."""
    monkeypatch.setattr(Model, "ladder", lambda model, *goals: [model.plan(goal) for goal in goals])


@pytest.fixture
def live_service(tmp_path, two_operating_points, long_sensor_timeouts):
    live_service = LiveService(tmp_path)
    yield live_service
    live_service.stop()


@pytest.fixture
def broker(tmp_path):
    broker = Broker(tmp_path)
    yield broker
    broker.close()


@pytest.fixture
def webhook_server():
    with run_webhook_server() as server:
        yield server
