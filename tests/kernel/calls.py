"""The SQL functions as Python calls, and what tests need to stage races and to count their cost."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from psycopg.rows import namedtuple_row
from psycopg.types.json import Jsonb

from tests.support import pooling, wait_until

# A minute before midnight, so that tests which let time pass also change partition and period.
START = datetime(2031, 3, 1, 23, 59, tzinfo=UTC)


def seconds(count):
    return timedelta(seconds=count)


@contextlib.contextmanager
def refused(sqlstate, match=None):
    with pytest.raises(psycopg.Error, match=match) as caught:
        yield
    assert caught.value.sqlstate == sqlstate, caught.value


def _statement(function, positional, named):
    places = ["%s"] * len(positional) + [f'"{name}" => %s' for name in named]
    values = [Jsonb(v) if isinstance(v, dict) else v for v in (*positional, *named.values())]
    return f"select * from coordinator.{function}({', '.join(places)})", values


class Kernel:
    """One connection. `kernel.acquire("gpu", priority=1)` calls that function and gives its row."""

    def __init__(self, dsn):
        self.dsn = dsn
        self.conn = pooling.connect(dsn, autocommit=True, row_factory=namedtuple_row)
        self.pid = self.conn.info.backend_pid

    def __getattr__(self, function):
        def call(*positional, **named):
            row = self.conn.execute(*_statement(function, positional, named)).fetchone()
            return row[0] if row is not None and len(row) == 1 else row

        return call

    def run(self, query, *values):
        return self.conn.execute(query, values or None)

    def rows(self, query, *values):
        return self.run(query, *values).fetchall()

    def column(self, query, *values):
        return [row[0] for row in self.rows(query, *values)]

    def value(self, query, *values):
        return self.run(query, *values).fetchone()[0]

    def begin(self, isolation="read committed"):
        self.run(f"begin isolation level {isolation}")
        return self

    def commit(self):
        self.run("commit")

    def advance(self, count):
        self.run("update public.test_clock set now = now + %s", seconds(count))

    def buffers(self, function, *positional, **named):
        """Make a call, and return how many pages it touched."""
        query, values = _statement(function, positional, named)
        explained = self.value(f"explain (analyze, buffers, format json) {query}", *values)
        plan = explained[0]["Plan"]
        return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]

    def resource(self, name="gpu"):
        return self.rows("select * from coordinator.resources where name = %s", name)[0]

    def running(self):
        return self.column("select id from coordinator.leases order by token")

    def waiting(self):
        return self.column("select id from coordinator.queue order by resource, position, id")

    def attempts(self, id):
        query = "select state, cause from coordinator.history where id = %s order by attempt"
        return [tuple(row) for row in self.rows(query, id)]

    def finish(self, id, **named):
        token = self.value("select token from coordinator.leases where id = %s", id)
        assert self.release(id, token, **named).status == "released"

    def enqueue_copies(self, count, resource="gpu", task="work", **options):
        for done in range(0, count, 10_000):
            args = Jsonb([{}] * min(count - done, 10_000))
            ids = self.enqueue_many(task, args, resource, options=options)
        return ids

    def worker(self, owner="worker", resources=("gpu",), tasks=("work",), **named):
        self.register_worker(owner, list(resources), {task: {} for task in tasks}, **named)
        return Worker(self, owner)

    def hints(self, owner):
        """What this listening connection has been sent so far."""
        self.ping(owner, "end")  # notifications arrive in commit order, so this one is the last
        heard = []
        for notification in self.conn.notifies(timeout=30, stop_after=1):
            heard.append(json.loads(notification.payload))
        assert heard.pop() == {"ping": "end"}
        return heard

    @contextlib.contextmanager
    def blocked(self, call, by):
        """Start a call on this connection, and enter once it waits for the other's transaction."""
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(call)
            try:
                query = """select from pg_locks
                    where not granted and pg_backend_pid() = any(pg_blocking_pids(pid))"""
                wait_until(lambda: future.done() or by.rows(query), interval=0.002)
                assert not future.done(), f"it did not wait: {future.result()}"
                yield future
            finally:
                by.conn.rollback()


class Worker:
    """Keeps `seen` between exchanges."""

    def __init__(self, kernel, owner):
        self.kernel, self.owner, self.seen, self.reply = kernel, owner, 0, None

    def _arguments(self, finished, want, report):
        endings = [{"id": job["id"], "token": job["token"], **report} for job in finished]
        return self.owner, Jsonb(endings), want, self.seen

    def exchange(self, finished=(), want=0, **report):
        self.reply = self.kernel.exchange(*self._arguments(finished, want, report))
        self.seen = self.reply.seen
        return self.reply.jobs

    def hand_off_cost(self, job):
        """Finish one job and take the next. Returns the pages touched, and that job."""
        cost = self.kernel.buffers("exchange", *self._arguments([job], 1, {}))
        (following,) = self.exchange()
        return cost, following


def ids(jobs):
    return [job["id"] for job in jobs]
