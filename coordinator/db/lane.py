"""A few connections that callers take in turn, with the rules for trying again."""

import asyncio
import random
import threading
import time
from collections import OrderedDict
from typing import TYPE_CHECKING

import psycopg

from coordinator.db import failures
from coordinator.db.connection import Connection, Silence
from coordinator.db.operations import Call, Operation, Row
from coordinator.db.spares import spares_of
from coordinator.db.statements import render
from coordinator.db.waiting import Flag
from coordinator.errors import DatabaseUnavailable

if TYPE_CHECKING:
    from coordinator.db.database import Database

# A report over much history may be slow without anything being wrong.
_READ_SILENCE = 600.0
# Between tries in an outage. A runner's and the service's add up, and work must resume in 2 s.
_LONGEST_PAUSE = 0.5


class _Seat:
    """The right to one connection, whether or not it is open."""

    connection: Connection | None = None

    def open_connection(self) -> Connection | None:
        if self.connection and self.connection.superseded.is_set:
            self.connection.close()
        return self.connection if self.connection and self.connection.usable else None


class _Turn:
    seat: _Seat | None = None
    ready: Flag | None = None


class DatabaseLane:
    """Serves callers first come, first served. A caller holds a connection for one statement."""

    def __init__(self, database: "Database", size: int) -> None:
        self._database = database
        self._seats = [_Seat() for _ in range(size)]
        self._free = self._seats.copy()
        self._waiting: OrderedDict[_Turn, None] = OrderedDict()
        self._lock = threading.RLock()
        self._closed = False
        self._outage: tuple[float, str] | None = None
        self._spares = spares_of(database)
        self._spares.add(self)

    def run(self, operation: Operation) -> list[Row]:
        effort = _Effort(self, operation)
        while True:
            turn = _Turn()
            try:
                if ready := self._join(turn):
                    ready.wait()
                    effort.give_up_if_hopeless()
                assert turn.seat
                if not (connection := turn.seat.open_connection()):
                    connection = turn.seat.connection = self._connect()
                statement = render(self._database.schema, operation)
                effort.sending()
                return connection.run(statement, effort.silence, prepare=effort.prepare)
            except (psycopg.Error, DatabaseUnavailable) as error:
                delay = effort.failed(error, turn.seat)
            finally:
                self._leave(turn)
            time.sleep(delay)

    async def arun(self, operation: Operation) -> list[Row]:
        effort = _Effort(self, operation)
        while True:
            turn = _Turn()
            try:
                if ready := self._join(turn):
                    await ready.await_set()
                    effort.give_up_if_hopeless()
                assert turn.seat
                if not (connection := turn.seat.open_connection()):
                    connection = turn.seat.connection = await self._aconnect()
                statement = render(self._database.schema, operation)
                effort.sending()
                return await connection.arun(statement, effort.silence, prepare=effort.prepare)
            except (psycopg.Error, DatabaseUnavailable) as error:
                delay = effort.failed(error, turn.seat)
            finally:
                self._leave(turn)
            await asyncio.sleep(delay)

    def close(self) -> None:
        """Close idle connections now, and busy ones as their calls end."""
        with self._lock:
            self._closed = True
            for seat in self._free:
                if seat.connection:
                    seat.connection.close()

    def offer_idle_connections(self) -> int:
        """Let the lanes that wait for one have them. Returns how many are still open here."""
        with self._lock:
            for seat in self._free:
                self._offer(seat)
            return sum(bool(seat.connection and seat.connection.usable) for seat in self._seats)

    def _offer(self, seat: _Seat) -> None:
        if (connection := seat.open_connection()) and self._spares.give(connection):
            seat.connection = None

    def _connect(self) -> Connection:
        if self._spares.scarce and (spare := self._spares.take()):
            return spare
        try:
            return self._database.connect()
        except DatabaseUnavailable as refusal:
            if not (spare := self._spares.take()):
                raise
            self._spares.taken_after(refusal)
            return spare

    async def _aconnect(self) -> Connection:
        if self._spares.scarce and (spare := await self._spares.atake()):
            return spare
        try:
            return await self._database.aconnect()
        except DatabaseUnavailable as refusal:
            if not (spare := await self._spares.atake()):
                raise
            self._spares.taken_after(refusal)
            return spare

    def _join(self, turn: _Turn) -> Flag | None:
        with self._lock:
            if self._free:
                turn.seat = self._free.pop()
            else:
                turn.ready = Flag()
                self._waiting[turn] = None
            return turn.ready

    def _leave(self, turn: _Turn) -> None:
        with self._lock:
            if turn.seat and self._spares.waiting:
                self._offer(turn.seat)
            if turn.seat is None:
                self._waiting.pop(turn, None)
            elif self._waiting:
                following, _ = self._waiting.popitem(last=False)
                following.seat = turn.seat
                assert following.ready
                following.ready.set()
            else:
                self._free.append(turn.seat)
                if self._closed and turn.seat.connection:
                    turn.seat.connection.close()


