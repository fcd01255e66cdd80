import csv
import json
from datetime import datetime

import cv2
import pytest

from edgeexit.storage.database import EventDatabase
from edgeexit.storage.reports import parse_timestamp
from tests.service.harness import run_cli, run_cli_json, write_config
from tests.service.samples import create_event, create_interval
from tests.storage.logs import damage_page, find_leaf_pages, write_log

FIRST, SECOND = (datetime(2027, 3, day, 12).timestamp() for day in (1, 2))


@pytest.fixture
def config(tmp_path):
    database = EventDatabase(tmp_path / "state", 1)
    database.add_interval(create_interval(FIRST))
    database.add_interval(create_interval(FIRST + 30, seconds=30, joules=60, battery_percent=80))
    database.add_interval(
        create_interval(SECOND, mode="auto", level="balanced", frames=160, energy_source="sensor")
    )
    database.add_event(create_event(FIRST, "=cmd()"))
    database.add_event(create_event(SECOND))
    database.close()
    return write_config(tmp_path, 'mode = "survival"')


def test_report_aggregates_by_mode(config):
    report = run_cli_json(config, "report")
    assert (report["fps"], report["joules_per_frame"]) == (4, 0.6)
    assert report["energy_source"] == "estimate and sensor"
    eco = report["modes"]["eco"]
    assert (eco["seconds"], eco["fps"], eco["watts"], eco["latency_ms"]) == (40, 1, 2.25, 10)
    assert (eco["exit_shares"], eco["battery_percent"]) == ([0.75, 0.25], 80)
    assert report["auto_levels"]["balanced"]["fps"] == 16
    assert report["events"] == {"=cmd()": 1, "robin": 1}
    rows = [line.split() for line in run_cli(config, "report").stdout.splitlines()]
    assert ["eco", "0:00:40", "40", "8", "1.00", "10.0", "5%", "2.25", "2.25"] in rows


def test_report_with_period_selects_intervals(config):
    def list_modes(*arguments):
        return list(json.loads(run_cli(config, "report", "--json", *arguments).stdout)["modes"])

    assert list_modes("--until", "2027-03-01") == ["eco"]
    assert list_modes("--since", "2027-03-02") == ["auto"]
    assert list_modes("--until", "2020-01-01") == []
    assert "No interval" in run_cli(config, "report", "--until", "2020-01-01").stdout
    assert "not a time" in run_cli(config, "report", "--since", "01/03/2027").stderr


@pytest.mark.parametrize(
    ("text", "hours"), [("90m", 1.5), (" 2 H", 2), ("1d 6h", 30), ("Today", 12), ("yesterday", 36)]
)
def test_parse_timestamp_with_relative_time_subtracts_age(text, hours):
    assert parse_timestamp(text, datetime.fromtimestamp(SECOND)) == SECOND - hours * 3600


def test_report_csv_has_one_row_per_record_and_escapes_formulas(config):
    rows = list(csv.DictReader(run_cli(config, "report", "--csv").stdout.splitlines()))
    assert [float(row["watts"]) for row in rows] == [3, 2, 3]
    rows = list(csv.DictReader(run_cli(config, "report", "--csv", "--events").stdout.splitlines()))
    assert [row["label"] for row in rows] == ["'=cmd()", "robin"]


def test_report_plot_writes_non_blank_image(config):
    pytest.importorskip("matplotlib")
    run_cli(config, "report", "--plot", str(plot := config.with_name("day.png")))
    assert cv2.imread(str(plot)).std() > 5


def test_status_of_stopped_service_shows_last_metrics(config):
    status = run_cli_json(config, "status")
    assert (status["running"], status["mode"], status["fps"]) == (False, "survival", 16)
    assert "stopped" in run_cli(config, "status").stdout


@pytest.mark.parametrize("command", ["status", "report"])
def test_command_without_log_names_the_remedy(tmp_path, command):
    result = run_cli(write_config(tmp_path), command)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "edgeexit serve" in result.stderr


@pytest.mark.parametrize("page_index", [0, -1])
def test_report_damaged_log_shows_the_readable_rows_and_changes_nothing(tmp_path, page_index):
    path = write_log(tmp_path / "state", event_count=3000, interval_count=10)
    page, lost_count = find_leaf_pages(path, "events")[page_index]
    damage_page(path, page)
    config, before = write_config(tmp_path), path.read_bytes()
    result = run_cli(config, "report", "--events", "--csv")
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, 1 + 3000 - lost_count)
    assert "is damaged" in result.stderr
    assert run_cli_json(config, "report")["joules"] == 300
    assert path.read_bytes() == before


def test_report_events_older_than_all_intervals_names_their_period(tmp_path):
    database = EventDatabase(tmp_path / "state", 1)
    database.add_event(create_event(FIRST - 200 * 86_400))
    database.add_interval(create_interval(FIRST))
    database.close()
    assert "Events since 2026-08-13" in run_cli(write_config(tmp_path), "report").stdout
