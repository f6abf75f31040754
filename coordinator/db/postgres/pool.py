"""The pool for calls that have a deadline, such as those that take, renew and release slots.

psycopg-pool cannot do this job. Each of its pools serves either threads or one event loop, and a
client's callers are any mix of them. It also reconnects in the background, at growing intervals,
where these callers must each meet a deadline and resume within 2 s of a failover.
"""

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import psycopg

from coordinator.db.operations import Operation, Row
from coordinator.db.postgres.connection import Connection
from coordinator.db.postgres.lending import lending_of
from coordinator.db.postgres.retries import Retries
from coordinator.db.postgres.statements import render
from coordinator.db.transport import Transport
from coordinator.db.waiting import Flag, in_own_thread
from coordinator.errors import DatabaseUnavailable


class _Entry:
    """Room in the pool for one connection, which is opened when it is needed."""

    connection: Connection | None = None

    def usable_connection(self) -> Connection | None:
        if self.connection and self.connection.failed_over.is_set:
            self.connection.close()
        return self.connection if self.connection and self.connection.usable else None


class _Caller:
    entry: _Entry | None = None
    served: Flag | None = None


class DatabasePool:
    """Serves callers first come, first served. A caller holds a connection for one statement."""

    def __init__(self, database: Transport, connect: Callable[[], Connection], size: int) -> None:
        self._database = database
        self._open = connect
        self._entries = [_Entry() for _ in range(size)]
        self._free = self._entries.copy()
        self._waiting: OrderedDict[_Caller, None] = OrderedDict()
        self._lock = threading.RLock()
        self._closed = False
        self._outage: tuple[float, str] | None = None
        """When a caller last gave up connecting, and why."""
        self._lending = lending_of(database)
        self._lending.add(self)

    def run(self, operation: Operation) -> list[Row]:
        retries = Retries(self._database, operation)
        while True:
            caller, connection = _Caller(), None
            try:
                if served := self._check_out(caller):
                    served.wait()
                    self._raise_if_down(retries)
                assert caller.entry
                if not (connection := caller.entry.usable_connection()):
                    connection = caller.entry.connection = self._connect(retries)
                statement = render(self._database.schema, operation)
                retries.sending()
                return connection.run(statement, retries.timeout, prepare=retries.prepare)
            except (psycopg.Error, DatabaseUnavailable) as error:
                delay = retries.delay_after(error, connection)
            finally:
                self._check_in(caller)
            time.sleep(delay)

    async def arun(self, operation: Operation) -> list[Row]:
        retries = Retries(self._database, operation)
        while True:
            caller, connection = _Caller(), None
            try:
                if served := self._check_out(caller):
                    await served.await_set()
                    self._raise_if_down(retries)
                assert caller.entry
                if not (connection := caller.entry.usable_connection()):
                    connection = caller.entry.connection = await in_own_thread(
                        partial(self._connect, retries), partial(self._keep, caller)
                    )
                statement = render(self._database.schema, operation)
                retries.sending()
                return await connection.arun(statement, retries.timeout, prepare=retries.prepare)
            except (psycopg.Error, DatabaseUnavailable) as error:
                delay = retries.delay_after(error, connection)
            finally:
                self._check_in(caller)
            await asyncio.sleep(delay)

    def close(self) -> None:
        """Close idle connections now, and busy ones as their calls end."""
        with self._lock:
            self._closed = True
            for entry in self._free:
                if entry.connection:
                    entry.connection.close()

    def lend_idle_connections(self) -> int:
        with self._lock:
            for entry in self._free:
                self._lend(entry)
            return sum(bool(each.connection and each.connection.usable) for each in self._entries)

    def _lend(self, entry: _Entry) -> None:
        if (connection := entry.usable_connection()) and self._lending.give(connection):
            entry.connection = None

    def _connect(self, retries: Retries) -> Connection:
        try:
            return self._lending.connect_or_borrow(self._open)
        except DatabaseUnavailable as error:
            if not retries.may_reconnect:
                self._outage = time.monotonic(), str(error)
            raise

    def _keep(self, caller: _Caller, connection: Connection) -> None:
        """Its caller was cancelled, and it may be borrowed: the last one that the client has."""
        with self._lock:
            if self._lending.give(connection):
                return
            for entry in [caller.entry] if caller.entry else self._free:
                if not (self._closed or entry.usable_connection()):
                    entry.connection = connection
                    return
        connection.close()

    def _raise_if_down(self, retries: Retries) -> None:
        """So that the callers in a queue do not each wait out their own `connect_timeout`."""
        if (outage := self._outage) and outage[0] > retries.deadline:
            raise DatabaseUnavailable(outage[1])

    def _check_out(self, caller: _Caller) -> Flag | None:
        """Give the caller an entry now, or else the flag that is set once it has one."""
        with self._lock:
            if self._free:
                caller.entry = self._free.pop()
            else:
                caller.served = Flag()
                self._waiting[caller] = None
            return caller.served

    def _check_in(self, caller: _Caller) -> None:
        with self._lock:
            if caller.entry and self._lending.waiting:
                self._lend(caller.entry)
            if caller.entry is None:
                self._waiting.pop(caller, None)
            elif self._waiting:
                following, _ = self._waiting.popitem(last=False)
                following.entry = caller.entry
                assert following.served
                following.served.set()
            else:
                self._free.append(caller.entry)
                if self._closed and caller.entry.connection:
                    caller.entry.connection.close()
            caller.entry = None
