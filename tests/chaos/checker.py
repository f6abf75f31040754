"""Holds a run's record to the guarantees. It shares no code with the kernel."""

import collections
import itertools
from typing import NamedTuple

from tests.chaos import (
    check_keys,
    check_lab,
    check_limits,
    check_sleepers,
    check_spending,
    check_work,
)

CHECKS = {
    "capacity": check_limits.capacity,
    "slots": check_limits.slots,
    "tokens": check_limits.tokens,
    "rates": check_limits.rates,
    "budget": check_spending.budget,
    "calls": check_spending.calls,
    "memory": check_limits.memory,
    "idle": check_limits.idle,
    "sleepers": check_sleepers.sleepers,
    "wakeups": check_sleepers.wakeups,
    "acknowledged": check_work.acknowledged,
    "results": check_work.results,
    "neighbours": check_work.neighbours,
    "counters": check_work.counters,
    "serial_limit": check_keys.serial_limit,
    "serial_order": check_keys.serial_order,
    "locks": check_keys.locks,
    "signals": check_keys.signals,
    "listeners": check_keys.listeners,
    "unique": check_keys.unique,
    "on_failure": check_keys.on_failure,
    "promises": check_lab.promises,
    "preemption": check_lab.preemption,
    "gangs": check_lab.gangs,
    "leftovers": check_work.leftovers,
    "surprises": check_work.surprises,
}
_SHOWN = 2  # violations of each check
_EVIDENCE = 6  # events for each
_FAULTS_BEFORE = 4


class Violation(NamedTuple):
    check: str
    what: str
    at: float | None
    evidence: list


def violations(record):
    """The first few of each check."""
    return [
        Violation(name, *found)
        for name, check in CHECKS.items()
        for found in itertools.islice(check(record), _SHOWN)
    ]


def explain(violation, record):
    lines = [f"VIOLATION of {violation.check}: {violation.what}"]
    lines += [f"    {event}" for event in violation.evidence[-_EVIDENCE:]]
    if violation.at is not None:
        before = [fault for fault in record.events["fault"] if fault["at"] <= violation.at]
        for fault in before[-_FAULTS_BEFORE:]:
            facts = {k: v for k, v in fault.items() if k not in ("kind", "at", "actor", "fault")}
            lines.append(f"    fault at {fault['at']:.3f}: {fault['fault']} {facts or ''}".rstrip())
    return "\n".join(lines)


def summary(record):
    """What the run did. An operation is one thing that a client did and the checker looked at."""
    events, count = record.events, collections.Counter
    operations = {
        "jobs enqueued": sum(len(event["ids"]) for event in events["enqueued"]),
        "leases held": len(record.holds),
        "tickets released": len(events["released"]),
        "fenced writes": len(events["counted"]),
        "fenced out": len(events["fenced_out"]),
        "permits": len(events["permit"]),
        "steps": len(events["stepped"]),
        "outcomes read": len(events["outcome"]),
        "cancels": len(events["cancelled"]),
        "gateway calls": len(events["called"]),
        "signals": len(events["signalled"]),
        "edits under a unique key": len(record.tables["edits"]),
    }
    [merges] = record.tables["merges"]
    calls = [a for a in record.attempts if check_spending.is_call(a)]
    statuses = count(event["status"] for event in events["called"])
    groups = {
        "operations": operations,
        "cases of keys and signals": {
            "jobs lined up": len(events["lined_up"]),
            "enqueues merged": merges.merged,
            "followed by another job": merges.followed,
            "waits timed out": len({e["id"] for e in events["heard"] if e["key"] is None}),
            "signals rolled back": len(events["signal_rolled_back"]),
            "failures reported": len({event["of"] for event in events["alerted"]}),
        },
        "cases in the lab": {
            "starts promised": len({(e["id"], e["attempt"]) for e in events["promised"]}),
            "backfills": len(record.tables["backfills"]),
            "leases preempted": sum(
                a.cause == "preempted" and not a.hosts for a in record.attempts
            ),
            "gangs started": sum(bool(a.hosts and a.token) for a in record.attempts),
            "members stopped for another": sum(a.cause == "gang" for a in record.attempts),
        },
        "cases of spending": {
            "costs guessed": sum(c.is_guess for c in record.tables["charges"]),
            "calls over the budget": statuses[402],
            "calls refused": statuses[429],
            "calls hung up": sum(a.state == "cancelled" for a in calls),
            "calls that lost their gateway": sum(a.cause == "lease_expired" for a in calls),
        },
        "faults": count(fault["fault"] for fault in events["fault"]),
        "attempts": count(attempt.resource for attempt in record.attempts),
        "unfinished attempts": count(
            attempt.cause or attempt.state
            for attempt in record.attempts
            if attempt.state != "completed"
        ),
        "waits seen": count(event["gate"] for event in events["waited"] if event["gate"]),
        "sleepers that maintenance woke": count(
            missed.condition.partition("/")[0] for missed in record.tables["missed_wakeups"]
        ),
        "errors that clients met": count(event["error"] for event in events["refused"]),
    }
    return "\n".join(
        f"{sum(parts.values()):,} {name}: "
        + ", ".join(f"{number:,} {part}" for part, number in count(parts).most_common())
        for name, parts in groups.items()
    )
