"""A reference model of admission: plain lists, sorted and summed afresh for every question.

It has no notes, ledger, batches or sleepers. order_model.py says who may go next, and
key_model.py whose turn it is under a key.

It leaves out signals, on_failure, model memory, runners, permits, adaptive rates and a workspace's
use above its estimate of a rate. While a request with `also` waits, it checks limits and causes of
waiting, but not the order across lanes. Under fair share it lets any tenant go next, and batches
may differ from single admissions: in an exact tie, with `also`, or without a capacity.
"""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from tests.kernel.gate_model import MIDNIGHT
from tests.kernel.key_model import merge, pass_turns, stand_in

KEY_TTL = 20
WORKER_TTL = 40
# Requests that agree in all of these never overtake each other.
ALIKE = (
    *("priority", "interactive", "verification", "unblocks"),
    *("tenant", "weight", "also", "owner", "host", "budget"),
)


@dataclass
class Refusals:
    """What may have kept a request waiting at the head of its lane."""

    met: set = field(default_factory=set)
    got_past: set = field(default_factory=set)
    starved: bool = False
    passed_over: bool = False
    paced_until: float = -inf

    def note(self, condition):
        self.starved |= condition in self.got_past
        self.got_past |= self.met - {condition}
        self.met.add(condition)


@dataclass(eq=False)
class Request:
    resource: str
    task: str | None
    options: dict
    args: dict = field(default_factory=dict)
    id: int = 0
    enqueued_at: int = 0
    run_at: int = 0
    queued_at: int = 0
    ready_at: int = 0
    delayed: bool = False
    deadline: float = inf
    lapses_at: float = inf
    attempt: int = 1
    spent: int = 0
    losses: int = 0
    alone: bool = False
    in_line: bool = False  # it has a serial key, and not the turn
    merged: int = 0
    args_from: int = 0
    follows: int | None = None
    refusals: Refusals = field(default_factory=Refusals)

    def __post_init__(self):
        self.tenant = self.options.get("tenant")
        self.weight = self.options.get("weight", 1)
        self.alike = repr([self.task, *map(self.options.get, ALIKE)])
        self.needs = {self.resource: self.weight, **self.options.get("also", {})}
        serial, unique = map(self.options.get, ("serial_key", "unique_key"))
        self.serial_key = serial and (self.resource, self.tenant, serial)
        self.unique_key = unique and (self.resource, self.tenant, self.task, unique)

    @property
    def waits_for(self):
        return "serial_key" if self.in_line else "time" if self.delayed else None

    def is_overdue(self, now):
        return min(self.deadline, self.lapses_at) <= now

    @property
    def lane(self):
        return self.alone, self.alike

    def cost(self, unit):
        implied = self.options.get("estimated_input_tokens", 0)
        return 1 if unit == "requests" else self.options.get("cost", {}).get(unit, implied)

    @property
    def states_cost(self):
        return "cost" in self.options or "estimated_input_tokens" in self.options


@dataclass(eq=False)
class Lease:
    request: Request
    token: int
    owner: str
    host: str
    slots: dict
    admitted_at: int
    ttl: int
    expires_at: int
    fetched: bool
    stop: bool = False
    alone: bool = False
    had_company: bool = False
    charges: dict = field(default_factory=dict)  # by budget


@dataclass(eq=False)
class Worker:
    owner: str
    resources: list
    tasks: tuple
    host: str
    expires_at: int
    seen: int = 0
    allowance: int = 0
    alone: bool = False
    grants: list = field(default_factory=list)
    may_keep_for: list = field(default_factory=list)  # jobs, as of its last call

    @property
    def room(self):
        return 0 if self.alone else self.allowance - len(self.grants)


class Ended(NamedTuple):
    request: Request
    attempt: int
    state: str
    cause: str | None
    token: int | None
    final: bool
    at: int
    waited: int = 0
    ran: int = 0
    used: int = 0


