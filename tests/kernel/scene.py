"""Seeded choices of resources, requests and settings, for whichever gates are switched on."""

import random
from math import inf

from tests.kernel.calls import seconds
from tests.kernel.gate_model import WORKSPACE, Bucket, Budget, Resource
from tests.kernel.model import KEY_TTL, Request

# The last two are no gates, but keep requests waiting as gates do: workers that serve several
# resources, and tickets whose owners come and go.
GATES = (
    *("weights", "overload", "hosts", "tenants", "fair_share", "rates", "budgets", "workspaces"),
    *("also", "serial", "unique", "workers", "owners"),
)
HOSTS, TENANTS, TASKS = ("h1", "h2"), ("a", "b", "c"), ("x", "y")
ATTACHED = ("h1:1", "h2:1")
DURATIONS = ("aging", "lease_ttl", "queue_timeout")


def sized(capacity):
    return {"unlimited": True} if capacity == inf else {"capacity": capacity}


class Scene:
    def __init__(self, kernel, gates, seed, scale=None):
        self.kernel, self.gates, self.dice = kernel, set(gates), random.Random(seed)
        self.scale = scale or self.pick(1, 1, 3)  # of every limit, so that batches are granted
        several = {"also", "workers"} & self.gates
        self.resources, self.latest = {}, {}
        for name in ("gpu", "licence", "disk")[: self.pick(2, 3) if several else 1]:
            self.resources[name] = self._new_resource(name)
        if "workspaces" in self.gates:
            budgets = {r.budget.name for r in self.resources.values() if r.budget}
            kernel.set_workspace(WORKSPACE, budgets=sorted(budgets))

    def maybe(self, chance, gate=None):
        return (gate is None or gate in self.gates) and self.dice.random() < chance

    def pick(self, *choices):
        return self.dice.choice(choices)

    def some(self, choices):
        return self.dice.sample(list(choices), self.dice.randint(1, len(choices)))

    def any_resource(self):
        return self.pick(*self.resources.values())

    def _new_resource(self, name):
        scale = self.scale
        resource = Resource(name, capacity=scale * self.pick(1, 2, 3, 4))
        settings = {"key_ttl": seconds(KEY_TTL)}
        if self.maybe(0.9, "hosts"):
            resource.per_host = settings["per_host"] = scale * self.pick(1, 2, 3)
            resource.capacity = scale * self.pick(inf, inf, 4)
        if self.maybe(0.8, "tenants"):
            resource.tenant_limit = settings["tenant_limit"] = self.pick(1, 2, 2 * scale)
        if self.maybe(0.9, "fair_share"):
            resource.fair_share = settings["fair_share"] = True
        if self.maybe(0.6, "rates"):
            rules = [Bucket("requests", 2 * scale, 7), Bucket("tokens", 10 * scale, 6)]
            resource.rates = self.some(rules)
            settings["rate"] = ", ".join(map(str, resource.rates))
        if self.maybe(0.6 if resource.rates else 1, "rates"):
            rule = self.pick(("requests", scale, 6), ("tokens", 8 * scale, 9))
            resource.tenant_rates = {tenant: [Bucket(*rule)] for tenant in (*TENANTS, WORKSPACE)}
            settings["tenant_rate"] = str(Bucket(*rule))
        if self.resources and self.maybe(0.5, "budgets"):
            resource.budget = self.any_resource().budget
        elif "budgets" in self.gates:
            limit = scale * self.pick(10, 20)
            resource.budget = Budget(name, limit, self.maybe(0.4), self.maybe(0.6))
            self._set_budget(resource.budget)
        if self.maybe(0.5, "budgets"):
            resource.own_budget, settings["budget"] = resource.budget, resource.budget.name
        self.kernel.register_resource(name, **sized(resource.capacity), **settings)
        return resource

    def _set_budget(self, budget):
        period = "day" if budget.daily else None
        limits = {"tokens": budget.limit}
        self.kernel.set_budget(budget.name, limits, per_tenant=budget.per_tenant, period=period)

    def new_request(self, task, resource=None):
        """Often in the lane of the one before, but with a cost and keys of its own."""
        latest = self.latest.get(task is None)
        if not (latest and self.maybe(0.3)):
            latest = self.latest[task is None] = self._new_lane(task, resource)
        options = dict(latest.options)
        if {"rates", "budgets"} & self.gates and not self.maybe(0.5, "budgets"):
            options["cost"] = {"tokens": self.pick(1, 2, 3, 4, 5, 7, 11)}
        if self.maybe(0.7, "serial"):
            options["serial_key"] = self.pick("s1", "s1", "s1", "s2")
            options |= self.pick({}, {}, {"serial_limit": 2}, {"serial_limit": 3 * self.scale})
        if task and self.maybe(0.7, "unique"):
            options["unique_key"] = self.pick("u1", "u1", "u1", "u2")
            options |= self.pick({}, {}, {"debounce": 0}, {"debounce": 4, "max_debounce": 6})
        return Request(latest.resource, latest.task, options)

    def _new_lane(self, task, resource):
        resource = resource or self.any_resource()
        choices = {
            "priority": (0.4, None, (-5, 3, 10, 95)),
            "interactive": (0.15, None, (True,)),
            "verification": (0.05, None, (True,)),
            "unblocks": (0.1, None, (2, 20)),
            "lease_ttl": (0.3, None, (5, 15)),
            "estimated_input_tokens": (0.3, None, (100, 7)),
            "weight": (0.4, "weights", (2, 2, 3)),
            "queue_timeout": (0.3, "overload", (4, 10)),
            "budget": (0.5, "budgets", (resource.budget and resource.budget.name,)),
            "delay": (0.2 if task else 0, None, (3, 10)),
        }
        options = {
            name: self.pick(*values)
            for name, (chance, gate, values) in choices.items()
            if self.maybe(chance, gate)
        }
        by_tenant = {"tenants", "fair_share", "rates"} & self.gates
        if "budget" in options or self.maybe(0.9 if by_tenant else 0.1):
            options["tenant"] = self.pick(*TENANTS)
        if self.maybe(0.4, "workspaces"):
            options |= {"tenant": WORKSPACE, "by_workspace": True}
        if self.maybe(0.45, "also"):
            others = self.some([name for name in self.resources if name != resource.name])
            options["also"] = {name: 1 + self.maybe(0.2, "weights") for name in others}
        if task:
            options |= {"max_attempts": self.pick(1, 2, 3), "backoff": 0}
        else:
            host = self.pick(*HOSTS)
            options |= {"host": host, "owner": f"{host}:{self.pick(1, 2)}"}
            if "owners" in self.gates and options["owner"] in ATTACHED:
                options["attached"] = True
        return Request(resource.name, task, options)

    def any_usage(self, request):
        used = self.pick(None, None, 0, 2, 9)
        if used and request.tenant == WORKSPACE and "rates" in self.gates:
            used = min(used, request.cost("tokens"))  # the model has no copies of buckets
        return used, None if used is None else {"tokens": used, "input_tokens": used}

    def change_budget(self, budget):
        budget.limit = self.scale * self.pick(10, 20, 40)
        self._set_budget(budget)

    def change_own_budget(self, resource):
        resource.own_budget = budget = self.pick(None, resource.budget, self.any_resource().budget)
        change = {"budget": budget.name} if budget else {"reset": ["budget"]}
        self.kernel.register_resource(resource.name, **change)

    def change_limit(self, resource, now):
        if self.maybe(0.25, "budgets"):
            self.change_own_budget(resource)
        elif resource.per_host and self.maybe(0.3):
            host, capacity = self.pick(*HOSTS), self.pick(0, 1, 2, 4 * self.scale)
            resource.host_capacities[host] = capacity
            self.kernel.set_host(resource.name, host, capacity)
        elif self.maybe(0.25, "tenants"):
            tenant, limit = self.pick(*TENANTS), self.pick(1, 2, 3 * self.scale)
            resource.tenant_limits[tenant] = limit
            self.kernel.set_tenant(resource.name, tenant, limit, share=self.pick(1, 4))
        elif self.maybe(0.2, "rates"):
            self._change_rate(resource, now)
        else:
            self._change_setting(resource)

    def _change_rate(self, resource, now):
        rates = {"rate": [resource.rates], "tenant_rate": list(resource.tenant_rates.values())}
        name = self.pick(*(name for name, parties in rates.items() if any(parties)))
        factor = self.scale * self.pick(1, 2, 4)
        for buckets in rates[name]:
            for bucket in buckets:
                bucket.resize(factor * (5 if bucket.unit == "tokens" else 1), now)
        self.kernel.register_resource(resource.name, **{name: ", ".join(map(str, buckets))})

    def _change_setting(self, resource):
        choices = [
            (None, "capacity", (1, 2, 3, 4 * self.scale, 5 * self.scale, inf)),
            (None, "state", ("available", "paused", "draining")),
            (None, "aging", (None, 1, 5)),
            (None, "interactive_bonus", (4, 100)),
            (None, "lease_ttl", (None, 10, 30)),
            ("tenants", "tenant_limit", (1, 2 * self.scale, inf)),
            ("fair_share", "fair_share", (True, True, False)),
            ("overload", "max_depth", (0, 2, 4 * self.scale, inf)),
            ("overload", "queue_timeout", (5, 15, inf)),
        ]
        _, name, values = self.pick(*(c for c in choices if c[0] is None or c[0] in self.gates))
        value = self.pick(*values)
        if resource.state != "available" and self.maybe(0.7):
            name, value = "state", "available"
        setattr(resource, name, value)
        if name == "capacity":
            change = sized(value)
        elif name == "aging" and value is None:
            change = {"strict_priority": True}
        elif value in (None, inf):
            change = {"reset": [name]}
        else:
            change = {name: seconds(value) if name in DURATIONS else value}
        self.kernel.register_resource(resource.name, **change)
