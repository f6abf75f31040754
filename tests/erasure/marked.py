"""Puts a marker wherever a tenant can put text, through the public SQL, and finds it again."""

import base64
import hashlib
import uuid
from datetime import timedelta

from psycopg.types.json import Jsonb

from tests.support import wait_until

DAY = timedelta(days=1)
COLUMNS = """
    select relname as table, attname as column from pg_class
    join pg_attribute on attrelid = pg_class.oid and attnum > 0 and not attisdropped
    join pg_type on pg_type.oid = atttypid
    left join pg_type element on element.oid = pg_type.typelem
    where relnamespace = 'coordinator'::regnamespace
        and relkind in ('r', 'p') and not relispartition
        -- All but numbers, booleans, times, ranges and ids.
        and coalesce(element.typcategory, pg_type.typcategory) not in ('N', 'B', 'D', 'T', 'R')
        and coalesce(element.typname, pg_type.typname) not in ('uuid', 'xid8', 'pg_snapshot')
"""


def places(kernel, marker):
    """The columns in which the marker stands, as text or as bytes."""
    query = " union ".join(
        f"(select '{table}.{column}' from coordinator.{table} where \"{column}\"::text ~ $1)"
        for table, column in kernel.rows(COLUMNS)
    )
    return set(kernel.column(query.replace("$1", f"'{marker}|{marker.encode().hex()}'")))


def maintain_until(kernel, condition):
    """Some of maintenance waits for open transactions, in every database of the server."""

    def maintained():
        kernel.run("update coordinator._housekeeping set next_at = '-infinity'")
        kernel.maintain()
        return condition()

    wait_until(maintained, timeout=60, interval=0.002)


def take(kernel, task, resource="default"):
    """Run the next job of a task under a long lease, and return its id and token."""
    worker = kernel.worker(f"worker-{uuid.uuid4().hex}", [resource], [task], lease_ttl=DAY)
    [job] = worker.exchange(want=1)
    worker.exchange()
    return job["id"], job["token"]


def say(kernel, job, text):
    data = base64.b64encode(text.encode() + b"\xff").decode()
    chunk = {"id": job[0], "token": job[1], "sequence": 0, "stream": "stdout", "data": data}
    return kernel.append_output(Jsonb([chunk]))


def set_up(kernel):
    kernel.register_resource("hosts", per_host=1)
    kernel.set_budget("spend", {"usd": 100}, per_tenant=True)


