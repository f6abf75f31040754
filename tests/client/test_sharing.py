"""Weights, hosts, tenants and `why`, through plain SQL, sync Python and async Python."""

from collections import Counter
from datetime import timedelta

import pytest

from coordinator import InvalidArgument, QueueFull, ResourceDraining


@pytest.fixture(params=["sql", "sync", "async", pytest.param("http", marks=pytest.mark.slow)])
def front(request):
    return request.param


def test_slots_are_held_back_for_a_heavy_request_and_why_says_so(client, clock):
    co = client(lease_ttl=600)
    co.register_resource("gpu", capacity=2)
    timed = co.request("gpu").poll()
    clock.advance(40)
    timed.release()

    running = co.request("gpu").poll()
    heavy = co.request("gpu", weight=2, priority=5, interactive=True)
    light = co.request("gpu")
    first, second = co.why(heavy.id), co.why(light.id)
    assert (first.gate, first.position, second.gate, second.position) == ("slots", 1, "order", 2)
    assert (first.priority["interactive"], first.priority["effective"]) == (100, 105)
    assert clock.now < first.estimated_start <= clock.now + timedelta(seconds=80)
    running.release()
    assert (heavy.poll().slots, light.poll()) == ((0, 1), None)


def test_slot_time_follows_the_shares(client, clock):
    co = client(lease_ttl=600)
    co.register_resource("gpu", capacity=1, fair_share=True, state="paused")
    co.set_tenant("gpu", "big", share=2)
    seconds_each = {"small": 1, "big": 4}
    waiting = [(tenant, co.request("gpu", tenant=tenant)) for tenant in ["small"] * 8 + ["big"] * 4]
    tickets = {ticket.id: (tenant, ticket) for tenant, ticket in waiting}
    co.resume("gpu")
    used = Counter()
    while used.total() < 18:
        [running] = co.leases("gpu")
        tenant, ticket = tickets[running.id]
        lease = ticket.poll()
        clock.advance(seconds_each[tenant])
        used[tenant] += seconds_each[tenant]
        lease.release()
    assert used == {"small": 6, "big": 12}


def test_overrides_can_be_taken_back_and_bad_ones_are_refused(client):
    co = client(host="box")
    co.register_resource("gpu", per_host=2, tenant_limit=1)
    co.set_tenant("gpu", "acme", slot_limit=2)
    co.set_tenant("gpu", "acme", reset=["slot_limit"])
    held = co.request("gpu", tenant="acme").poll()
    second = co.request("gpu", tenant="acme")
    assert co.why(second.id).gate == "tenant_limit"

    co.set_host("gpu", "box", 1)
    third = co.request("gpu")
    assert co.why(third.id).gate == "host_slots"
    for cause, call in [
        ("share", lambda: co.set_tenant("gpu", "acme", share=0)),
        ("capacity", lambda: co.set_host("gpu", "box", -1)),
        ("weight", lambda: co.enqueue("t", resource="gpu", weight=3)),
        ("gpu", lambda: co.request("gpu", also={"gpu": 1})),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            call()
    assert (held.slots, co.resource("gpu").queued) == ((0,), 2)


def test_jobs_are_refused_by_a_full_or_draining_resource(co):
    co.register_resource("gpu", max_depth=2, state="paused")
    co.enqueue_many("t", [{}, {}], resource="gpu")
    with pytest.raises(QueueFull):
        co.enqueue_many("t", [{}, {}], resource="gpu")
    co.drain("gpu")
    with pytest.raises(ResourceDraining):
        co.enqueue("t", resource="gpu")
    assert len(co.queue("gpu")) == 2
