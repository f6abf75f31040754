"""Compares what the database shows with the model, and judges the grants that it made."""

import itertools
import pickle
from collections import Counter
from fractions import Fraction
from math import floor, inf

from tests.kernel.calls import START, seconds
from tests.kernel.order_model import beginnings, moves, note_refusals, passes

STATES = ("completed", "failed", "cancelled", "interrupted")
QUEUE = """
    select id, attempt, position, effective_priority, waits_for, ready_at, deadline, args, merged,
        follows
    from coordinator.queue"""


def at(time):
    return START + seconds(time)


def _judge(model, name, grants, must_finish):
    """Each grant is one that the order allows, and nothing that could run is left waiting."""
    possible = set()
    for row in grants:
        note_refusals(model, name)
        allowed = moves(model, name, possible | beginnings(model, name))
        possible = {holds for move, holds in allowed if move == (row.id, row.owner)}
        assert possible, f"{row.id} went to {row.owner}; allowed: {allowed}"
        _accept(model, row)
    note_refusals(model, name)
    if must_finish:
        allowed = {move for move, _ in moves(model, name, possible | beginnings(model, name))}
        assert None in allowed, f"{name} idles, though it could admit {allowed}"


def _accept(model, row, lowest_slots=True):
    (request,) = (r for r in model.queue(row.resource) if r.id == row.id)
    assert request is next(r for r in model.queue(row.resource) if r.lane == request.lane)
    assert (row.owner, row.host) in model.takers(request)
    assert passes(model, request, row.host), f"a gate should have held {row.id}"
    slots = {row.resource: row.slots or [], **(row.also or {})}
    assert slots.keys() == request.needs.keys()
    for name, weight in request.needs.items():
        resource = model.resources[name]
        assert row.token > resource.last_token
        if lowest_slots:
            assert slots[name] == model.lowest_free(name, row.host, weight)
        else:
            size = min(resource.capacity, resource.capacity_on(row.host))
            free = set(model.lowest_free(name, row.host, 0 if size == inf else size))
            assert len(set(slots[name])) == (0 if size == inf else weight)
            assert all(slot in free and slot < size for slot in slots[name])
    model.grant(request, row.owner, row.host, row.token, slots)


def _in_a_possible_order(model, grants):
    """Tokens order only one resource's grants. A job that runs alone is its worker's last."""
    requests, left = {request.id: request for request in model.waiting}, list(grants)

    def must_follow(row, other):
        own, theirs = requests[row.id], requests[other.id]
        if other.token < row.token and own.needs.keys() & theirs.needs.keys():
            return True
        return own.alone and other is not row and other.owner == row.owner

    while left:
        ready = [row for row in left if not any(must_follow(row, other) for other in left)]
        assert ready, f"a job that runs alone has company: {left}"
        left.remove(ready[0])
        yield ready[0]


def _may_wait_behind(model, request, other):
    if request.resource != other.resource:
        older = (other.queued_at, other.id) < (request.queued_at, request.id)
        return older and bool(request.needs.keys() & other.needs.keys())
    queue = model.queue(request.resource)
    by_share = model.resources[request.resource].fair_share and request.tenant != other.tenant
    return by_share or queue.index(other) < queue.index(request)


