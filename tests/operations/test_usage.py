"""Usage, against plain sums over history."""

import asyncio
import csv
import random
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from coordinator import AsyncCoordinator, Coordinator
from tests.kernel.calls import START, refused, seconds
from tests.operations.test_totals import total_everything

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
KEYS = {"tenant": "tenant", "task": "task", "user": "submitted_by"}
SUMS = "attempts failed running slot_time wait_time input_tokens"


@pytest.fixture
def clock(clock):
    clock.advance((START - clock.now).total_seconds())
    return clock


def usage(kernel, **named):
    places = ", ".join(f"{name} => %s" for name in named)
    return kernel.rows(f"select * from coordinator.usage({places})", *named.values())


def microseconds(value):
    return value // timedelta(microseconds=1) if isinstance(value, timedelta) else value


def as_sums(rows):
    return {
        (row.period_start, row.resource, row.tenant, row.task, row.submitted_by): {
            name: amount
            for name, amount in (
                *((name, microseconds(getattr(row, name))) for name in SUMS.split()),
                *((unit, Decimal(str(amount))) for unit, amount in row.cost.items()),
            )
            if amount
        }
        for row in rows
    }


def attempts(kernel, now):
    shared = "resource, tenant, task, submitted_by, weight, also, admitted_at"
    return kernel.rows(
        f"""select {shared}, finished_at, state, waited, usage from coordinator.history
        union all
        select {shared}, %s, 'running', admitted_at - enqueued_at, null from coordinator.leases""",
        now,
    )


def plain_sums(rows, edges, by):
    sums = defaultdict(Counter)
    for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        for row in rows:
            key = [getattr(row, column) if name in by else None for name, column in KEYS.items()]
            own = sums[start, row.resource, *key]
            if row.admitted_at:
                held = max(microseconds(min(row.finished_at, end) - max(row.admitted_at, start)), 0)
                own["slot_time"] += held * row.weight
                for other, slots in (row.also or {}).items():
                    sums[start, other, *key]["slot_time"] += held * len(slots)
            if start <= row.finished_at < end:
                own["running" if row.state == "running" else "attempts"] += 1
                own["failed"] += row.state == "failed"
                own["wait_time"] += microseconds(row.waited)
                own.update({unit: Decimal(str(n)) for unit, n in (row.usage or {}).items()})
    return {key: dict(+amounts) for key, amounts in sums.items() if +amounts}


def work_at_random(kernel, clock, dice, steps):
    kernel.set_retention("10 years")
    kernel.register_resource("gpu", per_host=4, lease_ttl="1000 days")
    kernel.register_resource("cpu", capacity=5, lease_ttl="1000 days")
    kernel.register_resource("licence", capacity=3)
    worker = kernel.worker(resources=["cpu"], tasks=["a", "b"], lease_ttl="1000 days")
    for _ in range(steps):
        tenant, weight = dice.choice(["acme", "zeta", None]), dice.randint(1, 3)
        if dice.random() < 0.5:
            options = {"host": dice.choice("xy"), "also": dice.choice([None, {"licence": 2}])}
            kernel.acquire("gpu", tenant=tenant, weight=weight, options=options)
        else:
            options = {"submitted_by": dice.choice(["ann@x", "bob@y", None]), "max_attempts": 1}
            options |= {"tenant": tenant, "weight": weight}
            kernel.enqueue(dice.choice("ab"), resource="cpu", options=options)
        worker.exchange(want=5)
        clock.advance(
            dice.choice([0, 0.25, 7, 20, 59, 60, 61, 900, 3600, 9000, 300_000, 2_000_000])
        )
        for held in kernel.rows("select id, token from coordinator.leases order by id"):
            if dice.random() < 0.4:
                used = {dice.choice(["usd", "eur", "input_tokens"]): dice.randint(1, 99)}
                outcome = dice.choice(["completed", "failed"])
                kernel.release(held.id, held.token, outcome, usage=used)
        if (waiting := kernel.waiting()) and dice.random() < 0.3:
            kernel.cancel(waiting[0])
        if dice.random() < 0.3:
            kernel.maintain()


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_any_window_equals_a_plain_sum_over_history(kernel, clock, seed):
    dice = random.Random(seed)
    work_at_random(kernel, clock, dice, 70)
    assert clock.now - START > 70 * DAY  # so that the longest totals are read
    for _ in ("partly totalled", "all totalled"):
        rows = attempts(kernel, clock.now)
        assert {row.state for row in rows} >= {"completed", "failed", "cancelled"}
        times = [at for row in rows for at in (row.admitted_at, row.finished_at) if at]
        for _ in range(25):
            near = [at + seconds(dice.choice([0, 0, -5, 0.1, 45, -70])) for at in times]
            since, until = sorted(dice.sample(sorted({*near, clock.now + HOUR}), 2))
            by = dice.sample([*KEYS, "resource"], dice.randint(1, 3))
            edges, per = [since, until], dice.choice([None, "day"])
            if per:
                midnight = since.astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
                days = (midnight + n * DAY for n in range(1, (until - midnight).days + 1))
                edges = sorted({*edges, *days})
            found = usage(kernel, since=since, until=until, group_by=by, per=per)
            assert as_sums(found) == plain_sums(rows, edges, by), (since, until, by, per)
        whole = plain_sums(rows, [START, clock.now + HOUR], KEYS)
        assert as_sums(usage(kernel, since=START, group_by=[*KEYS])) == whole
        [(in_view,)] = kernel.rows("select sum(slot_time) from coordinator.usage")
        assert microseconds(in_view) == sum(each.get("slot_time", 0) for each in whole.values())
        total_everything(kernel, clock)


