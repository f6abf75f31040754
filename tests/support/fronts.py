"""The async client and plain SQL, dressed as the sync client, so that one test drives all three."""

import asyncio
import contextlib
import inspect
import threading
from collections.abc import AsyncIterator
from datetime import timedelta
from types import SimpleNamespace

import psycopg
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb

from coordinator import AsyncJob, AsyncJobs, AsyncLease, AsyncTicket, Record, errors
from tests.support import pooling


@contextlib.contextmanager
def loop_in_a_thread():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


class Awaited:
    """Runs each method of an async object on a loop, and waits for it."""

    def __init__(self, target, loop):
        self._target, self._loop = target, loop

    def __getattr__(self, name):
        value = getattr(self._target, name)
        if not inspect.ismethod(value):
            return value
        return lambda *args, **kwargs: self._call(value, *args, **kwargs)

    def __enter__(self):
        self._call(self._target.__aenter__)
        return self

    def __exit__(self, *exception):
        self._call(self._target.__aexit__, *exception)

    def __len__(self):
        return len(self._target)

    def __bool__(self):
        return bool(self._target)

    def __getitem__(self, index):
        return Awaited(self._target[index], self._loop)

    def _call(self, method, *args, **kwargs):
        async def call():
            value = method(*map(_unwrapped, args), **{k: _unwrapped(v) for k, v in kwargs.items()})
            return await value if inspect.isawaitable(value) else value

        value = asyncio.run_coroutine_threadsafe(call(), self._loop).result()
        if isinstance(value, AsyncIterator):
            return iter(lambda: self._call(anext, value, None), None)
        if isinstance(value, AsyncLease | AsyncTicket | AsyncJob | AsyncJobs):
            return Awaited(value, self._loop)
        return value


def _unwrapped(value):
    return value._target if isinstance(value, Awaited) else value


class PlainSql:
    """What a user of psql would type. It shares no code with the library but the error classes."""

    ERRORS = {  # noqa: RUF012
        "CO001": errors.UnknownResource,
        "CO002": errors.LeaseLost,
        "CO003": errors.ResourceDraining,
        "CO004": errors.QueueFull,
        "CO007": errors.CapacityMismatch,
        "CO008": errors.UnknownRequest,
        "CO009": errors.TooLarge,
        "22023": errors.InvalidArgument,
    }

    def __init__(self, dsn, host="here", lease_ttl=600):
        self._conn = pooling.connect(dsn, autocommit=True, row_factory=dict_row)
        self._host, self._lease_ttl = host, lease_ttl

    def close(self):
        self._conn.close()

    def call(self, function, *args, conn=None, **named):
        named = {name: value for name, value in named.items() if value is not None}
        places = ["%s"] * len(args) + [f'"{name}" => %s' for name in named]
        values = [Jsonb(v) if isinstance(v, dict) else v for v in [*args, *named.values()]]
        try:
            cursor = (conn or self._conn).cursor(row_factory=dict_row)
            cursor.execute(f"select * from coordinator.{function}({', '.join(places)})", values)
        except psycopg.Error as error:
            raise self.ERRORS[error.sqlstate](error.diag.message_primary) from error
        return Record(cursor.fetchone())

    def __getattr__(self, function):
        return lambda *args, **named: self.call(function, *args, **named)

    def register_resource(self, name, capacity=None, aging=None, **settings):
        if aging is not None:
            settings |= {"strict_priority": aging == "off"}
            settings |= {} if aging == "off" else {"aging": aging}
        for duration in settings.keys() & {"aging", "lease_ttl", "queue_timeout"}:
            settings[duration] = timedelta(seconds=settings[duration])
        self.call("register_resource", name, capacity=capacity, **settings)

    def resource_for(self, backend, model):
        return self.call("resource_for", backend, model).resource_for

    def request(self, resource, idempotency_key=None, **options):
        options = {"default_lease_ttl": self._lease_ttl} | options
        row = self.call(
            "acquire", resource, host=self._host, idempotency_key=idempotency_key, options=options
        )
        return SqlTicket(self, row)

    def enqueue(self, task, args=None, resource=None, idempotency_key=None, conn=None, **options):
        named = {"resource": resource, "idempotency_key": idempotency_key, "options": options}
        return SimpleNamespace(
            id=self.call("enqueue", task, args or {}, conn=conn, **named).enqueue
        )

    def enqueue_many(self, task, args, resource=None, idempotency_keys=None, **options):
        named = {"resource": resource, "idempotency_keys": idempotency_keys, "options": options}
        return SimpleNamespace(
            ids=self.call("enqueue_many", task, Jsonb(args), **named).enqueue_many
        )

    def resources(self):
        return self._view("resources", "name")

    def resource(self, name):
        return self._view("resources", "name", name=name)[0]

    def queue(self, resource):
        return self._view("queue", "position", resource=resource)

    def leases(self, resource):
        return self._view("leases", "slot", resource=resource)

    def history(self, **filters):
        return self._view("history", "finished_at, id, attempt", **filters)

    def status(self):
        return SimpleNamespace(
            totals=self._view("totals", "1")[0], agents=self._view("agents", "agent")
        )

    def _view(self, view, order, **filters):
        where = " and ".join(["true"] + [f"{column} = %({column})s" for column in filters])
        query = f"select * from coordinator.{view} where {where} order by {order}"
        return [Record(row) for row in self._conn.execute(query, filters)]


class SqlTicket:
    def __init__(self, sql, row):
        self._sql, self.id, self.position = sql, row.id, row.position

    def status(self):
        return self._sql.call("admission_status", self.id)

    def poll(self):
        row = self.status()
        self.position = row.position
        if row.status == "terminal":
            kind = {"deadline": errors.QueueDeadlinePassed, "cancelled": errors.RequestCancelled}
            raise kind.get(row.details.get("cause"), errors.RequestEnded)(row.state)
        return SqlLease(self._sql, row) if row.status == "admitted" else None

    def cancel(self):
        self._sql.call("cancel", self.id)


class SqlLease:
    def __init__(self, sql, row):
        self._sql, self._usage = sql, None
        self.id, self.token, self.slot = row.id, row.token, row.slot
        self.slots = tuple(row.details["slots"])
        self.also = {name: tuple(slots) for name, slots in row.details.get("also", {}).items()}

    @property
    def cancel_requested(self):
        return self._sql.call("renew", self.id, self.token).cancel_requested

    def record_usage(self, **usage):
        self._usage = usage

    def assert_fence(self, conn):
        self._sql.call("assert_fence", self.id, self.token, conn=conn)

    def release(self, state=None, error=None):
        named = {"state": state, "error": error, "usage": self._usage}
        if self._sql.call("release", self.id, self.token, **named).status == "lease_lost":
            raise errors.LeaseLost(self.id)
