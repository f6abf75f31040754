"""Who may go next on one resource of the model.

Where the rules leave a choice (which worker, whose turn under fair share, whether a request counts
as starved), every outcome that they allow is listed. A set of `Hold`s says what a turn has held
back so far.
"""

import itertools
from typing import Any, NamedTuple


class Hold(NamedTuple):
    # "lane", "tenant", "host", "everybody": who waits. "behind": the tenant's requests after this
    # one. "place": one of this worker's. "needs": those of this request, on this host.
    kind: str
    of: Any = None


class Refusal(NamedTuple):
    condition: str
    hold: Hold


def _kept(model, holds):
    ids = {hold.of[0]: hold.of[1] for hold in holds if hold.kind == "needs"}
    return [(r, ids[r.id]) for r in model.waiting if r.id in ids] if ids else []


def _room_on(model, resource, host, kept):
    return model.room_on(resource, host) - sum(r.weight for r, on in kept if on == host)


def refusal(model, request, host, name, kept=()):
    """The first gate of that resource to refuse it, given the requests whose needs are kept."""
    resource, weight, tenant = model.resources[name], request.needs[name], request.tenant
    others = [r for r, _ in kept]
    own = [r for r in others if r.tenant == tenant]
    budgets = model.budgets_of(request, name)
    # Where a cost may have to be guessed, the budget is asked last, and nothing of it is kept.
    counted = {budget for budget in budgets if not budget.lately_used(request, name)}

    tenant_busy = model.busy(name, lambda lease: lease.request.tenant == tenant)
    if tenant_busy + sum(r.weight for r in own) + weight > resource.limit_of(tenant):
        return Refusal("tenant limit", Hold("tenant", tenant))
    if not all(b.allows(request, own, model.now) for b in resource.tenant_rates.get(tenant, [])):
        return Refusal("tenant rate", Hold("tenant", tenant))
    for budget in counted:
        under = [r for r in others if budget in model.budgets_of(r, name)]
        if not budget.allows(request, name, [r for r in under if not budget.lately_used(r, name)]):
            return Refusal("budget", Hold("lane", request.lane))
    if _room_on(model, resource, host, kept) < weight:
        return Refusal("host", Hold("host", host))
    if model.busy(name) + sum(r.weight for r in others) + weight > resource.capacity:
        return Refusal("slots", Hold("everybody"))
    if not all(bucket.allows(request, others, model.now) for bucket in resource.rates):
        return Refusal("rate", Hold("everybody"))
    if not _can_pay(model, request, name):
        return Refusal("budget", Hold("lane", request.lane))
    return None


def _can_pay(model, request, name):
    return all(budget.allows(request, name) for budget in model.budgets_of(request, name))


def passes(model, request, host):
    return not any(refusal(model, request, host, name) for name in request.needs)


def _takers(model, request, holds=(), kept=()):
    """Those on a host with a free slot, and of those the ones where it comes closest to fitting."""
    resource = model.resources[request.resource]
    fit = {
        (owner, host): min(_room_on(model, resource, host, kept), request.weight)
        for owner, host in model.takers(request)
        if Hold("host", host) not in holds
        and (
            request.task is None
            or model.workers[owner].room
            > sum(h.kind == "place" and h.of[0] == owner for h in holds)
        )
    }
    return [taker for taker in fit if fit[taker] == max(1, *fit.values())]


def _fronts(model, name, holds, kept):
    """The first request that has a taker and waits for nobody; under fair share, each tenant's."""
    fronts, behind = {}, set()
    for request in model.queue(name):
        party = model.resources[name].fair_share and request.tenant
        waits = Hold("tenant", request.tenant) in holds or Hold("lane", request.lane) in holds
        if not (waits or party in fronts or request.tenant in behind) and (
            takers := _takers(model, request, holds, kept)
        ):
            fronts[party] = request, takers
        if Hold("behind", request.id) in holds:
            behind.add(request.tenant)
    return list(fronts.values())


