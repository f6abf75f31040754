"""While a worker runs in a TestCase, every thread's queries go into the test's transaction.

There each thread has what looks like a connection of its own in autocommit, with savepoints for
its transactions. So an error spoils nothing but its statement, and `on_commit` callbacks run.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import copy_context
from functools import partial
from typing import Any
from unittest import mock

from asgiref.local import Local
from django.db import connections
from psycopg.pq import TransactionStatus

from coordinator.db.waiting import start_thread
from coordinator.django.isolation import detection
from coordinator.django.statements import savepoint
from coordinator.worker.execution.current import current

_SAVEPOINT = "coordinator_transaction"


class _Sharing:
    def __init__(self) -> None:
        self.turn = threading.RLock()
        """Held through a handler's transaction, whose rollback would undo others' writes too."""
        self._workers = 0
        self._undo = contextlib.ExitStack()

    @property
    def worker_runs(self) -> bool:
        return self._workers > 0

    @contextlib.contextmanager
    def for_worker(self) -> Iterator[None]:
        self._workers += 1
        try:
            if self._workers == 1 and (of_test := detection.test_transactions()):
                self._undo.enter_context(_shared(of_test))
            yield
        finally:
            self._workers -= 1
            if not self._workers:
                self._undo.close()
                self.turn = threading.RLock()  # a handler's thread may have ended with it


sharing = _Sharing()


@contextlib.contextmanager
def _shared(of_test: dict[str, Any]) -> Iterator[None]:
    create = connections.create_connection

    def create_connection(alias: str) -> Any:
        if (outer := of_test.get(alias)) is None:
            return create(alias)
        if outer.vendor != "postgresql":
            return outer
        return type("DatabaseWrapper", (_Nested, type(outer)), {})(outer)

    with contextlib.ExitStack() as stack:
        for outer in of_test.values():
            outer.inc_thread_sharing()
            stack.callback(outer.dec_thread_sharing)
        stack.enter_context(mock.patch.object(connections, "create_connection", create_connection))
        stack.enter_context(mock.patch.object(connections, "_connections", Local(True)))
        yield


class _Nested:
    """Mixed into the class of the test's own connection."""

    execute_wrappers: list[Callable[..., Any]]

    def __init__(self, outer: Any) -> None:
        super().__init__(outer.settings_dict, outer.alias)  # type: ignore[call-arg]
        self._raw = outer.connection
        self._turn = sharing.turn
        self._in_transaction = False
        self.execute_wrappers.append(self._execute_alone)

    def get_new_connection(self, parameters: object) -> Any:
        return self._raw

    def init_connection_state(self) -> None:
        pass

    def is_usable(self) -> bool:
        return True

    def _execute_alone(self, execute: Callable[..., Any], *args: Any) -> Any:
        def in_autocommit() -> Any:
            with self._turn, self._raw.lock, savepoint(self._raw):
                return execute(*args)

        execution = current.get(None)
        if execution and (raise_if_overdue := execution.attempt.raise_if_overdue):
            raise_if_overdue()  # since it cannot be interrupted below
        return _uninterrupted(partial(execute, *args) if self._in_transaction else in_autocommit)

    def _send(self, statement: str) -> None:
        _uninterrupted(partial(self._raw.execute, statement, prepare=False))

    def _set_autocommit(self, autocommit: bool) -> None:
        if autocommit:
            self._close()
        elif not self._in_transaction:
            self._turn.acquire()
            self._in_transaction = True
            self._send(f"savepoint {_SAVEPOINT}")

    def _commit(self) -> None:
        if self._raw.info.transaction_status == TransactionStatus.INERROR:
            self._rollback()  # as PostgreSQL does
        elif self._in_transaction:
            self._send(f"release {_SAVEPOINT}; savepoint {_SAVEPOINT}")

    def _rollback(self) -> None:
        if self._in_transaction:
            self._send(f"rollback to {_SAVEPOINT}")

    def _close(self) -> None:
        if self._in_transaction:
            self._in_transaction = False
            try:
                self._send(f"rollback to {_SAVEPOINT}; release {_SAVEPOINT}")
            finally:
                self._turn.release()


def _uninterrupted(function: Callable[[], Any]) -> Any:
    """A time limit interrupts a handler's thread, which must not be halfway through a reply."""
    return start_thread(partial(copy_context().run, function)).result()
