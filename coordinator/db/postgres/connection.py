"""One database connection, usable from a thread or from any event loop.

Statements go straight to libpq, because psycopg's own `execute` cannot do three things: give up
on a server that does not answer, stop waiting once another host has become the primary, and serve
a thread now and an event loop next. Connecting, loading values and errors are still psycopg's.
"""

import asyncio
import contextlib
import math
import os
import select
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.types.json import set_json_loads

from coordinator.db.jsontext import decode
from coordinator.db.operations import Row
from coordinator.db.postgres.statements import Statement
from coordinator.db.waiting import Flag, resolve

SETUP_TIMEOUT = 10.0
"""For the queries that check a new connection."""
PING: Statement = (b"select", [])

_READ = select.POLLIN
_READ_OR_WRITE = select.POLLIN | select.POLLOUT
_SUCCESS = (pq.ExecStatus.TUPLES_OK, pq.ExecStatus.COMMAND_OK, pq.ExecStatus.PIPELINE_SYNC)
# Binary results do not depend on the server's DateStyle or IntervalStyle.
_BINARY = pq.Format.BINARY
_MAX_PREPARED = 200
# Work must resume within 2 s of a promotion, and these three leave 0.6 s to reconnect.
_KEEPALIVE_EVERY = 1.0
_OVERDUE_AFTER = 0.3
_RECHECK_EVERY = 0.1

_Events = Iterator[int]
"""Speaks to the server, and yields the poll events that it must wait for."""

_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class _Forks:
    """Those of this process. None happens while another thread holds `lock`."""

    lock = threading.RLock()
    count = 0

    def begin(self) -> None:
        self.lock.acquire()
        self.count += 1

    def end(self) -> None:
        self.lock.release()


_forks = _Forks()


class NoAnswer(psycopg.OperationalError):
    """The server did not answer in time."""