class Referee:
    def __init__(self, kernel, model):
        self.kernel, self.model = kernel, model
        self.owed = set()  # resources where something has happened that no turn has yet seen
        self.stuck = set()  # requests that may have held others back in their resource's last turn

    def follow(self, *turns):
        """Bring the model up to date after a call that gave these resources a turn."""
        model = self.model
        for name in turns:
            model.see_news(name)
        expired = [lease for name in turns for lease in model.expire(name)]
        self.owed -= set(turns)
        self.stuck = {r for r in self.stuck if r.resource not in turns and r in model.waiting}
        known = {(lease.request.id, lease.token) for lease in model.leases}
        leases = self.kernel.rows("""
            select id, token, resource, owner, host, slots, also
            from coordinator.leases order by token""")
        grants = [row for row in leases if (row.id, row.token) not in known]
        for name in model.resources:
            note_refusals(model, name)
        if any("also" in r.options for r in [*model.waiting, *(s.request for s in expired)]):
            self._judge_linked(grants)
        else:
            self._judge_in(model, self._order_of_turns(grants), grants)
            # A grant can use up the worker or the budget of a request that had held others back.
            self.owed |= {name for name in model.resources if grants and not self._rests(name)}
        return expired

    def _rests(self, name):
        return any(
            move is None for move, _ in moves(self.model, name, beginnings(self.model, name))
        )

    def _judge_in(self, model, order, grants):
        for name in order:
            own = [row for row in grants if row.resource == name]
            _judge(model, name, own, must_finish=name not in self.owed)

    def _order_of_turns(self, grants):
        """Resources that share workers or a budget may take their turns in any order."""
        *others, last = itertools.permutations(self.model.resources)
        for order in others if grants else ():
            try:
                self._judge_in(pickle.loads(pickle.dumps(self.model)), order, grants)
            except AssertionError:
                continue
            return order
        return last

    def _judge_linked(self, grants):
        """Across queues the order is the kernel's to choose, but every wait must have a cause."""
        model = self.model
        for row in _in_a_possible_order(model, grants):
            _accept(model, row, lowest_slots=False)
            for name in model.resources:
                note_refusals(model, name)
        free = []
        for name in model.resources:
            places = {
                h.of[0] for holds in beginnings(model, name) for h in holds if h.kind == "place"
            }
            for request in model.queue(name):
                takers = model.takers(request)
                if request.refusals.paced_until > model.now or any(
                    owner in places or not passes(model, request, host) for owner, host in takers
                ):
                    self.stuck.add(request)
                elif takers:
                    free.append(request)
        stuck = [r for r in self.stuck if r in model.queue(r.resource)]
        while behind := [r for r in free if any(_may_wait_behind(model, r, s) for s in stuck)]:
            free, stuck = [r for r in free if r not in behind], stuck + behind
        assert self.owed or not free, f"nothing holds back {free}"

    def check_admission(self, answer, request):
        model = self.model
        assert answer.id == request.id
        if lease := model.lease_of(request):
            slot = min(lease.slots[request.resource], default=None)
            assert (answer.status, answer.token, answer.slot) == ("admitted", lease.token, slot)
            assert answer.expires_at == at(lease.expires_at)
        elif request in model.waiting:
            assert (answer.status, answer.position) == ("queued", model.position(request))
            assert answer.details["priority"]["effective"] == self._effective(request)
            assert answer.details["gate"]
        else:
            last = model.last_attempt(request)
            assert (answer.status, answer.details["state"]) == ("terminal", last.state)

    def _effective(self, request):
        resource = self.model.resources[request.resource]
        return floor(resource.effective_priority(request, max(self.model.now, request.queued_at)))

    def check_views(self):
        model, rows = self.model, self.kernel.rows
        assert {row.id: row[1:] for row in rows(QUEUE)} == {
            r.id: (
                *(r.attempt, model.position(r), self._effective(r), r.waits_for, at(r.ready_at)),
                at(r.deadline) if r.deadline < inf else None,
                *(r.args if r.task else None, r.merged, r.follows),
            )
            for r in model.waiting
        }
        assert Counter(
            rows("select id, token, expires_at, cancel_requested from coordinator.leases")
        ) == Counter((s.request.id, s.token, at(s.expires_at), s.stop) for s in model.leases)
        assert Counter(
            rows("select id, attempt, state, cause, token, final from coordinator.history")
        ) == Counter((ended.request.id, *ended[1:6]) for ended in model.history)
        for row in rows("select * from coordinator.resources where name <> 'default'"):
            expected = self._counters(row.name)
            assert {name: getattr(row, name) for name in expected} == expected
            assert row.max_queued >= row.queued
        self._check_budgets()

    def _check_budgets(self):
        model, rows = self.model, self.kernel.rows
        used = rows("select budget, tenant, used from coordinator.budgets where used > 0")
        assert {(name, account): Fraction(amount) for name, account, amount in used} == {
            (b.name, account): amount + b.used[None] * bool(account and not b.per_tenant)
            for b in model.budgets()
            for account, amount in (+b.used).items()
        }, used
        running = rows(
            "select request_id, budget, reserved from coordinator.charges where settled_at is null"
        )
        assert Counter((id, name, Fraction(amount)) for id, name, amount in running) == Counter(
            (lease.request.id, budget.name, charge.amount)
            for lease in model.leases
            for budget, charge in lease.charges.items()
        ), running

    def _counters(self, name):
        model = self.model
        waiting = [r for r in model.waiting if r.resource == name]
        leases = [s for s in model.leases if s.request.resource == name]
        history = [e for e in model.history if e.request.resource == name]
        waits = [e.waited for e in history] + [s.admitted_at - s.request.ready_at for s in leases]

        def context(requests):
            return sum(r.options.get("estimated_input_tokens", 0) for r in requests)

        return {
            "missed_wakeups": 0,
            "state": model.resources[name].state,
            "busy": model.busy(name),
            "queued": sum(not r.waits_for for r in waiting),
            "delayed": sum(bool(r.waits_for) for r in waiting),
            "total_wait": seconds(sum(waits)),
            "total_run": seconds(sum(e.ran for e in history)),
            "input_tokens": sum(e.used for e in history),
            "queued_context": context(waiting),
            "active_context": context(s.request for s in leases),
            **{state: sum(e.state == state for e in history) for state in STATES},
        }
