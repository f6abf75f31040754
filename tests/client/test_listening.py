"""Notifications, what happens without them, and what a client costs the database."""

import asyncio
import time

import pytest

from coordinator import AsyncCoordinator, Coordinator
from tests.support import pooling, wait_until


def test_a_hand_off_takes_no_call_from_the_waiter(client, other, proxy, meanwhile, no_safety_poll):
    co = client(proxy.dsn, lease_ttl=600)
    with other.acquire("gpu"):
        waiting = meanwhile(co.acquire, "gpu")
        wait_until(lambda: co.health().listening and co.why(other.queue()[0].id))
        wait_until(lambda: proxy.calls("poll_tickets"))
    assert waiting.result(30).slot == 0
    assert (proxy.calls("acquire"), proxy.calls("admission_status"), proxy.calls("renew")) == (
        1,
        0,
        0,
    )


@pytest.mark.parametrize("fault", ["silent", "terminated"])
@pytest.mark.direct
def test_a_broken_listener_is_noticed_and_replaced(
    client, other, proxy, sql, meanwhile, no_safety_poll, fault
):
    co = client(proxy.dsn + "&application_name=victim", lease_ttl=600, call_timeout=0.5)
    with other.acquire("gpu"):
        waiting = meanwhile(co.acquire, "gpu")
        wait_until(lambda: co.health().listening and proxy.calls("poll_tickets"))
        if fault == "silent":
            next(link for link in reversed(proxy.links) if link.listens).blackhole()
        else:
            sql.execute("""
                select pg_terminate_backend(pid) from pg_stat_activity
                where datname = current_database() and application_name = 'victim'
                    and query like '%"attach"%'
            """)
    assert waiting.result(30).slot == 0
    wait_until(lambda: co.health().listener_gaps and co.health().listening)
    assert co.health().listener_gap_seconds > 0


def test_payloads_that_make_no_sense_are_ignored(other, sql, no_safety_poll):
    holder, ticket = other.acquire("gpu"), other.request("gpu", lease_ttl=600)
    wait_until(lambda: other.health().listening)
    for payload in ["", "[]", '{"granted": 1}', '{"ended": 5}', '{"from": "the future"}']:
        sql.execute(
            "select pg_notify(coordinator.channel(%s), %s)", [ticket.status().owner, payload]
        )
    holder.release()
    assert ticket.wait(30)
    assert other.health().listener_gaps == 0


def test_through_pgbouncer_with_fewer_server_connections_than_clients(client, pgbouncer, meanwhile):
    clients = [client(pgbouncer.dsn, call_timeout=1) for _ in range(pgbouncer.pool_size + 2)]
    clients[0].register_resource("gpu", capacity=2)

    def work(co):
        for _ in range(3):
            with co.acquire("gpu", timeout=60):
                job = co.enqueue("t")
            job.cancel()
            assert job.wait(60).state == "cancelled"

    for future in [meanwhile(work, co) for co in clients]:
        future.result(90)
    assert clients[0].resource("gpu").completed == 3 * len(clients)
    wait_until(lambda: "COORDINATOR_LISTEN_DSN" in str(clients[0].health().problems))
    assert clients[0].health().ok and not clients[0].health().listening


def test_a_direct_dsn_for_listening_beside_pgbouncer(
    client, other, pgbouncer, monkeypatch, no_safety_poll
):
    monkeypatch.setenv("COORDINATOR_LISTEN_DSN", pgbouncer.direct_dsn)
    co = client(pgbouncer.dsn, lease_ttl=600)
    with other.acquire("gpu"):
        ticket = co.request("gpu")
        wait_until(lambda: co.health().listening)
    assert ticket.wait(30)


@pytest.mark.slow
async def test_many_tickets_share_three_connections_and_one_poll(other, proxy):
    async with AsyncCoordinator(proxy.dsn, lease_ttl=600) as co:

        async def work():
            async with co.acquire("gpu") as lease:
                return lease.token

        with other.acquire("gpu"):
            tasks = [asyncio.create_task(work()) for _ in range(300)]
            while (await co.health()).waiting_tickets < 300:
                await asyncio.sleep(0.05)
        tokens = await asyncio.gather(*tasks)
    assert tokens == sorted(set(tokens))
    assert len(proxy._links) == 3
    assert len(proxy.statements) < 2 * 300 + 150


@pytest.mark.slow
def test_an_idle_holder_and_waiter_ask_less_than_once_a_second(other, proxy, sql):
    with Coordinator(proxy.dsn) as co, co.acquire("gpu"), co.request("gpu"):
        # Once it listens, it polls and renews one time, in no set order.
        attached = "select from coordinator._waiting where options ? 'attached'"
        wait_until(lambda: sql.execute(attached).rowcount)
        wait_until(lambda: all(map(proxy.calls, ["maintain", "poll_tickets", "renew_many"])))
        before = len(proxy.statements)
        time.sleep(3)
        assert len(proxy.statements) - before <= 3
    wait_until(lambda: not proxy.links)


def test_any_live_client_does_the_maintenance(other, dsn, sql, clock):
    sql.execute("select coordinator.acquire('gpu', lease_ttl => '1 s')")
    clock.advance(2)
    with Coordinator(dsn) as co, co.acquire("default"):
        assert wait_until(lambda: list(other.history(resource="gpu")))[0].cause == "lease_expired"


def test_a_forgotten_client_closes_its_connections(other, proxy):
    Coordinator(proxy.dsn).acquire("gpu").release()
    wait_until(lambda: not proxy.links)


@pytest.mark.direct
def test_the_servers_idle_session_timeout_spares_the_listener(dsn, sql):
    impatient = pooling.with_setting(dsn, "idle_session_timeout", "1s")
    backends = "select pid from pg_stat_activity where application_name = 'idler'"
    attached = "select pid from pg_locks where locktype = 'advisory' and mode = 'ShareLock'"
    with Coordinator(f"{impatient}&application_name=idler") as co:
        co.register_resource("gpu", capacity=1)
        with co.acquire("gpu"), co.request("gpu"):
            wait_until(lambda: co.health().listening)
            listener = sql.execute(f"{backends} and pid in ({attached})").fetchone()
            idle = f"{backends} and pid = %s and state_change > now() - interval '2 seconds'"
            wait_until(lambda: not sql.execute(idle, listener).rowcount)
            assert listener in sql.execute(backends).fetchall()
