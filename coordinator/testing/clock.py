"""The settable clock of a sandbox."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta
from typing import Any

import psycopg

from coordinator.client.options import Duration, seconds
from coordinator.errors import InvalidArgument


class Clock:
    """The database's time, for one installation. It runs on from wherever it is put.

    A clock that stood still would hang a handler that waits for a permit or a lease.
    """

    def __init__(
        self, transaction: Callable[[], AbstractContextManager[psycopg.Connection[Any]]]
    ) -> None:
        self._transaction = transaction
        with transaction() as conn:
            conn.execute("""
                create table _test_clock (ahead double precision primary key);
                insert into _test_clock values (0);
                create or replace function _now() returns timestamptz language sql volatile
                return clock_timestamp() + (select ahead from _test_clock) * interval '1 second'
            """)

    @property
    def now(self) -> datetime:
        with self._transaction() as conn:
            now: datetime = conn.execute("select _now()", binary=True).fetchall()[0][0]
        return now.astimezone(UTC)

    def advance(self, duration: Duration) -> None:
        """Move the clock forward by seconds or a timedelta."""
        self._move(checked_span(duration))

    def set(self, time: datetime) -> None:
        """Move the clock to `time`, which may be in the past."""
        if not isinstance(time, datetime) or time.utcoffset() is None:
            raise InvalidArgument(f"the clock is set to a datetime with a time zone, not {time!r}")
        self._move(time - self.now)

    def _move(self, span: timedelta) -> None:
        with self._transaction() as conn:
            conn.execute("update _test_clock set ahead = ahead + %s", [span.total_seconds()])


def checked_span(duration: Duration) -> timedelta:
    if not 0 <= (length := seconds("the duration", duration)) <= 1e10:
        raise InvalidArgument(f"the duration must be from 0 to 1e10 seconds, not {duration!r}")
    return timedelta(seconds=length)