class Model:
    def __init__(self, resources):
        self.now = 0
        self.resources = resources
        self.requests, self.waiting, self.leases, self.history = [], [], [], []
        self.workers, self.keys, self.gone = {}, {}, set()
        self.visiting = set()  # owners that are gone, but for the call that they are making
        # Until a turn sees them: merged enqueues, and those who came to a line or asked in it.
        self.merges, self.newcomers = [], []

    def advance(self, seconds):
        if self.now < MIDNIGHT <= self.now + seconds:
            for budget in self.budgets():
                budget.start_day()
        self.now += seconds

    # Questions

    def budgets(self):
        return {r.budget for r in self.resources.values() if r.budget}

    def live(self):
        return self.waiting + [lease.request for lease in self.leases]

    def depth(self, request):
        """What counts against the maximum depth, for such a request."""
        waiting = [r for r in self.waiting if r.resource == request.resource]
        return len(waiting if request.serial_key else self.queue(request.resource))

    def queue(self, name):
        resource = self.resources[name]
        return sorted(
            (r for r in self.waiting if r.resource == name and not r.waits_for),
            key=lambda r: (-resource.effective_priority(r, self.now), r.queued_at, r.id),
        )

    def position(self, request):
        if request.waits_for:
            return None
        queue = self.queue(request.resource)
        if self.resources[request.resource].fair_share:
            queue = [r for r in queue if r.tenant == request.tenant]
        return queue.index(request) + 1

    def busy(self, name, where=lambda lease: True):
        return sum(lease.request.needs.get(name, 0) for lease in self.leases if where(lease))

    def room_on(self, resource, host):
        return resource.capacity_on(host) - self.busy(resource.name, lambda s: s.host == host)

    def lease_of(self, request, token=None):
        held = (s for s in self.leases if s.request is request and token in (None, s.token))
        return next(held, None)

    def last_attempt(self, request):
        return next((e for e in reversed(self.history) if e.request is request), None)

    def is_live(self, request):
        return request in self.waiting or self.lease_of(request) is not None

    def key_holder(self, request, key):
        first = self.keys.get((request.resource, request.tenant, key))
        if first and (self.is_live(first) or self.last_attempt(first).at + KEY_TTL > self.now):
            return first
        return None

    def lease_ttl(self, request, fallback=600):
        resource = self.resources[request.resource]
        return request.options.get("lease_ttl") or resource.lease_ttl or fallback

    def can_never_run(self, request):
        for name, weight in request.needs.items():
            resource = self.resources[name]
            largest = resource.largest_weight(request.options.get("host"), request.tenant)
            if weight > max(largest, 1):
                return True
            if any(request.cost(b.unit) > b.amount for b in resource.buckets(request.tenant)):
                return True
            if any(request.cost("tokens") > b.limit for b in self.budgets_of(request, name)):
                return True
        return False

    def budgets_of(self, request, name):
        """Those that it meets at one of its resources."""
        resource, is_named = self.resources[name], "budget" in request.options
        named = resource.budget if is_named and name == request.resource else None
        return {named, resource.own_budget} - {None}

    def takers(self, request):
        """The owner and host of each who could run it, if slots were free."""
        if request.task is None:
            owner = request.options["owner"]
            takers = [] if owner in self.gone else [(owner, request.options["host"])]
        else:
            takers = [
                (w.owner, w.host)
                for w in self.workers.values()
                if (request.resource in w.resources and request.task in w.tasks)
                and (w.room > 0 and w.expires_at > self.now)
            ]
        return [
            (owner, host)
            for owner, host in takers
            if all(
                self.resources[name].state != "paused"
                and weight <= self.resources[name].largest_weight(host, request.tenant)
                for name, weight in request.needs.items()
            )
        ]

    def lowest_free(self, name, host, count):
        resource = self.resources[name]
        if resource.capacity == inf and resource.per_host is None:
            return []
        neighbours = [s for s in self.leases if resource.per_host is None or s.host == host]
        held = {slot for lease in neighbours for slot in lease.slots.get(name, [])}
        return sorted(set(range(len(held) + count)) - held)[:count]

    # Changes

    def schedule(self, request):
        resource, options = self.resources[request.resource], request.options
        request.enqueued_at = self.now
        delay = max(options.get("delay", 0), options.get("debounce", 0))
        request.run_at = request.queued_at = request.ready_at = self.now + delay
        request.delayed = delay > 0
        request.deadline = request.ready_at + options.get("queue_timeout", resource.queue_timeout)
        if request.task is None:
            request.lapses_at = self.now + self.lease_ttl(request)

    def submit(self, request):
        self.requests.append(request)
        self.waiting.append(request)
        self.join_line(request)

    def keep_key(self, key, request):
        if key:
            self.keys[request.resource, request.tenant, key] = request

    def join_line(self, request):
        request.in_line = request.serial_key is not None
        self.newcomers.append(request)

    def leave_line(self, request):
        pass_turns(self, request, self.gone | self.visiting, since=self.now)

    def keep_waiting(self, request):
        if request.task is None and not request.is_overdue(self.now):
            request.lapses_at = max(request.lapses_at, self.now + self.lease_ttl(request))
            self.newcomers += [request] * request.in_line

    def grant(self, request, owner, host, token, slots):
        worker = self.workers[owner] if request.task else None
        ttl = self.lease_ttl(request, WORKER_TTL if worker else 600)
        lease = Lease(request, token, owner, host, slots, self.now, ttl, self.now + ttl, not worker)
        self.waiting.remove(request)
        self.leases.append(lease)
        if worker:
            worker.grants.append(lease)
            worker.alone = lease.alone = request.alone
        for name in request.needs:
            self.resources[name].last_token = token
            for bucket in self.resources[name].buckets(request.tenant):
                bucket.take(request.cost(bucket.unit), self.now)
        # A budget is paid once, at the first resource that has it.
        for name in sorted(self.resources, key=lambda name: name != request.resource):
            if name in request.needs:
                for budget in self.budgets_of(request, name) - lease.charges.keys():
                    lease.charges[budget] = budget.charge(request, name)

    def renew(self, lease):
        lease.expires_at = self.now + lease.ttl

    def end(self, lease, state, cause=None, *, retry=True, spend=True, delay=0, used=None):
        request = lease.request
        self.leases.remove(lease)
        if lease.stop and state != "completed" and not spend:
            state = cause = "cancelled"
        request.spent += spend
        again = (
            (request.task is not None and state in ("failed", "interrupted"))
            and (retry and not lease.stop)
            and (not spend or request.spent < request.options["max_attempts"])
        )
        cause = cause or {"failed": "error", "cancelled": "cancelled"}.get(state)
        outcome = (request, request.attempt, state, cause, lease.token, not again, self.now)
        waited, ran = lease.admitted_at - request.ready_at, self.now - lease.admitted_at
        self.history.append(Ended(*outcome, waited, ran, used or 0))
        for charge in lease.charges.values():
            charge.running = False
        if used is not None:
            self._settle(lease, used)
        if state != "interrupted" or not again:
            request.losses, request.alone = 0, False
        if again:
            self.requeue(request, delay)
        else:
            self.leave_line(request)

    def lose(self, lease):
        request = lease.request
        if request.task and lease.fetched:
            limit = request.options["max_attempts"]
            if lease.had_company and limit > 1 and not request.alone:
                request.losses += 1
                request.alone = request.losses >= min(max(limit - request.spent - 1, 2), 5)
                request.spent -= 1
            else:
                request.spent += request.losses
                request.losses, request.alone = 0, False
        self.end(lease, "interrupted", "lease_expired", spend=lease.fetched)

    def deliverable(self, worker):
        """Its unacknowledged grants, and their last number. One that runs alone may wait."""
        held = [s for s in worker.grants if s in self.leases]
        new = [s for s in worker.grants[worker.seen :] if s in held]
        if new and new[-1].alone and len(held) > 1 and new[-1].admitted_at + 300 > self.now:
            return new[:-1], len(worker.grants) - 1
        return new, len(worker.grants)

    def _settle(self, lease, used):
        request = lease.request
        for name in request.needs:
            for bucket in self.resources[name].buckets(request.tenant):
                if bucket.unit == "tokens":
                    bucket.take(used - request.cost("tokens"), self.now)
        for budget, charge in lease.charges.items():
            budget.settle(charge, used, (lease.admitted_at < MIDNIGHT) == (self.now < MIDNIGHT))

    def requeue(self, request, delay=0):
        request.attempt += 1
        request.queued_at = max(request.enqueued_at, request.run_at)
        request.refusals = Refusals()
        request.ready_at, request.delayed, request.deadline = self.now + delay, delay > 0, inf
        self.waiting.append(request)

    def retry(self, request):
        request.spent, request.run_at = 0, self.now
        self.requeue(request)
        self.join_line(request)

    def withdraw(self, request, cause):
        self.waiting.remove(request)
        request.losses, request.alone = 0, False
        self.history.append(
            Ended(request, request.attempt, "cancelled", cause, None, True, self.now)
        )
        if cause == "cancelled" and request.attempt == 1:
            self.merges = [each for each in self.merges if each.follows != request.id]
        self.leave_line(request)

    def see_news(self, name):
        """A merged enqueue whose job has started by now is followed by another."""
        for enqueue in sorted((r for r in self.merges if r.resource == name), key=lambda r: r.id):
            self.merges.remove(enqueue)
            if job := stand_in(self, enqueue):
                merge(job, enqueue, self.now)
                self.newcomers += [job] * job.in_line
            else:
                self.submit(enqueue)
        for request in [r for r in self.newcomers if r.resource == name]:
            self.newcomers.remove(request)
            pass_turns(self, request, self.gone)

    def expire(self, name):
        """Do what the time that has passed calls for, and return the leases that it ended."""
        expired = [
            s for s in self.leases if s.request.resource == name and s.expires_at <= self.now
        ]
        for owner in {lease.owner for lease in expired if lease.request.task}:
            jobs = [s for s in self.leases if s.owner == owner and s.fetched]
            for lease in jobs:
                lease.had_company |= len(jobs) > 1
        for lease in expired:
            self.lose(lease)
        for request in [r for r in self.waiting if r.resource == name]:
            request.delayed = request.ready_at > self.now
            if request.is_overdue(self.now):
                late = request.deadline <= request.lapses_at
                self.withdraw(request, "deadline" if late else "waiter_lapsed")
        return expired