class Marked:
    """One tenant's work. Its tasks are named after it, so that it takes no other's jobs."""

    def __init__(self, kernel, tenant, marker):
        self.kernel, self.tenant, self.marker = kernel, tenant, marker
        self.text = {"text": marker}
        self.holding = []
        self._keys = (f"{marker}-{number}" for number in range(1000))

    def options(self, **more):
        named = dict.fromkeys(("agent", "mission", "assignment", "execution"), self.marker)
        return named | {"tenant": self.tenant, "metadata": self.text} | more

    def task(self, name):
        return f"{self.tenant}.{name}"

    def enqueue(self, name, resource="default", **more):
        options = self.options(trace=self.text, secrets=[self.marker], **more)
        return self.kernel.enqueue(
            self.task(name), self.text, resource, idempotency_key=next(self._keys), options=options
        )

    def start(self, name, **more):
        self.enqueue(name, **more)
        return take(self.kernel, self.task(name))

    def fail(self, job):
        ending = {"id": job[0], "token": job[1], "state": "failed", "retry": False}
        ending |= {"error": f"ValueError: {self.marker}", "cause": self.marker}
        query = "select owner from coordinator.leases where id = %s"
        self.kernel.exchange(self.kernel.value(query, job[0]), Jsonb([ending]), 0)

    def work(self, job):
        """All that a running job can record."""
        kernel, marker = self.kernel, self.marker
        kernel.record_step(*job, marker, self.text)
        kernel.report_progress(*job, 1, 2, marker)
        say(kernel, job, marker)
        claim = kernel.claim_receipt(*job, marker, Jsonb(next(self._keys)), remember=True)
        kernel.complete_receipt(*job, claim.receipt, claim.lease, f'"{marker}"')
        claim = kernel.claim_receipt(*job, marker, Jsonb(next(self._keys)))
        kernel.fail_receipt(*job, claim.receipt, claim.lease, marker, marker)
        kernel.signal(job[0], marker, self.text, marker)
        kernel.wait_for_signal(*job, marker, key=marker)

    def ended(self):
        """Leaves nothing live. Returns the ids that the rest hang on."""
        kernel, marker = self.kernel, self.marker
        root = self.start("root", serial_key=marker, tree_budget={"calls": 9})
        self.work(root)
        kernel.charge_tree(*root, marker, {"calls": 1})
        kernel.spawn_many(*root, marker, self.task("child"), Jsonb([self.text] * 2))
        kernel.spawn_many(*root, next(self._keys), self.task("child"), Jsonb([]))
        child = take(kernel, self.task("child"))
        kernel.spawn(*child, marker, self.task("grandchild"), self.text)
        kernel.complete(*take(kernel, self.task("grandchild")), self.text)
        kernel.release(*child, result=self.text)
        self.fail(take(kernel, self.task("child")))
        kernel.release(*root, result=self.text, usage={"input_tokens": 7, "note": marker})
        for id in kernel.column(
            "select id from coordinator.leases where task like %s", "%grandchild"
        ):
            kernel.finish(id)

        handler = {"task": self.task("alert"), "options": {"metadata": self.text}}
        failed = self.start("fails", on_failure=handler)
        self.fail(failed)
        kernel.release(*take(kernel, self.task("alert")))

        merged = [self.enqueue("merged", unique_key=marker, debounce=0) for _ in range(2)]
        kernel.release(*take(kernel, self.task("merged")))

        options = self.options(budget="spend", cost={"usd": 1})
        ticket = kernel.acquire("default", idempotency_key=next(self._keys), options=options)
        kernel.release(ticket.id, ticket.token, "failed", error=marker)
        lock = kernel.lock(marker, tenant=self.tenant)
        kernel.release(lock.id, lock.token)

        command = kernel.submit(
            "default", ["echo", marker], f"/{marker}", {"A": marker}, marker, options=self.options()
        )
        kernel.cancel(command)
        return [
            root[0],
            failed[0],
            merged[0],
            ticket.id,
            lock.id,
            command,
            self._gang(),
            self._runner(),
        ]

    def _gang(self):
        kernel = self.kernel
        workers = [
            kernel.worker(f"{self.tenant}-{host}", ["hosts"], [self.task("gang")], host=host)
            for host in ("h1", "h2")
        ]
        for worker in workers:
            worker.exchange(want=1)
        gang = self.enqueue("gang", "hosts", hosts=2)
        members = {job["id"]: job for worker in workers * 2 for job in worker.exchange(want=1)}
        assert len(members) == 2
        for member in members.values():
            kernel.meet(member["id"], member["token"], self.text)
            say(kernel, (member["id"], member["token"]), self.marker)
        for member in members.values():
            kernel.release(member["id"], member["token"], result=self.text)
        for worker in workers:
            kernel.unregister_worker(worker.owner)
        return gang

    def _runner(self):
        kernel, marker = self.kernel, self.marker
        token = kernel.create_token("runner", self.tenant)
        names = ("workflowRunId", "workflowRunAttemptId", "jobId", "jobExecutionId", "projectId")
        event = dict.fromkeys(names, marker) | {"workspaceId": self.tenant, "requiredLabels": ["x"]}
        id = kernel.job_queued(event)["id"]
        session = kernel.register_runner(token.id, Jsonb(["x"]))
        claimed = kernel.claim_job(session["session_id"], marker)
        lease = kernel.authenticate(hashlib.sha256(claimed["lease_token"].encode()).hexdigest())
        kernel.write_output(lease.subject, 0, "stdout", marker)
        kernel.finish_job(lease.subject, {"state": "failed", "error": marker, "cause": marker})
        return id

    def batch(self):
        kernel, name = self.kernel, f"{self.tenant}-lines"
        kernel.create_batch(name, "default", f"/{self.marker}")
        lines = Jsonb([{"line": line, "command": self.marker} for line in (1, 2)])
        kernel.add_batch_lines(name, lines, options=self.options())
        job = take(kernel, f"shell:{name}")
        kernel.write_batch_output(*job, "stdout", 0, self.marker.encode())
        kernel.release(*job)
        return name

    def live(self):
        """Jobs that wait, sleep and run, and what belongs to no job."""
        kernel, marker = self.kernel, self.marker
        job = self.start("sleeps")
        kernel.sleep(*job, marker, DAY)
        kernel.release(*job, "suspended")
        job = self.start("awaits")
        kernel.wait_for_signal(*job, marker, key=marker)
        kernel.release(*job, "suspended")
        job = self.start("runs")
        self.work(job)
        kernel.spawn(*job, marker, self.task("child"), self.text)
        kernel.complete(*job, self.text)
        lock = kernel.lock(marker, tenant=self.tenant, lease_ttl=DAY)
        kernel.lock(marker, tenant=self.tenant, lease_ttl=DAY)
        self.holding += [job, (lock.id, lock.token)]

        kernel.reserve("spend", marker, {"usd": 1}, self.tenant)
        for name in (marker, f"{marker}-dropped"):
            for args in (self.text, {"then": marker}):
                kernel.set_schedule(name, "0 0 1 1 *", "report", args, options=self.options())
        kernel.drop_schedule(f"{marker}-dropped")
        kernel.run_schedule(marker)
        self.enqueue("later", delay=3600)
        for _ in range(2):  # last, so that no turn has seen the second
            self.enqueue("unmerged", unique_key=marker, debounce=3600)

    def stop(self):
        """What runs ends, with its last words."""
        for job in self.holding:
            say(self.kernel, job, self.marker)
            self.kernel.release(*job, "failed", error=self.marker)


def pass_days(kernel, clock, days):
    """Until what has ended is in the archive."""
    clock.advance(days * DAY.total_seconds())
    maintain_until(kernel, lambda: not kernel.rows("select from coordinator._history"))
