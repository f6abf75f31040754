"""A lab whose workers are played by hand, in SQL, on a clock that stands still."""

from types import SimpleNamespace

from psycopg.types.json import Jsonb

from tests.trees.kernel import Kernel

HOUR = 3600
SLACK = 12  # the default grace, and the time to report


class Lab(Kernel):
    """`running` has each granted job by id, with its `host`."""

    def __init__(self, conn, clock):
        super().__init__(conn)
        self.clock = clock
        self.workers = {}
        self.running = {}

    def open(self, hosts=0, places=64, **settings):
        """The resource `gpu`, with one worker on each of the hosts h0, h1…, or on h0 alone."""
        self.call("register_resource", name="gpu", lease_ttl="400 days", **settings)
        for number in range(max(hosts, 1)):
            self.add_worker(f"h{number}", places)
        return self

    def add_worker(self, host, places=64, tasks=None, resources=("gpu",)):
        self.call(
            "register_worker",
            owner=host,
            resources=list(resources),
            tasks=tasks or {"t": {}},
            host=host,
            lease_ttl="400 days",
        )
        self.workers[host] = SimpleNamespace(seen=0, places=places)
        self.exchange(host)

    def exchange(self, host, *finished):
        worker = self.workers[host]
        busy = sum(job.host == host for job in self.running.values())
        reply = self.call(
            "exchange",
            owner=host,
            finished=Jsonb(finished),
            want=worker.places - busy,
            seen=worker.seen,
        )
        worker.seen = reply.seen
        for job in reply.jobs:
            self.running[job["id"]] = SimpleNamespace(**{"options": {}, **job}, host=host)

    def settle(self):
        for host in [*self.workers] * 2:
            self.exchange(host)

    def add(self, **options):
        """Enqueues a job, and lets every worker call in."""
        id = self.enqueue("t", "gpu", **options)
        self.settle()
        return id

    def finish(self, id, **outcome):
        job = self.running.pop(id)
        self.exchange(job.host, {"id": id, "token": job.token, **outcome})
        self.settle()

    def lose(self, host):
        """Its worker dies, and its leases expire."""
        del self.workers[host]
        self.running = {id: job for id, job in self.running.items() if job.host != host}
        for table in ("_lease", "_worker"):
            self.conn.execute(
                f"update coordinator.{table} set expires_at = coordinator._now() where owner = %s",
                [host],
            )
        self.call("recover")
        self.settle()

    def told(self):
        """Why each running job that must stop must do so."""
        answers = {id: self.as_job(job, "renew") for id, job in self.running.items()}
        return {
            id: answer.details.get("stop", "cancelled")
            for id, answer in answers.items()
            if answer.cancel_requested
        }

    def obey(self):
        """All that were told to stop do."""
        for id in self.told():
            self.finish(id, state="cancelled")

    def why(self, id):
        return self.call("why", id=id)

    def starts_in(self, id):
        return (self.why(id).estimated_start - self.clock.now).total_seconds()

    def members(self, id):
        found = [job for job in self.running.values() if job.options.get("part_of") == id]
        return sorted(found, key=lambda job: job.options["gang"]["rank"])

    def history(self, id):
        return self.conn.execute(
            "select state, cause, final from coordinator.history where id = %s order by attempt",
            [id],
        ).fetchall()

    def last(self, id):
        return self.call("inspect", id=id).details
