import pytest
from click.testing import CliRunner

from bench.limits.files import FILE_CASES
from bench.limits.requests import PASSWORD, REQUEST_CASES
from edgeexit.cli import main
from edgeexit.service.web import auth
from tests.service.live_service import LiveService


@pytest.mark.parametrize("case_name", FILE_CASES)
def test_command_with_file_over_limit_exits_with_message(tmp_path, case_name):
    command, name, write, expected_message = FILE_CASES[case_name]
    write(tmp_path / name)
    result = CliRunner().invoke(main, [*command.split(), str(tmp_path / name)])
    assert isinstance(result.exception, SystemExit)
    assert (result.exit_code, result.stdout) == (1, "")
    assert expected_message in result.stderr


def test_web_server_with_request_over_limit_returns_error_status(tmp_path, monkeypatch):
    monkeypatch.setattr(auth, "MAX_REQUESTS", 50)
    service = LiveService(tmp_path).start(web=f'port = 0\npassword = "{PASSWORD}"')
    try:
        for case_name, request in REQUEST_CASES.items():
            assert request.time_rejection(service.port) is not None, case_name
    finally:
        service.stop()
