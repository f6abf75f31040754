"""Cut connections, lost replies, silent peers, restarts and failovers."""

import time

import pytest

from coordinator import DatabaseUnavailable, LeaseLost, QueueTimeout
from tests.support import wait_until


@pytest.fixture
def co(client, proxy, other):
    return client(proxy.dsn)


def assert_settled(other, states):
    wait_until(lambda: not other.leases() and not other.queue())
    assert [row.state for row in other.history()] == states
    assert (other.resource("gpu").busy, other.recover().inconsistent) == (0, [])


@pytest.mark.parametrize("cut", ["drop_request", "drop_reply"])
def test_a_cut_at_each_step_of_acquire_and_release(co, other, proxy, cut):
    traps = [getattr(proxy, cut)(function) for function in ("acquire", "release")]
    with co.acquire("gpu") as lease:
        assert [entry.id for entry in other.leases()] == [lease.id]
        assert (other.resource("gpu").busy, other.queue()) == (1, [])
    assert all(trap.sprung.is_set() for trap in traps)
    assert_settled(other, ["completed"])


@pytest.mark.parametrize("cut", ["drop_request", "drop_reply"])
def test_a_cut_at_each_step_of_a_wait_that_times_out(co, other, proxy, cut):
    traps = [getattr(proxy, cut)(function) for function in ("acquire", "cancel")]
    with other.acquire("gpu"), pytest.raises(QueueTimeout):
        co.acquire("gpu", timeout=0)
    assert all(trap.sprung.is_set() for trap in traps)
    assert_settled(other, ["cancelled", "completed"])


def test_a_grant_that_beats_the_timeout_is_given_back(co, other, proxy, meanwhile):
    withdrawal = proxy.hold_request("cancel")
    with other.acquire("gpu"):
        waiting = meanwhile(co.acquire, "gpu", timeout=0)
        withdrawal.wait()
    assert other.resource("gpu").busy == 1
    withdrawal.release()
    assert isinstance(waiting.exception(30), QueueTimeout)
    assert_settled(other, ["completed", "cancelled"])


def test_a_grant_that_overtakes_the_reply_is_not_missed(
    co, other, proxy, meanwhile, no_safety_poll
):
    co.acquire("gpu").release()
    wait_until(lambda: co.health().listening)
    reply = proxy.hold_reply("acquire")
    with other.acquire("gpu"):
        waiting = meanwhile(co.acquire, "gpu", lease_ttl=600)
        reply.wait()
    time.sleep(0.1)  # lets the notification get ahead; the test holds either way
    reply.release()
    assert waiting.result(30).slot == 0


def test_a_lost_reply_does_nothing_twice_and_gives_the_same_answer(co, other, proxy):
    functions = ("enqueue", "enqueue_many", "cancel", "retry", "drop_resource")
    traps = [proxy.drop_reply(function) for function in functions]
    job = co.enqueue("t")
    many = co.enqueue_many("t", [{}, {}])
    assert [entry.id for entry in other.queue()] == [job.id, *many.ids]
    assert (job.cancel().status, job.retry().status) == ("cancelled", "queued")
    co.drop_resource("gpu")
    assert all(trap.sprung.is_set() for trap in traps)


def test_holders_and_waiters_ride_out_a_cut(client, other, proxy, meanwhile):
    co = client(proxy.dsn, lease_ttl=3)
    with co.acquire("gpu") as lease:
        waiting = meanwhile(co.acquire, "gpu")
        wait_until(lambda: co.health().listening and co.health().waiting_tickets)
        deadline = lease.deadline
        proxy.cut()
        wait_until(lambda: lease.deadline > deadline + 0.5)
    waiting.result(30).release()
    assert_settled(other, ["completed", "completed"])


def test_a_holder_that_is_cut_off_knows_before_its_slot_is_given_away(client, other, proxy):
    lease = client(proxy.dsn, lease_ttl=1).acquire("gpu")
    proxy.blackhole()
    with other.acquire("gpu", timeout=30):
        assert lease.lost
    assert lease.wait_lost(30)
    proxy.heal()
    proxy.cut()
    with pytest.raises(LeaseLost):
        lease.release()


def test_a_silent_connection_is_replaced(client, other, proxy):
    co = client(proxy.dsn, call_timeout=0.5)
    co.resources()
    proxy.links[0].blackhole()
    assert co.enqueue("t").id == other.queue()[0].id


