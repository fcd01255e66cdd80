import pytest

from edgeexit.config.power import RATE_LIMITS, BatterySettings, PowerSettings
from edgeexit.config.values import Duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("12h", 43_200), (" 1D 6H ", 108_000), ("1h30m", 5400), ("1.5 hours", 5400), ("50ms", 0.05)],
)
def test_duration_valid_text_round_trips(text, seconds):
    assert Duration.parse(text) == seconds
    assert Duration.parse(str(Duration(seconds))) == seconds


@pytest.mark.parametrize("value", [12, "12", "", "-1h", "0s", "1,5h", "1h30", "3 months", True])
def test_duration_ambiguous_or_invalid_text_is_rejected(value):
    with pytest.raises(ValueError, match="Give a"):
        Duration.parse(value)


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"run_for": Duration(60)}, "capacity_wh"),
        ({"survival_percent": 60}, "order"),
        ({"source": "file"}, "needs a path"),
        ({"source": "ina219"}, "cells"),
        ({"source": "pisugar", "curve": ((3, 0), (4, 100))}, "no use for `curve`"),
        ({"source": "waveshare-hat", "curve": ((6, 0), (8.4, 100))}, "one cell"),
        ({"source": "waveshare-hat", "curve": ((0, 3), (100, 4.2))}, "one cell"),
        ({"source": "waveshare-hat", "curve": ((3, 0), (4.2, 1))}, "0 to 100"),
        ({"source": "waveshare-hat", "curve": ((3, 0), (3.5, 60), (4, 50), (4.2, 100))}, "rise"),
        ({"shutdown_command": ("alarm && poweroff",)}, "script"),
    ],
)
def test_battery_settings_inconsistent_fields_name_the_remedy(fields, remedy):
    with pytest.raises(ValueError, match=remedy):
        BatterySettings(**fields)


def test_power_settings_busy_below_idle_watts_is_rejected():
    with pytest.raises(ValueError, match="above idle_watts"):
        PowerSettings(idle_watts=3, busy_watts=2)


def test_battery_settings_one_line_command_is_split():
    settings = BatterySettings(shutdown_command=("sudo '/opt/my hat/sleep' 6h",))
    assert settings.shutdown_command == ("sudo", "/opt/my hat/sleep", "6h")


def test_eco_rate_limit_captures_three_frames_of_a_two_second_visit():
    assert 1 / RATE_LIMITS["eco"].idle_fps + 2 / RATE_LIMITS["eco"].max_fps <= 2