class _Effort:
    """One operation's attempts: decides whether, and how soon, to make another."""

    __slots__ = (
        "_call",
        "_failures",
        "_lane",
        "_met_internal_error",
        "_out",
        "_until",
        "prepare",
        "silence",
    )

    def __init__(self, lane: DatabaseLane, operation: Operation) -> None:
        database = lane._database
        call = operation if isinstance(operation, Call) else None
        patience = call.patience if call else None
        self._lane = lane
        self._call = call
        self._until = time.monotonic() + (database.patience if patience is None else patience)
        self._failures = 0
        self._met_internal_error = False
        self._out = False
        self.silence = (call.silence or database.silence) if call else _READ_SILENCE
        # A function's result columns are frozen, but a view may gain some.
        self.prepare = call is not None

    def sending(self) -> None:
        self._out = True
        if self._call:
            self._call.sent += 1

    def give_up_if_hopeless(self) -> None:
        """Spare a queue of callers from each sitting out its own connection time-out."""
        outage = self._lane._outage
        if outage and outage[0] > self._until:
            raise DatabaseUnavailable(outage[1])

    def failed(self, error: Exception, seat: _Seat | None) -> float:
        """Return the seconds to wait before the next attempt, or raise."""
        database, now = self._lane._database, time.monotonic()
        was_out, self._out = self._out, False
        self._failures += 1

        if isinstance(error, DatabaseUnavailable):
            # A database that never answered is more likely a wrong DSN than an outage.
            if not database.reached or now >= self._until:
                if error.__cause__:
                    self._lane._outage = (now, str(error))
                raise error
            return self._backoff(now)

        sqlstate, message = getattr(error, "sqlstate", None), failures.describe(error)
        connection_failed = failures.needs_new_connection(sqlstate)
        in_doubt = sqlstate is None or sqlstate.startswith(("08", "57P"))
        if self._call and was_out and not in_doubt:
            self._call.sent -= 1
        if sqlstate == failures.LOCK_NOT_AVAILABLE and now < self._until:
            return self._backoff(now)
        if sqlstate == failures.INTERNAL_ERROR and not self._met_internal_error:
            self._met_internal_error = True
            if seat and seat.connection:
                seat.connection.close()  # its session may keep the outdated statement
            return 0.0
        if not connection_failed:
            assert sqlstate
            if not failures.lost_a_race(sqlstate) or (now >= self._until and self._failures > 9):
                raise failures.translate(sqlstate, message, database.schema) from error
            return random.uniform(0, min(0.001 * 2**self._failures, 0.05))

        if seat and seat.connection:
            seat.connection.close()
        if self._call and was_out and in_doubt and not self._call.repeatable:
            raise DatabaseUnavailable(
                f"the connection failed during {self._call.function},"
                f" which may or may not have taken effect: {message}"
            ) from error
        # A connection that died while idle fails at once, and is always worth one more try.
        if self._failures == 1 and not isinstance(error, Silence):
            return 0.0
        if now >= self._until:
            raise DatabaseUnavailable(f"the database is unavailable: {message}") from error
        return self._backoff(now)

    def _backoff(self, now: float) -> float:
        delay = min(0.02 * 2.0 ** min(self._failures, 6), _LONGEST_PAUSE) * random.uniform(0.5, 1)
        return min(delay, self._until - now)
