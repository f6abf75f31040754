"""Callers of one client share calls, and none of them suffers for what another does."""

import asyncio

import psycopg
import pytest
from psycopg.types.json import Jsonb

from coordinator import (
    AsyncCoordinator,
    InvalidArgument,
    KeyConflict,
    QueueFull,
    RequestEnded,
    ResourceLocked,
)
from tests.support import wait_until

SHARED = "exchange_tickets"


@pytest.fixture(autouse=True)
def never_overdue(monkeypatch):
    monkeypatch.setattr("coordinator.db.coalescing._MAX_WAIT_FOR_PREVIOUS", 60)


@pytest.fixture
def co(client, proxy, other):
    other.register_resource("gpu", capacity=8)
    return client(proxy.dsn, lease_ttl=600)


@pytest.fixture
def together(co, proxy, meanwhile, front):
    """Makes calls one after another while an earlier one is out, and gives their futures."""
    opened = (co._target if front == "async" else co)._core.client_state
    sharing = opened.coalesced_async_calls if front == "async" else opened.coalesced_calls

    def together(*calls):
        reply = proxy.hold_reply("release")
        lease = co.acquire("gpu")
        first = meanwhile(lease.release)
        reply.wait()
        futures = []
        for call in calls:
            futures.append(meanwhile(call))
            wait_until(
                lambda: (batch := sharing._latest["gpu"]).open and len(batch.calls) == len(futures)
            )
        reply.release()
        first.result(30)
        return futures

    return together


def states(other):
    assert other.recover().inconsistent == []
    return sorted(row.state for row in other.history())


def test_acquires_and_releases_share_one_call(co, other, proxy, together):
    held = [co.acquire("gpu") for _ in range(8)][1:]
    other.register_resource("gpu", capacity=9)
    held[0].record_usage(input_tokens=7)
    before = proxy.calls("acquire")
    futures = together(
        *[lambda: co.acquire("gpu")] * 7,
        lambda: held[0].release("failed", error='it\'s "bad"', result={"b": 1, "a": None}),
        *(lease.release for lease in held[1:]),
    )
    leases = [future.result(30) for future in futures][:7]
    assert [lease.token for lease in leases] == sorted({lease.token for lease in leases})
    assert len({lease.slot for lease in leases}) == 7
    calls = proxy.calls("acquire") - before, proxy.calls("release"), proxy.calls(SHARED)
    assert calls == (1, 1, 1)
    ended = other.inspect(held[0].id).details
    assert (ended["state"], ended["error"], ended["usage"], ended["result"]) == (
        "failed", "it's \"bad\"", {"input_tokens": 7}, {"b": 1, "a": None},
    )  # fmt: skip


def test_tickets_that_share_a_call_have_positions_and_keys(co, other, proxy, together):
    holder = other.acquire("gpu", weight=7)
    options = [{}, {"idempotency_key": "b"}, {"idempotency_key": "a"}, {"idempotency_key": "b"}]
    options += [{"priority": 5}]
    futures = together(*(lambda o=o: co.request("gpu", weight=2, **o) for o in options))
    tickets = [future.result(30) for future in futures]
    assert [ticket.position for ticket in tickets] == [2, 3, 4, 3, 1]
    assert (tickets[1].id, proxy.calls(SHARED)) == (tickets[3].id, 1)
    holder.release()
    assert all(ticket.wait(30) for ticket in tickets)


def test_a_bad_request_or_a_busy_lease_is_made_alone(co, other, proxy, together, dsn):
    fenced, free = co.acquire("gpu"), co.acquire("gpu")
    with psycopg.connect(dsn) as conn:
        conn.execute("select coordinator.assert_fence(%s, %s)", [fenced.id, fenced.token])
        bad_option, bad_state, *good = together(
            lambda: co.acquire("gpu", weight=0),
            lambda: free.release("nonsense"),
            fenced.release,
            lambda: co.acquire("gpu"),
            lambda: co.acquire("gpu"),
        )
        assert "weight" in str(bad_option.exception(30))
        assert isinstance(bad_state.exception(30), InvalidArgument)
        assert [future.exception(30) for future in good] == [None] * 3
        assert (proxy.calls("acquire"), len(other.leases())) == (4, 4)
    wait_until(lambda: len(other.leases()) == 3)


def test_a_key_that_conflicts_fails_only_its_caller(co, other, together):
    other.enqueue("t", resource="gpu", idempotency_key="job")
    co.acquire("gpu", idempotency_key="ended").release()
    good, conflict, ended = together(
        *(lambda k=k: co.acquire("gpu", idempotency_key=k) for k in (None, "job", "ended"))
    )
    assert isinstance(conflict.exception(30), KeyConflict)
    assert isinstance(ended.exception(30), RequestEnded)
    assert [good.result(30).id] == [lease.id for lease in other.leases()]


