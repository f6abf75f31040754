"""The model's resources and gates, in exact arithmetic. Times are seconds from the start."""

from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from math import inf
from typing import Any

MIDNIGHT = 60
WORKSPACE, MAX_PRIORITY = "w", 100


@dataclass
class Bucket:
    unit: str
    amount: int
    period: int
    missing: Fraction = Fraction(0)
    at: int = 0
    drawn: bool = False

    def level(self, now):
        refilled = Fraction((now - self.at) * self.amount, self.period)
        return self.amount - max(self.missing - refilled, 0)

    def take(self, units, now):
        self.missing, self.at = max(self.amount - self.level(now) + units, 0), now
        self.drawn = True

    def resize(self, amount, now):
        self.missing = max(amount - self.level(now), 0) if self.drawn else 0
        self.amount, self.at = amount, now

    def need(self, request):
        """A cost above an amount that has since been lowered goes when the bucket is full."""
        return min(request.cost(self.unit), self.amount)

    def allows(self, request, kept, now):
        return self.level(now) - sum(r.cost(self.unit) for r in kept) >= self.need(request)

    def fits_at(self, request, now):
        return now + (self.need(request) - self.level(now)) * Fraction(self.period, self.amount)

    def __str__(self):
        return f"{self.amount} {self.unit}/{self.period}s"


@dataclass(eq=False)
class Charge:
    request: Any
    resource: str  # through which it came under the budget
    amount: Fraction
    reported: int | None = None
    running: bool = True


@dataclass(eq=False)
class Budget:
    name: str
    limit: int
    per_tenant: bool
    daily: bool
    used: dict = field(default_factory=Counter)
    charges: list = field(default_factory=list)

    def account(self, request):
        return request.tenant if self.per_tenant else None

    def alike(self, request, resource):
        like = (resource, request.task, request.tenant)
        return [
            c
            for c in self.charges
            if (c.resource, c.request.task, c.request.tenant) == like and not c.request.states_cost
        ]

    def lately_used(self, request, resource):
        """What the last ten like it that stated no cost have reported."""
        return [c.reported for c in self.alike(request, resource) if c.reported is not None][-10:]

    def cost(self, request, resource):
        if request.states_cost or not (used := self.lately_used(request, resource)):
            return request.cost("tokens")
        return min(round(Fraction(sum(used), len(used)), 9), self.limit)

    def allows(self, request, resource, kept=()):
        accounts = {self.account(request), request.tenant}  # a workspace may have a debt of its own
        asking = [request, *(r for r in kept if self.account(r) == self.account(request))]
        asked = sum(self.cost(r, resource) for r in asking)
        if not request.states_cost:  # its like that were charged nothing will use as much
            uncharged = [c for c in self.alike(request, resource) if c.running and not c.amount]
            asked += len(uncharged) * self.cost(request, resource)
        return sum(self.used[each] for each in accounts) + asked <= self.limit

    def charge(self, request, resource):
        self.charges.append(charge := Charge(request, resource, self.cost(request, resource)))
        self.used[self.account(request)] += charge.amount
        return charge

    def settle(self, charge, used, same_day):
        request, charge.reported, difference = charge.request, used, used - charge.amount
        fits = difference <= 0 or self.used[self.account(request)] + difference <= self.limit
        if request.tenant == WORKSPACE and not fits:
            self.used[WORKSPACE] += difference
        elif difference > 0 or same_day or not self.daily:
            self.used[self.account(request)] += difference

    def start_day(self):
        if self.daily:
            for account, used in self.used.items():
                self.used[account] = max(used - self.limit, 0)


@dataclass
class Resource:
    name: str
    capacity: float = inf
    per_host: int | None = None
    tenant_limit: float = inf
    fair_share: bool = False
    state: str = "available"
    aging: int | None = 1
    interactive_bonus: int = 100
    lease_ttl: int | None = None
    queue_timeout: float = inf
    max_depth: float = inf
    host_capacities: dict = field(default_factory=dict)
    tenant_limits: dict = field(default_factory=dict)
    rates: list = field(default_factory=list)
    tenant_rates: dict = field(default_factory=dict)
    budget: Budget | None = None  # that its requests may name
    own_budget: Budget | None = None  # that binds them unasked
    last_token: int = 0

    def is_limited(self):
        by_tenant = self.tenant_limit < inf or self.tenant_limits or self.fair_share
        by_rate = self.rates or self.tenant_rates
        return bool(self.capacity < inf or self.per_host or by_tenant or by_rate)

    def capacity_on(self, host):
        if self.per_host is None:
            return inf
        if host is None:
            return max([self.per_host, *self.host_capacities.values()])
        return self.host_capacities.get(host, self.per_host)

    def limit_of(self, tenant):
        return inf if tenant is None else self.tenant_limits.get(tenant, self.tenant_limit)

    def largest_weight(self, host, tenant):
        return min(self.capacity, self.capacity_on(host), self.limit_of(tenant))

    def buckets(self, tenant):
        return self.tenant_rates.get(tenant, []) + self.rates

    def static_priority(self, options):
        asked = (
            options.get("priority", 0)
            + self.interactive_bonus * options.get("interactive", False)
            + 200 * options.get("verification", False)
            + min(50 * options.get("unblocks", 0), 500)
        )
        return min(asked, MAX_PRIORITY) if options.get("by_workspace") else asked

    def effective_priority(self, request, now):
        aged = Fraction(now - request.queued_at, self.aging) if self.aging else 0
        return self.static_priority(request.options) + aged