def test_a_gang_counts_once_with_all_its_devices(kernel, clock):
    kernel.register_resource("gpu", per_host=8, slots_per_device=4, lease_ttl="1 day")
    workers = [kernel.worker(host, host=host, lease_ttl="1 day") for host in "xy"]
    for worker in workers:
        worker.exchange(want=1)
    kernel.enqueue("work", resource="gpu", options={"hosts": 2, "devices": 2})
    members = [worker.exchange(want=1) for worker in workers]
    clock.advance(3600)
    [row] = usage(kernel)
    assert (row.attempts, row.running, row.slot_time, row.device_time) == (
        0,
        1,
        16 * HOUR,
        4 * HOUR,
    )
    for worker, jobs in zip(workers, members, strict=True):
        worker.exchange(jobs, usage={"usd": 2, "input_tokens": 5})
    for _ in range(2):
        [row] = usage(kernel)
        assert (row.attempts, row.running, row.slot_time) == (1, 0, 16 * HOUR)
        assert (row.cost, row.input_tokens) == ({"usd": 4}, 10)
        total_everything(kernel, clock)


def test_periods_start_as_in_the_time_zone(kernel, clock):
    kernel.acquire("default", lease_ttl="100 days")
    clock.advance(40 * 86400)
    since, until = datetime(2031, 3, 28, 23, tzinfo=UTC), datetime(2031, 3, 31, 22, tzinfo=UTC)
    days = usage(kernel, since=since, until=until, per="day", time_zone="Europe/Paris")
    assert [row.slot_time / HOUR for row in days] == [24, 23, 24]
    hours = usage(kernel, since=since, until=since + 2 * HOUR, per="hour", time_zone="Asia/Kolkata")
    assert [row.slot_time / HOUR for row in hours] == [0.5, 1, 0.5]


def test_the_command_reads_dates_in_its_time_zone_and_old_days_keep_theirs(kernel, clock, cli):
    kernel.set_retention("1 day")
    held = kernel.acquire("default", lease_ttl="100 days")
    clock.advance(40 * 86400)

    def days(zone):
        window = ("--since", "2031-03-29", "--until", "2031-03-31")
        table = cli("usage", *window, "--per", "day", "--time-zone", zone).stdout
        return [(line.split()[0], line.split()[-1]) for line in table.splitlines()[1:]]

    assert days("europe/paris") == [("2031-03-29", "24"), ("2031-03-30", "23")]
    assert days("Asia/Kolkata") == [("2031-03-29", "24"), ("2031-03-30", "24")]
    kernel.release(held.id, held.token)
    clock.advance(3 * 86400)
    for _ in range(2):
        total_everything(kernel, clock)
    assert days("Asia/Kolkata") == [("2031-03-29", "25"), ("2031-03-30", "24")]
    assert "not a time zone" in cli.refuses(
        "usage", "--per", "day", "--time-zone", "CEST", status=2
    )


