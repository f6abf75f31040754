"""Whether, and how soon, an operation that has failed is tried again."""

import random
import time

from coordinator.db.operations import Call, Operation
from coordinator.db.postgres import failures
from coordinator.db.postgres.connection import Connection, NoAnswer
from coordinator.db.transport import Transport, backoff
from coordinator.errors import DatabaseUnavailable

# The session cannot go on, or sits on a server that is no longer the primary (25006), or holds
# a prepared statement that an upgrade or a pooler has outdated (0A000, 26000, 42P05).
_NEEDS_NEW_CONNECTION = ("08", "57P", "25006", "53300", "0A000", "26000", "42P05")
# A call gave up waiting for a table, as while an upgrade holds it, and changed nothing.
_LOCK_NOT_AVAILABLE = "55P03"
# PostgreSQL's answer when an upgrade alters a table that a statement is waiting to be planned on.
_INTERNAL_ERROR = "XX000"
_LOST_A_RACE = ("40001", "40P01")
# The connection broke, so that nobody knows whether the statement committed.
_IN_DOUBT = ("08", "57P")


class Retries:
    """Those of one operation."""

    def __init__(self, database: Transport, operation: Operation) -> None:
        retry_for, self.timeout = database.time_limits(operation)
        self.deadline = time.monotonic() + retry_for
        self._database = database
        self._call = operation if isinstance(operation, Call) else None
        self._failures = 0
        self._met_internal_error = self._in_flight = False
        # A function's result columns are frozen, but a view may gain some.
        self.prepare = self._call is not None

    @property
    def may_reconnect(self) -> bool:
        return self._database.has_connected and time.monotonic() < self.deadline

    def sending(self) -> None:
        self._in_flight = True
        if self._call:
            self._call.sent += 1

    def delay_after(self, error: Exception, connection: Connection | None) -> float:
        """Return the seconds to wait before the next try, or raise the library's own error."""
        left = self.deadline - time.monotonic()
        call = self._call if self._in_flight else None
        self._in_flight = False
        self._failures += 1

        if isinstance(error, DatabaseUnavailable):
            if not self.may_reconnect:
                raise error
            return backoff(self._failures, left)

        sqlstate, message = getattr(error, "sqlstate", None), failures.describe(error)
        in_doubt = sqlstate is None or sqlstate.startswith(_IN_DOUBT)
        if call and not in_doubt:
            call.sent -= 1
        if sqlstate == _LOCK_NOT_AVAILABLE and left > 0:
            return backoff(self._failures, left)
        if sqlstate == _INTERNAL_ERROR and not self._met_internal_error:
            self._met_internal_error = True
            if connection:
                connection.close()  # its session may keep the outdated statement
            return 0.0
        if sqlstate and not sqlstate.startswith(_NEEDS_NEW_CONNECTION):
            if sqlstate not in _LOST_A_RACE or (left <= 0 and self._failures > 9):
                raise failures.translate(sqlstate, message, self._database.schema) from error
            return random.uniform(0, min(0.001 * 2**self._failures, 0.05))

        if connection:
            connection.close()
        if call and in_doubt and not call.repeatable:
            raise DatabaseUnavailable(
                f"the connection failed during {call.function},"
                f" which may or may not have taken effect: {message}"
            ) from error
        # A connection that died while idle fails at once, and is always worth one more try.
        if self._failures == 1 and not isinstance(error, NoAnswer):
            return 0.0
        if left <= 0:
            raise DatabaseUnavailable(f"the database is unavailable: {message}") from error
        return backoff(self._failures, left)
