"""A throw-away installation, and the running of its jobs without waiting for time to pass."""

import asyncio
import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Self, TypeVar
from unittest import mock

import psycopg
from psycopg import sql
from psycopg.rows import class_row

from coordinator.api import AsyncCoordinator, Coordinator
from coordinator.client.options import Duration, deadline_after
from coordinator.db.schema import migration
from coordinator.db.target import configured_dsn
from coordinator.errors import ConfigurationError
from coordinator.testing.clock import Clock, checked_span
from coordinator.worker.loop.worker import Worker

AnyCoordinator = TypeVar("AnyCoordinator", Coordinator, AsyncCoordinator)

_POLL_SECONDS = 0.005
_JOBS_EXPLAINED = 5

_RUN_STATE = """
    select _now() as now,
        exists (select from _lease where task is not null)
            or exists (select from _arrival) or exists (select from _mail)
            or exists (select from _schedule where due_at <= _now())
            or (select count(*) from _worker where granted < allowance) < %s as busy,
        exists (select from _waiting where task is not null) as jobs_left,
        least((select min(due_at) from _waiting where task is not null),
            (select min(alarm_at) from _ledger where depth > tickets)) as job_due_at,
        (select min(due_at) from _schedule) as schedule_due_at
"""


class Unfinished(AssertionError):
    """Jobs are left that nothing can run, or the run took longer than its `timeout`."""


class _RunState(NamedTuple):
    now: datetime
    busy: bool  # something runs, or will without the clock being moved
    jobs_left: bool
    job_due_at: datetime | None
    schedule_due_at: datetime | None


