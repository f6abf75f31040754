"""A state machine that plays the gateway, and holds calls by token to their budgets and holds.

It does not say who goes next. It asks of each grant, failure and wait whether it had a cause.
"""

import hashlib
import random
from collections import Counter
from dataclasses import dataclass, field
from math import inf

import psycopg

from tests.kernel.gate_model import MIDNIGHT
from tests.kernel.machine import Traced
from tests.residency.fleet import Host

RUNTIMES = {"big": "cloud", "mini": "cloud", "other": "spare", "small": "rt", "free": "rt"}
PRICES = {"big": (2, 3), "mini": (0, 1), "other": (1, 1), "small": (1, 2)}  # usd a token
SHORT_TTL, FOR_EVER = 4, 10**6


def cost(kind, model, tokens):
    prices = PRICES.get(model, (0, 0)) if kind == "usd" else (1, 1)
    return sum(price * count for price, count in zip(prices, tokens, strict=True))


@dataclass(eq=False)
class Budget:
    name: str
    kind: str
    limit: int
    per_tenant: bool
    period: str | None
    used: Counter = field(default_factory=Counter)

    def account(self, call):
        return call.tenant if self.per_tenant else None


@dataclass(eq=False)
class Call:
    model: str
    tenant: str
    budgets: set
    tokens: tuple
    open_ended: bool
    impatient: bool
    ttl: int
    id: int = 0
    token: int = 0
    charged: dict = field(default_factory=dict)  # by budget
    refundable: set = field(default_factory=set)  # where it was charged in this period

    def most(self, budget):
        return cost(budget.kind, self.model, self.tokens)

    def least(self, budget):
        tokens = (self.tokens[0], 1) if self.open_ended else self.tokens
        return cost(budget.kind, self.model, tokens)