def test_only_what_does_not_fit_the_queue_is_refused(co, other, together):
    other.register_resource("gpu", capacity=1, max_depth=2)
    futures = together(*[lambda: co.request("gpu")] * 5)
    assert sum(isinstance(future.exception(30), QueueFull) for future in futures) == 2
    assert (len(other.leases()), len(other.queue()), states(other)) == (1, 2, ["completed"])


@pytest.mark.parametrize("cut", ["drop_request", "drop_reply"])
def test_a_shared_call_is_safe_to_repeat(co, other, proxy, together, cut):
    held, trap = co.acquire("gpu"), getattr(proxy, cut)(SHARED)
    futures = together(held.release, *[lambda: co.acquire("gpu")] * 3)
    leases = [future.result(30) for future in futures][1:]
    assert trap.sprung.is_set()
    assert {lease.id for lease in leases} == {lease.id for lease in other.leases()}
    assert states(other) == ["completed"] * 2


@pytest.mark.parametrize("cancelled", [0, 1], ids=["sender", "passenger"])
@pytest.mark.parametrize("moment", ["gathering", "hold_request", "hold_reply"])
async def test_a_cancelled_caller_leaves_nothing_and_hurts_nobody(other, proxy, cancelled, moment):
    other.register_resource("gpu", capacity=8)
    trap = proxy.hold_reply("acquire") if moment == "gathering" else getattr(proxy, moment)(SHARED)
    async with AsyncCoordinator(proxy.dsn, lease_ttl=600) as co:
        first, *tasks = [asyncio.create_task(co.acquire("gpu")) for _ in range(5)]
        await asyncio.to_thread(trap.wait)
        (gone := tasks.pop(cancelled)).cancel()
        await asyncio.sleep(0)
        trap.release()
        leases = await asyncio.gather(first, *tasks)
        await asyncio.wait([gone])
        assert gone.cancelled()
        assert {lease.id for lease in leases} == {lease.id for lease in other.leases()}
        assert states(other) == ([] if moment == "gathering" else ["cancelled"])


async def test_a_locked_resource_holds_up_no_other(other, dsn):
    other.register_resource("free", capacity=8)
    async with AsyncCoordinator(dsn, max_connections=4) as co:
        with psycopg.connect(dsn) as conn:
            conn.execute("select coordinator.pause('gpu')")
            stuck = [asyncio.create_task(co.request("gpu")) for _ in range(8)]
            leases = await asyncio.gather(*(co.acquire("free") for _ in range(8)))
            await asyncio.gather(*(lease.release() for lease in leases))
            assert not any(task.done() for task in stuck)
        assert sorted(t.position for t in await asyncio.gather(*stuck)) == [*range(1, 9)]


@pytest.mark.slow
async def test_a_locked_resource_is_reported_to_all_who_share_the_wait(other, dsn):
    async with AsyncCoordinator(dsn) as co:
        with psycopg.connect(dsn) as conn:
            conn.execute("select coordinator.pause('gpu')")
            asking = (co.request("gpu") for _ in range(20))
            errors = await asyncio.wait_for(asyncio.gather(*asking, return_exceptions=True), 40)
        assert {type(error) for error in errors} == {ResourceLocked}
        assert other.queue() == []


def test_a_call_for_several_resources_does_not_wait_for_a_locked_one(other, sql, dsn):
    other.register_resource("free", capacity=1)
    leases = [other.acquire("gpu"), other.acquire("free")]
    calls = [{"function": "release", "arguments": {"id": s.id, "token": s.token}} for s in leases]
    ask = f"select n, status from coordinator.{SHARED}(%s) order by n", [Jsonb(calls)]
    with psycopg.connect(dsn) as conn:
        conn.execute("select coordinator.pause('gpu')")
        assert sql.execute(*ask).fetchall() == []
    assert len(other.leases()) == 2
    assert sql.execute(*ask).fetchall() == [(1, "released"), (2, "released")]


def test_acquire_does_not_ask_for_its_position(co, other, sql, meanwhile):
    sql.execute("alter function coordinator._position rename to _never_called")
    with other.acquire("gpu", weight=8):
        waiting = [meanwhile(co.acquire, "gpu") for _ in range(4)]
        wait_until(lambda: other.resource("gpu").queued == 4)
    assert len({future.result(30).slot for future in waiting}) == 4
