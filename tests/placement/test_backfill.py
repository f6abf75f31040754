import pytest

from tests.placement.lab import HOUR, SLACK

SHAPES = [{"per_host": 4}, {"capacity": 4}, {"per_host": 8, "capacity": 4}]


@pytest.mark.parametrize("shape", [*SHAPES, {"per_host": 8, "tenant_limit": 4}], ids=str)
def test_held_slots_go_to_work_that_ends_in_time(lab, shape):
    lab.open(backfill=True, **shape)
    holder = lab.add(tenant="a", weight=2, timeout=HOUR)
    heavy = lab.add(tenant="a", weight=4)
    assert lab.starts_in(heavy) == HOUR + SLACK
    lab.clock.advance(600)

    endless, long = lab.add(tenant="a"), lab.add(tenant="a", timeout=3001)
    slow_to_stop = lab.add(tenant="a", timeout=2990, stop_grace=60)
    short = lab.add(tenant="a", timeout=3000)
    assert lab.running.keys() == {holder, short}
    assert f"held back for request {heavy}" in lab.why(long).reason
    assert lab.starts_in(heavy) == 3000 + SLACK

    lab.finish(holder)
    lab.finish(short)
    assert lab.running.keys() == {heavy}
    lab.finish(heavy)
    assert lab.running.keys() == {endless, long, slow_to_stop}


def test_nothing_is_backfilled_behind_work_without_a_limit_or_without_the_setting(lab):
    lab.open(capacity=4, backfill=True)
    holder, heavy, short = lab.add(), lab.add(weight=4), lab.add(timeout=1)
    assert lab.running.keys() == {holder}
    assert "promised" not in lab.why(heavy).reason
    lab.call("cancel", id=heavy)
    lab.settle()
    assert lab.running.keys() == {holder, short}

    lab.call("register_resource", name="gpu", backfill=False)
    lab.finish(holder)
    lab.add(weight=4)
    assert lab.add(timeout=0.001) not in lab.running


def test_a_short_job_is_found_behind_many_long_ones(lab):
    lab.open(per_host=4, backfill=True)
    lab.add(timeout=HOUR)
    lab.add(weight=4)
    lab.conn.execute(
        "select coordinator.enqueue_many('t', jsonb_agg('{}'::jsonb), 'gpu', options => %s)"
        " from generate_series(1, 500)",
        ['{"timeout": 7200}'],
    )
    assert lab.add(timeout=60) in lab.running


def test_a_tasks_declared_limit_and_the_default_count(lab):
    lab.call("register_resource", name="gpu", capacity=4, backfill=True, default_time_limit="2h")
    lab.add_worker("h0", tasks={"t": {}, "quick": {"timeout": 60}})
    holder, heavy = lab.add(), lab.add(weight=4)
    lab.clock.advance(1)
    quick = lab.enqueue("quick", "gpu")
    lab.add()
    assert lab.running.keys() == {holder, quick}
    assert lab.starts_in(heavy) == 2 * HOUR + SLACK - 1


def test_a_backfilled_job_that_hangs_cannot_delay_the_promise(lab):
    lab.open(per_host=2, backfill=True)
    holder, heavy, hangs = lab.add(timeout=HOUR), lab.add(weight=2), lab.add(timeout=60)
    assert "promised to start by" in lab.why(heavy).reason
    lab.clock.advance(61)
    assert lab.told() == {hangs: "timeout"}
    assert lab.as_job(lab.running[hangs], "renew").details["lease_ttl"] == SLACK - 1
    lab.clock.advance(SLACK - 1)
    assert lab.as_job(lab.running.pop(hangs), "renew").status == "lease_lost"
    lab.finish(holder)
    assert heavy in lab.running
    assert lab.history(hangs) == [("failed", "timeout", False)]


def test_jobs_fill_hosts_in_use_so_that_whole_ones_stay_free(lab):
    lab.open(3, per_host=4, backfill=True)
    hosts = [lab.running[id].host for id in [lab.add(weight=w) for w in (2, 3, 1, 2)]]
    assert hosts == ["h0", "h1", "h1", "h0"]
    assert lab.add(weight=4) in lab.running


def test_the_promise_is_on_the_host_that_is_free_first_and_moves_only_forward(lab):
    lab.open(2, per_host=4, backfill=True)
    late = lab.add(weight=3, timeout=3 * HOUR)
    lab.add(weight=2, timeout=2 * HOUR)
    soon = lab.add(timeout=HOUR)
    heavy = lab.add(weight=4)
    assert 'on "h1"' in lab.why(heavy).reason
    lab.finish(late)
    assert lab.starts_in(heavy) == HOUR + SLACK
    assert lab.running[lab.add(weight=2)].host == "h1"
    lab.finish(soon)
    assert lab.running[heavy].host == "h0"


def test_a_promise_outlasts_the_fair_order_and_gives_way_to_priority(lab):
    lab.open(capacity=4, backfill=True, fair_share=True)
    holder = lab.add(tenant="a", weight=2, timeout=HOUR)
    heavy = lab.add(tenant="a", weight=4)
    lab.clock.advance(600)
    other = lab.add(tenant="b", priority=10000)
    assert lab.running.keys() == {holder}
    own = lab.add(tenant="a", priority=10000, timeout=2 * HOUR)
    assert lab.running.keys() >= {own}
    assert heavy not in lab.running
    assert other not in lab.running


def test_backfill_leaves_the_promised_request_its_rate(lab):
    lab.open(capacity=4, backfill=True, rate="3/day", burst=3)
    holder, heavy = lab.add(timeout=HOUR), lab.add(weight=4)
    first, _ = lab.add(timeout=60), lab.add(timeout=60)
    assert lab.running.keys() == {holder, first}
    lab.finish(holder)
    lab.finish(first)
    assert lab.running.keys() == {heavy}


def test_a_request_from_another_queue_keeps_off_promised_slots(lab):
    lab.open(per_host=4, backfill=True)
    lab.call("register_resource", name="cpu", capacity=4)
    holder, heavy = lab.add(timeout=HOUR), lab.add(weight=4)
    lab.clock.advance(1)
    ticket = lab.call("acquire", resource="cpu", host="h0", options={"also": {"gpu": 1}})
    assert ticket.status == "queued"
    lab.finish(holder)
    lab.finish(heavy)
    assert lab.last(ticket.id)["also"] == {"gpu": [0]}


def test_tickets_are_backfilled(lab):
    lab.open(per_host=2, backfill=True)
    lab.add(timeout=HOUR)
    lab.add(weight=2)
    answers = [
        lab.call("acquire", resource="gpu", host="h0", owner="me", options={"time_limit": limit})
        for limit in (2 * HOUR, 60)
    ]
    assert [answer.status for answer in answers] == ["queued", "admitted"]
