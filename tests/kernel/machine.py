"""A state machine that makes the same calls on the database and on the model."""

import sys
from math import inf

import psycopg
from hypothesis import note
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from psycopg.types.json import Jsonb

from tests.kernel.calls import refused, seconds
from tests.kernel.gate_model import WORKSPACE, Bucket, Budget, Resource
from tests.kernel.model import KEY_TTL, WORKER_TTL, Model, Request, Worker
from tests.kernel.referee import STATES, Referee, at

HOSTS, TENANTS, TASKS = ("h1", "h2"), ("a", "b", "c"), ("x", "y")
DURATIONS = ("aging", "lease_ttl", "queue_timeout")

# Rules choose with a seeded generator. Hypothesis's own draws favour the smallest values and
# switch rules off, so that too few runs would fill a resource and queue behind it.
dice = st.randoms(use_true_random=True)


class Traced:
    """Has Hypothesis print the calls that led to a failure."""

    def __init__(self, kernel):
        self._kernel, self.rows = kernel, kernel.rows

    def __getattr__(self, function):
        def call(*positional, **named):
            note(f"{function}{positional} {named or ''}")
            answer = getattr(self._kernel, function)(*positional, **named)
            note(f"    {answer}"[:200])
            return answer

        return call


class AdmissionMachine(RuleBasedStateMachine):
    def __init__(self, shared, gates):
        super().__init__()
        self.kernel, self.gates = Traced(shared.empty()), set(gates)
        self.requests, self.joined = [], 0

    def maybe(self, chance, gate=None):
        return (gate is None or gate in self.gates) and self.dice.random() < chance

    def pick(self, *choices):
        return self.dice.choice(choices)

    @initialize(dice=dice)
    def register(self, dice):
        self.dice = dice
        names = ("gpu", "licence", "disk")[: self.pick(2, 3) if "also" in self.gates else 1]
        self.model = Model([self.new_resource(name) for name in names])
        self.referee = Referee(self.kernel, self.model)
        for name in names:
            self.join(name)

    def new_resource(self, name):
        resource = Resource(name, capacity=self.pick(1, 2, 3, 4))
        settings = {"key_ttl": seconds(KEY_TTL)}
        if self.maybe(0.8, "hosts"):
            resource.per_host = settings["per_host"] = self.pick(1, 2, 3)
            resource.capacity = self.pick(inf, inf, 4)
        if self.maybe(0.7, "tenants"):
            resource.tenant_limit = settings["tenant_limit"] = self.pick(1, 2)
        if self.maybe(0.8, "fair_share"):
            resource.fair_share = settings["fair_share"] = True
        if self.maybe(0.7, "rates"):
            rules = [Bucket("requests", 2, 7), Bucket("tokens", 10, 6)]
            resource.rates = self.dice.sample(rules, self.pick(1, 2))
            settings["rate"] = ", ".join(map(str, resource.rates))
        if self.maybe(0.5, "rates"):
            rule = self.pick(("requests", 1, 6), ("tokens", 8, 9))
            resource.tenant_rates = {tenant: [Bucket(*rule)] for tenant in TENANTS}
            settings["tenant_rate"] = str(Bucket(*rule))
        if "budgets" in self.gates:
            resource.budget = Budget(self.pick(10, 20), self.maybe(0.4), self.maybe(0.6))
            self.set_budget(resource)
        if "workspaces" in self.gates:
            self.kernel.set_workspace(WORKSPACE, budgets=[resource.name])
        self.kernel.register_resource(name, **self.sized(resource.capacity), **settings)
        return resource

    def sized(self, capacity):
        return {"unlimited": True} if capacity == inf else {"capacity": capacity}

    def set_budget(self, resource):
        budget = resource.budget
        period = "day" if budget.daily else None
        limits = {"tokens": budget.limit}
        self.kernel.set_budget(resource.name, limits, per_tenant=budget.per_tenant, period=period)

    def any_resource(self):
        return self.pick(*self.model.resources.values())

    def any_request(self):
        live = self.model.waiting + [lease.request for lease in self.model.leases]
        return self.pick(*(live if live and self.maybe(0.8) else self.requests))

    def any_token(self):
        """Mostly a token that holds a lease, and sometimes one that did."""
        held = [(lease.request, lease.token) for lease in self.model.leases]
        past = [(ended.request, ended.token) for ended in self.model.history if ended.token]
        return self.pick(*(held if held and self.maybe(0.85) else held + past))

    @rule()
    def step(self):
        model = self.model
        has_tokens = model.leases or any(ended.token for ended in model.history)
        chances = {
            self.acquire: 5 if len(model.waiting) < 8 else 1,
            self.enqueue: 4 if len(model.waiting) < 8 else 1,
            self.exchange: 6 * bool(model.workers),
            self.release: 5 * bool(has_tokens),
            self.renew: 1 * bool(has_tokens),
            self.ask: 2 * bool(self.requests),
            self.cancel: 1.5 * bool(self.requests),
            self.retry: 0.7 * bool(self.requests),
            self.advance: 3,
            self.recover: 0.5,
            self.crash: 0.7 * bool(model.workers),
            self.configure: 2,
            self.join: 1 * (len(model.workers) < 3),
            self.leave: 0.3 * bool(model.workers),
        }
        self.dice.choices(list(chances), list(chances.values()))[0]()

    @precondition(lambda self: hasattr(self, "referee"))
    @invariant()
    def views_agree(self):
        self.referee.check_views()

    def new_request(self, task):
        resource = self.any_resource()
        choices = {
            "priority": (0.4, None, (-5, 3, 10, 95)),
            "interactive": (0.15, None, (True,)),
            "verification": (0.05, None, (True,)),
            "unblocks": (0.1, None, (2, 20)),
            "lease_ttl": (0.3, None, (5, 15)),
            "estimated_input_tokens": (0.3, None, (100, 7)),
            "weight": (0.4, "weights", (2, 2, 3)),
            "queue_timeout": (0.3, "overload", (4, 10)),
            "budget": (0.7, "budgets", (resource.name,)),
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
        if self.maybe(0.5, "workspaces"):
            options |= {"tenant": WORKSPACE, "by_workspace": True}
        if {"rates", "budgets"} & self.gates:
            options["cost"] = {"tokens": self.pick(1, 2, 3, 4, 5, 7, 11)}
        if self.maybe(0.45, "also"):
            others = [name for name in self.model.resources if name != resource.name]
            others = self.dice.sample(others, self.dice.randint(1, len(others)))
            options["also"] = {name: 1 + self.maybe(0.2, "weights") for name in others}
            self.recover()  # see `advance`
        if task:
            options |= {"max_attempts": self.pick(1, 2, 3), "backoff": 0}
        else:
            host = self.pick(*HOSTS)
            options |= {"host": host, "owner": f"{host}:{self.pick(1, 2)}"}
        return Request(resource.name, task, options)

    def any_key(self):
        return self.pick("k1", "k2") if self.maybe(0.2) else None

    def refusals(self, request, is_new, first):
        draining = [
            name for name in request.needs if self.model.resources[name].state == "draining"
        ]
        applies = {
            "22023": self.model.can_never_run(request),
            "CO014": first is not None and first.task != request.task,
            "CO003": any(is_new or name != request.resource for name in draining),
        }
        return {sqlstate for sqlstate, does in applies.items() if does}

    def submit(self, call, refusals, may_be_full=False):
        try:
            answer = call()
        except psycopg.Error as error:
            if error.sqlstate not in refusals and not (may_be_full and error.sqlstate == "CO004"):
                raise
            return None
        assert not refusals
        return answer

    def acquire(self):
        model, request, key = self.model, self.new_request(None), self.any_key()
        name, max_depth = request.resource, model.resources[request.resource].max_depth
        if max_depth < inf:
            self.recover()  # a refusal undoes its own turn, so let that turn have nothing to do
        first = model.key_holder(request, key)
        answer = self.submit(
            lambda: self.kernel.acquire(name, idempotency_key=key, options=request.options),
            self.refusals(request, not first, first),
            may_be_full=not first and len(model.queue(name)) >= max_depth,
        )
        if answer and first:
            self.asked(first, answer)
        elif answer:
            self.add(request, answer.id, key)
            self.asked(request, answer)
            assert answer.status != "queued" or len(model.queue(name)) <= max_depth

    def enqueue(self):
        model, like = self.model, self.new_request(self.pick(*TASKS))
        resource = model.resources[like.resource]
        keys = [self.any_key(), *[None] * self.pick(0, 0, 1, 2)]
        firsts = [model.key_holder(like, key) for key in keys]
        added = firsts.count(None)
        refusals = self.refusals(like, added > 0, firsts[0])
        has_idle_slots = resource.capacity < inf and resource.state != "paused"
        idle = max(resource.capacity - model.busy(resource.name), 0) if has_idle_slots else 0
        depth = len(model.queue(resource.name)) + added - idle
        if added and "delay" not in like.options and depth > resource.max_depth:
            refusals.add("CO004")
        arguments = (like.task, Jsonb([{}] * len(keys)), resource.name, keys, like.options)
        ids = self.submit(lambda: self.kernel.enqueue_many(*arguments), refusals)
        for id, key, first in zip(ids or [], keys, firsts, strict=False):
            if first:
                assert id == first.id
            else:
                self.add(Request(like.resource, like.task, like.options), id, key)
        self.referee.owed.add(resource.name)

    def add(self, request, id, key):
        assert all(id > earlier.id for earlier in self.requests)
        request.id = id
        self.requests.append(request)
        self.model.submit(request, key)

    def ask(self):
        request = self.any_request()
        if self.maybe(0.3):
            self.referee.check_admission(self.kernel.inspect(request.id), request)
            waits = request in self.model.waiting
            position = self.model.position(request) if waits else None
            assert self.kernel.why(request.id).position == position
        else:
            self.asked(request, self.kernel.admission_status(request.id))

    def asked(self, request, answer):
        if request in self.model.waiting:
            self.model.keep_waiting(request)
            self.referee.follow(request.resource)
        self.referee.check_admission(answer, request)

    def renew(self):
        request, token = self.any_token()
        answer = self.kernel.renew(request.id, token)
        if lease := self.model.lease_of(request, token):
            self.model.renew(lease)
            assert answer[:3] == ("renewed", at(lease.expires_at), lease.stop)
        else:
            assert answer[:3] == ("lease_lost", None, False)

    def was_released(self, token, request):
        return any(
            (ended.request, ended.token) == (request, token) and ended.cause != "lease_expired"
            for ended in self.model.history
        )

    def any_usage(self):
        used = self.pick(None, None, 0, 2, 9)
        return used, None if used is None else {"tokens": used, "input_tokens": used}

    def release(self, lease=None, state=None):
        request, token = (lease.request, lease.token) if lease else self.any_token()
        state, (used, usage) = state or self.pick("completed", *STATES), self.any_usage()
        answer = self.kernel.release(request.id, token, state, usage=usage)
        if lease := self.model.lease_of(request, token):
            self.model.end(lease, state, used=used)
            self.referee.follow(*request.needs)
        assert answer.status == ("released" if self.was_released(token, request) else "lease_lost")

    def cancel(self):
        request = self.any_request()
        status = self.kernel.cancel(request.id).status
        if lease := self.model.lease_of(request):
            assert status == "running"
            lease.stop = True
        elif request in self.model.waiting:
            assert status == "cancelled"
            self.model.withdraw(request, "cancelled")
        else:
            assert status == "not_found"
            return
        self.referee.follow(request.resource)

    def retry(self):
        model, request = self.model, self.pick(*self.requests)
        if "also" in request.options:
            self.recover()  # see `advance`
        if model.is_live(request):
            assert self.kernel.retry(request.id).status == "not_ended"
        elif request.task is None or model.last_attempt(request).state == "completed":
            assert self.kernel.retry(request.id).status == "not_retryable"
        elif model.resources[request.resource].state == "draining":
            with refused("CO003"):
                self.kernel.retry(request.id)
        else:
            assert self.kernel.retry(request.id).status == "queued"
            request.spent, request.queued_at = 0, model.now
            model.requeue(request)
            self.referee.follow(request.resource)

    def advance(self, count=None):
        count = count or self.pick(1, 1, 2, 3, 5, 10, 20)
        self.kernel.advance(count)
        self.model.advance(count)
        self.referee.owed |= self.model.resources.keys()
        # Which other resources get a turn on behalf of `also` is the kernel's choice. With nothing
        # left to expire, the model need not know.
        live = self.model.waiting + [lease.request for lease in self.model.leases]
        if any("also" in request.options for request in live):
            self.recover()

    def crash(self):
        """A worker takes what it can and stops renewing, twice over."""
        self.enqueue()
        worker = self.pick(*self.model.workers.values())
        for _ in range(2):
            self.exchange(worker, 5)
            self.advance(WORKER_TTL)
            self.recover()
        self.exchange(worker, 5)

    def recover(self):
        report = self.kernel.recover()
        expired = self.referee.follow(*self.model.resources)
        assert report.inconsistent == []
        assert {action["id"] for action in report.actions} <= {s.request.id for s in expired}
        assert "also" in self.gates or report.requests_reconciled == len(expired)

    def configure(self):
        resource = self.any_resource()
        if resource.per_host and self.maybe(0.3):
            host, capacity = self.pick(*HOSTS), self.pick(0, 1, 2, 4)
            resource.host_capacities[host] = capacity
            self.kernel.set_host(resource.name, host, capacity)
        elif self.maybe(0.25, "tenants"):
            tenant, limit = self.pick(*TENANTS), self.pick(1, 2, 3)
            resource.tenant_limits[tenant] = limit
            self.kernel.set_tenant(resource.name, tenant, limit, share=self.pick(1, 4))
        elif self.maybe(0.3, "budgets"):
            self.recover()  # so that nothing is left to expire in a turn that may not happen
            resource.budget.limit = self.pick(10, 20, 40)
            self.set_budget(resource)
            self.referee.owed.add(resource.name)  # it gets a turn only if the budget held it back
            self.referee.follow()
            return
        else:
            self.change_setting(resource)
        self.referee.follow(resource.name)

    def change_setting(self, resource):
        choices = [
            (None, "capacity", (1, 2, 3, 4, 5, inf)),
            (None, "state", ("available", "paused", "draining")),
            (None, "aging", (None, 1, 5)),
            (None, "interactive_bonus", (4, 100)),
            (None, "lease_ttl", (None, 10, 30)),
            ("tenants", "tenant_limit", (1, 2, inf)),
            ("fair_share", "fair_share", (True, True, False)),
            ("overload", "max_depth", (0, 2, 4, inf)),
            ("overload", "queue_timeout", (5, 15, inf)),
        ]
        _, name, values = self.pick(*(c for c in choices if c[0] is None or c[0] in self.gates))
        value = self.pick(*values)
        if resource.state != "available" and self.maybe(0.7):
            name, value = "state", "available"
        setattr(resource, name, value)
        if name == "capacity":
            change = self.sized(value)
        elif name == "aging" and value is None:
            change = {"strict_priority": True}
        elif value in (None, inf):
            change = {"reset": [name]}
        else:
            change = {name: seconds(value) if name in DURATIONS else value}
        self.kernel.register_resource(resource.name, **change)

    def join(self, name=None):
        self.joined += 1
        owner, host, tasks = f"w{self.joined}", self.pick(*HOSTS), self.pick(TASKS, TASKS, ("x",))
        name = name or self.any_resource().name
        self.kernel.worker(owner, [name], tasks, host=host, lease_ttl=seconds(WORKER_TTL))
        self.model.workers[owner] = Worker(owner, name, tasks, host, self.model.now + WORKER_TTL)

    def leave(self):
        worker = self.model.workers.pop(self.pick(*self.model.workers))
        self.kernel.unregister_worker(worker.owner)
        unfetched = [s for s in worker.grants if s in self.model.leases and not s.fetched]
        for lease in unfetched:
            self.model.end(lease, "interrupted", "shutdown", spend=False)
        self.referee.follow(worker.resource, *(n for s in unfetched for n in s.request.needs))

    def any_report(self):
        used, usage = self.any_usage()
        report = {"state": self.pick("completed", "completed", "failed", *STATES)}
        if report["state"] != "completed":
            report |= self.pick({}, {}, {"retry": False}, {"spend": False}, {"delay": 5})
        return report, used, usage

    def exchange(self, worker=None, want=None):
        model = self.model
        worker = worker or self.pick(*model.workers.values())
        want = want or self.pick(0, 1, 1, 2, 3, 5)
        worker.allowance, worker.expires_at = worker.seen + want, model.now + WORKER_TTL
        finished, lost, turns = [], set(), {worker.resource}
        for lease in worker.grants[worker.seen :]:
            if lease in model.leases and lease.stop and not lease.fetched:
                model.end(lease, "cancelled", spend=False)
                turns |= lease.request.needs.keys()
            elif lease in model.leases:
                model.renew(lease)
        for lease in worker.grants[: worker.seen]:
            if not self.maybe(0.6 if lease in model.leases else 0.1):
                continue
            report, used, usage = self.any_report()
            finished.append({"id": lease.request.id, "token": lease.token, "usage": usage} | report)
            if lease in model.leases:
                model.end(lease, used=used, **report)
                turns |= lease.request.needs.keys()
            elif not self.was_released(lease.token, lease.request):
                lost.add((lease.token, "lease_lost"))
        worker.alone = worker.alone and worker.grants[-1] in model.leases

        reply = self.kernel.exchange(worker.owner, Jsonb(finished), want, worker.seen)
        self.referee.follow(*turns)
        delivered, sent = model.deliverable(worker)
        assert sorted((j["id"], j["token"], j["attempt"]) for j in reply.jobs) == sorted(
            (lease.request.id, lease.token, lease.request.attempt) for lease in delivered
        )
        assert {(answer["token"], answer["status"]) for answer in reply.refused} == lost
        assert reply.seen == sent
        for lease in delivered:
            lease.fetched = True
        if self.maybe(0.85):  # or else the reply is lost
            worker.seen = reply.seen

    def teardown(self):
        """Let all that can run do so: a deadlock or a leaked slot would leave something waiting."""
        if sys.exc_info()[0] is None and hasattr(self, "referee"):
            self.recover()
            while self.model.leases:
                self.release(self.pick(*self.model.leases), "completed")
            self.referee.check_views()
