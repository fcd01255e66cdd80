from datetime import datetime

import pytest

from edgeexit.config.settings import SchedulePeriod, get_scheduled_mode

SCHEDULE = [
    SchedulePeriod(start="22:00", end="6:00", mode="pause", days=("fri",)),
    SchedulePeriod(start="20:00", end="24:00", mode="eco"),
    SchedulePeriod(start="0:00", end="24:00", mode="full", days=("sun",)),
]


@pytest.mark.parametrize(
    ("local_time", "mode"),
    [
        ("2027-03-05 05:00", None),  # a Friday
        ("2027-03-05 19:59", None),
        ("2027-03-05 20:00", "eco"),
        ("2027-03-05 22:00", "pause"),
        ("2027-03-06 05:59", "pause"),
        ("2027-03-06 06:00", None),
        ("2027-03-06 23:59", "eco"),
        ("2027-03-07 00:00", "full"),
        ("2027-03-08 00:00", None),
    ],
)
def test_get_scheduled_mode_first_matching_period_wins(local_time, mode):
    assert get_scheduled_mode(SCHEDULE, datetime.fromisoformat(local_time)) == mode
