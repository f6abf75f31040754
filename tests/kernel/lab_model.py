"""A placed resource in plain Python: what it holds, and what fits. It chooses nothing.

It leaves out `also`, runners, and workers that serve several resources.
"""

from collections import Counter
from dataclasses import dataclass, field
from math import inf

DECLARED = {"x": {}, "y": {"timeout": 15, "stop_grace": 1}}  # each task's defaults


@dataclass(eq=False)
class Request:
    task: str | None
    options: dict
    queued_at: float
    id: int = 0
    cancelled: bool = False

    def __post_init__(self):
        self.weight, self.members = self.options.get("weight", 1), self.options.get("hosts", 1)
        self.total, self.tenant = self.weight * self.members, self.options.get("tenant", "")
        self.preemptible = self.options.get("preemptible", False)

    @property
    def priority(self):
        return self.options.get("priority", 0)

    @property
    def kind(self):
        return self.task, self.weight, self.members, self.tenant, self.priority, self.preemptible

    def __repr__(self):
        return f"<{self.id} {self.task or 'ticket'} {self.options}>"


@dataclass(eq=False)
class Lease:
    """A ticket's, a job's or a gang's member's."""

    request: Request = field(repr=False)
    id: int
    token: int = field(repr=False)
    attempt: int
    host: str
    slots: set
    owner: str
    began: float
    ends_by: float
    passed: list = field(repr=False)  # the requests that were waiting when it began
    stopped_for: int | None = None  # the request that has preempted it
    told: str | None = None  # why it must stop


@dataclass(eq=False)
class Worker:
    owner: str
    host: str
    places: int
    tasks: tuple
    lapses_at: float = inf  # once it has died
    seen: int = 0
    granted: int = 0
    allowance: int = 0
    jobs: set = field(default_factory=set)  # the tokens that it has fetched and not given up

    @property
    def is_spent(self):
        """It has a free place, and its offer went to a job that was stopped before it was sent."""
        return self.allowance - self.seen < self.places - len(self.jobs)


@dataclass
class Host:
    capacity: int | None = None
    tags: list = field(default_factory=list)
    disabled_slots: list = field(default_factory=list)


@dataclass
class Hold:
    """What is held back for a request."""

    request: Request
    slots: dict  # by host. Empty: only its tenant's slots, and no numbered ones
    starts_by: float = inf
    promised: bool = False
    preempts: bool = False