def test_what_cannot_be_answered_is_refused(kernel):
    for sqlstate, message, named in [
        ("22023", 'not by "host"', {"group_by": ["host"]}),
        ("22023", "per must be", {"per": "fortnight"}),
        ("22023", "must be before until", {"since": START, "until": START}),
        ("22023", "needs per", {"time_zone": "UTC"}),
        ("22023", "unknown time zone", {"per": "day", "time_zone": "UTC+2"}),
        ("22023", "unknown time zone", {"per": "day", "time_zone": "CET"}),
        ("22023", "unknown time zone", {"per": "day", "time_zone": "Mars/Olympus"}),
        ("22023", "years 1 to 9999", {"since": "-infinity"}),
        ("CO009", "10000 periods", {"since": "2001-01-01", "per": "hour"}),
        ("CO001", "unknown resource", {"resources": ["gpus"]}),
    ]:
        with refused(sqlstate, message):
            usage(kernel, **named)


def test_sums_outlive_history_and_are_then_by_the_hour(kernel, clock, cli):
    kernel.set_retention("1 day")
    clock.advance(660)
    start = clock.now
    held = kernel.acquire("default", lease_ttl="1 day", options={"submitted_by": "ann@x"})
    clock.advance(7200)
    kernel.release(held.id, held.token, usage={"usd": 0.1})
    window = {"since": start + HOUR, "until": start + 3 * HOUR, "group_by": ["user"]}
    [row] = usage(kernel, **window)
    assert (row.period_start, row.slot_time) == (start + HOUR, HOUR)

    clock.advance(3 * 86400)
    for _ in range(2):
        total_everything(kernel, clock)
    assert kernel.rows("table coordinator.history") == []
    assert kernel.rows("select from coordinator._total where span = '1 minute'") == []
    assert kernel.rows("table coordinator._long_hold") == []
    [row] = usage(kernel, **window)
    assert (row.period_start, row.slot_time) == (start + seconds(3000), seconds(4200))
    assert (row.submitted_by, row.cost) == ("ann@x", {"usd": 0.1})
    said = cli("usage", "--since", window["since"], "--until", window["until"]).stderr
    assert "kept by the hour" in said


def test_the_command_and_both_clients(kernel, cli, dsn, dsn_as):
    kernel.register_resource("gpu", capacity=1)
    for tenant, used in [("=acme", {"usd": 1e-7}), ("=acme", {"eur": 2}), (None, None)]:
        held = kernel.acquire("gpu", tenant=tenant, options={"submitted_by": "ann@x"})
        kernel.release(held.id, held.token, usage=used)

    table = cli("usage", "--by", "Tenant", "--by", "user", "--per", "month").stdout
    assert table.split()[:5] == ["MONTH", "(UTC)", "RESOURCE", "TENANT", "USER"]
    assert "2 eur, 0.0000001 usd" in table
    assert "(none)" in table
    [row] = csv.DictReader(cli("usage", "--tenant", "=acme", "--csv").stdout.splitlines())
    assert (row["tenant"], row["cost_usd"], row["cost_eur"]) == ("'=acme", "0.0000001", "2")
    [row] = cli.json("usage", "--by", "resource", "--user", "ann", "--since", "1h")
    assert (row["resource"], row["tenant"], row["attempts"]) == ("gpu", None, 3)
    assert cli("usage", "--user", "bob").stdout == "Nothing was used in that time.\n"
    assert "choose one" in cli.refuses("usage", "--csv", "--json", status=2)

    async def in_async():
        async with AsyncCoordinator(dsn) as co:
            return await co.usage("user", since=HOUR)

    with Coordinator(dsn_as("reader")) as co:
        for [row] in (co.usage(["user"]), asyncio.run(in_async())):
            assert (row.submitted_by, row.attempts) == ("ann@x", 3)


@pytest.mark.slow
def test_a_command_that_is_run_counts_for_its_user(cli):
    cli("run", "default", "--", "true")
    [row] = cli.json("usage", "--by", "user")
    assert "@" in row["submitted_by"]
