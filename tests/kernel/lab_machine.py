"""A state machine that plays a lab's users, workers and operator on a placed resource."""

import random
from math import inf

import psycopg
from psycopg.types.json import Jsonb

from tests.kernel.calls import seconds
from tests.kernel.lab_model import DECLARED, Host, Lab, Request, Worker
from tests.kernel.lab_referee import Referee
from tests.kernel.machine import ALARMED, Traced

FEATURES = ("backfill", "preemption", "gangs", "devices", "hosts", "tenants", "fair_share", "costs")
HOSTS, TENANTS = ("h0", "h1", "h2"), ("a", "b", "c")
FOR_EVER, JOB_TTL = 10**7, 30


class LabMachine:
    def __init__(self, shared, features, seed):
        self.kernel, self.features = Traced(shared.empty()), features
        self.dice = random.Random(seed)
        self.lab = lab = Lab(self.any_settings())
        self.referee = Referee(self.kernel, lab)
        self.joined, self.unseen = 0, False
        self.kernel.register_resource("gpu", lease_ttl=seconds(FOR_EVER), **lab.settings)
        if lab.fair_share:
            lab.shares["a"] = self.pick(1, 2)
            self.kernel.set_tenant("gpu", "a", share=lab.shares["a"])
        if "costs" in features and not lab.rate:
            self.set_budget(6)
            self.bind_all(self.maybe(0.6))
        for host in HOSTS[: self.pick(2, 3, 3)]:
            if lab.per_host and self.maybe(0.9, "hosts"):
                self.set_host(host)
            self.join(host)

    def pick(self, *choices):
        return self.dice.choice(choices)

    def maybe(self, chance, feature=None):
        return (feature is None or feature in self.features) and self.dice.random() < chance

    def any_settings(self):
        per_host = self.pick(4, 4, 8 if "devices" in self.features else 2)
        shapes = [{"per_host": per_host}] * 2 + [{"per_host": per_host, "capacity": 2 * per_host}]
        needs_hosts = self.maybe(0.9, "gangs") or self.maybe(0.9, "hosts")
        settings = dict(self.pick(*shapes, *[{"capacity": 8}] * (not needs_hosts)))
        settings |= self.pick({"strict_priority": True}, {"aging": seconds(self.pick(1, 10))})
        if "backfill" in self.features:
            settings |= {"backfill": True} | self.pick(
                {}, *[{"default_time_limit": seconds(40)}] * 2
            )
        if "devices" in self.features:
            settings["slots_per_device"] = self.pick(2, 4)
        if "per_host" in settings and self.maybe(0.3, "hosts"):
            settings["declared_hosts_only"] = True
        if "tenants" in self.features:
            settings["tenant_limit"] = self.pick(3, 4, 6)
        if "fair_share" in self.features:
            settings["fair_share"] = True
        if self.maybe(0.5, "costs"):
            settings |= {"rate": "15/min", "burst": 4}
        return settings

    def run(self, steps):
        try:
            self.place()
            for _ in range(steps):
                self.step()
            self.calm_down()
            self.outlast_a_stream()
            self.drain()
        except AssertionError:
            print(f"At {self.lab.now} s:", *self.lab.workers.values(), *self.lab.leases, sep="\n")
            for row in self.referee.rows:
                print(
                    self.referee.requests[row.metadata["n"]], row.kept, row.starts_by, row.preempts
                )
                print("   ", self.kernel.rows("select reason from coordinator.why(%s)", row.id))
            raise
        return self.referee.seen

    def place(self):
        """A resource may be placed only from its first request that needs it."""
        self.submit(Request("x", {"preemptible": True, "lease_ttl": JOB_TTL, "backoff": 0}, 0))
        self.settle()

    def step(self):
        lab = self.lab
        chances = {
            self.submit: 9 if len(lab.waiting) < 5 else 1,
            self.finish: 3 * bool(self.held()),
            self.obey: 5 * bool(self.told()),
            self.advance: 4,
            self.cancel: 0.5 * bool(lab.waiting or lab.leases),
            self.update: 0.7 * bool(lab.waiting),
            self.configure: 0.4,
            self.join: 0.5 * (len(self.living()) < 4),
            self.die: 0.3 * (len(self.living()) > 1),
        }
        self.dice.choices(list(chances), list(chances.values()))[0]()
        if self.maybe(0.8):
            self.settle()

    def any_request(self):
        lab, task = self.lab, self.pick("x", "x", "x", "x", "y", None)
        options = {"weight": self.pick(1, 1, 1, 2, 2, 3, 4, lab.per_host or 6)}
        if self.maybe(0.5 if "preemption" in self.features else 0.2):
            options["priority"] = self.pick(-2, 1, 1, 5)
        if self.maybe(0.3 if options.get("priority", 0) > 0 else 0.8, "preemption"):
            options["preemptible"] = True
        if (lab.tenant_limit or lab.fair_share) and self.maybe(0.95):
            options["tenant"] = self.pick(*TENANTS)
        if self.maybe(0.8, "backfill") or self.maybe(0.1):
            options["timeout" if task else "time_limit"] = self.pick(2, 5, 10, 30, 60, 90)
        if self.maybe(0.6):
            options["stop_grace"] = self.pick(0, 1, 3, 20)
        if lab.per_host and self.maybe(0.3, "hosts"):
            options["requires"] = self.pick(["big"], ["new"], ["big|new"], ["big", "new|old"])
        if lab.budget < inf and self.maybe(0.4):
            options["budget"] = "money"
        if task is None:
            options |= {"owner": self.pick("me", "you"), "host": self.pick(*HOSTS)}
        else:
            options |= {"max_attempts": self.pick(1, 2), "backoff": 0, "lease_ttl": JOB_TTL}
            if lab.per_host and self.maybe(0.3, "gangs"):
                options["hosts"] = self.pick(1, 2, 2, 2, 3)
            if self.maybe(0.05):
                options["delay"] = 5
        return Request(task, options, lab.now + options.get("delay", 0))

    def submit(self, request=None):
        request, requests = request or self.any_request(), self.referee.requests
        options = request.options | {"metadata": {"n": len(requests)}}
        try:
            if request.task:
                request.id = self.kernel.enqueue(request.task, {}, "gpu", options=options)
            else:
                request.id = self.kernel.acquire("gpu", options=options).id
        except psycopg.errors.InvalidParameterValue:
            assert not self.lab.could_ever_run(request), f"{request} was refused"
            return
        requests.append(request)
        self.unseen = bool(request.task)
        if not request.task:
            self.referee.follow()

    def living(self):
        return [worker for worker in self.lab.workers.values() if worker.lapses_at == inf]

    def held(self):
        """The leases whose holders live, and know of them."""
        fetched = {token for worker in self.living() for token in worker.jobs}
        return [s for s in self.lab.leases if s.token in fetched or not s.request.task]

    def told(self):
        return [lease for lease in self.held() if lease.told]

    def exchange(self, worker, *finished):
        worker.jobs &= {s.token for s in self.lab.leases} - {each["token"] for each in finished}
        want = worker.places - len(worker.jobs)
        worker.allowance = worker.seen + want
        reply = self.kernel.exchange(worker.owner, Jsonb(finished), want, worker.seen)
        assert reply.refused == []
        self.referee.follow()
        worker.seen, self.unseen = reply.seen, False
        for job in reply.jobs:
            worker.jobs.add(job["token"])

    def settle(self):
        """Those call in who would be told to, or have lost a job."""
        lab = self.lab
        for _ in range(50):
            tokens = {lease.token for lease in lab.leases}
            due = [k for k in self.living() if k.granted > k.seen or k.jobs - tokens or k.is_spent]
            if due or self.unseen:
                self.exchange(self.pick(*due or self.living()))
            elif self.kernel.rows(ALARMED):
                self.recover()
            else:
                break
        else:
            raise AssertionError("the calls do not come to an end")
        self.referee.check_rest()
        for worker in list(lab.workers.values()):
            if worker.lapses_at <= lab.now and all(s.owner != worker.owner for s in lab.leases):
                del lab.workers[worker.owner]

    def recover(self):
        actions = self.kernel.recover().actions
        assert [action for action in actions if action["action"] != "interrupted"] == []
        self.referee.follow()

    def finish(self, lease=None, state=None):
        lease = lease or self.pick(*self.held())
        state = state or self.pick("completed", "completed", "completed", "failed")
        self.referee.reported[lease.token] = state
        if lease.request.task:
            report = {"id": lease.id, "token": lease.token, "state": state}
            self.exchange(self.lab.workers[lease.owner], report)
        else:
            assert self.kernel.release(lease.id, lease.token, state).status == "released"
            self.referee.follow()

    def obey(self):
        self.finish(
            self.pick(*self.told()), self.pick("cancelled", "failed", "failed", "completed")
        )

    def advance(self):
        """Time stops at each moment by which something must have happened."""
        lab = self.lab
        self.settle()
        moments = [s.ends_by for s in lab.leases] + [
            p.starts_by for p in self.referee.promises.values()
        ]
        count = min([self.pick(1, 2, 5, 10, 20), *(at - lab.now for at in moments if at > lab.now)])
        lapsing = any(lab.now < k.lapses_at <= lab.now + count for k in lab.workers.values())
        for lease in self.held():
            # A second loss would make a job run alone.
            if lease.ends_by <= lab.now + count and (lease.attempt > 1 or self.maybe(0.7)):
                self.finish(lease)
        self.settle()
        count = min([count, *(s.ends_by - lab.now for s in lab.leases)])
        if held := self.held():
            self.kernel.renew_many([s.id for s in held], [s.token for s in held])
        self.kernel.advance(count)
        lab.advance(count)
        if lapsing or self.maybe(0.1):  # no alarm rings for an offer that lapses
            self.recover()
        self.settle()

    def cancel(self):
        request = self.pick(*self.lab.waiting, *(lease.request for lease in self.lab.leases))
        request.cancelled = True
        self.kernel.cancel(request.id)
        self.referee.follow()

    def update(self):
        self.settle()
        if not self.lab.waiting:
            return
        request = self.pick(*self.lab.waiting)
        limit = "timeout" if request.task else "time_limit"
        change = self.pick({"priority": self.pick(-2, 0, 1, 5)}, {limit: self.pick(2, 10, 90)})
        request.options |= change
        self.referee.excuse(request)
        self.kernel.update(request.id, changes=change)
        self.referee.follow()

    def set_budget(self, count):
        used = sum(row.used for row in self.kernel.rows("select used from coordinator.budgets"))
        self.kernel.set_budget("money", {"requests": int(used) + count})
        self.lab.budget = count
        if self.lab.waiting:  # what was refused for the sake of another asks again within a second
            self.recover()

    def bind_all(self, does):
        self.lab.binds_all = does
        change = {"budget": "money"} if does else {"reset": ["budget"]}
        self.kernel.register_resource("gpu", **change)

    def set_host(self, name):
        lab, whole = self.lab, self.lab.slots_per_device or 1
        capacity = self.pick(
            *[lab.per_host] * 4, max(lab.per_host - whole, whole), lab.per_host + whole
        )
        disabled = [self.dice.randrange(capacity)] if self.maybe(0.3) else []
        tags = self.pick([], ["big"], ["new"], ["big", "new"], ["big", "old"])
        lab.declared[name] = Host(capacity, tags, disabled)
        self.kernel.set_host("gpu", name, **vars(lab.declared[name]))

    def configure(self):
        lab = self.lab
        self.referee.excuse(*lab.waiting)
        if lab.budget < inf and self.maybe(0.3):
            self.bind_all(not lab.binds_all)
        elif lab.budget < inf and self.maybe(0.7):
            self.set_budget(self.pick(1, 2, 6))
        elif lab.per_host and self.maybe(0.7, "hosts"):
            self.set_host(self.pick(*HOSTS))
        elif lab.tenant_limit or lab.capacity:
            name = self.pick(
                *(name for name in ("tenant_limit", "capacity") if name in lab.settings)
            )
            lab.settings[name] = self.pick(4, 8)
            self.kernel.register_resource("gpu", **{name: lab.settings[name]})
        self.referee.follow()

    def register(self, worker, ttl):
        tasks = {task: DECLARED[task] for task in worker.tasks}
        self.kernel.register_worker(worker.owner, ["gpu"], tasks, worker.host, seconds(ttl))

    def join(self, host=None):
        self.joined += 1
        tasks = self.pick(*[("x", "y")] * 4, ("x",))
        worker = Worker(
            f"w{self.joined}", host or self.pick(*HOSTS), self.pick(1, 2, 8, 8, 8), tasks
        )
        self.lab.workers[worker.owner] = worker
        self.register(worker, FOR_EVER)
        self.exchange(worker)

    def die(self):
        """It renews nothing more, and its offer stands for a few seconds."""
        worker = self.pick(*self.living())
        if all(lease.attempt == 1 for lease in self.lab.leases if lease.owner == worker.owner):
            self.register(worker, 5)
            worker.lapses_at = self.lab.now + 5

    def calm_down(self):
        """With no new requests, preemption comes to an end."""
        lab, seen = self.lab, self.referee.seen
        self.settle()
        most = seen["preemptions"] + 3 * len(lab.waiting + lab.leases)
        while self.told():
            self.finish(self.told()[0], "failed")
            self.settle()
            assert seen["preemptions"] <= most, "preemption goes in circles"
        if lab.budget < inf:
            self.set_budget(1000)
            self.referee.follow()

    def move_on(self):
        if self.held():
            self.finish(self.held()[0], "completed")
        else:
            self.advance()
        self.settle()

    def outlast_a_stream(self):
        """A gang, or a heavy job, starts though a small job always waits for each free slot."""
        lab, usual = self.lab, {"lease_ttl": JOB_TTL, "timeout": 60, "backoff": 0}
        shape = {"hosts": 2} if "gangs" in self.features and lab.per_host else {}
        heavy = Request("x", usual | shape | {"weight": 2, "tenant": "a"}, lab.now)
        self.submit(heavy)
        self.settle()
        stream = []
        for _ in range(200):
            if heavy not in lab.waiting or not lab.could_ever_run(heavy):
                return
            if not any(small in lab.waiting for small in stream):
                stream.append(Request("x", usual | {"tenant": self.pick(*TENANTS)}, lab.now))
                self.submit(stream[-1])
                self.settle()
            else:
                self.move_on()
                self.advance()
        raise AssertionError(f"{heavy} starves")

    def drain(self):
        """A deadlock, or a slot that is held back for nobody, would leave something waiting."""
        lab = self.lab
        self.settle()
        for _ in range(500):
            if not (lab.leases or any(lab.could_ever_run(request) for request in lab.waiting)):
                return
            self.move_on()
        raise AssertionError("not all that could run did")
