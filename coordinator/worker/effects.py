"""What a running job can say besides its steps: how far it is, and that it is done."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import psycopg
from psycopg.pq import TransactionStatus

from coordinator.db.jsontext import clean_text
from coordinator.db.operations import Call
from coordinator.db.payloads import stored_result
from coordinator.errors import InvalidArgument
from coordinator.worker.outcomes import Outcome
from coordinator.worker.recorder import recorder_of

if TYPE_CHECKING:
    from coordinator.worker.job import RunningJob


class Effects:
    _completes_itself = False

    def complete(self, conn: Any, result: object = None) -> None:
        """Complete the job in `conn`'s open transaction, so that both commit or neither does.

        `conn` is psycopg's, SQLAlchemy's or Django's. Raises `LeaseLost` if the job has gone to
        another worker. Once the transaction commits, nothing that the handler does changes the
        outcome; if it does not commit, the attempt fails.
        """
        job = cast("RunningJob", self)
        job._core.run(_completion(job, conn, result))

    async def acomplete(self, conn: Any, result: object = None) -> None:
        """`complete` on an async connection or session."""
        job = cast("RunningJob", self)
        await job._core.arun(_completion(job, conn, result))

    def progress(
        self, done: float | None = None, total: float | None = None, message: str | None = None
    ) -> None:
        """Say how far the job is. Never waits: the latest report is stored twice a second."""
        job = cast("RunningJob", self)
        if overrun := job._overrun:
            overrun.raise_if_due()
        for name, number in (("done", done), ("total", total)):
            if number is not None and not (isinstance(number, int | float) and 0 <= number <= 1e18):
                raise InvalidArgument(f"{name} must be a number from 0 to 1e18, not {number!r}")
        recorder_of(job._core.runtime).report(
            {
                "id": job.id,
                "token": job.token,
                "done": None if done is None else float(done),
                "total": None if total is None else float(total),
                "message": None if message is None else clean_text(str(message)[:1000]),
            }
        )


def _completion(job: "RunningJob", conn: Any, result: object) -> Call:
    require_transaction(conn, "complete")
    job._completes_itself = True
    stored = stored_result(result)
    return Call("complete", {"id": job.id, "token": job.token, "result": stored}, conn=conn)


def if_committed(outcome: Outcome) -> Outcome:
    """The database turns this into a failure, unless it has the handler's own completion."""
    return replace(outcome, _result=None, _instructions={"cause": "uncommitted"})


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
