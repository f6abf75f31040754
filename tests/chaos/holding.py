"""What a ticket's owner or a job's handler does while it holds slots."""

import os
import queue
import time
from contextlib import contextmanager

import psycopg

from coordinator import LeaseLost
from tests.chaos import journal, limits

_idle_connections = queue.SimpleQueue()


@contextmanager
def own_connection():
    """The application's connection to the database. One that fails is not used again."""
    try:
        conn = _idle_connections.get_nowait()
    except queue.Empty:
        conn = psycopg.connect(
            os.environ["CHAOS_DSN"], autocommit=True, target_session_attrs="read-write"
        )
    try:
        yield conn
    except BaseException:
        conn.close()
        raise
    _idle_connections.put(conn)


def testify(lease, since, **facts):
    """Note that the holder has had these slots from `since` to now, if it still believes so."""
    until = time.monotonic()
    journal.note(
        "held",
        id=lease.id,
        token=lease.token,
        resource=lease.resource,
        slots=lease.slots,
        also=dict(lease.also or {}),
        since=since,
        until=None if lease.lost else until,
        **facts,
    )


def hold(lease, seconds, **facts):
    since = time.monotonic()
    while (left := since + seconds - time.monotonic()) > 0.2:
        time.sleep(0.2)
        testify(lease, since, **facts)
    time.sleep(max(left, 0))
    testify(lease, since, **facts)


def _fence(lease, conn):
    if os.environ["COORDINATOR_DSN"] == os.environ["CHAOS_DSN"]:
        lease.assert_fence(conn)
        return
    try:  # a lease that came over HTTP
        conn.execute("select coordinator.assert_fence(%s, %s)", [lease.id, lease.token])
    except psycopg.Error as error:
        if error.sqlstate == "CO002":
            raise LeaseLost(str(error)) from error
        raise


def count(lease, seconds, counter):
    """Read the counter, work, and write it back plus one.

    This holder is careless: it writes even if it knows that its lease is lost. Only the fence
    stands between it and a lost update.
    """
    with own_connection() as conn:
        [(value,)] = conn.execute("select value from counter where name = %s", [counter])
        hold(lease, seconds)
        since = time.monotonic()
        try:
            with conn.transaction():
                _fence(lease, conn)
                conn.execute(
                    "with noted as (insert into increment values (%s, %s, %s, %s))"
                    " update counter set value = %s where name = %s",
                    [counter, value + 1, lease.id, lease.token, value + 1, counter],
                )
        except LeaseLost:
            journal.note("fenced_out", id=lease.id, token=lease.token)
            raise
    facts = {"id": lease.id, "token": lease.token, "since": since}
    journal.note("counted", counter=counter, value=value + 1, **facts)


def use(lease, seconds, **facts):
    """Whatever suits the lease's resource."""
    if lease.resource in limits.COUNTED:
        return count(lease, seconds, f"{lease.resource}/{lease.slot}")
    if lease.resource in limits.RATES and lease.id % 3 == 0:
        since = time.monotonic()
        lease.take_permit(timeout=5)
        journal.note("permit", id=lease.id, token=lease.token, since=since)
    if lease.resource in ("paid", "mixed"):
        lease.record_usage(usd=lease.id % 3)  # never above a cost that was stated
    return hold(lease, seconds, **facts)
