import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from coordinator import Coordinator, InvalidArgument, UnknownResource, UnknownSchedule, current_job
from tests.support import wait_until

NEW_YORK = ZoneInfo("America/New_York")
START = datetime(2031, 6, 2, 8, 0, 30, tzinfo=UTC)


@pytest.fixture
def tick(sql, clock):
    """Moves the clock, lets schedules fire, and gives the times of the new jobs as HH:MM."""
    clock.advance((START - clock.now).total_seconds())
    seen = set()

    def tick(minutes):
        clock.advance(minutes * 60)
        sql.execute("select coordinator.maintain()")
        query = "select id, metadata ->> 'scheduled_for' as at from coordinator.queue order by id"
        new = [row for row in sql.execute(query) if row.id not in seen]
        seen.update(row.id for row in new)
        return [row.at[11:16] for row in new]

    return tick


@pytest.mark.large
@pytest.mark.parametrize(("day", "hours"), [("2031-03-09", 23), ("2031-11-02", 25)])
def test_daylight_saving_neither_drops_nor_doubles_a_run(dsn, co, clock, connect, day, hours):
    midnight = datetime.fromisoformat(day).replace(tzinfo=NEW_YORK)
    clock.advance((midnight - clock.now).total_seconds() - 1)
    lines = {"early": "30 1 * * *", "late": "30 2 * * *", "often": "*/15 * * * *"}
    ran = []

    def start_worker():
        client = Coordinator(dsn, lease_ttl=10**6)

        @client.task
        def note(name: str):
            ran.append((name, current_job().scheduled_for))

        for name, line in lines.items():
            client.cron(line, {"name": name}, name=name, timezone=NEW_YORK.key, overlap="allow")(
                note
            )
        return client, pool.submit(client.work)

    with ThreadPoolExecutor(4) as pool:
        workers = [start_worker(), start_worker()]
        try:
            wait_until(lambda: len(co.schedules()) == 3)
            rivals = [connect(), connect()]  # each worker's upkeep, made to race at every tick
            for tick in range(hours * 4):
                clock.advance(900 if tick else 1)
                list(pool.map(lambda conn: conn.execute("select coordinator.maintain()"), rivals))
                wait_until(lambda tick=tick: co.schedule("often").runs > tick)
            wait_until(lambda: len(ran) >= hours * 4 + 2)
        finally:
            for client, running in workers:
                client.stop_work()
                running.result()
                client.close()

    assert Counter(name for name, _ in ran) == {"early": 1, "late": 1, "often": hours * 4}
    fixed = {name: f"{at.astimezone(NEW_YORK):%H:%M %Z}" for name, at in ran if name != "often"}
    assert fixed == (
        {"early": "01:30 EST", "late": "03:00 EDT"}
        if hours == 23
        else {"early": "01:30 EDT", "late": "02:30 EST"}
    )
    often = sorted(at for name, at in ran if name == "often")
    assert {b - a for a, b in pairwise(often)} == {timedelta(minutes=15)}


@pytest.mark.parametrize(
    ("missed", "after_a_gap"),
    [("once", ["08:40"]), ("skip", []), ("all", ["08:20", "08:30", "08:40"])],
)
def test_missed_times(co, tick, missed, after_a_gap):
    def declare():
        co.set_schedule("s", "*/10 * * * *", "t", missed=missed, overlap="allow")

    declare()
    assert (tick(9), tick(1), tick(0)) == ([], ["08:10"], [])
    assert tick(35) == after_a_gap
    declare()  # as a restarted worker would
    assert tick(5) == ["08:50"]
    assert co.schedule("s").skips == (missed == "skip")


def test_a_year_of_missed_seconds_is_one_run(co, tick):
    co.set_schedule("s", "* * * * * *", "t")
    assert tick(365 * 1440) == ["08:00"]
    assert co.schedule("s").last_at == START + timedelta(days=365)


def test_overlap_skips_by_default(co, tick):
    co.set_schedule("s", "*/10 * * * *", "t")
    assert (tick(10), tick(10)) == (["08:10"], [])
    row = co.schedule("s")
    assert (row.last_state, row.skips) == ("waiting", 1)
    assert f"job {row.last_id}" in row.skip_reason
    co.cancel(row.last_id)
    assert (tick(5), tick(5)) == ([], ["08:30"])


