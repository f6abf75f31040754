"""Hourly totals, retention, and the record of changes."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from tests.support import wait_until

HOUR = timedelta(hours=1)
USE = "select * from coordinator.hourly_use order by hour, resource, tenant, task"


@pytest.fixture
def clock(clock):
    """At ten past an hour."""
    clock.advance(
        (clock.now.replace(minute=10, second=0, microsecond=0) + HOUR - clock.now).total_seconds()
    )
    return clock


def total_everything(kernel, clock):
    until = clock.now

    def caught_up():
        clock.advance(11)
        kernel.run("call coordinator.run_maintenance()")
        totalled_to = kernel.rows("select totalled_to from coordinator.retention")[0][0]
        return totalled_to and totalled_to > until

    wait_until(caught_up, timeout=100)


def test_slot_time_is_split_between_hours_and_resources(kernel, clock):
    kernel.register_resource("gpu", capacity=4, lease_ttl="1 day")
    kernel.register_resource("licence", capacity=1)
    first = clock.now.replace(minute=0)
    held = kernel.acquire("gpu", tenant="acme", weight=2, options={"also": {"licence": 1}})
    clock.advance(2 * 3600)
    kernel.release(held.id, held.token, "failed", input_tokens=7)

    minutes = [
        (row.hour, row.resource, row.slot_time.total_seconds() / 60, row.failed, row.input_tokens)
        for row in kernel.rows(USE)
    ]
    assert minutes == [
        (first, "gpu", 100, 0, 0),
        (first, "licence", 50, 0, 0),
        (first + HOUR, "gpu", 120, 0, 0),
        (first + HOUR, "licence", 60, 0, 0),
        (first + 2 * HOUR, "gpu", 20, 1, 7),
        (first + 2 * HOUR, "licence", 10, 0, 0),
    ]


def test_totals_match_history_at_every_stage_and_outlive_it(kernel, clock):
    dice = random.Random(7)
    kernel.register_resource("gpu", capacity=3, lease_ttl="10 days")
    for _ in range(40):
        held = kernel.acquire("gpu", tenant=dice.choice("ab"), weight=dice.randint(1, 3))
        kernel.cancel(kernel.acquire("gpu", weight=3).id)
        clock.advance(dice.choice([1, 600, 9000]))
        kernel.release(held.id, held.token, dice.choice(["completed", "failed"]))
        kernel.maintain()
    raw = kernel.rows("""
        select count(*) a, count(*) filter (where state = 'failed') b, sum(ran * weight) c,
            sum(waited) d
        from coordinator.history""")
    summed = """select sum(attempts) a, sum(failed) b, sum(slot_time) c, sum(wait_time) d
        from coordinator.daily_use"""
    assert kernel.rows(summed) == raw
    before = kernel.rows(USE)
    total_everything(kernel, clock)
    assert kernel.rows(USE) == before

    kernel.set_retention("2 days", "10 days")
    clock.advance(4 * 86400)
    total_everything(kernel, clock)
    assert (kernel.rows("table coordinator.history"), kernel.rows(USE)) == ([], before)
    clock.advance(10 * 86400)
    total_everything(kernel, clock)
    assert kernel.rows(USE) == kernel.rows("table coordinator.changes") == []


def test_an_attempt_that_commits_late_is_still_totalled(kernel, clock, connect):
    held = kernel.acquire("default", lease_ttl="1 day")
    kernel.maintain()  # makes the day's partition
    with connect(autocommit=False) as slow:
        slow.execute("select coordinator.release(%s, %s)", [held.id, held.token])
        for _ in range(4):
            clock.advance(60)
            kernel.maintain()
    total_everything(kernel, clock)
    assert [row.completed for row in kernel.rows(USE)] == [1]


@pytest.mark.slow
def test_percentiles_failures_and_idle_time(kernel, clock):
    kernel.register_resource("gpu", capacity=1, lease_ttl="1 day")
    for seconds in range(1, 21):
        held = kernel.acquire("gpu")
        clock.advance(seconds)
        kernel.release(held.id, held.token, "completed" if seconds > 2 else "failed")
    [row] = kernel.rows("table coordinator.hourly_percentiles")
    assert (row.attempts, row.run_p50.seconds, row.run_p95.seconds, row.run_max.seconds) == (
        20,
        10,
        19,
        20,
    )
    assert kernel.rows("select cause, attempts, final from coordinator.hourly_failures") == [
        ("error", 2, 2)
    ]

    for expected in (30, 60):
        kernel.enqueue("work", resource="gpu")
        clock.advance(30)
        worker = kernel.worker(f"worker-{expected}")
        worker.exchange(worker.exchange(want=1), want=0)
        for _ in range(2):
            assert kernel.rows("select sum(avoidable_idle) from coordinator.hourly_idle") == [
                (timedelta(seconds=expected),)
            ]
            total_everything(kernel, clock)


@pytest.mark.direct
def test_each_change_of_a_setting_is_recorded_once_with_who_made_it(kernel, service):
    kernel.run("set application_name = 'deploy'")
    for _ in range(2):
        kernel.register_resource("gpu", per_host=2, rate="5/s")
        kernel.set_tenant("gpu", "acme", share=3)
        kernel.set_host("gpu", "big", 8)
    held = kernel.acquire("gpu", tenant="acme", host="big")
    kernel.release(held.id, held.token)
    operator = service.client(service.token("operator"))
    paused = operator.post("/v1/sql/functions/pause", json={"arguments": {"resource": "gpu"}})
    assert paused.status_code == 200

    changes = kernel.rows("select * from coordinator.changes where name = 'gpu' order by id")
    assert [(c.kind, c.part, c.setting, c.old, c.new) for c in changes] == [
        ("resource", None, "state", None, "available"),
        ("rate", None, "rate", None, "5/s"),
        ("resource", None, "per_host", None, 2),
        ("tenant", "acme", "share", None, 3),
        ("host", "big", "capacity", None, 8),
        ("resource", None, "state", "available", "paused"),
    ]
    assert (changes[0].application, changes[0].actor) == ("deploy", None)
    assert changes[-1].actor.startswith("token ")
    assert abs(changes[0].at - datetime.now(UTC)) < HOUR
