"""Keys, locks, signals and on_failure. Each check yields (what, when, evidence).

As for slots, turns are checked twice: in history, and over the times at which clients were sure.
"""

import collections
import heapq
import itertools

from tests.chaos import limits
from tests.chaos.check_limits import Use, excesses


def _lines(record):
    """By view and key: if it is a lock, its name and limit, and from when to when each had it."""
    lines = collections.defaultdict(dict)

    def extend(view, a, start, end, evidence):
        turns = lines[view, a.resource, a.tenant, a.serial_key]
        so_far = turns.get(a.id, Use(start, end, 1, None))
        turns[a.id] = Use(min(start, so_far.start), max(end, so_far.end), 1, evidence)

    for a in record.attempts:
        if a.serial_key and a.token is not None:
            extend("recorded", a, a.admitted, a.finished, a)
            if (hold := record.holds.get((a.id, a.token))) and hold.until is not None:
                extend("seen", a, hold.since, hold.until, hold)
    for (_, resource, _, key), turns in lines.items():
        yield resource == limits.LOCKS, key, limits.SERIAL.get(key, 1), turns


def _crowds(key, limit, turns):
    for total, _, at, evidence in excesses(turns.values(), lambda _: limit):
        yield f"{total} requests have the turn under {key}, whose limit is {limit}", at, evidence


def serial_limit(record):
    """A job has the turn from its first start to its last end, and so between its attempts."""
    for is_lock, *line in _lines(record):
        if not is_lock:
            yield from _crowds(*line)


def serial_order(record):
    """When a job starts, fewer than the limit are left of those acknowledged before its enqueue."""
    enqueues = {event["id"]: event for event in record.events["lined_up"]}
    for _, key, limit, turns in _lines(record):
        ids = turns.keys() & enqueues.keys()
        moments = [(enqueues[id][when], when, id) for id in ids for when in ("since", "at")]
        last_to_end = []
        for _, when, id in sorted(moments):
            turn = turns[id]
            if when == "at":
                last_to_end = heapq.nlargest(limit, [*last_to_end, turn], key=lambda t: t.end)
            elif sum(earlier.end > turn.start for earlier in last_to_end) == limit:
                evidence = [each.evidence for each in (*last_to_end, turn)]
                yield f"job {id} started out of turn under {key}", turn.start, evidence


def locks(record):
    """A lock has one holder at a time, and their tokens rise."""
    for is_lock, name, limit, turns in _lines(record):
        if is_lock:
            yield from _crowds(name, limit, turns)
            in_order = sorted(turns.values(), key=lambda turn: (turn.start, turn.evidence.token))
            for first, second in itertools.pairwise(in_order):
                if second.evidence.token <= first.evidence.token:
                    evidence = [first.evidence, second.evidence]
                    yield f"a token of the lock {name} did not rise", second.start, evidence


def signals(record):
    """A signal answers one wait, and every replay of it."""
    answers, waits = {}, collections.defaultdict(dict)
    for event in record.events["heard"]:
        wait = event["id"], event["wait"]
        if (first := answers.setdefault(wait, event))["key"] != event["key"]:
            yield f"a replay of job {event['id']} got another answer", event["at"], [first, event]
        if event["key"] is not None:  # or else it timed out
            waits[event["key"]][wait] = event
    for key, heard in waits.items():
        if len(heard) > 1 and key != limits.FAREWELL:
            yield f"the signal {key} answered {len(heard)} waits", None, list(heard.values())
    # The harness sent these away when their sender went quiet, whose signal may then be too late.
    dismissed = {id for id, _ in waits[limits.FAREWELL]}
    kept = {(row.id, row.key) for row in record.tables["kept_signals"] if row.id in dismissed}
    for event in record.events["signalled"]:
        id, key = event["id"], event["key"]
        if {job for job, _ in waits[key]} != {id} and (id, key) not in kept:
            yield f"job {id} did not get the signal {key}", event["at"], [event]
    for event in record.events["signal_rolled_back"]:
        if heard := waits[event["key"]]:
            yield "a signal outlived its rollback", event["at"], [event, *heard.values()]


def listeners(record):
    """No job is left waiting for a signal that it has."""
    for row in record.tables["kept_signals"]:
        if row.waits_for == "signal":
            yield f"job {row.id} is left waiting, though it has the signal {row.key}", None, []


def unique(record):
    """An edit commits with an enqueue, and each run notes the edits that it sees."""
    for edit in record.tables["edits"]:
        if edit.seen_by is None:
            jobs = [a for a in record.attempts if a.id == edit.given]
            yield f"no run saw the edit {edit.key} of {edit.document}", None, jobs


def on_failure(record):
    """A job that failed for good has one handler job, which is told how. No other has one."""
    failed = {
        a.id: a for a in record.attempts if a.task == "risk" and a.final and a.state != "completed"
    }
    handlers = collections.defaultdict(dict)
    for a in record.attempts:
        if a.task == "alert":
            handlers[a.failure_of][a.id] = a
    for id in failed.keys() | handlers.keys():
        if len(handlers[id]) != (id in failed):
            what = f"job {id} {'failed' if id in failed else 'did not fail'}"
            evidence = [failed.get(id), *handlers[id].values()]
            yield f"{what}, and has {len(handlers[id])} handlers", None, evidence
    for event in record.events["alerted"]:
        job = failed.get(event["of"])
        is_true = job and (job.state, job.cause) == (event["state"], event["cause"])
        if not (is_true and event["id"] in handlers[job.id]):
            yield "a handler was told of a failure that is not on record", event["at"], [event, job]
