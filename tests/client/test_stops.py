"""Leases that are preempted, or reach their time limit."""

import time

import pytest

from coordinator import AsyncCoordinator, Coordinator, LeaseLost
from coordinator.client.renewal import HeldLease


def ending(co, lease):
    (attempt,) = co.history(id=lease.id)
    return lease.stop_reason, attempt.state, attempt.cause


def test_a_lease_learns_why_it_must_stop(dsn):
    with Coordinator(dsn) as co:
        co.register_resource("gpu", capacity=1)
        with co.acquire("gpu", preemptible=True) as victim:
            urgent = co.request("gpu", priority=1000, time_limit=0.05)
            assert victim.wait_cancel(30)
            assert urgent.poll() is None
        with urgent.wait(30) as limited:
            assert limited.time_limit == 0.05
            assert limited.wait_cancel(30)
        assert ending(co, victim) == ("preempted", "interrupted", "preempted")
        assert ending(co, limited) == ("timeout", "failed", "timeout")


@pytest.mark.slow
async def test_a_lease_outlasts_its_limit_by_its_grace_and_no_more(dsn):
    async with AsyncCoordinator(dsn) as co:
        await co.register_resource("gpu", capacity=1, default_time_limit=0.2)
        asked_at = time.monotonic()
        lease = await co.acquire("gpu", stop_grace=0.3)
        assert await lease.wait_lost(30)
        assert time.monotonic() - asked_at >= 0.5
        assert lease.stop_reason == "timeout"
        with pytest.raises(LeaseLost):
            await lease.release()


def test_a_shrinking_lease_time_neither_hastens_renewal_nor_the_end():
    held = HeldLease(1, 1, ttl=600, since=0)
    held.extend(200, {"details": {"lease_ttl": 450}})
    assert (held.renew_at, held.deadline) == (400, 649.5)
    held.extend(600, {"details": {"lease_ttl": 50}})
    assert (held.renew_at, held.deadline) == (800, 649.5)
