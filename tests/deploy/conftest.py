from pathlib import Path

import pytest

from edgeexit.deploy import package
from tests.deploy.fakes import write_small_package


@pytest.fixture
def small_package(tmp_path, monkeypatch):
    source = write_small_package(tmp_path / "checkout")
    monkeypatch.setattr(package, "PACKAGE_DIRECTORY", source.parent)
    return source


@pytest.fixture
def run_with_power_loss(monkeypatch):
    """Return a function that interrupts `job` after `rename_count` renames.

    That function returns whether the job was interrupted before it finished.
    """
    original_replace = Path.replace

    def run_job(job, rename_count):
        def replace_or_interrupt(self, target):
            nonlocal rename_count
            if (rename_count := rename_count - 1) < 0:
                raise KeyboardInterrupt
            return original_replace(self, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_interrupt)
            try:
                job()
            except KeyboardInterrupt:
                return True
        return False

    return run_job
