"""Compares what the database shows with the model, and judges the grants that it made."""

from collections import Counter
from math import floor, inf

from tests.kernel.calls import START, seconds

STATES = ("completed", "failed", "cancelled", "interrupted")


def at(time):
    return START + seconds(time)


class Referee:
    def __init__(self, kernel, model):
        self.kernel, self.model = kernel, model
        self.owed = set()  # resources where something has happened that no turn has yet seen

    def follow(self, *turns):
        """Bring the model up to date after a call that gave these resources a turn."""
        expired = [lease for name in turns for lease in self.model.expire(name)]
        self.owed -= set(turns)
        known = {(lease.request.id, lease.token) for lease in self.model.leases}
        leases = self.kernel.rows("select * from coordinator.leases order by token")
        grants = [row for row in leases if (row.id, row.token) not in known]
        if any("also" in request.options for request in self.model.waiting):
            self._judge_linked(grants)
        else:
            for name in self.model.resources:
                self._judge(name, [row for row in grants if row.resource == name])
        return expired

    def _judge(self, name, grants):
        """Each grant is one that the order allows, and no further one is due."""
        model = self.model
        possible = {frozenset()}
        for row in grants:
            moves = [move for holds in possible for move in model.moves(name, holds)]
            allowed = [((move[0].id, move[1]), holds) for move, holds in moves if move]
            matching = {holds for move, holds in allowed if move == (row.id, row.owner)}
            assert matching, f"{row.id} went to {row.owner}; allowed: {allowed}"
            possible = matching | {frozenset()}
            self._accept(row)
        if name not in self.owed:
            moves = [move for holds in possible for move, _ in model.moves(name, holds)]
            assert None in moves, f"{name} idles, though it could admit {moves}"

    def _judge_linked(self, grants):
        """Across queues the order is the kernel's to choose, but a wait must have a cause."""
        model = self.model
        for row in grants:
            self._accept(row, lowest_slots=False)
        verdicts = [
            model.passes(request, host)
            for name in model.resources
            for request in model.queue(name)
            for _, host in model.takers(request)
        ]
        if verdicts and not self.owed:
            assert not all(verdicts), f"no gate holds any of {model.waiting}"

    def _accept(self, row, lowest_slots=True):
        model = self.model
        (request,) = (r for r in model.queue(row.resource) if r.id == row.id)
        assert (row.owner, row.host) in model.takers(request)
        assert model.passes(request, row.host), f"a gate should have held {row.id}"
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
        assert Counter(
            rows("select id, attempt, position, effective_priority from coordinator.queue")
        ) == Counter(
            (r.id, r.attempt, model.position(r), self._effective(r)) for r in model.waiting
        )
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

    def _counters(self, name):
        model = self.model
        waiting = [r for r in model.waiting if r.resource == name]
        leases = [s for s in model.leases if s.request.resource == name]
        history = [e for e in model.history if e.request.resource == name]
        waits = [e.waited for e in history] + [s.admitted_at - s.request.ready_at for s in leases]

        def context(requests):
            return sum(r.options.get("estimated_input_tokens", 0) for r in requests)

        return {
            "state": model.resources[name].state,
            "busy": model.busy(name),
            "queued": sum(not r.delayed for r in waiting),
            "delayed": sum(r.delayed for r in waiting),
            "total_wait": seconds(sum(waits)),
            "total_run": seconds(sum(e.ran for e in history)),
            "input_tokens": sum(e.used for e in history),
            "queued_context": context(waiting),
            "active_context": context(s.request for s in leases),
            **{state: sum(e.state == state for e in history) for state in STATES},
        }
