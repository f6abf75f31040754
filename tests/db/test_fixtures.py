"""The shared fixtures do what other tests take for granted."""

from datetime import timedelta

import psycopg
import pytest


def test_the_clock_is_frozen_for_every_session_until_advanced(clock, connect):
    other = connect()
    start = clock.now
    assert other.execute("select coordinator._now() as now").fetchone().now == start
    clock.advance(1.5)
    later = other.execute("select coordinator._now() as now").fetchone().now
    assert later - start == timedelta(seconds=1.5)


def test_a_crashed_server_comes_back_with_its_commits(own_server, connect):
    before = connect(own_server.dsn)
    before.execute("create table kept as select 7 as n")
    own_server.crash()
    with pytest.raises(psycopg.OperationalError):
        before.execute("select")
    own_server.start()
    assert connect(own_server.dsn).execute("table kept").fetchone().n == 7


def test_pgbouncer_shares_a_few_server_connections(pgbouncer, connect):
    clients = [connect(pgbouncer.dsn) for _ in range(10)]
    backends = {client.execute("select pg_backend_pid()").fetchone() for client in clients}
    assert len(backends) <= pgbouncer.pool_size