def _walk(model, name, possible):
    """Each set of holds that a turn can reach before its next grant, and the moves from there."""
    reached, todo = {}, list(possible)
    while todo:
        if (holds := todo.pop()) in reached:
            continue
        kept = _kept(model, holds)
        fronts = [] if Hold("everybody") in holds else _fronts(model, name, holds, kept)
        reached[holds] = [] if fronts else [None]
        for request, takers in fronts:
            for owner, host in takers:
                if not (refused := refusal(model, request, host, name, kept)):
                    reached[holds].append((request.id, owner))
                    continue
                if "budget" in request.refusals.met and not _can_pay(model, request, name):
                    todo.append(holds | {Hold("lane", request.lane)})  # it may sleep on its budget
                todo.append(holds | {refused.hold, Hold("lane", request.lane)})
                if request.refusals.starved and refused.hold.kind in ("tenant", "host"):
                    needs = {Hold("needs", (request.id, host)), Hold("place", (owner, request.id))}
                    todo.append(todo[-1] | needs)
    return reached


def moves(model, name, possible):
    """Each next step that is allowed, (id, owner) or None to stop, with the holds by then."""
    return {
        (move, holds) for holds, steps in _walk(model, name, possible).items() for move in steps
    }


def beginnings(model, name):
    """The holds with which a turn may begin, since earlier turns may have left them."""
    choices = [
        [None, Hold("behind", request.id)]
        for request in model.queue(name)
        if request.refusals.paced_until > model.now and not _takers(model, request)
    ]
    # One worker at most keeps a place for a job, and each keeps one at most.
    for worker in model.workers.values():
        if name in worker.resources and worker.room > 0:
            jobs = [job.id for job in worker.may_keep_for if job.resource != name]
            places = [Hold("place", (worker.owner, id)) for id in jobs[: len(model.workers)]]
            choices.append([None, *places])
    found = set()
    for chosen in itertools.product(*choices):
        jobs = [hold.of[1] for hold in chosen if hold and hold.kind == "place"]
        if len(set(jobs)) == len(jobs):
            found.add(frozenset(filter(None, chosen)))
    return found


def passed_over(model, worker):
    """The jobs for which a worker that calls now may keep a place."""
    return [
        job
        for name in worker.resources
        if model.resources[name].state != "paused"
        for job in model.queue(name)
        if job.task in worker.tasks and job.refusals.passed_over
    ]


def note_refusals(model, name):
    """Note all that a turn could now hold against the first request of each lane."""
    resource = model.resources[name]
    heads = {request.lane: request for request in reversed(model.queue(name))}
    # What others hold back can take away its taker, or its room at a gate.
    situations = {
        (lane, frozenset(hold for hold in holds if hold.kind in ("host", "needs", "place")))
        for holds in _walk(model, name, beginnings(model, name))
        for lane in heads
        if Hold("lane", lane) not in holds
    }
    conditions = {lane: set() for lane in heads}
    for lane, holds in situations:
        request, kept = heads[lane], _kept(model, holds)
        if not _takers(model, request, holds, kept):
            conditions[lane].add("taker")
            request.refusals.passed_over |= resource.is_limited()
        for _, host in model.takers(request):
            if refused := refusal(model, request, host, name, kept):
                conditions[lane].add(refused.condition)
    for lane, request in heads.items():
        for condition in sorted(conditions[lane]):
            request.refusals.note(condition)
        if "tenant rate" in conditions[lane]:
            buckets = resource.tenant_rates[request.tenant]
            request.refusals.paced_until = max(b.fits_at(request, model.now) for b in buckets)


def describe(model):
    """The queues as the model sees them, for the report of a failure."""
    lines = [f"At {model.now} s:"]
    for name, resource in model.resources.items():
        lines.append(f"{resource}, {model.busy(name)} busy")
        for r in model.queue(name):
            verdicts = {
                owner: [no.condition for each in r.needs if (no := refusal(model, r, host, each))]
                for owner, host in model.takers(r)
            }
            lines.append(f"    {r.id} {r.task} {r.options} {verdicts} {r.refusals}")
    return "\n".join(lines)
