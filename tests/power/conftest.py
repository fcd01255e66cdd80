import pytest

from tests.power.fakes import FakeBus, FakeSysfs, FakeVcgencmd


@pytest.fixture
def fake_sysfs(tmp_path):
    return FakeSysfs(tmp_path / "sys")


@pytest.fixture
def vcgencmd(tmp_path, monkeypatch):
    return FakeVcgencmd(tmp_path / "bin", monkeypatch)


@pytest.fixture
def bus():
    bus = FakeBus()
    yield bus
    bus.responsive.set()
