"""Playing a worker by hand, in SQL, so that a test decides the order of events."""

import uuid
from types import SimpleNamespace

import psycopg
import pytest
from psycopg.types.json import Jsonb

RESOURCES = ["default", "one", "other"]


def refused(sqlstate, match):
    return pytest.raises(psycopg.Error, match=match, check=lambda e: e.sqlstate == sqlstate)


class Kernel:
    def __init__(self, conn):
        self.conn = conn

    def rows(self, function, **arguments):
        named = ", ".join(f'"{name}" => %({name})s' for name in arguments)
        values = {k: Jsonb(v) if isinstance(v, dict) else v for k, v in arguments.items()}
        return self.conn.execute(
            f"select * from coordinator.{function}({named})", values
        ).fetchall()

    def call(self, function, **arguments):
        return self.rows(function, **arguments)[0]

    def enqueue(self, task, resource="default", **options):
        return self.call("enqueue", task=task, resource=resource, options=options).enqueue

    def take(self, *tasks, want=1, release=None, resources=RESOURCES):
        """The jobs that a new worker for these tasks is given. It then wants no more."""
        owner = uuid.uuid4().hex
        declared = {task: {} for task in tasks}
        options = {"release": release}
        self.call(
            "register_worker", owner=owner, resources=resources, tasks=declared, options=options
        )
        reply = self.call("exchange", owner=owner, want=want)
        self.call("exchange", owner=owner, want=0, seen=reply.seen)
        return [SimpleNamespace(**job) for job in reply.jobs]

    def run(self, task, **options):
        (job,) = self.take(task, **options)
        return job

    def start(self, task, resource="default", **options):
        self.enqueue(task, resource, **options)
        return self.run(task)

    def as_job(self, job, function, **arguments):
        return self.call(function, id=job.id, token=job.token, **arguments)

    def end(self, job, state="completed", **arguments):
        assert self.as_job(job, "release", state=state, **arguments).status == "released"

    def spawn(self, job, key, task, args=None, resource=None, **options):
        arguments = {"args": args or {}, "resource": resource, "options": options}
        return self.as_job(job, "spawn", key=key, task=task, **arguments).child

    def fan_out(self, job, key, task, count, resource=None, **more):
        args = Jsonb([{"n": n} for n in range(count)])
        page = self.as_job(
            job, "spawn_many", key=key, task=task, args=args, resource=resource, **more
        )
        return page.children

    def suspend(self, job, keys=None):
        assert self.as_job(job, "await_children", keys=keys).status == "suspend"
        self.end(job, "suspended")

    def state(self, id):
        return self.call("tree", id=id, max_children=0).state

    def count(self, table):
        return self.conn.execute(f"select count(*) from coordinator.{table}").fetchone()[0]

    def left_over(self):
        """Rows that only live jobs should have."""
        self.call("recover")
        tables = ("_mail", "_mark", "_dependency", "_waiting", "_lease", "_lane")
        queue = self.conn.execute("select queued, delayed from coordinator.totals").fetchone()
        counts = {table: self.count(table) for table in tables} | queue._asdict()
        return {name: count for name, count in counts.items() if count}
