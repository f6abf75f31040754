"""A promised start is true when it is given, and stays so."""

from datetime import timedelta

import pytest

from tests.placement.lab import HOUR, SLACK


@pytest.mark.parametrize("rate", [{}, {"rate": "2/day", "burst": 2}], ids=["full", "at its rate"])
def test_a_promise_that_gives_way_is_corrected_at_once(lab, rate):
    lab.open(capacity=4 + bool(rate), backfill=True, **rate)
    lab.add(weight=2, timeout=HOUR)
    heavy = lab.add(weight=4)
    for _ in range(2):
        lab.enqueue("t", "gpu", weight=2, priority=1, timeout=2 * HOUR)
    lab.call("recover")
    query = "select starts_by - coordinator._now() from coordinator.promises where id = %s"
    assert lab.conn.execute(query, [heavy]).fetchall() != [(timedelta(seconds=HOUR + SLACK),)]


def test_a_promise_outlasts_backfill_by_its_own_tenant(lab):
    lab.open(per_host=4, tenant_limit=4, backfill=True)
    holder = lab.add(tenant="b", timeout=HOUR)
    heavy = lab.add(tenant="a", weight=4)
    short = lab.add(tenant="a", timeout=60)
    lab.add(tenant="b")
    assert lab.running.keys() == {holder, short}
    assert "is promised" in lab.why(heavy).reason


def test_a_promise_counts_on_a_worker_that_can_run_the_job(lab):
    lab.open(capacity=4, backfill=True)
    soon = lab.add(weight=2, timeout=HOUR)
    lab.add_worker("h1", places=1, tasks={"rare": {}})
    lab.enqueue("rare", "gpu", timeout=2 * HOUR)
    lab.settle()
    heavy = lab.enqueue("rare", "gpu", weight=2)
    lab.settle()
    assert soon in lab.running
    assert lab.starts_in(heavy) == 2 * HOUR + SLACK


def test_slots_above_a_lowered_capacity_count_until_they_are_free(lab):
    lab.open(per_host=3, backfill=True)
    low = [lab.add(timeout=HOUR, preemptible=True) for _ in range(2)]
    lab.add(timeout=2 * HOUR)
    lab.call("set_host", resource="gpu", host="h0", capacity=2)
    assert lab.starts_in(lab.add(weight=2, priority=1)) == 2 * HOUR + SLACK
    assert lab.told() == {}
    lab.add(priority=2)
    assert lab.told().keys() == set(low)


def test_a_gang_that_no_longer_fits_the_capacity_holds_nothing_back(lab):
    lab.open(2, per_host=2, capacity=4)
    lab.add()
    lab.add(hosts=2, weight=2)
    lab.call("register_resource", name="gpu", capacity=3)
    assert lab.add() in lab.running


def test_a_request_whose_budget_is_held_back_is_passed_over(lab):
    lab.open(capacity=4, backfill=True)
    lab.call("set_budget", name="once", limits={"requests": 1})
    holder = lab.add(weight=2, timeout=HOUR)
    lab.add(weight=4, budget="once")
    lab.add(budget="once", timeout=60)
    short = lab.add(timeout=60)
    assert lab.running.keys() == {holder, short}


@pytest.mark.parametrize("returns", [True, False])
def test_a_promise_waits_a_minute_for_the_worker_of_a_job_that_hung(lab, returns):
    lab.open(places=1, per_host=2, backfill=True)
    hangs, heavy = lab.add(timeout=60), lab.add(weight=2)
    ticket = lab.call("acquire", resource="gpu", host="h0")
    lab.clock.advance(60 + SLACK)
    lab.call("recover")
    assert "is promised" in lab.why(heavy).reason
    if returns:
        del lab.running[hangs]
        lab.settle()
    lab.clock.advance(60)
    lab.call("recover")
    assert (heavy in lab.running, lab.why(ticket.id).status == "queued") == (returns, returns)


def test_a_promise_that_gives_way_late_in_a_turn_is_corrected_by_the_next(lab):
    lab.open(capacity=4, backfill=True, fair_share=True)
    lab.add(tenant="a", weight=2, timeout=HOUR)
    heavy = lab.add(tenant="a", weight=4)
    lab.add(tenant="b", weight=4)
    lab.enqueue("t", "gpu", tenant="a", priority=10000, timeout=2 * HOUR)
    assert lab.call("exchange", owner="h0", want=64, seen=lab.workers["h0"].seen).wake_in == 0
    lab.settle()
    assert lab.starts_in(heavy) == 2 * HOUR + SLACK


@pytest.mark.parametrize("shape", [{"per_host": 4}, {"capacity": 4}], ids=str)
def test_the_only_worker_that_can_run_a_promised_job_keeps_a_place(lab, shape):
    lab.open(backfill=True, slots_per_device=2, **shape)
    tickets = [
        lab.call("acquire", resource="gpu", host="h0", options={"time_limit": hours * HOUR})
        for hours in (1, 1, 2)
    ]
    lab.end(tickets[1])  # so that each device is half in use
    tasks = {"t": {}, "rare": {}}
    lab.call("register_worker", owner="rare", resources=["gpu"], tasks=tasks, host="h0")
    lab.call("exchange", owner="rare", want=1)
    heavy = lab.enqueue("rare", "gpu", weight=2)
    other = lab.enqueue("t", "gpu")
    assert lab.call("exchange", owner="rare", want=1).jobs == []
    lab.settle()
    assert other in lab.running
    assert lab.starts_in(heavy) == HOUR + SLACK