class CallMachine:
    def __init__(self, shared, seed):
        self.kernel, self.dice = Traced(kernel := shared.empty()), random.Random(seed)
        self.now, self.held_until, self.seen = 0, Counter(), Counter()
        self.waiting, self.running, self.records = [], [], {}
        self.parallel, self.capacity = self.pick(2, 50, 50), self.pick(inf, inf, 4)
        self.team, self.own = self.new_budget("team"), self.new_budget("own")
        self.declare_models(kernel.conn)
        self.carrier = self.pick("inference", "inference", "runtime:cloud", "inference:big")
        self.kernel.register_resource(self.carrier, unlimited=True, budget="team")
        if self.capacity < inf:  # remote calls then take `inference` through `also`
            self.kernel.register_resource("inference", capacity=self.capacity)
        self.keys = {}
        for tenant, settings in {"a": {}, "b": {"budget": "own"}, "c": {"budget": "own"}}.items():
            self.kernel.set_workspace(tenant, budgets=["own"])
            secret = kernel.create_token("client", tenant, settings=settings).secret
            self.keys[tenant] = hashlib.sha256(secret.encode()).hexdigest()

    def pick(self, *choices):
        return self.dice.choice(choices)

    def new_budget(self, name):
        kind, limit = self.pick("usd", "usd", "tokens"), self.pick(30, 60)
        budget = Budget(name, kind, limit, self.pick(False, False, True), self.pick(None, "day"))
        self.set_budget(budget)
        return budget

    def set_budget(self, budget):
        limits = {"requests": None, budget.kind: budget.limit}
        self.kernel.set_budget(budget.name, limits, budget.per_tenant, budget.period)

    def declare_models(self, conn):
        def models(runtime, **settings):
            names = [model for model in RUNTIMES if RUNTIMES[model] == runtime]
            return {name: {"parallel": self.parallel, **settings} for name in names}

        host = Host(conn, "a", 10, models("rt", memory=1, pinned=True, url="http://127.0.0.1:9"))
        assert host.settle() == ["free", "small"]
        for runtime in ("cloud", "spare"):
            self.kernel.set_runtime(runtime, "http://127.0.0.1:9/v1", models(runtime))
        for model, prices in PRICES.items():
            self.kernel.set_model(model, *(price * 10**6 for price in prices))

    def run(self, steps):
        try:
            for _ in range(steps):
                chances = {
                    self.call: 8 if len(self.waiting) < 6 else 1,
                    self.release: 5 * bool(self.running),
                    self.hang_up: 0.5 * bool(self.waiting),
                    self.refuse: 0.6 * bool(self.running),
                    self.advance: 2,
                    self.move_limit: 1,
                }
                self.dice.choices(list(chances), list(chances.values()))[0]()
                self.follow()
            self.drain()
        except AssertionError:
            print(f"At {self.now} s:", self.team, self.own, *self.running, *self.waiting, sep="\n")
            raise
        return self.seen

    # Questions

    def refundable(self, budget, call):
        calls = [c for c in self.running if budget.account(c) == budget.account(call)]
        return sum(c.charged[budget] for c in calls if budget in c.refundable)

    def left(self, budget, call):
        return budget.limit - budget.used[budget.account(call)]

    def is_hopeless(self, call):
        """Even if all running calls use nothing."""
        return any(
            call.least(b) > max(self.left(b, call) + self.refundable(b, call), 0)
            for b in call.budgets
        )

    def is_held(self, call):
        return self.held_until[RUNTIMES[call.model]] > self.now

    def must_wait(self, call, has_asked):
        ahead = self.waiting[: self.waiting.index(call)]
        if len(self.running) >= self.capacity or any(
            (other.model, other.tenant) == (call.model, call.tenant) for other in ahead
        ):
            return True
        short = [b for b in call.budgets if call.most(b) > max(self.left(b, call), 0)]
        if short and not has_asked:
            return True  # only a refund wakes it: that none will come, it hears within a second
        is_busy = sum(other.model == call.model for other in self.running) >= self.parallel
        may_fit = any(self.refundable(b, call) for b in short) and not self.is_hopeless(call)
        return is_busy or self.is_held(call) or may_fit

    # Steps

    def call(self):
        model, tenant = self.pick("big", *RUNTIMES), self.pick(*self.keys)
        pays_team = self.carrier in (
            "inference",
            f"runtime:{RUNTIMES[model]}",
            f"inference:{model}",
        )
        budgets = {*[self.team] * pays_team, *[self.own] * (tenant != "a")}
        open_ended, impatient = self.dice.random() < 0.3, self.dice.random() < 0.2
        tokens = self.pick(0, 1, 3), self.pick(2, 6, 40 if open_ended else 4)
        ttl = self.pick(SHORT_TTL, *[FOR_EVER] * 5)
        call = Call(model, tenant, budgets, tokens, open_ended, impatient, ttl)
        options = dict(zip(("estimated_input_tokens", "max_output_tokens"), tokens, strict=True))
        options |= {"open_ended": open_ended, "default_lease_ttl": ttl}
        options |= {"fallback_for": "first"} if impatient else {}
        try:
            call.id = self.kernel.acquire_inference(self.keys[tenant], model, options=options).id
        except psycopg.Error as error:
            causes = {"CO010": "budget_exhausted", "CO062": "runtime_unavailable"}
            self.judge_failure(call, causes.get(error.sqlstate, str(error)))
        else:
            assert not self.is_hopeless(call), f"{call} should have been refused at once"
            self.waiting.append(call)

    def release(self):
        call = self.pick(*self.running)
        tokens = self.pick(None, call.tokens, (1, 0), (1, 1), (2, 1), (2, 8))
        usage = tokens and {"input_tokens": tokens[0], "output_tokens": tokens[1]}
        state = self.pick("completed", "completed", "failed", "cancelled")
        assert self.kernel.release(call.id, call.token, state, usage=usage).status == "released"
        self.settle(call, tokens or (0, 0))

    def hang_up(self):
        self.waiting.remove(call := self.pick(*self.waiting))
        assert self.kernel.cancel(call.id).status == "cancelled"

    def refuse(self):
        call, pause = self.pick(*self.running), self.pick(2, 10)
        self.kernel.report_inference_backpressure(call.id, call.token, str(pause))
        runtime = RUNTIMES[call.model]
        self.held_until[runtime] = max(self.held_until[runtime], self.now + pause)

    def advance(self):
        self.pass_time(self.pick(1, 1, 5, 20))
        self.follow()
        self.pass_time(0.25)  # for those that an expiry has left no hope
        self.follow(has_asked=True)

    def pass_time(self, count):
        self.kernel.advance(count)
        for budget in (self.team, self.own):
            if budget.period and self.now < MIDNIGHT <= self.now + count:
                for account, used in budget.used.items():
                    budget.used[account] = max(used - budget.limit, 0)
                for call in self.running:
                    call.refundable.discard(budget)
        self.now += count
        if any(call.ttl == SHORT_TTL for call in self.running):
            self.kernel.recover()
        for call in self.waiting:
            self.kernel.admission_status(call.id)

    def move_limit(self):
        budget = self.pick(self.team, self.own)
        budget.limit = max([10, *budget.used.values()]) + self.pick(-5, 3, 20, 40)
        self.set_budget(budget)

    def drain(self):
        while self.running or self.waiting:
            (self.release if self.running else self.advance)()
            self.follow()
        self.check_records()

    # What the database did

    def follow(self, has_asked=False):
        rows = self.kernel.rows
        leases = dict(rows("select id, token from coordinator.leases"))
        expired = [call for call in self.running if call.id not in leases]
        for call in [call for call in self.waiting if call.id in leases]:
            self.judge_grant(call, leases[call.id])
        for call in expired:
            assert call.ttl == SHORT_TTL
            self.settle(call, call.tokens)
        queued = {row.id for row in rows("select id from coordinator.queue")}
        for call in [call for call in self.waiting if call.id not in queued]:
            self.waiting.remove(call)
            [(cause,)] = rows("select cause from coordinator.history where id = %s", call.id)
            self.judge_failure(call, cause)
        for call in self.waiting:
            assert self.must_wait(call, has_asked), (call, self.kernel.why(call.id).reason)
            self.seen["waits"] += 1
        used = rows("select * from coordinator.budgets where used > 0 and kind <> 'requests'")
        assert {(row.budget, row.tenant): row.used for row in used} == {
            (b.name, account): n for b in (self.team, self.own) for account, n in (+b.used).items()
        }

    def judge_grant(self, call, token):
        assert not self.is_held(call), f"{call} went to a runtime that is held"
        query = """select budget, reserved from coordinator.charges
            where request_id = %s and kind <> 'requests' and settled_at is null"""
        charged = dict(self.kernel.rows(query, call.id))
        assert charged.keys() == {budget.name for budget in call.budgets}
        for budget in call.budgets:
            call.charged[budget] = amount = int(charged[budget.name])
            left = max(self.left(budget, call), 0)
            assert call.least(budget) <= amount == min(call.most(budget), left), (call, budget)
            budget.used[budget.account(call)] += amount
            self.seen["cut guesses"] += amount < call.most(budget)
        call.token, call.refundable = token, set(call.budgets)
        self.waiting.remove(call)
        self.running.append(call)

    def judge_failure(self, call, cause):
        causes = {
            "budget_exhausted": self.is_hopeless(call),
            "runtime_unavailable": call.impatient and self.is_held(call),
            "waiter_lapsed": call.ttl == SHORT_TTL,
        }
        assert causes.get(cause), f"{call} failed: {cause}"
        self.seen[cause] += 1

    def settle(self, call, tokens):
        self.running.remove(call)
        self.records[call.id] = call, tokens
        for budget, charged in call.charged.items():
            difference = cost(budget.kind, call.model, tokens) - charged
            if difference > 0 or budget in call.refundable:
                budget.used[budget.account(call)] += difference

    def check_records(self):
        calls = self.kernel.rows("""
            select id, runtime, input_tokens, output_tokens, coalesce(cost, 0)
            from coordinator.model_calls where host is not null""")
        assert sorted(calls) == sorted(
            (id, RUNTIMES[call.model], *tokens, cost("usd", call.model, tokens))
            for id, (call, tokens) in self.records.items()
        )
        charges = self.kernel.rows("""
            select request_id, budget, used, settled_at is not null
            from coordinator.charges where kind <> 'requests'""")
        assert sorted(charges) == sorted(
            (id, budget.name, cost(budget.kind, call.model, tokens), True)
            for id, (call, tokens) in self.records.items()
            for budget in call.budgets
        )
