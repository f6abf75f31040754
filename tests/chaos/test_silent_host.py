"""A primary that stops answering, and closes nothing. No time limit here is ever reached."""

import asyncio
import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from coordinator import AsyncCoordinator, Coordinator, DatabaseUnavailable
from coordinator.client.background import Background
from coordinator.db.operations import Call
from coordinator.db.postgres.database import Database
from coordinator.db.schema import migration
from tests.support.proxy import Proxy
from tests.support.replication import ask, multi_host
from tests.support.server import with_options
from tests.support.service import run_service
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

NEVER = 3600
QUEUED = "select count(*) from coordinator.queue"


@pytest.fixture
def route():
    """Puts a proxy before each server. Gives one DSN for all, and then the proxies."""
    with contextlib.ExitStack() as stack:

        def route(*dsns):
            proxies = [stack.enter_context(Proxy(dsn)) for dsn in dsns]
            return multi_host(*(each.dsn for each in proxies), connect_timeout=NEVER), *proxies

        yield route


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


def enqueue(dsn):
    with Coordinator(dsn, call_timeout=NEVER) as co:
        return co.enqueue("echo").id


def enqueue_async(dsn):
    async def main():
        async with AsyncCoordinator(dsn, call_timeout=NEVER) as co:
            return (await co.enqueue("echo")).id

    return asyncio.run(main())


def as_worker(pair):
    """Both servers' DSNs, for a role without special rights."""
    ask(pair.primary.dsn, "create role app login in role coordinator_worker")
    return [with_options(server.dsn, user="app") for server in pair.servers]


def await_looks(proxy, count=3):
    """Until the server behind it has been asked, so many more times, whether it has taken over."""
    before = proxy.calls("pg_walfile_name")
    wait_until(lambda: proxy.calls("pg_walfile_name") >= before + count)


def test_calls_in_flight_move_to_the_promoted_standby_and_happen_once(synchronous, route, pool):
    dsn, old, _ = route(*as_worker(synchronous))
    calls = []
    for trap_for, function in [
        (old.hold_reply, "enqueue"),
        (old.hold_request, "enqueue"),
        (old.hold_reply, "schema_version"),
    ]:
        for call in (enqueue, enqueue_async):
            trap = trap_for(function)
            calls.append(pool.submit(call, dsn))
            trap.wait()
    old.blackhole()
    synchronous.fail_over()

    assert len({call.result(30) for call in calls}) == 6
    assert ask(synchronous.primary.dsn, QUEUED) == 6


def test_one_overdue_answer_moves_the_idle_connections_too(synchronous, route):
    dsn, old, new = route(synchronous.primary.dsn, synchronous.standby.dsn)
    database = Database(dsn, None, None, retry_for=30, timeout=NEVER)
    stalled, idle = database.pool(), database.pool()
    for pool in (stalled, idle):
        pool.run(Call("schema_version"))
    old.blackhole()
    synchronous.fail_over()
    stalled.run(Call("schema_version"))

    # Had it gone out on the old connection first, it would now be in doubt, and fail.
    idle.run(Call("enqueue", {"task": "echo"}, repeatable=False))
    assert new.calls("enqueue") == 1
    for pool in (stalled, idle):
        pool.close()


def test_a_servers_report_moves_to_the_promoted_standby(synchronous, route, pool):
    dsn, old, new = route(synchronous.primary.dsn, synchronous.standby.dsn)
    with run_service(dsn) as service:
        operator = service.client(service.token("operator"))
        trap = old.hold_reply("vitals")
        scrape = pool.submit(operator.get, "/metrics")
        trap.wait()
        old.blackhole()
        synchronous.fail_over()
        assert scrape.result(30).is_success
        assert new.calls("vitals") == 1


def test_an_idle_listener_follows_the_failover_without_a_query(synchronous, route):
    dsn, old, new = route(synchronous.primary.dsn, synchronous.standby.dsn)
    database = Database(dsn, None, None, retry_for=30, timeout=NEVER)
    background, pool, heard = Background(), database.pool(), []
    listener = database.listener("idler", heard.append, pool)
    listener.ping_interval = NEVER
    background.keep_running(listener.run)
    try:
        wait_until(lambda: listener.listening)
        statements = len(old.statements)
        answered_at = "select state_change from pg_stat_activity where query like '%\"attach\"%'"
        answered_at += " and pid <> pg_backend_pid()"
        beats = set()
        wait_until(lambda: beats.add(ask(synchronous.primary.dsn, answered_at)) or len(beats) > 2)
        assert len(old.statements) == statements
        assert not new.links

        old.blackhole()
        await_looks(new)
        assert listener.listening
        synchronous.fail_over()
        wait_until(lambda: listener.gaps and listener.listening)
        notify = "select pg_notify(coordinator.channel('idler'), '{\"cancel\": 7}')"
        ask(synchronous.primary.dsn, notify)
        wait_until(lambda: {"cancel": 7} in heard)
    finally:
        background.stop(0)
        pool.close()


def test_an_old_primary_that_waits_for_its_promoted_standby_is_left(synchronous, route, pool):
    """It still takes connections and comes first in the DSN, but can commit nothing."""
    dsn, old, _ = route(synchronous.primary.dsn, synchronous.standby.dsn)
    with Coordinator(dsn, call_timeout=NEVER) as co:
        co.enqueue("echo")
        synchronous.promote()
        for _ in range(2):
            pool.submit(co.enqueue, "echo").result(30)
            co.close()
    assert ask(synchronous.primary.dsn, QUEUED) == 3
    assert old.calls("enqueue") == 2


def test_a_slow_call_is_left_alone_unless_its_server_has_a_successor(
    asynchronous, empty_dsn, route, pool
):
    asynchronous.fail_over()
    asynchronous.add_standby()
    migration.upgrade(empty_dsn)
    dbname = psycopg.conninfo.conninfo_to_dict(empty_dsn)["dbname"]
    ask(asynchronous.primary.dsn, f"create database {dbname}")
    asynchronous.catch_up()
    # Another way to the same server; a standby; a writable stranger on a later timeline.
    dsn, first, *others = route(
        empty_dsn, empty_dsn, asynchronous.standby.dsn, asynchronous.primary.dsn
    )
    trap = first.hold_request("enqueue")
    call = pool.submit(enqueue, dsn)
    trap.wait()
    for other in others:
        await_looks(other)
        assert len(other.links) == 1
    trap.release()

    assert call.result(30)
    assert [proxy.calls("enqueue") for proxy in (first, *others)] == [1, 0, 0, 0]
    wait_until(lambda: not any(other.links for other in others))


def test_a_role_that_may_not_read_the_timeline_still_works(synchronous, route):
    dsn, *_ = route(*as_worker(synchronous))
    ask(synchronous.primary.dsn, "revoke execute on function pg_control_system from public")
    assert enqueue(dsn)
    assert "permission denied for function" in synchronous.primary.cluster.log.read_text()


def test_a_silent_host_does_not_hold_up_the_others(dsn):
    with Proxy(dsn) as proxy, socket.create_server(("127.0.0.1", 0)) as mute:
        silent = with_options(proxy.dsn, port=str(mute.getsockname()[1]))
        with Coordinator(multi_host(silent, proxy.dsn, connect_timeout="3600")) as co:
            assert co.enqueue("echo").id
        proxy.refusing = True
        with (
            Coordinator(multi_host(proxy.dsn, proxy.dsn)) as co,
            pytest.raises(DatabaseUnavailable, match=r"connection to server.*; connection to"),
        ):
            co.enqueue("echo")