class Sandbox:
    """A schema of its own in the database at `dsn`, from `with` to the end of the block.

    Meanwhile $COORDINATOR_DSN and $COORDINATOR_SCHEMA name it, for new clients and subprocesses.
    """

    clock: Clock

    def __init__(self, dsn: str) -> None:
        if not (checked := dsn.strip() and configured_dsn(dsn)):
            raise ConfigurationError("a sandbox needs the DSN of a database for tests")
        self.dsn = checked
        self.schema = f"coordinator_test_{uuid.uuid4().hex[:16]}"
        self._used: list[Coordinator | AsyncCoordinator] = []
        self._open = contextlib.ExitStack()
        self._lock = threading.RLock()  # a handler may read the clock from its own thread

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            migration.upgrade(self.dsn, self.schema)
            stack.callback(self._remove)
            self._conn = stack.enter_context(self._connect())
            self.clock = Clock(self._transaction)
            stack.enter_context(mock.patch.dict(os.environ))
            os.environ.update(COORDINATOR_DSN=self.dsn, COORDINATOR_SCHEMA=self.schema)
            os.environ.pop("COORDINATOR_LISTEN_DSN", None)
            self._open = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()

    def use(self, coordinator: AnyCoordinator) -> AnyCoordinator:
        """Point the application's coordinator here until the sandbox ends, and return it."""
        if coordinator not in self._used:
            core = coordinator._core
            self._open.callback(core.close)
            self._open.callback(setattr, core, "transport", core.transport)
            self._open.callback(setattr, coordinator._setup, "sandbox", coordinator._setup.sandbox)
            coordinator._setup.enter_sandbox(self.dsn, self.schema)
            self._used.append(coordinator)
        return coordinator

    def run_until_empty(self, *, concurrency: int = 1, timeout: Duration = 60) -> None:
        """Run jobs until none is left, moving the clock over delays, backoffs, sleeps and rates.

        Raises `Unfinished`, with the reasons, if jobs are left that time will not help.
        """
        asyncio.run(self.arun_until_empty(concurrency=concurrency, timeout=timeout))

    def run_for(self, duration: Duration, *, concurrency: int = 1, timeout: Duration = 60) -> None:
        """Move the clock forward, stopping to run each job and schedule as it falls due."""
        asyncio.run(self.arun_for(duration, concurrency=concurrency, timeout=timeout))

    async def arun_until_empty(self, *, concurrency: int = 1, timeout: Duration = 60) -> None:
        """`run_until_empty`, with async handlers on the running loop."""
        await self._run(None, concurrency, deadline_after(timeout))

    async def arun_for(
        self, duration: Duration, *, concurrency: int = 1, timeout: Duration = 60
    ) -> None:
        """`run_for`, with async handlers on the running loop."""
        end = self.clock.now + checked_span(duration)
        await self._run(end, concurrency, deadline_after(timeout))

    def _connect(self) -> psycopg.Connection[Any]:
        conn = psycopg.connect(
            self.dsn, autocommit=True, prepare_threshold=None, client_encoding="UTF8"
        )
        conn.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        return conn

    def _remove(self) -> None:
        """Drop the schema with whatever the test put in it, and the roles that came with it."""
        with self._connect() as self._conn:
            with self._transaction() as conn:
                conn.execute(
                    "insert into _inventory select distinct name from _contents where not ours"
                )
                roles = conn.execute(
                    "select role from standard_roles() where strpos(role, current_schema()) > 0"
                ).fetchall()
            migration.uninstall(self.dsn, self.schema)
            for (role,) in roles:
                with contextlib.suppress(psycopg.errors.DependentObjectsStillExist):
                    conn.execute(sql.SQL("drop role {}").format(sql.Identifier(role)))

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[psycopg.Connection[Any]]:
        """Behind a pooler, a setting of the session would be lost to us and met by others."""
        with self._lock, self._conn.transaction():
            self._conn.execute(
                sql.SQL("set local search_path = {}").format(sql.Identifier(self.schema))
            )
            yield self._conn

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._transaction() as conn:
            return conn.execute(query, values).fetchall()

    async def _run(self, end: datetime | None, concurrency: int, deadline: float) -> None:
        workers = self._workers(concurrency)
        running = [asyncio.create_task(worker.arun()) for worker in workers]
        try:
            while not await asyncio.to_thread(self._advance_if_idle, end, len(workers)):
                if time.monotonic() > deadline:
                    raise Unfinished(self._explain("the run took longer than its timeout"))
                if (await asyncio.wait(running, timeout=_POLL_SECONDS))[0]:
                    break  # a worker failed, which is raised below, or a handler stopped it
        finally:
            for worker in workers:
                worker.stop(0)
            await asyncio.wait(running)
        for task in running:
            task.result()

    def _workers(self, concurrency: int) -> list[Worker]:
        resources = [name for (name,) in self._rows("select name from resources")]
        workers = [
            coordinator.worker(concurrency, resources=resources, handle_signals=False)
            for coordinator in self._used
            if coordinator.tasks
        ]
        if not workers:
            raise ConfigurationError("no task to run: first `use` the coordinator that declares it")
        return workers

    def _advance_if_idle(self, end: datetime | None, workers: int) -> bool:
        """Moves the clock on if nothing else will happen. Returns whether the run is over."""
        if self._rows("select id from _lease where task is not null limit 1"):
            return False
        self._rows("select _fire_schedules(_now())")
        with self._transaction():
            # With workers and ledgers locked, what is idle now stays so until the clock has moved.
            self._conn.execute("select from _worker order by owner for no key update")
            self._conn.execute("select _lock_ledgers(array(select resource_id from _ledger))")
            self._conn.execute("select recover()")
            # In binary, since psycopg reads times as text only under the DateStyle ISO.
            cursor = self._conn.cursor(binary=True, row_factory=class_row(_RunState))
            [at] = cursor.execute(_RUN_STATE, [workers])
            if at.busy:
                return False
            if end is None and not at.jobs_left:
                return True
            stops = [at.job_due_at] if end is None else [at.job_due_at, at.schedule_due_at, end]
            if not any(stops):
                raise Unfinished(self._explain("jobs are left that nothing can run"))
            # In UTC: between times of one zone, Python ignores a change of the clocks.
            stop = min(each.astimezone(UTC) for each in stops if each)
            if stop == end and at.now >= end:
                return True
            jump = max(stop - at.now, timedelta())
            self.clock.advance(jump)
            self._conn.execute(
                "update _worker set expires_at = expires_at + %s * interval '1 second'",
                [jump.total_seconds()],
            )
        return False

    def _explain(self, problem: str) -> str:
        rows = self._rows(
            """
            select id, task, (why(id)).reason, count(*) over () from (
                select id, task from _lease union all select id, task from _waiting) requests
            where task is not null order by id desc limit %s
            """,
            _JOBS_EXPLAINED,
        )
        lines = [f"job {id} ({task}): {reason}" for id, task, reason, _ in rows]
        if rows and (more := rows[0][-1] - len(rows)):
            lines.append(f"and {more:,} more")
        return "\n  ".join([problem, *lines])
