"""Makes history on a stopped clock, through the public functions and with none of the replay."""

import heapq
import itertools
import random
from datetime import timedelta

from psycopg.types.json import Jsonb

FOR_EVER = timedelta(days=400)


class Past:
    def __init__(self, kernel, clock):
        self.kernel, self.clock = kernel, clock
        self.start, self.now, self.stops_in = clock.now, 0.0, 0
        self.events, self.order = [], itertools.count()
        self.workers, self.plans, self.held, self.ids = {}, {}, {}, []

    def declare(self, name="gpu", **settings):
        self.kernel.apply({"resources": {name: {"lease_ttl": "400d", **settings}}})

    def hire(self, name, host=None, places=1000, resources=("gpu",), **declared):
        self.kernel.register_worker(name, list(resources), {"t": declared}, host, FOR_EVER)
        self.workers[name] = {"seen": 0, "places": places}

    def at(self, time, happen, *arguments, **named):
        heapq.heappush(self.events, (time, next(self.order), lambda: happen(*arguments, **named)))

    def job(self, *runs, resource="gpu", ending=None, **options):
        """Each attempt but the last ends as `ending` says."""
        self.ids.append(id := self.kernel.enqueue("t", None, resource, options=options))
        self.plans[id] = list(runs), ending

    def ticket(self, run, resource="gpu", **options):
        id = self.kernel.acquire(resource, options={"owner": "me", **options}).id
        self.ids.append(id)
        self.plans[id] = [run], None

    def busy(self, count, make, seed=1, over=100):
        """`make(chance, seconds)` submits one request."""
        chance = random.Random(seed)
        for _ in range(count):
            self.at(chance.uniform(0, over), make, chance, chance.uniform(2, 30))

    def run(self, until=1e9):
        while self.events and self.events[0][0] < until:
            time, _, happen = heapq.heappop(self.events)
            self.clock.advance(max(time - self.now, 0))
            self.now = max(time, self.now)
            happen()
            self._settle()

    def waits(self, resource="gpu"):
        """Their mean and 95th percentile, as a DBA would ask for them."""
        query = """
            select avg(wait), percentile_cont(0.95) within group (order by wait), count(*)
            from coordinator.history, cast(extract(epoch from waited) as float) wait
            where admitted_at is not null and gang is null and (resource = %s or also ? %s)"""
        return tuple(self.kernel.rows(query, resource, resource)[0])

    def _exchange(self, name, *finished):
        worker = self.workers[name]
        running = sum(lease.owner == name for lease in self.held.values())
        want = max(worker["places"] - running, 0)
        worker["seen"] = self.kernel.exchange(name, Jsonb(finished), want, worker["seen"]).seen

    def _settle(self):
        self._see_leases()
        for name in self.workers:
            self._exchange(name)
            self._see_leases()
        self.kernel.recover()
        self._see_leases()
        query = "select min(least(due_at, alarm_at)) from coordinator._ledger"
        if alarm := self.kernel.value(query):
            time = (alarm - self.start).total_seconds() + 1e-5
            if self.now < time < 5000 and (not self.events or time < self.events[0][0]):
                self.at(time, lambda: None)

    def _see_leases(self):
        query = """select id, token, owner, task, gang, stop_reason from coordinator.leases
            where weight > 0"""
        for lease in self.kernel.rows(query):
            if lease[:2] not in self.held:
                self.at(self.now + self.plans[lease.gang or lease.id][0][0], self._end, lease)
            if lease.stop_reason == "preempted":
                self.at(self.now + self.stops_in, self._end, lease, preempted=True)
            self.held[lease[:2]] = lease

    def _end(self, lease, preempted=False):
        if self.held.pop(lease[:2], None) is None:
            return
        runs, ending = self.plans[lease.gang or lease.id]
        report = {"id": lease.id, "token": lease.token}
        if preempted:
            report["state"] = "interrupted"
        elif len(runs) > 1:
            runs.pop(0)
            report |= ending(lease)
        if lease.task is None:
            self.kernel.release(**report)
        else:
            self._exchange(lease.owner, report)
