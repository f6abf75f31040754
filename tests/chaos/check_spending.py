"""Budgets hold, and every call is paid for. Each check yields (what, when, evidence)."""

import bisect
import collections

from tests.chaos import limits
from tests.chaos.check_limits import moving_limit

_TRUE_COST = sum(price * count for price, count in zip(limits.PRICES, limits.USAGE, strict=True))


def is_call(attempt):
    return attempt.token is not None and "route" in (attempt.metadata or ())


def _changes(charges):
    """What moves the account, in order: (time, whether it is a grant, amount, charge).

    A settlement is stamped before others can see it. So use above an estimate counts only from the
    next grant on the same resource, whose turn must have seen it.
    """
    grants = collections.defaultdict(list)
    for c in charges:
        yield c.reserved_at, True, c.reserved, c
        bisect.insort(grants[c.resource], c.reserved_at)
    for c in charges:
        if c.settled_at is not None and c.used <= c.reserved:
            yield max(c.settled_at, c.reserved_at), False, c.used - c.reserved, c
        elif c.settled_at is not None:
            later = bisect.bisect_right(grants[c.resource], max(c.settled_at, c.reserved_at))
            for at in grants[c.resource][later : later + 1]:
                yield at, False, c.used - c.reserved, c


def _overspending(charges, limit_at):
    total, recent = 0, collections.deque(maxlen=6)
    for at, is_grant, amount, charge in sorted(_changes(charges), key=lambda each: each[:2]):
        total += amount
        recent.append(charge)
        if is_grant and amount and total > limit_at(at) + 1e-6:  # guesses are fractions
            yield f"{total:g} charged to a budget of {limit_at(at)}", at, list(recent)


def budget(record):
    """No admission passes the limit, each pays once, and an account is the sum of its charges."""
    is_due = {
        limits.BUDGET: lambda a: a.token is not None and "usd" in (a.metadata or ()),
        limits.CALLS_BUDGET: is_call,
    }
    for account in record.tables["budgets"]:
        charges = [c for c in record.tables["charges"] if c.budget == account.budget]
        yield from _overspending(charges, moving_limit(record, account.budget))
        charged = collections.Counter((c.request_id, c.attempt) for c in charges)
        for a in record.attempts:
            if (count := charged[a.id, a.attempt]) != is_due[account.budget](a):
                yield f"an attempt was charged {count} times to {account.budget}", a.finished, [a]
        if abs(account.used - (total := sum(c.used for c in charges))) > 1e-6:
            yield f"{account.budget} counts {account.used:g}, and its charges {total:g}", None, []


def calls(record):
    """Runtimes took no more calls than are paid for, and each is on record at its cost."""
    admitted = {a.id: a for a in record.attempts if is_call(a)}
    for c in record.tables["charges"]:
        if (a := admitted.get(c.request_id)) and (c.settled_at is None or c.used != a.cost):
            yield f"call {a.id} cost {a.cost}, and its budget has another sum", a.finished, [a, c]
    for a in admitted.values():
        if a.cause == "lease_expired" and not (a.cost and a.estimated):
            yield f"call {a.id} lost its gateway, and is not on record as a guess", a.finished, [a]
    for event in record.events["called"]:
        a, due = admitted.get(event["id"]), {200: _TRUE_COST, 429: 0}.get(event["status"])
        if a and due is not None and a.cause != "lease_expired" and a.cost != due:
            yield f"call {a.id} is on record at {a.cost}, and cost {due}", a.finished, [event, a]
    # A caller whose gateway died never hears the id of its call, so these can only be counted.
    billed = collections.Counter(e["model"] for e in record.events["received"])
    paid = collections.Counter(a.model for a in admitted.values() if a.cost)
    for model in billed - paid:
        yield f"{model} took {billed[model]} calls, and {paid[model]} are paid for", None, []
