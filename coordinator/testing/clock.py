"""The settable clock of an installation for tests."""

from datetime import UTC, datetime, timedelta

from coordinator.client.options import Duration, seconds
from coordinator.db.operations import Call
from coordinator.db.transport import Pool
from coordinator.errors import InvalidArgument


class Clock:
    """The database's time, for one installation. It runs on from wherever it is put.

    A clock that stood still would hang a handler that waits for a permit or a lease.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    @property
    def now(self) -> datetime:
        now: datetime = self._pool.run(Call("_now"))[0]["_now"]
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
        arguments = {"seconds": span.total_seconds()}
        self._pool.run(Call("_test_move_clock", arguments, repeatable=False))


def checked_span(duration: Duration) -> timedelta:
    if not 0 <= (length := seconds("the duration", duration)) <= 1e10:
        raise InvalidArgument(f"the duration must be from 0 to 1e10 seconds, not {duration!r}")
    return timedelta(seconds=length)
