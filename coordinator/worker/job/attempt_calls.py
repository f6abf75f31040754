"""A handler's own calls about its attempt: `progress`, `assert_fence` and `complete`."""

from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from coordinator.db.jsontext import clean_text
from coordinator.db.operations import Call
from coordinator.db.payloads import enclose
from coordinator.errors import InvalidArgument
from coordinator.worker.job.attempt import Attempt
from coordinator.worker.job.recorder import recorder_of


def report_progress(
    attempt: Attempt, done: float | None, total: float | None, message: str | None
) -> None:
    if raise_if_overdue := attempt.raise_if_overdue:
        raise_if_overdue()
    report = attempt.lease_args | {
        "message": None if message is None else clean_text(str(message)[:1000])
    }
    for name, number in (("done", done), ("total", total)):
        if number is not None:
            if not (isinstance(number, int | float) and 0 <= number <= 1e18):
                raise InvalidArgument(f"{name} must be a number from 0 to 1e18, not {number!r}")
            report[name] = float(number)
    recorder_of(attempt.core.client_state).add_progress(report)


def fence_call(attempt: Attempt, conn: Any) -> Call:
    if conn is None:
        raise InvalidArgument("assert_fence needs the connection of your own transaction")
    return Call("assert_fence", attempt.lease_args, conn=conn)


def complete_call(attempt: Attempt, conn: Any, result: object) -> Call:
    require_transaction(conn, "complete")
    attempt.completes_itself = True
    text = attempt.task._result.dump(result, "the result")
    stored = None if text == "null" else enclose(text)
    return Call("complete", attempt.lease_args | {"result": stored}, conn=conn)


def require_transaction(conn: Any, what: str) -> None:
    if isinstance(conn, psycopg.Connection | psycopg.AsyncConnection):
        alone = conn.autocommit and conn.info.transaction_status == TransactionStatus.IDLE
    else:
        alone = conn is None or (hasattr(conn, "get_autocommit") and conn.get_autocommit())
    if alone:
        raise InvalidArgument(
            f"{what} needs a connection with a transaction open, or the writes would commit "
            "without it: use `with conn.transaction():`, or `atomic()` in Django"
        )