def test_an_outage_that_lasts_is_an_error_and_the_client_recovers(client, other, proxy):
    co = client(proxy.dsn, reconnect_timeout=0.2)
    lease = co.acquire("gpu")
    proxy.refusing = True
    proxy.cut()
    with pytest.raises(DatabaseUnavailable):
        co.enqueue("t")
    assert not co.health().ok and "database" in co.health().problems[0]
    proxy.heal()
    lease.release()
    assert co.health().ok
    assert_settled(other, ["completed"])


def fail_unanswered(co, proxy, meanwhile, **options):
    """An `acquire` that is granted, and then loses the database before its reply."""
    co.resources()
    reply = proxy.hold_reply("acquire")
    waiting = meanwhile(co.acquire, "gpu", timeout=0, lease_ttl=600, **options)
    reply.wait()
    proxy.refusing = True
    proxy.cut()
    assert isinstance(waiting.exception(30), DatabaseUnavailable)


def sit_out_the_outage(proxy):
    """For longer than calls with a `reconnect_timeout` of 0 keep trying."""
    refused = proxy.refused
    wait_until(lambda: proxy.refused > refused + 4)
    proxy.heal()


def test_an_unanswered_grant_is_given_back_however_long_the_outage(client, other, proxy, meanwhile):
    fail_unanswered(client(proxy.dsn, reconnect_timeout=0), proxy, meanwhile)
    sit_out_the_outage(proxy)
    assert_settled(other, ["cancelled"])


def test_an_unanswered_grant_with_a_key_is_kept_for_the_next_try(client, other, proxy, meanwhile):
    co = client(proxy.dsn)
    fail_unanswered(co, proxy, meanwhile, idempotency_key="mine")
    proxy.heal()
    co.close()  # which waits for what is left to do
    with co.acquire("gpu", idempotency_key="mine", timeout=0):
        pass
    assert_settled(other, ["completed"])


def test_a_lost_lease_is_given_back_however_long_the_outage(client, other, proxy, clock):
    """The database's clock stands still, as a lease's does in the grace after a restart."""
    lease = client(proxy.dsn, reconnect_timeout=0, lease_ttl=0.5).acquire("gpu")
    proxy.refusing = True
    proxy.cut()
    assert lease.wait_lost(30)
    with pytest.raises(LeaseLost):
        lease.release()
    sit_out_the_outage(proxy)
    assert_settled(other, ["interrupted"])


@pytest.mark.parametrize("front", ["sync"])
def test_leases_and_places_survive_a_crash_of_the_server(client, own_server, meanwhile):
    co = client(own_server.dsn)
    co.register_resource("gpu", capacity=1)
    with co.acquire("gpu"):
        ticket = co.request("gpu")
        own_server.crash()
        job = meanwhile(co.enqueue, "t")
        own_server.start()
        assert job.result(60).status().status == "queued"
    ticket.wait(30).release()
    assert [row.state for row in co.history()] == ["completed", "completed"]


@pytest.mark.direct
def test_connections_that_turn_read_only_are_dropped(client, other, dsn, sql):
    """As after a failover: the connections that are open refuse writes, and new ones take them."""
    sql.execute("""
        create table demoted (pid int);
        create or replace function coordinator._now() returns timestamptz language sql as $$
            select set_config('transaction_read_only', 'on', true) from public.demoted
            where pid = pg_backend_pid();
            select clock_timestamp()
        $$
    """)
    co = client(dsn + "&application_name=old", lease_ttl=3)
    with co.acquire("gpu") as lease:
        wait_until(lambda: co.health().listening)
        old = """select pid from pg_stat_activity
            where application_name = 'old' and datname = current_database()"""
        wait_until(lambda: sql.execute(old).rowcount == 3)  # the one that renews opens last
        assert sql.execute(f"insert into demoted {old}").rowcount == 3
        deadline = lease.deadline
        co.enqueue("t").cancel()
        wait_until(lambda: lease.deadline > deadline + 0.5)
    assert_settled(other, ["cancelled", "completed"])
    left = "select count(*) from demoted join pg_stat_activity using (pid)"
    wait_until(lambda: sql.execute(left).fetchone()[0] == 1)  # the listener, which never writes


@pytest.mark.direct
def test_serialisation_failures_are_retried(client, other, dsn, meanwhile):
    strict = dsn + "&options=-c%20default_transaction_isolation%3Dserializable"

    def work(co):
        for _ in range(10):
            co.acquire("gpu").release()

    for future in [meanwhile(work, client(strict)) for _ in range(3)]:
        future.result(60)
    assert_settled(other, ["completed"] * 30)
