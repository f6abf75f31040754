"""Enqueueing and fencing inside the caller's transaction. Django is in tests/django."""

import psycopg
import pytest
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from coordinator import (
    AsyncCoordinator,
    Coordinator,
    InvalidArgument,
    LeaseLost,
    SchemaError,
    UnknownResource,
)
from coordinator.db.schema import migration
from tests.support import wait_until

URL = "postgresql+psycopg://"
ARGS = {"text": "100% :bound $1"}


@pytest.fixture
def engine(dsn):
    return sqlalchemy.create_engine(
        URL, creator=lambda: psycopg.connect(dsn), poolclass=sqlalchemy.NullPool
    )


@pytest.fixture(params=["psycopg", "connection", "session", "scoped_session"])
def own(request, dsn, engine):
    conn = {
        "psycopg": lambda: psycopg.connect(
            dsn, row_factory=dict_row, cursor_factory=psycopg.RawCursor
        ),
        "connection": engine.connect,
        "session": lambda: Session(engine),
        "scoped_session": lambda: scoped_session(sessionmaker(engine)),
    }[request.param]()
    yield conn
    conn.close()


@pytest.fixture(params=["psycopg", "connection", "session"])
async def async_own(request, dsn):
    engine = create_async_engine(
        URL,
        connect_args=psycopg.conninfo.conninfo_to_dict(dsn),
        poolclass=sqlalchemy.NullPool,
    )
    if request.param == "session":
        conn = AsyncSession(engine)
    else:
        conn = await (
            engine.connect()
            if request.param == "connection"
            else psycopg.AsyncConnection.connect(dsn)
        )
    yield conn
    await conn.close()


def test_jobs_share_the_fate_of_the_transaction(other, own):
    co = Coordinator("postgresql:///never-reached?host=/nonexistent")
    co.enqueue("lost", conn=own)
    own.rollback()
    one = co.enqueue("t", ARGS, conn=own, resource="gpu", priority=1, idempotency_key="k")
    many = co.enqueue_many("t", [ARGS], conn=own, resource="gpu", idempotency_keys=[None])
    assert other.queue() == []
    own.commit()
    assert [(e.id, e.args) for e in other.queue()] == [(one.id, ARGS), (many[0].id, ARGS)]
    with pytest.raises(UnknownResource, match="nope"):
        co.enqueue("t", resource="nope", conn=own)


async def test_jobs_share_the_fate_of_an_async_transaction(dsn, other, async_own):
    co = AsyncCoordinator(dsn)
    await co.enqueue("lost", conn=async_own)
    await async_own.rollback()
    jobs = await co.enqueue_many("t", [ARGS], conn=async_own)
    assert other.queue() == []
    await async_own.commit()
    assert [(entry.id, entry.args) for entry in other.queue()] == [(jobs[0].id, ARGS)]
    with pytest.raises(UnknownResource, match="nope"):
        await co.enqueue("t", resource="nope", conn=async_own)
    with pytest.raises(InvalidArgument, match="asynchronous"):
        other.enqueue("t", conn=async_own)


def test_a_fence_keeps_an_expired_lease_until_commit(other, own, clock):
    lease = other.acquire("gpu", lease_ttl=600)
    lease.assert_fence(own)
    clock.advance(601)
    assert other.recover().requests_reconciled == 0
    own.commit()
    # The client renews once when it starts to listen, which saves a lease not yet recovered.
    wait_until(lambda: clock.advance(601) and other.recover() and list(other.history()))
    with pytest.raises(LeaseLost):
        lease.assert_fence(own)


def test_a_failure_of_the_transaction_stays_the_drivers_error(other, connect):
    conn = connect(autocommit=False)
    with pytest.raises(psycopg.errors.DivisionByZero):
        conn.execute("select 1 / 0")
    with pytest.raises(psycopg.errors.InFailedSqlTransaction):
        other.enqueue("t", conn=conn)


async def test_what_is_not_a_fitting_connection_is_named(dsn, other, engine, sql):
    for wrong in (engine, dsn):
        with pytest.raises(InvalidArgument, match=f"not {type(wrong).__name__}"):
            other.enqueue("t", conn=wrong)
    with pytest.raises(InvalidArgument, match="not asynchronous"):
        await AsyncCoordinator(dsn).enqueue("t", conn=sql)


def test_another_schema(dsn, engine, sql):
    schema = "My :jobs 100%"
    with Coordinator(dsn, schema=schema) as co, engine.connect() as alchemy:
        with pytest.raises(SchemaError, match="coordinator db upgrade"):
            co.enqueue("t", conn=sql)
        migration.upgrade(dsn, schema)
        for conn in (None, sql, sql.cursor(), alchemy):
            co.enqueue("t", conn=conn)
        alchemy.commit()
        assert len(co.queue()) == 4