class Lab:
    def __init__(self, settings):
        self.settings, self.now = settings, 0
        self.declared, self.workers, self.shares = {}, {}, {}
        self.waiting, self.leases = [], []
        self.permits = settings.get("burst", inf)  # of a rate of one in four seconds
        self.budget, self.binds_all = inf, False

    def __getattr__(self, setting):
        return self.settings.get(setting)

    def advance(self, count):
        self.now += count
        self.permits = min(self.permits + count / 4, self.burst or inf)

    def rank(self, request):
        if self.strict_priority:
            return -request.priority
        return request.queued_at - request.priority * self.aging.total_seconds()

    def place(self, request):
        return self.rank(request), request.queued_at, request.id

    def is_ahead(self, one, other):
        """Under fair share, any tenant may go next."""
        comparable = not self.fair_share or one.tenant == other.tenant
        return comparable and self.place(one) < self.place(other)

    def outranks(self, one, other):
        is_higher = one.priority > other.priority and self.rank(one) < self.rank(other)
        return is_higher and self.is_ahead(one, other)

    def limit(self, request):
        terms = DECLARED.get(request.task, {}) | request.options
        usual = self.default_time_limit.total_seconds() if self.default_time_limit else inf
        return terms.get("timeout", terms.get("time_limit", usual))

    def longest_hold(self, request):
        terms = DECLARED.get(request.task, {}) | request.options
        is_enforced = self.backfill or request.task is None
        return self.limit(request) + terms.get("stop_grace", 10) + 2 if is_enforced else inf

    def host_of(self, name):
        """A resource without slots per host counts as one host."""
        return name if self.per_host else ""

    def slot_count(self, host):
        if not self.per_host:
            return self.capacity
        if host not in self.declared:
            return 0 if self.declared_hosts_only else self.per_host
        own = self.declared[host].capacity
        return self.per_host if own is None else own

    def usable(self, host):
        return set(range(self.slot_count(host))) - {*self.declared.get(host, Host()).disabled_slots}

    def is_shrinking(self):
        return any(max(lease.slots) >= self.slot_count(lease.host) for lease in self.leases)

    def has_stale_offer(self):
        """Whether a live worker has lost a job, and has yet to offer its place."""
        tokens = {lease.token for lease in self.leases}
        return any(k.jobs - tokens for k in self.workers.values() if k.lapses_at == inf)

    def has_tags(self, host, request):
        tags = set(self.declared.get(host, Host()).tags)
        return all(tags & set(either.split("|")) for either in request.options.get("requires", ()))

    def parts(self, slots):
        """How many of the slots lie in each device."""
        return Counter(slot // (self.slots_per_device or 1) for slot in slots).values()

    def largest_fit(self, slots):
        whole, parts = self.slots_per_device or 1, self.parts(slots)
        rest = max((count for count in parts if count < whole), default=0)
        return sum(count for count in parts if count == whole) + rest

    def takers(self, request, host):
        return [
            worker
            for worker in self.workers.values()
            if self.host_of(worker.host) == host
            and worker.lapses_at > self.now
            and request.task in worker.tasks
        ]

    def hosts_for(self, request):
        """Those on which it could run, were they empty."""
        names = {worker.host for worker in self.workers.values()}
        return [
            host
            for host in {self.host_of(name) for name in names if request.task}
            or {self.host_of(request.options.get("host"))} - {None}
            if (request.task is None or self.takers(request, host))
            and self.has_tags(host, request)
            and self.largest_fit(self.usable(host)) >= request.weight
        ]

    def has_place(self, request, host, gone, kept):
        takers = {worker.owner: worker for worker in self.takers(request, host)}
        idle = sum(max(worker.allowance - worker.granted, 0) for worker in takers.values())
        return request.task is None or idle + sum(s.owner in takers for s in gone) > kept

    def has_slots(self, request, host, gone, kept):
        held = {n for s in self.leases if s.host == host and s not in gone for n in s.slots}
        room = self.largest_fit(self.usable(host) - held - kept)
        return min(self.slot_count(host) - len(held), room) >= request.weight

    def holds(self, tenant=None, gone=()):
        staying = [s for s in self.leases if s not in gone]
        return sum(len(s.slots) for s in staying if tenant in (None, s.request.tenant))

    def tenant_room(self, request, gone=()):
        most = self.tenant_limit if self.tenant_limit and request.tenant else inf
        return most - self.holds(request.tenant, gone)

    def is_budgeted(self, request):
        return self.binds_all or "budget" in request.options

    def can_pay(self, request, holds=()):
        budgeted = [self.is_budgeted(each) for each in (request, *(h.request for h in holds))]
        return self.permits >= 1 + len(holds) and (not budgeted[0] or self.budget >= sum(budgeted))

    def fits(self, request, gone=(), holds=(), places=True):
        """Whether it could start, beside those holds, if those leases had ended."""
        own = sum(hold.request.total for hold in holds if hold.request.tenant == request.tenant)
        busy = self.holds(gone=gone) + sum(
            h.request.total for h in holds if h.slots and self.per_host
        )
        if request.total > min(
            self.tenant_room(request, gone) - own, (self.capacity or inf) - busy
        ):
            return False
        count = 0
        for host in self.hosts_for(request):
            kept = [hold.slots[host] for hold in holds if host in hold.slots]
            count += self.has_slots(request, host, gone, set().union(*kept)) and (
                not places or self.has_place(request, host, gone, len(kept))
            )
        return count >= request.members

    def could_ever_run(self, request):
        return self.fits(request, gone=self.leases, places=False)

    def leases_of(self, requests):
        return [lease for lease in self.leases if lease.request in requests]
