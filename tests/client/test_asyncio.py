"""What only async callers can do: be cancelled at any await, block their loop, change loops."""

import asyncio
import itertools
import time

import pytest

from coordinator import AsyncCoordinator
from tests.support import wait_until


@pytest.fixture
async def co(proxy, other):
    async with AsyncCoordinator(proxy.dsn, lease_ttl=600) as co:
        yield co


async def cancelled_at(step, coroutine, again):
    """Run a coroutine, cancelling it at one of its awaits and, if `again`, at every later one."""

    class Stepping:
        def __await__(self):
            resume, error = coroutine.send, None
            for count in itertools.count():
                try:
                    awaited = resume(error)
                except StopIteration:
                    return count <= step
                if count == step or (again and count > step):
                    asyncio.current_task().cancel()
                try:
                    yield awaited
                    resume, error = coroutine.send, None
                except asyncio.CancelledError as cancellation:
                    resume, error = coroutine.throw, cancellation
            return None

    return await Stepping()


@pytest.mark.parametrize("again", [False, True], ids=["once", "repeatedly"])
@pytest.mark.parametrize("contended", [False, True], ids=["free", "contended"])
async def test_cancelling_the_caller_at_each_await_leaks_nothing(co, other, again, contended):
    async def use():
        async with co.acquire("gpu"):
            await asyncio.sleep(0)

    async def release_once_queued(holder):
        while not other.queue():
            await asyncio.sleep(0.005)
        holder.release()

    await use()
    for step in itertools.count():
        holder = other.acquire("gpu", timeout=30) if contended else None
        releasing = holder and asyncio.create_task(release_once_queued(holder))
        task = asyncio.create_task(cancelled_at(step, use(), again))
        await asyncio.wait([task])
        if holder:
            releasing.cancel()
            holder.release()
        await asyncio.to_thread(wait_until, lambda: not co._core.client_state.background._one_offs)
        await asyncio.to_thread(wait_until, lambda: not other.leases() and not other.queue())
        if not task.cancelled():
            break
    assert task.result() and step >= 3
    assert (other.resource("gpu").busy, other.recover().inconsistent) == (0, [])


async def test_a_caller_cancelled_before_the_reply_gives_the_slot_back(co, other, proxy):
    reply = proxy.hold_reply("acquire")
    task = asyncio.create_task(co.acquire("gpu"))
    await asyncio.to_thread(reply.wait)
    assert other.resource("gpu").busy == 1
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert [row.state for row in other.history()] == ["cancelled"]


@pytest.mark.slow
async def test_a_blocked_loop_keeps_its_lease(co, other):
    async with co.acquire("gpu", lease_ttl=3) as lease:
        time.sleep(3.1)
        assert other.recover().requests_reconciled == 0
        assert not lease.lost


async def test_a_callback_can_cancel_the_holders_task(co, other):
    async def work():
        async with co.acquire("gpu") as lease:
            lease.on_cancel(asyncio.current_task().cancel)
            other.cancel(lease.id)
            await asyncio.sleep(60)

    await asyncio.wait([asyncio.create_task(work())])
    assert [row.state for row in other.history()] == ["cancelled"]


def test_one_client_serves_one_loop_after_another(dsn, other):
    co = AsyncCoordinator(dsn)
    lease = asyncio.run(co.acquire("gpu"))
    asyncio.run(lease.release())
    asyncio.run(co.close())
    assert other.resource("gpu").completed == 1
