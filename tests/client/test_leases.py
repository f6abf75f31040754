import gc
import threading
import time

import pytest

from coordinator import (
    ClientClosed,
    InvalidArgument,
    LeaseLost,
    QueueDeadlinePassed,
    QueueTimeout,
    RequestCancelled,
)
from tests.support import wait_until


def states(co):
    return [row.state for row in co.history()]


def test_leaving_the_block_records_how_it_ended(co):
    with co.acquire("gpu") as lease:
        lease.record_usage(input_tokens=1, images=0.5)
        lease.record_usage(input_tokens=2, output_tokens=7)
    with pytest.raises(ZeroDivisionError), co.acquire("gpu"):
        raise ZeroDivisionError("nul \0 and \udc80")
    with pytest.raises(KeyboardInterrupt), co.acquire("gpu"):
        raise KeyboardInterrupt

    done, failed, interrupted = co.history()
    assert not lease.lost
    assert done.state == "completed"
    assert done.usage == {"input_tokens": 3, "output_tokens": 7, "images": 0.5}
    assert (failed.state, failed.error) == ("failed", r"ZeroDivisionError: nul \x00 and \udc80")
    assert interrupted.state == "cancelled"


def test_bad_usage_or_state_is_refused_and_the_lease_stays(co):
    with co.acquire("gpu") as lease:
        for usage in [{"input_tokens": 1.5}, {"cost": float("nan")}, {"output_tokens": -1}]:
            with pytest.raises(InvalidArgument, match=next(iter(usage))):
                lease.record_usage(**usage)
        with pytest.raises(InvalidArgument, match="state"):
            lease.release("done")
    assert states(co) == ["completed"]


def test_a_timeout_withdraws_the_request(co):
    with co.acquire("gpu"), pytest.raises(QueueTimeout, match="gpu") as caught:
        co.acquire("gpu", timeout=0.1)
    assert caught.value.waited >= 0.1
    assert states(co) == ["cancelled", "completed"]
    assert co.acquire("gpu", timeout=0).slot == 0


def test_a_waiter_hears_of_its_queue_deadline(co):
    with co.acquire("gpu"), pytest.raises(QueueDeadlinePassed):
        co.acquire("gpu", queue_timeout=0.1)


def test_a_waiter_hears_that_it_was_cancelled(co, other, meanwhile):
    with other.acquire("gpu"):
        waiting = meanwhile(co.acquire, "gpu")
        [entry] = wait_until(other.queue)
        other.cancel(entry.id)
        assert isinstance(waiting.exception(30), RequestCancelled)


@pytest.mark.slow
def test_holders_and_waiters_outlive_their_lease_time(client, other):
    co = client(lease_ttl=3)
    with co.acquire("gpu") as lease:
        ticket = co.request("gpu")
        first_deadline = lease.deadline
        while lease.deadline < first_deadline + 3:
            other.recover()
            assert not lease.wait_lost(0.1)
    assert ticket.wait(30).token > lease.token


def test_cancellation_reaches_the_holder(co, other):
    called, called_late = threading.Event(), threading.Event()
    with co.acquire("gpu") as lease:
        lease.on_cancel(called.set)
        assert not lease.wait_cancel(0)
        other.cancel(lease.id)
        assert lease.wait_cancel(30) and called.wait(30) and not lease.lost
        lease.on_cancel(called_late.set)
        assert called_late.wait(30)
    assert states(co) == ["cancelled"]


def test_loss_reaches_the_holder(client, other, sql):
    called = threading.Event()
    lease = client(lease_ttl=3).acquire("gpu")
    lease.on_lost(called.set)
    lease.check()
    sql.execute("select coordinator.release(%s, %s, 'failed')", [lease.id, lease.token])

    assert lease.wait_lost(30) and called.wait(30) and lease.lost
    with pytest.raises(LeaseLost):
        lease.check()
    with pytest.raises(LeaseLost, match="gpu"), lease:
        pass


def test_loss_does_not_hide_the_blocks_own_error(co, clock):
    with pytest.raises(KeyError) as caught, co.acquire("gpu"):  # noqa: PT012
        # The client renews once when it starts to listen, which saves a lease not yet recovered.
        wait_until(lambda: clock.advance(60) and co.recover() and not co.leases("gpu"))
        raise KeyError
    assert "was lost" in caught.value.__notes__[0]


def test_release_inside_its_own_fenced_transaction_takes_effect_at_commit(co, conn):
    lease = co.acquire("gpu")
    lease.assert_fence(conn)
    lease.release()
    assert co.resource("gpu").busy == 1
    conn.commit()
    assert wait_until(lambda: states(co)) == ["completed"]


def test_a_ticket_keeps_its_place_through_a_wait_that_times_out(co):
    holder = co.acquire("gpu")
    with co.request("gpu") as ticket:
        assert (ticket.wait(0.01), ticket.poll(), ticket.position) == (None, None, 1)
        holder.release()
        assert ticket.wait(30).id == ticket.poll().id == ticket.id
    assert states(co) == ["completed", "completed"]


def test_cancelling_a_ticket_gives_back_a_grant_that_was_not_taken_up(co):
    holder, ticket = co.acquire("gpu"), co.request("gpu")
    holder.release()
    ticket.cancel()
    assert co.resource("gpu").busy == 0
    with pytest.raises(RequestCancelled):
        ticket.poll()


def test_a_forgotten_ticket_is_withdrawn_and_a_forgotten_lease_lapses(client, other):
    co = client(lease_ttl=0.5)
    with other.acquire("gpu"):
        co.request("gpu", lease_ttl=600)
        gc.collect()
        wait_until(lambda: states(co) == ["cancelled"])
    co.acquire("gpu")
    gc.collect()
    assert other.acquire("gpu", timeout=30)
    assert states(co)[-1] == "interrupted"


def test_closing_wakes_waiters_withdraws_them_and_tells_holders(co, other, meanwhile):
    lease = co.acquire("gpu")
    waiting = meanwhile(co.acquire, "gpu")
    wait_until(lambda: co.health().waiting_tickets)
    co.close()
    assert isinstance(waiting.exception(30), ClientClosed)
    assert lease.lost and other.queue() == []
    assert co.health().ok  # it connects again


def test_threads_never_exceed_capacity(co, meanwhile):
    co.register_resource("gpu", capacity=3)
    devices = [threading.Lock() for _ in range(3)]

    def work():
        for _ in range(5):
            with co.acquire("gpu", timeout=60) as lease:
                assert devices[lease.slot].acquire(blocking=False)
                time.sleep(0.001)
                devices[lease.slot].release()

    for future in [meanwhile(work) for _ in range(20)]:
        future.result(60)
    assert states(co) == ["completed"] * 100


def test_tickets_that_share_a_key_do_not_withdraw_each_others_request(co):
    def ask():
        return co.request("gpu", idempotency_key="k")

    co.pause("gpu")
    first = ask()
    ask().cancel()
    assert first.status().status == "queued"
    co.resume("gpu")
    granted = ask()
    first.cancel()
    with granted.poll() as lease:
        ask().cancel()
        assert [entry.id for entry in co.leases("gpu")] == [lease.id]
    assert [row.state for row in co.history()] == ["completed"]
