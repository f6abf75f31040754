import itertools
import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import psycopg
import pytest
from cronsim import CronSim, CronSimError

# Changes in the night, at midnight, and none.
CHANGES = {
    "America/New_York": ["2031-03-09", "2031-11-02"],
    "Europe/Berlin": ["2031-03-30", "2031-10-26"],
    "America/Santiago": ["2031-04-06", "2031-09-07"],
    "Asia/Kathmandu": ["2032-02-28"],
}


def times(sql, line, zone="UTC", after=datetime(2031, 1, 1, tzinfo=UTC), count=6):
    query = "select at from coordinator.cron_times(%s, %s, %s, %s)"
    return [row.at.astimezone(UTC) for row in sql.execute(query, [line, zone, after, count])]


def random_line(rng):
    def field(low, high, *special, any_share=0.3):
        a, b = sorted(rng.sample(range(low, high + 1), 2))
        step = rng.randint(2, 5)
        terms = [f"{a}", f"{a},{b}", f"{a}-{b}", f"*/{step}", f"{a}-{b}/{step}", *special]
        return "*" if rng.random() < any_share else rng.choice(terms)

    return " ".join(
        [
            *([field(0, 59)] if rng.random() < 0.1 else []),
            field(0, 59, "0", "30", any_share=0.1),
            field(0, 3, "23", "2/7"),
            field(1, 31, "L", any_share=0.7),
            field(1, 12, "MAR-nov", any_share=0.8),
            field(0, 7, "5L", "mon#2", "tue-fri", any_share=0.7),
        ]
    )


@pytest.mark.direct
@pytest.mark.slow
def test_times_agree_with_an_independent_implementation(sql):
    rng, compared = random.Random(21), 0
    for _ in range(200):
        line, zone = random_line(rng), rng.choice(list(CHANGES))
        if len(fields := line.split()) == 6 and "*" not in fields[1][0] + fields[2][0]:
            zone = "Asia/Kathmandu"  # cronsim lets a fixed time with seconds be skipped or doubled
        after = datetime.fromisoformat(rng.choice(CHANGES[zone])).replace(tzinfo=ZoneInfo(zone))
        after -= timedelta(seconds=rng.randrange(3600, 6 * 3600))
        try:
            expected = [t.astimezone(UTC) for t in itertools.islice(CronSim(line, after), 12)]
        except CronSimError:
            continue
        query = """
            with recursive t (n, at) as (
                select 0, %(after)s union all
                select n + 1, _cron_next(_parse_cron(%(line)s), %(zone)s, at) from t where n < 12)
            select at from t where n > 0
        """  # not cron_times, whose check of the zone takes most of the time
        sql.execute("set search_path = coordinator")
        rows = sql.execute(query, {"line": line, "zone": zone, "after": after})
        assert [row.at.astimezone(UTC) for row in rows] == expected, (line, zone, after)
        until = expected[7] + (expected[8] - expected[7]) / 2
        query = "select _cron_latest(_parse_cron(%s), %s, %s, %s)"
        [latest] = sql.execute(query, [line, zone, expected[0], until]).fetchone()
        assert latest.astimezone(UTC) == expected[7], (line, zone, after)
        compared += 1
    assert compared > 180


def test_a_fixed_time_with_seconds_is_neither_skipped_nor_doubled(sql):
    zone = ZoneInfo("America/New_York")
    for line, (month, day), expected in [
        ("10 30 2 * * *", (3, 9), ["09 03:00:00", "10 02:30:10"]),
        ("10 30 1 * * *", (11, 2), ["02 01:30:10", "03 01:30:10"]),
    ]:
        found = times(sql, line, zone.key, datetime(2031, month, day, tzinfo=zone), 2)
        assert [f"{t.astimezone(zone):%d %T}" for t in found] == expected


def test_a_change_of_half_an_hour(sql):
    zone = "Australia/Lord_Howe"  # 02:00 becomes 02:30 on this day
    after = datetime(2031, 10, 4, 12, tzinfo=ZoneInfo(zone))
    local = [t.astimezone(ZoneInfo(zone)) for t in times(sql, "15 2 * * *", zone, after, 2)]
    assert [f"{t:%d %H:%M}" for t in local] == ["05 02:30", "06 02:15"]


