"""Looks at the views while a run goes on: at which gates requests wait, and what could run."""

import contextlib
import threading

import psycopg
from psycopg.rows import dict_row

from tests.chaos import journal, limits
from tests.support.replication import APPLICATION

_EVERY = 0.25
_GATES = """
    select distinct resource, (coordinator.why(id)).gate from coordinator.queue
    where resource <> 'bulk' and position <= 4"""
_PROMISED = """
    select id, attempt, extract(epoch from estimated_start - clock_timestamp())::float8 as seconds
    from (select id as asked, attempt from coordinator.queue where promised_start is not null) held,
        coordinator.why(asked)
    where reason like '%is promised%'"""
# Jobs of one kind wait in order, so the first of `bulk` stands for the rest.
VIEWS = {
    "queue": """
        select id, resource, task, tenant, weight, host, also, metadata, position
        from coordinator.queue
        where position <= case resource when 'bulk' then 1 else 100 end""",
    "leases": """
        select resource, tenant, weight, host, also from coordinator.leases
        where resource <> 'bulk'""",
    "resources": "select name, capacity, busy from coordinator.resources",
    "workers": "select host, resources, idle from coordinator.workers",
    "rates": "select resource, tenant, unit, available, retry_at is not null as blocked"
    " from coordinator.rates where available is not null",
    "budgets": "select remaining::float8 from coordinator.budgets"
    f" where budget = '{limits.BUDGET}'",
}


class Watcher(threading.Thread):
    """It only reads, so it wakes nobody."""

    def __init__(self, world):
        super().__init__(daemon=True)
        self.is_calm = False
        self.gates = set()  # at which a request has been seen to wait
        self._world, self._stopped = world, threading.Event()

    def stop(self):
        self._stopped.set()
        self.join()

    def run(self):
        while not self._stopped.wait(_EVERY):
            with contextlib.suppress(psycopg.OperationalError), self._connect() as conn:
                while not self._stopped.wait(_EVERY):
                    self._look(conn)

    def _connect(self):
        return psycopg.connect(
            self._world.dsn,
            autocommit=True,
            row_factory=dict_row,
            application_name=APPLICATION,
            target_session_attrs="read-write",
        )

    def _look(self, conn):
        conn.execute("begin isolation level repeatable read")
        for row in conn.execute(_GATES):
            journal.note("waited", **row)
            self.gates.add(row["gate"])
        for row in conn.execute(_PROMISED):
            journal.note("promised", **row)
        if self.is_calm:
            views = {name: conn.execute(query).fetchall() for name, query in VIEWS.items()}
            journal.note("snapshot", **views)
        conn.execute("commit")