class Connection:
    """Not safe for two callers at once. A call that is interrupted closes it."""

    def __init__(self, settings: dict[str, Any]) -> None:
        raw = psycopg.connect(autocommit=True, prepare_threshold=None, **settings)
        self.info = raw.info
        self.direct = False
        """False behind a pooler, where the next statement may reach another backend."""
        self.usable = True
        self.on_notification: Callable[[bytes], None] | None = None
        self.on_overdue: Callable[[], None] | None = None
        """Called again and again while an answer is overdue."""
        self.failed_over = Flag()
        """Set once another host is known to have replaced its server as the primary."""
        self._raw = raw
        self.pgconn = raw.pgconn
        self._socket = raw.fileno()
        self._prepared: dict[bytes, bytes] = {}
        self._reader_fd: int | None = None
        self._result: Any = None
        set_json_loads(decode, raw)
        self._transformer = Transformer(raw)
        _connections.add(self)

    def run(self, statement: Statement, timeout: float, *, prepare: bool = False) -> list[Row]:
        poller = select.poll()
        try:
            for events in self._execute(statement, prepare):
                poller.register(self._socket, events)
                for seconds in self._wait_intervals(timeout):
                    if poller.poll(seconds * 1000):
                        break
        except BaseException:
            self.close()
            raise
        return self._rows_of_result()

    async def arun(
        self, statement: Statement, timeout: float, *, prepare: bool = False
    ) -> list[Row]:
        return await self._await_rows(self._execute(statement, prepare), timeout)

    async def receive(self) -> None:
        """Hand notifications to `on_notification` as they come, until the connection fails."""
        loop = asyncio.get_running_loop()
        failure: asyncio.Future[Exception] = loop.create_future()

        def readable() -> None:
            try:
                self._consume()
            except psycopg.Error as error:
                loop.remove_reader(reader_fd)
                resolve(failure, error)

        # libpq closes its descriptor on failure, and another thread may be given the number
        # before the loop has let go of it.
        with _forks.lock:
            reader_fd = self._reader_fd = os.dup(self._socket)
        loop.add_reader(reader_fd, readable)
        try:
            readable()  # for those that came with the last reply
            raise await failure
        finally:
            loop.remove_reader(reader_fd)
            with _forks.lock:
                self._reader_fd = None
                os.close(reader_fd)

    async def receive_with_keepalives(self) -> None:
        """`receive`, but a dead server makes a keepalive overdue. Cancelling may close."""
        if self.on_overdue is None:
            return await self.receive()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_KEEPALIVE_EVERY):
                    await self.receive()
            # No limit: to close a listener is to tell the database that its owner is gone.
            await self._await_rows(self._keepalive(), math.inf)

    def close(self) -> None:
        if self.usable:
            self.usable = False
            self._raw.close()

    async def _await_rows(self, steps: _Events, timeout: float) -> list[Row]:
        try:
            for events in steps:
                for seconds in self._wait_intervals(timeout):
                    if await self._ready(events, seconds):
                        break
        except BaseException:
            self.close()
            raise
        return self._rows_of_result()

    def _wait_intervals(self, timeout: float) -> Iterator[float]:
        """How long to wait for the server, time after time. Raises when no more waiting is due."""
        left = timeout
        step = _OVERDUE_AFTER if self.on_overdue else timeout
        while not self.failed_over.is_set:
            yield min(step, left)
            left, step = left - step, _RECHECK_EVERY
            if left <= 0:
                raise NoAnswer(f"no answer for {timeout:g} s")
            if self.on_overdue:
                self.on_overdue()
        raise psycopg.OperationalError("another host has become the primary")

    def _keepalive(self) -> _Events:
        """A bare Sync message, which the server answers without a query or a transaction."""
        self.pgconn.enter_pipeline_mode()
        self.pgconn.pipeline_sync()
        yield from self._flush_and_read()
        if self._result.status in _SUCCESS:
            self.pgconn.exit_pipeline_mode()

    def _execute(self, statement: Statement, prepare: bool) -> _Events:
        text, parameters = statement
        name = self._prepared.get(text)
        if name is None and prepare and self.direct and len(self._prepared) < _MAX_PREPARED:
            name = b"coordinator_%d" % len(self._prepared)
            self.pgconn.send_prepare(name, text)
            yield from self._flush_and_read()
            if self._result.status not in _SUCCESS:
                return
            self._prepared[text] = name
        if name is None:
            self.pgconn.send_query_params(text, parameters, result_format=_BINARY)
        else:
            self.pgconn.send_query_prepared(name, parameters, result_format=_BINARY)
        yield from self._flush_and_read()

    def _flush_and_read(self) -> _Events:
        """Send what is buffered, and read up to the server's "ready", which follows the commit."""
        while self.pgconn.flush():
            yield _READ_OR_WRITE
            self._consume()
        last = None
        while True:
            while self.pgconn.is_busy():
                yield _READ
                self._consume()
            result = self.pgconn.get_result()
            if result is None:
                self._result = last
                return
            if last is None or last.status in _SUCCESS:
                last = result

    def _consume(self) -> None:
        self.pgconn.consume_input()
        while notification := self.pgconn.notifies():
            if self.on_notification:
                self.on_notification(notification.extra)

    async def _ready(self, events: int, timeout: float) -> bool:
        loop = asyncio.get_running_loop()
        ready: asyncio.Future[bool] = loop.create_future()
        loop.add_reader(self._socket, resolve, ready, True)
        if events != _READ:
            loop.add_writer(self._socket, resolve, ready, True)
        timer = loop.call_later(timeout, resolve, ready, False)
        try:
            return await ready
        finally:
            timer.cancel()
            loop.remove_reader(self._socket)
            if events != _READ:
                loop.remove_writer(self._socket)

    def _rows_of_result(self) -> list[Row]:
        result = self._result
        if result.status not in _SUCCESS:
            error = error_from_result(result)
            if self.pgconn.status != pq.ConnStatus.OK:
                self.close()
                raise psycopg.OperationalError(str(error))
            raise error
        if not result.ntuples:
            return []
        names = [result.fname(column).decode() for column in range(result.nfields)]
        self._transformer.set_pgresult(result)
        try:
            return self._transformer.load_rows(
                0, result.ntuples, lambda row: dict(zip(names, row, strict=True))
            )
        finally:
            result.clear()


def open_connection(settings: dict[str, Any]) -> Connection:
    """A child forked meanwhile cannot disown the socket, so that session gives way to another.

    Forks wait only for that second one, whose server has just answered.
    """
    with _forks.lock:
        forks = _forks.count
    connection = Connection(settings)
    if forks == _forks.count:
        return connection
    connection.close()
    with _forks.lock:
        return Connection(settings)


def _disown_after_fork() -> None:
    """A child must neither speak on its parent's sockets nor keep them open after its death."""
    _forks.lock = threading.RLock()
    devnull = os.open(os.devnull, os.O_RDWR)
    for connection in _connections:
        if connection._reader_fd is not None:
            os.dup2(devnull, connection._reader_fd, inheritable=False)
        if connection.usable and connection.pgconn.status == pq.ConnStatus.OK:
            os.dup2(devnull, connection._socket, inheritable=False)
            connection.close()
    os.close(devnull)


os.register_at_fork(
    before=_forks.begin, after_in_parent=_forks.end, after_in_child=_disown_after_fork
)