def test_spellings_of_one_line(sql):
    expected = times(sql, "0 0 * * 0")
    for line in ["@Weekly", "\ufeff 00\t00  * *\xa07\r\n", "0 0 0 ? * SUN", "0 0 * jan-dec Sunday"]:
        assert times(sql, line, " utc ") == expected
    assert times(sql, "0 0 * * fri-sun") == times(sql, "0 0 * * 0,5,6")
    assert times(sql, "@daily", "america/new york") == times(sql, "@daily", "America/New_York")


def test_a_line_that_schedulers_read_differently_is_refused(sql):
    for cause, lines in {
        "if the last is a year": ["30 23 * * ? *", "0 9 ? * 2 *", "0/15 * ? * * *"],
        "can only stand for": ["? * * * *", "0 0 * ? *", "0 0 ?/2 * *", "0 0 1,? * *"],
        "no field for the year": ["0 0 12 * * ? *", "0 12 * * * 2031", "0 9 ? * MON-FRI *"],
        "name the weekdays": ["0 0 9 ? * 2-6", "0 9 ? * 1", "0 0 9 ? * 6L", "0 0 9 ? * 6#3"],
        "goes on to Sunday": ["0 0 * * 1/2", "0 0 * * thu/3"],
    }.items():
        for line in lines:
            with pytest.raises(psycopg.errors.InvalidParameterValue, match=cause):
                times(sql, line)
            with pytest.raises(psycopg.errors.InvalidParameterValue, match=cause):
                sql.execute("select coordinator.set_schedule('s', %s, 't')", [line])


def test_a_line_that_has_one_meaning_is_read(sql):
    for line, plain in {
        "0 30 23 * * ?": "30 23 * * *",
        "0 0 9 ? * MON-FRI": "0 9 * * 1-5",
        "0 0 9 ? * FRIL": "0 9 * * 5L",
        "0 0 9 ? * fri#3": "0 9 * * 5#3",
        "0 9 ? * 0-4": "0 9 * * sun-thu",
        "0 9 15 * ?": "0 9 15 * *",
        "0 9 * * 2/2": "0 9 * * tue,thu,sat",
    }.items():
        assert times(sql, line) == times(sql, plain), line


def test_a_doubtful_line_that_an_earlier_release_took_goes_on_firing(sql, clock):
    declare = "select status from coordinator.set_schedule('s', %s, 't')"
    sql.execute(declare, ["0 0 9 * * *"])
    sql.execute("update coordinator._schedule set cron = '0 0 9 ? * 1-7'")
    assert sql.execute(declare, ["0 0 9 ? * 1-7"]).fetchone().status == "unchanged"
    clock.advance(86400)
    sql.execute("select coordinator.maintain()")
    assert sql.execute("select runs from coordinator.schedules").fetchone().runs == 1


def test_bad_lines_and_zones_are_refused_with_the_cause(sql):
    for line, cause in {
        "": "five fields",
        "* * * *": "five fields",
        "@reboot": "five fields",
        "60 * * * *": 'minute must be from 0 to 59, not "60"',
        "0 0 0 * *": "day must be from 1 to 31",
        "0 0 * smarch *": "month must be from 1 to 12 or a name",
        "0 5-1 * * *": "runs backwards",
        "*/0 * * * *": "step of the minute must be from 1 to 60",
        "*/90 * * * *": "step of the minute",
        "1,,2 * * * *": "is not a value",
        "0 0 * * 1#6": "is not a value",
        "0 0 30 feb *": "no such day",
        "1," * 600: "over the limit",
    }.items():
        with pytest.raises(psycopg.Error, match=cause):
            times(sql, line)
    for zone in ["Mars/Olympus", "CET", "UTC+3", ""]:
        with pytest.raises(psycopg.Error, match="unknown time zone"):
            times(sql, "@daily", zone)
