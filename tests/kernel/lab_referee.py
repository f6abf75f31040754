"""Reads the public views and `why` after each call, and holds what has changed to the rules."""

import itertools
from collections import Counter
from math import inf

from tests.kernel.calls import START
from tests.kernel.lab_model import Hold, Lease

# `why` is slow, so it is asked about what is held back for, and in turn about a fifth of the rest.
LIVE = """
    with held as (
        select id, jsonb_object_agg(coalesce(host, ''), slots) as kept, max(starts_by) as starts_by,
            bool_or(preempts) as preempts
        from coordinator.promises group by id)
    select *, (select reason from coordinator.why(id) where starts_by is not null or id %% 5 = %s)
    from (
        select id, metadata, attempt, token, host, slots, owner, stop_reason, stopped_for,
            null as position from coordinator.leases
        union all
        select id, metadata, attempt, null, null, null, null, null, null, position
        from coordinator.queue
    ) live left join held using (id) order by token, position"""
ENDED = "select state, cause, final from coordinator.history where id = %s and attempt = %s"


class Referee:
    def __init__(self, kernel, lab):
        self.kernel, self.lab = kernel, lab
        self.requests = []  # each has its place here as its metadata
        self.rows, self.holds = [], {}
        self.promises = {}  # the earliest start that each request was promised, and where
        self.owed = set()  # the requests for which work was preempted
        self.reported = {}  # by token, the state that a holder gave
        self.gangs = {}  # the attempt of each that runs, and how its members have ended
        self.seen = Counter()

    def follow(self):
        lab, before = self.lab, self.holds
        self.rows = self.kernel.rows(LIVE, self.seen["calls"] % 5)
        self.seen["calls"] += 1
        live = [(self.requests[row.metadata["n"]], row) for row in self.rows]
        lab.waiting = [request for request, row in live if row.position]
        self.note_endings({row.token for row in self.rows})
        granted = self.note_grants([(request, row) for request, row in live if row.slots])
        for one, other in itertools.combinations(lab.waiting, 2):
            assert not lab.is_ahead(other, one), f"{other} has lost its place to {one}"
        self.note_holds([(request, row) for request, row in live if row.position])
        self.check_gangs({request for request, row in live if row.token and not row.slots})
        self.check_stops({row.token: row for row in self.rows}, granted, before)
        self.check_order(granted, before)
        self.check_held_slots(granted, before)
        self.check_promises(granted, before)

    def note_endings(self, tokens):
        for lease in [lease for lease in self.lab.leases if lease.token not in tokens]:
            self.lab.leases.remove(lease)
            [ended] = self.kernel.rows(ENDED, lease.id, lease.attempt)
            request, reported = lease.request, self.reported.get(lease.token)
            worker = self.lab.workers.get(lease.owner)
            is_lost = worker and (worker.lapses_at < inf or lease.token not in worker.jobs)
            assert reported or is_lost or lease.ends_by <= self.lab.now, f"{lease} was taken away"
            assert (ended.state == "completed") == (reported == "completed")
            is_over = lease.began + self.lab.limit(request) <= self.lab.now
            if request in self.gangs:
                self.gangs[request][1].append(ended)
            elif lease.stopped_for and not (
                reported == "completed" or request.cancelled or is_over
            ):
                assert ended == ("interrupted", "preempted", request.task is None), lease

    def note_grants(self, running):
        lab, known, granted = self.lab, {lease.token for lease in self.lab.leases}, {}
        for request, row in running:
            if row.token in known:
                continue
            host, slots = lab.host_of(row.host), set(row.slots)
            ends_by = lab.now + lab.longest_hold(request)
            lease = Lease(
                request,
                row.id,
                row.token,
                row.attempt,
                host,
                slots,
                row.owner,
                lab.now,
                ends_by,
                lab.waiting,
            )
            print("    granted", lease)
            assert host in lab.hosts_for(request), lease
            assert len(slots) == request.weight, lease
            assert slots <= lab.usable(host), lease
            assert not any(s.host == host and s.slots & slots for s in lab.leases), lease
            assert lab.largest_fit(slots) == request.weight, f"{lease} splits a device"
            lab.leases.append(lease)
            assert sum(len(s.slots) for s in lab.leases if s.host == host) <= lab.slot_count(host)
            assert lab.holds() <= (lab.capacity or inf)
            assert lab.tenant_room(request) >= 0
            if request.task:
                worker = lab.workers[row.owner]
                worker.granted += 1
                assert worker in lab.takers(request, host)
                assert worker.granted <= worker.allowance
            granted.setdefault(request, []).append(lease)
        for request, leases in granted.items():
            assert len({lease.host for lease in leases}) == len(leases) == request.members, leases
            assert lab.leases_of([request]) == leases, f"{request} runs twice"
            assert lab.can_pay(request), request
            lab.permits -= 1
            lab.budget -= lab.is_budgeted(request)
        self.owed -= granted.keys()
        return granted

    def note_holds(self, waiting):
        before, self.holds = self.holds, {}
        for request, row in waiting:
            if row.kept is None:
                continue
            self.holds[request] = hold = Hold(
                request,
                {host: set(slots) for host, slots in row.kept.items() if slots},
                (row.starts_by - START).total_seconds() if row.starts_by else inf,
                promised="is promised" in (row.reason or ""),
                preempts=row.preempts,
            )
            sizes = [self.lab.largest_fit(slots) for slots in hold.slots.values()]
            assert sizes in ([], [request.weight] * request.members), hold
            if hold.preempts and not (request in before and before[request].preempts):
                self.owed.add(request)
        self.owed &= {*self.lab.waiting}

    def check_gangs(self, running):
        lab = self.lab
        for request, (attempt, members) in list(self.gangs.items()):
            if len(members) < request.members:
                continue
            del self.gangs[request]
            [ended] = self.kernel.rows(ENDED, request.id, attempt)
            first = next((each for each in members if each.state != "completed"), None)
            assert (ended.state == "completed") == (first is None), request
            causes = {each.cause for each in members if each.state != "completed"}
            if causes == {"preempted"} and not request.cancelled:
                assert ended == ("interrupted", "preempted", False), request
            self.seen["gangs that failed"] += first is not None
        for lease in lab.leases:
            if "hosts" in lease.request.options:
                assert self.gangs.setdefault(lease.request, (lease.attempt, []))[0] == lease.attempt
        assert running == self.gangs.keys()

    def check_stops(self, rows, granted, before):
        lab, stopped = self.lab, {}
        for lease in lab.leases:
            row, (_, ended) = rows[lease.token], self.gangs.get(lease.request, (0, []))
            causes = {
                "cancelled": lease.request.cancelled,
                "timeout": lease.ends_by < inf
                and lease.began + lab.limit(lease.request) <= lab.now,
                "preempted": row.stopped_for,
                "gang": any(each.state != "completed" for each in ended),
            }
            lease.told = row.stop_reason
            assert causes[lease.told] if lease.told else not any(causes.values()), (lease, causes)
            if row.stopped_for and not lease.stopped_for:
                stopped.setdefault(row.stopped_for, []).append(lease)
        leaving = [lease for lease in lab.leases if lease.stopped_for]
        for id, leases in stopped.items():
            request = next(request for request in self.requests if request.id == id)
            print("    preempted for", id, leases)
            self.seen["preemptions"] += 1
            victims = {lease.request for lease in leases}
            assert lab.leases_of(victims) == leases, "only a part of a gang was stopped"
            assert request in lab.waiting, f"{request} did not need {victims}"
            for victim in victims:
                assert self.may_stop(request, victim, granted, before), (request, victim)
            going = leaving + [lease for each in stopped.values() for lease in each]
            assert lab.fits(request, going), f"{request} stops in vain"
            others = [h for h in (before | self.holds).values() if h.request is not request]
            is_plain = going == leases and not (granted or lab.fits(request) or lab.is_shrinking())
            if is_plain and not self.binding_preemptor(request, others):
                self.check_least(request, victims)
        for id, leases in stopped.items():
            for lease in leases:
                lease.stopped_for = id

    def may_stop(self, request, victim, granted, before):
        lab = self.lab
        is_lower = victim.priority < request.priority
        if not victim.preemptible or not lab.fair_share or victim.tenant == request.tenant:
            return victim.preemptible and is_lower
        # Within a turn, what each tenant holds is known only between bounds.
        leaving = [lease for lease in lab.leases if lease.stopped_for]
        claims = [h.request for h in (before | self.holds).values() if h.preempts]
        theirs = lab.holds(victim.tenant, leaving)
        theirs += sum(claim.total for claim in claims if claim.tenant == victim.tenant)
        told = [lease for lease in lab.leases if lease.told]
        own = lab.holds(request.tenant, told + lab.leases_of(granted)) + request.total
        shares = lab.shares.get(victim.tenant, 1), lab.shares.get(request.tenant, 1)
        self.seen["preemptions for a share"] += not is_lower
        return is_lower or theirs / shares[0] > own / shares[1]

    def lower_than(self, request):
        """The running requests that it may stop for its priority, whatever the shares are."""
        any_tenant = not (self.lab.fair_share and request.preemptible)
        return {
            victim
            for victim in (lease.request for lease in self.lab.leases if not lease.stopped_for)
            if victim.preemptible
            and victim.priority < request.priority
            and (any_tenant or victim.tenant == request.tenant)
        }

    @staticmethod
    def binding_preemptor(request, holds):
        return [h for h in holds if h.preempts or h.request.priority >= request.priority]

    def check_least(self, request, victims):
        lab = self.lab

        def cost(chosen):
            leases = lab.leases_of(chosen)
            lost = sum(len(lease.slots) * (lab.now - lease.began) for lease in leases)
            return sum(len(lease.slots) for lease in leases), lost

        for spared in victims:
            assert not lab.fits(request, lab.leases_of(victims - {spared})), f"{spared} could stay"
        lower = self.lower_than(request)
        if request.members == 1 and len(lower) <= 8:
            sets = (c for n in range(len(lower) + 1) for c in itertools.combinations(lower, n))
            for chosen in sets:
                if lab.fits(request, lab.leases_of(chosen)):
                    assert cost(victims) <= cost(chosen), f"{request} could stop {chosen} instead"
            self.seen["preemptions compared with all others"] += 1

    def must_start(self, request, holds, gone=()):
        """Whether it fits without anything that it must leave to others."""
        lab = self.lab
        others = [h for h in holds if h.request is not request]
        ends_by, own = lab.now + lab.longest_hold(request), self.holds.get(request)
        if own and (own.preempts or not all(hold.slots for hold in others)):
            ends_by = inf  # with a promise that lasts, it is not backfilled onto another's
        binding = [h for h in others if h.preempts or not lab.outranks(request, h.request)]
        kept = [hold for hold in binding if ends_by > hold.starts_by or hold.starts_by == inf]
        return lab.can_pay(request, others) and lab.fits(request, gone, kept)

    def steps_back(self, request, granted):
        """Preemptible work does not start ahead of what would stop it at once."""
        rivals = (*granted, *self.lab.waiting)
        return request.preemptible and any(other.priority > request.priority for other in rivals)

    def check_order(self, granted, before):
        lab, holds = self.lab, [*before.values(), *self.holds.values()]
        for request in lab.waiting:
            passing = [
                other
                for other in granted
                if lab.is_ahead(request, other)
                and other not in before
                # Backfill takes the requests of one kind at the turn of their first.
                and not any(r.kind == other.kind and lab.is_ahead(r, request) for r in lab.waiting)
            ]
            if not passing or self.steps_back(request, granted):
                continue
            gone = lab.leases_of(passing)
            if request not in self.holds:
                assert not self.must_start(request, holds, gone), f"{passing} overtook {request}"
            is_next = all(
                lab.is_ahead(request, other) for other in lab.waiting if other is not request
            )
            if (
                is_next
                and 1 < request.total <= lab.tenant_room(request)
                and not holds
                and lab.could_ever_run(request)
            ):
                assert not lab.can_pay(request) or lab.fits(request, gone, places=False), (
                    f"{passing} overtook {request}, for which nothing is held back"
                )

    def check_held_slots(self, granted, before):
        lab = self.lab
        for request, lease in itertools.product(self.holds, lab.leases_of(granted)):
            other, hold = lease.request, self.holds[request]
            kept = before[request].slots.get(lease.host, set()) if request in before else set()
            if lease.stopped_for or not lease.slots & kept & hold.slots.get(lease.host, set()):
                continue
            assert not hold.preempts, f"{lease} has what was preempted for {request}"
            if lab.is_ahead(request, other) and other not in before:
                is_in_time = lease.ends_by <= hold.starts_by < inf
                assert is_in_time or self.steps_back(request, granted), f"{lease} delays {hold}"
                self.seen["backfills"] += 1

    def is_troubled(self, hosts):
        """Whether one of them has a worker that has died, and is not yet forgotten."""
        dead = {self.lab.host_of(k.host) for k in self.lab.workers.values() if k.lapses_at < inf}
        return bool(dead if hosts is None else dead & {*hosts})

    def check_promises(self, granted, before):
        lab, promises = self.lab, {}
        preemptors = [h.request for h in (*before.values(), *self.holds.values()) if h.preempts]
        for request in lab.waiting:
            hold, given = self.holds.get(request), self.promises.get(request)
            is_pushed = any(lab.outranks(other, request) for other in (*granted, *self.holds))
            is_pushed |= any(other.priority > request.priority for other in preemptors)
            # A preemptor and its victims both count against these limits, until the victims go.
            is_pushed |= bool(preemptors and (lab.tenant_limit or (lab.capacity and lab.per_host)))
            if given and not is_pushed and not self.is_troubled(given.slots):
                promises[request] = given
                if lab.has_stale_offer():
                    continue
                assert not (hold and hold.promised) or hold.starts_by <= given.starts_by, (
                    f"{given} has become {hold}"
                )
            is_settled = not (is_pushed and granted)  # or else the next turn may plan it again
            is_settled &= lab.can_pay(request, [h for h in self.holds.values() if h is not hold])
            if hold and hold.promised and is_settled and not self.is_troubled(hold.slots):
                promises[request] = hold
            if request in promises:
                start = promises[request].starts_by
                gone = [s for s in lab.leases if s.ends_by <= max(start, lab.now) or s.stopped_for]
                assert lab.fits(request, gone, places=False), f"{promises[request]} cannot be kept"
        self.seen["promises kept"] += len(self.promises.keys() & granted.keys())
        self.promises = promises

    def excuse(self, *requests):
        """An operator changes something that concerns them."""
        for request in requests:
            self.promises.pop(request, None)
            self.owed.discard(request)

    def check_rest(self):
        """Everybody who had a reason to has called in."""
        lab, holds = self.lab, list(self.holds.values())
        leaving = [lease for lease in lab.leases if lease.stopped_for]
        if self.is_troubled(None):
            self.owed.clear()
        for request in lab.waiting:
            # A preemptor goes first in a turn, and so misses slots that are let go later in it.
            if not (leaving and request in self.owed):
                assert not self.must_start(request, holds), f"{request} could start"
            others = [hold for hold in holds if hold.request is not request]
            if request in self.promises:
                assert lab.now < self.promises[request].starts_by, f"{request} is late"
            if request in self.owed:
                assert leaving, f"{request} did not get what was preempted for it"
            elif not (
                lab.is_shrinking() or (request in self.holds and self.holds[request].preempts)
            ):
                lower = [
                    s for s in lab.leases_of(self.lower_than(request)) if request not in s.passed
                ]
                kept = self.binding_preemptor(request, others)
                if lab.fits(request, leaving, kept):  # it would need no victim, but for the order
                    kept = others
                could = lab.can_pay(request, others) and lab.fits(request, lower, kept)
                assert not could or lab.fits(request, leaving, kept), f"{request} could preempt"
