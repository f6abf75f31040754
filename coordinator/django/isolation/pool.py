"""Carries all calls during tests: into the TestCase's transaction, or else to the test database."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import psycopg
from django.db import connections
from psycopg.errors import UndefinedFunction
from psycopg.pq import TransactionStatus

from coordinator.db.operations import Call, Operation, Row
from coordinator.db.postgres import failures
from coordinator.db.transport import RESYNC, Message
from coordinator.db.waiting import Flag, in_own_thread, start_thread
from coordinator.django.conf import config
from coordinator.django.isolation import detection
from coordinator.django.isolation.sharing import sharing
from coordinator.django.statements import run_on
from coordinator.errors import ConfigurationError, DatabaseError, DatabaseUnavailable

# No handler waits for these, so they can wait for a handler's transaction to end.
_BETWEEN_TRANSACTIONS = {
    *("register_worker", "exchange", "unregister_worker", "unfinished"),
    *("_test_advance", "_test_fire_schedules"),
}
# Polls, after which a hint would only lead to the next.
_POLLS = {"exchange", "unfinished", "poll_tickets", "watch", "renew_many", "_test_fire_schedules"}
_ROLLBACK_SECONDS = 2.0  # for another thread to leave the `atomic` in which it met an error

_idle: list[Any] = []
_listening: set[Flag] = set()


class TestPool:
    def __init__(self, schema: str) -> None:
        self._schema = schema

    def run(self, operation: Operation) -> list[Row]:
        function = operation.function if isinstance(operation, Call) else None
        try:
            with _connection(function in _BETWEEN_TRANSACTIONS) as raw:
                rows = run_on(raw, self._schema, operation)
        except psycopg.Error as error:
            if error.sqlstate is None:
                raise DatabaseUnavailable(failures.describe(error)) from error
            if isinstance(error, UndefinedFunction) and str(function).startswith("_test_"):
                raise ConfigurationError(
                    "this database was not prepared for tests: have their set-up call `migrate`"
                ) from error
            message = failures.describe(error)
            raise failures.translate(error.sqlstate, message, self._schema) from error
        if isinstance(operation, Call):
            _refuse_endless_wait(operation, rows)
            if function not in _POLLS and rows != [{"_test_advance": "running"}]:
                for flag in _listening.copy():
                    flag.set()
        return rows

    async def arun(self, operation: Operation) -> list[Row]:
        return await in_own_thread(partial(self.run, operation), lambda _: None)

    def close(self) -> None:
        """Its connections are shared, and `close_idle` closes them."""


def close_idle() -> None:
    while _idle:
        _idle.pop().close()


async def pass_on_hints(deliver: Callable[[Message], None]) -> None:
    """Stands in for notifications, which a transaction sends only as it commits."""
    _listening.add(changed := Flag())
    try:
        while await changed.await_set():
            changed.clear()
            deliver(RESYNC)
            await asyncio.sleep(0)
    finally:
        _listening.discard(changed)


@contextlib.contextmanager
def _connection(between_transactions: bool) -> Iterator[psycopg.Connection[Any]]:
    give_up_at = time.monotonic() + _ROLLBACK_SECONDS
    while (wrapper := detection.test_transaction()) and (raw := wrapper.connection):
        detection.require_test_database()
        with sharing.turn if between_transactions else contextlib.nullcontext(), raw.lock:
            aborted = raw.info.transaction_status == TransactionStatus.INERROR
            if not aborted and detection.holds_test(wrapper):
                yield raw
                return
        if time.monotonic() > give_up_at:
            raise DatabaseError("the test's transaction is aborted by an earlier error")
        time.sleep(0.005)
    try:
        wrapper = _idle.pop()
    except IndexError:
        wrapper = start_thread(_connect).result()  # Django connects on no event loop's thread
    try:
        yield wrapper.connection
    finally:
        if not wrapper.connection.closed:
            _idle.append(wrapper)


def _connect() -> Any:
    """Through Django, which refuses in a test that may not use the database."""
    detection.require_test_database()
    wrapper = connections.create_connection(config().alias)
    options = {**wrapper.settings_dict["OPTIONS"], "pool": None}  # which handlers may need
    wrapper.settings_dict = {**wrapper.settings_dict, "OPTIONS": options}
    wrapper.inc_thread_sharing()
    wrapper.ensure_connection()
    wrapper.set_autocommit(True)
    return wrapper


def _refuse_endless_wait(call: Call, rows: list[Row]) -> None:
    without_timeout = call.function == "watch" and call.retry_for is None
    if without_timeout and not rows and detection.test_transaction() and not sharing.worker_runs:
        raise ConfigurationError(
            f"job {call.arguments['ids'][0]} has not ended, and in a test no job runs by itself: "
            "first call coordinator.django.testing.run_until_empty()"
        )
