"""The transport of a Django project: its database, its open transaction, and its tests."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

from asgiref.sync import sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from django.db import connections
from psycopg.conninfo import make_conninfo

from coordinator.db.operations import Call, Operation, Row
from coordinator.db.postgres.database import Database
from coordinator.db.postgres.listener import DatabaseListener
from coordinator.db.postgres.transactions import our_errors
from coordinator.db.transport import Listener, Message, Pool
from coordinator.django.conf import config
from coordinator.django.isolation import detection
from coordinator.django.isolation.pool import TestPool, pass_on_hints
from coordinator.django.statements import run_on

_WRITES = frozenset({"enqueue", "enqueue_many", "signal", "submit"})
# So that a transaction can ask about the jobs that it has added.
_READS = frozenset({"inspect", "why"})
_NOT_FOR_LIBPQ = ("context", "cursor_factory", "prepare_threshold", "row_factory", "autocommit")

_outside = ContextVar("coordinator_outside_transaction", default=False)


@contextlib.contextmanager
def outside_transaction() -> Iterator[None]:
    """In this block, enqueues and signals commit at once, whatever becomes of the transaction."""
    token = _outside.set(True)
    try:
        yield
    finally:
        _outside.reset(token)


def dsn() -> str:
    """Read each time, since a test runner renames the database and a backend may rotate secrets."""
    if detection.testing():
        detection.require_test_database()
    wrapper = connections[config().alias]
    given = wrapper.get_connection_params()
    parts = {key: value for key, value in given.items() if key not in _NOT_FOR_LIBPQ}
    if role := wrapper.settings_dict["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        parts["options"] = f"{parts.get('options', '')} -c role={escaped}".strip()
    return make_conninfo(**parts)


def run_in_open_transaction(schema: str, operation: Operation) -> list[Row] | None:
    """None if this thread has no transaction open."""
    wrapper = connections[config().alias]
    wrapper.validate_no_broken_transaction()
    if detection.testing():
        if detection.test_transaction():
            return None  # where the pool sends everything
        detection.require_test_database()
        wrapper.cursor().close()  # raises in a test that may not use the database
    autocommit = wrapper.autocommit if wrapper.connection else wrapper.settings_dict["AUTOCOMMIT"]
    if autocommit or _outside.get():
        return None
    wrapper.ensure_connection()
    with our_errors(schema), wrapper.wrap_database_errors:
        return run_on(wrapper.connection, schema, operation)


class DjangoDatabase(Database):
    joining = _WRITES | _READS

    @property
    def dsn(self) -> str:
        return dsn()

    @property
    def needs_housekeeping(self) -> bool:
        return not detection.testing()

    def pool(self, size: int = 1) -> Pool:
        return _Pool(super().pool(size), TestPool(self.schema))

    def listener(self, owner: str, deliver: Callable[[Message], None], pool: Pool) -> Listener:
        return _Listener(self, partial(self.connect, for_listening=True), owner, deliver, pool)

    def join(self, call: Call) -> list[Row] | None:
        if on_event_loop():
            if call.function in _WRITES and not _outside.get():
                raise SynchronousOnlyOperation(
                    "a blocking call cannot join Django's transaction from async code: "
                    "use `await task.aenqueue(...)`, or an AsyncCoordinator"
                )
            return None
        # It is sent once, so nothing need recognise a repeat.
        once = replace(call, arguments={**call.arguments, "call_id": None})
        return run_in_open_transaction(self.schema, once)

    async def ajoin(self, call: Call) -> list[Row] | None:
        # Async code has the connection of the thread that `sync_to_async` gives it.
        return await sync_to_async(self.join)(call)


class _Pool:
    """Chooses at each call, since a client is made before the test runner has started."""

    def __init__(self, usual: Pool, in_tests: Pool) -> None:
        self._usual = usual
        self._in_tests = in_tests

    def run(self, operation: Operation) -> list[Row]:
        return (self._in_tests if detection.testing() else self._usual).run(operation)

    async def arun(self, operation: Operation) -> list[Row]:
        return await (self._in_tests if detection.testing() else self._usual).arun(operation)

    def close(self) -> None:
        self._usual.close()


class _Listener(DatabaseListener):
    async def run(self) -> None:
        await (pass_on_hints(self._deliver) if detection.testing() else super().run())


def on_event_loop() -> bool:
    with contextlib.suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False