@pytest.mark.parametrize(("missed", "then"), [("once", "08:30"), ("all", "08:20")])
def test_overlap_can_wait_for_the_run_before(co, tick, missed, then):
    co.set_schedule("s", "*/10 * * * *", "t", overlap="wait", missed=missed)
    assert (tick(10), tick(10), tick(15)) == (["08:10"], [], [])
    co.cancel(co.schedule("s").last_id)
    assert (tick(0.1), tick(0.1)) == ([then], [])


def test_pause_resume_run_change_and_drop(co, tick):
    co.set_schedule("s", "*/10 * * * *", "t", overlap="allow")
    co.pause_schedule("s")
    assert co.set_schedule("s", "*/5 * * * *", "t", {"n": 1}, overlap="allow", priority=3).paused
    assert tick(31) == []
    job = co.run_schedule("s")
    [entry] = co.queue()
    assert (entry.id, entry.args, entry.priority) == (job.id, {"n": 1}, 3)
    co.resume_schedule("s")
    assert (tick(0), tick(4)) == (["08:31"], ["08:35"])
    assert (co.drop_schedule("s"), co.drop_schedule("s"), tick(60)) == (True, False, [])
    with pytest.raises(UnknownSchedule):
        co.pause_schedule("s")


def test_a_schedule_that_cannot_enqueue_says_why_and_harms_no_other(co, tick):
    co.register_resource("gpu", capacity=1)
    co.set_schedule("a", "* * * * *", "t", resource="gpu")
    co.set_schedule("b", "* * * * *", "t")
    co.drain("gpu")
    assert tick(1) == ["08:01"]
    assert "draining" in co.schedule("a").skip_reason


def test_bad_declarations_change_nothing(co):
    good = {"name": "s", "cron": "@daily", "task": "t"}
    before = co.set_schedule(**good)
    for cause, change in {
        "bad cron line": {"cron": "daily"},
        "no such day": {"cron": "0 0 31 4 *"},
        "unknown time zone": {"timezone": "Europe/Atlantis"},
        "missed must be": {"missed": "twice"},
        "overlap must be": {"overlap": "no"},
        "must be wait or allow": {"missed": "all", "overlap": "skip"},
        "unknown option": {"priorty": 1},
        "cannot have run_at": {"run_at": START},
        "must be a dict": {"args": [1]},
        "unknown resource": {"resource": "nope"},
    }.items():
        with pytest.raises((InvalidArgument, UnknownResource), match=cause):
            co.set_schedule(**good | change)
    assert co.schedules() == [before]

    with pytest.raises(InvalidArgument, match="above @task"):
        co.cron("@daily")(print)
    task = co.cron("61 * * * *")(co.task(lambda: None, name="tidy"))
    with pytest.raises(InvalidArgument, match="declared twice"):
        co.cron("@daily")(task)
    with pytest.raises(InvalidArgument, match="schedule 'tidy': bad cron line"):
        co.work(until_empty=True)


def test_a_short_lived_worker_makes_up_for_a_missed_run(co, clock):
    ran = []
    co.cron("@hourly")(co.task(lambda: ran.append(1), name="tidy"))
    co.work(until_empty=True)
    clock.advance(5 * 3600)
    co.work(until_empty=True)
    assert ran == [1]


def test_a_sleeping_worker_hears_of_a_schedule_declared_in_sql(co, sql):
    # Upkeep sleeps for 10 s. Unwoken, it would merge the seconds that it slept through.
    ran = []
    co.task(lambda: ran.append(current_job().scheduled_for), name="tidy")
    worker = threading.Thread(target=co.work)
    worker.start()
    try:
        wait_until(sql_value(sql, "select next_at > '-infinity' from coordinator._housekeeping"))
        query = "select next_at from coordinator.set_schedule('s', '* * * * * *', 'tidy')"
        [first] = sql.execute(query).fetchone()
        wait_until(lambda: len(ran) >= 2)
    finally:
        co.stop_work()
        worker.join()
    assert ran[0] - first < timedelta(seconds=6)


def sql_value(sql, query):
    return lambda: sql.execute(query).fetchone()[0]


@pytest.mark.slow
def test_an_idle_worker_with_schedules_stays_under_one_query_a_second(co, calls):
    for n in range(50):
        co.set_schedule(f"s{n}", "0 0 29 2 *", "tidy")
    co.task(lambda: None, name="tidy")
    worker = threading.Thread(target=co.work)
    worker.start()
    try:
        wait_until(lambda: "maintain" in calls)
        calls.clear()
        worker.join(10)
        assert len(calls) < 10
    finally:
        co.stop_work()
        worker.join()
