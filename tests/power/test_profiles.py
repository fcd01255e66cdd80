import pytest

from edgeexit.errors import EdgeExitError
from edgeexit.power.profiles import Profile, read_profiles


@pytest.fixture
def parse_profile(tmp_path):
    def parse_profile(text, kind="solar"):
        (tmp_path / "profile.csv").write_text(text, encoding="utf-8")
        return read_profiles(tmp_path / "profile.csv", kind)

    return parse_profile


@pytest.mark.parametrize(
    "text",
    [
        "time,watts\n0630,5\n1800,0\n",
        "Hour of day;Solar output [W]\n1800;0\n0630;5\n",
        "Time (hh:mm),Solar (W/m2),Panel (W)\n06:30,800,5\n18:00,0,0\n",
        "time,watts\n#####\n6.5e+00,5 #dawn\n#12,3\n1.8e+01,0\n",
        "date,time_h,solar_w\n2027-06-01,6.5,5\n2027-06-01,18,0\n",
        "Time (min), solar (mA), as logged\ntime,watts\n06:30,5\n18:00,0\n",
    ],
)
def test_profile_unambiguous_is_parsed(parse_profile, text):
    assert parse_profile(text) == {"watts": Profile((6.5, 18), (5, 0))}


@pytest.mark.parametrize(("heading", "hour_count"), [("time", 168), ("hours", 8760)])
def test_profile_counting_hours_over_many_days_is_parsed(parse_profile, heading, hour_count):
    rows = "".join(f"{hour},{hour % 7}\n" for hour in range(hour_count))
    assert parse_profile(f"{heading},watts\n{rows}")["watts"].get_value(150) == 3


def test_load_profile_ignores_the_solar_column(parse_profile):
    text = "time,solar,Load (W),CPU load (%)\n06:00,5,1,25\n"
    assert parse_profile(text) == {"watts": Profile((6,), (5,))}
    assert parse_profile(text, "load") == {
        "watts": Profile((6,), (1,)),
        "cpu": Profile((6,), (25,)),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,Solar (W/m2)\n6,800\n", r"line 1.*'solar \(w/m2\)' may not be in watts"),
        ("time,Solar (W/m²)\n6,800\n", "may not be in watts"),
        ("time,solar (mA)\n6,800\n", "may not be in watts"),
        ("time,solar_wh\n6,8\n", "may not be in watts"),
        ("time,solar %\n6,80\n", "may not be in watts"),
        ("time,solar irradiance\n6,80\n", "may not be in watts"),
        ("time (min),watts\n20,5\n", r"'time \(min\)' may not be in hours"),
        ("time_s,watts\n20,5\n", "may not be in hours"),
        ("time (UTC),watts\n06:00,5\n", "may not be in hours"),
        ("time,solar,power\n6,5,2\n", "both 'solar' and 'power'"),
        ("time,watts\n600,5\n1800,0\n", "line 2: the time 600 could be hours or minutes"),
        ("hour,watts\n1000,5\n1800,0\n", "line 2: the time 1000 could be"),
        ("time,watts\n0600,5\n18:00,0\n", "line 2: the time 0600 could be"),
        ("time,watts\n" + "".join(f"{m},1\n" for m in range(0, 1440, 15)), "600 could be"),
        ("time,watts\n0.25,5\n0.75,0\n", "fraction of a day"),
        ("time,watts\n06.25,5\n18.00,0\n", "not a clear time"),
        ("time,watts\n#N/A,5\n18:00,0\n", "line 2: '#n/a' is not a clear time"),
        ("time,watts\n06:00,5\n#####,0\n", "line 3: '#####' is not a clear time"),
        ("day,time,watts\n1,06:00,5\n2,07:00,0\n", "part of the time in the column 'day'"),
        ("hour,minute,watts\n6,30,5\n18,0,0\n", "part of the time in the column 'minute'"),
    ],
    ids=lambda value: value[:30],
)
def test_profile_ambiguous_is_rejected(parse_profile, text, message):
    with pytest.raises(EdgeExitError, match=message):
        parse_profile(text)


@pytest.mark.parametrize(
    "text",
    [
        "time,watts\n06:30,2.5\n18:00,0\n",
        "\ufeffTime ; Power (W)\r\n\r\n18:00;0\r\n;\r\n6:30:00 ; 2,5\r\n",
        "Solar watts by hour\n\nhour\twatts\tnote\n6.5\t2.5 W\tdawn\n18\t0\n",
        '"Watts","Time"\n"2.5","6:30 AM"\n"0","6 PM"\n',
        "# my panel\ntime   watts\n06:30  2.5  # dawn\n18:00  0\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_profile_any_csv_dialect_is_parsed(tmp_path, text, encoding):
    (tmp_path / "sun.csv").write_bytes(text.encode(encoding))
    assert read_profiles(tmp_path / "sun.csv", "solar") == {"watts": Profile((6.5, 18), (2.5, 0))}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("6,2\n", "no header"),
        ("time,power (kW)\n6,2\n", "may not be in watts"),
        ("time,watts\n", "no rows"),
        ("time,watts\n6,2,5\n", "line 2.*more cells"),
        ("time,watts\n6.30,2\n", "not a clear time"),
        ("time;watts\n6;1,250\n", "plain number"),
        ("time,watts\n6,-2\n", "plain number"),
        ("time,watts\n6\n", "plain number"),
        ("time,watts\n6,1\n06:00,2\n", "line 3.*twice"),
    ],
)
def test_profile_invalid_content_is_rejected(tmp_path, text, message):
    (tmp_path / "sun.csv").write_text(text)
    with pytest.raises(EdgeExitError, match=message):
        read_profiles(tmp_path / "sun.csv", "solar")


def test_profile_value_repeats_in_whole_days():
    daily, two_days = Profile((6, 18), (2, 1)), Profile((6, 18, 30, 42), (2, 0, 5, 0))
    assert [daily.get_value(hour) for hour in (0, 6, 17.9, 18, 31)] == [1, 2, 2, 1, 2]
    assert [two_days.get_value(hour) for hour in (7, 31, 55)] == [2, 5, 2]
