"""Backfill, preemption and gangs keep their word. Each check yields (what, when, evidence)."""

import collections

from tests.chaos import limits
from tests.chaos.check_limits import IDLE_LIMIT

_AFTERMATH = 15.0  # seconds for which a fault may keep a worker or the database away


def _in_lab(record):
    return [a for a in record.attempts if a.resource == limits.LAB and a.token is not None]


def _is_excused(record, promised, since, until):
    """By a request of higher priority, or a fault that may have taken a host's worker away."""
    return any(
        a.priority > promised.priority and a.ready < until and a.finished > since
        for a in record.attempts
        if a.resource == limits.LAB
    ) or any(
        since - _AFTERMATH < fault["at"] < until
        and fault["fault"] != "skew"
        and fault.get("process") in (None, *limits.LAB_HOSTS)
        for fault in record.events["fault"]
    )


def promises(record):
    """Whatever is put on promised slots is gone in time, and a promised start comes."""
    attempts = _in_lab(record)
    by_token = {a.token: a for a in attempts}
    for row in record.tables["backfills"]:
        a = by_token[row.token]
        hold, gap = record.holds.get((a.id, a.token)), row.starts_by - a.admitted
        if (a.time_limit or gap) >= gap or (hold and hold.until and hold.until - hold.since > gap):
            what = f"request {a.id} took slots that were promised to {row.promised} in {gap:.3f} s"
            yield what, a.admitted, [a, hold]
    by_attempt = {(a.id, a.attempt): a for a in attempts}
    for event in record.events["promised"]:
        a, due = by_attempt.get((event["id"], event["attempt"])), event["at"] + event["seconds"]
        late = due + IDLE_LIMIT
        if a and a.admitted > late and not _is_excused(record, a, event["at"], late):
            yield f"request {a.id} started {a.admitted - due:.1f} s late", due, [event, a]


def preemption(record):
    """Only marked work is stopped. It runs again, and has ended before its slots are used."""
    attempts = _in_lab(record)
    told = {event["token"] for event in record.events["stopped"] if event["reason"] == "preempted"}
    for victim in attempts:
        if victim.cause != "preempted" and victim.token not in told:
            continue
        if not victim.preemptible:
            yield f"request {victim.id} was preempted, and is not marked", victim.finished, [victim]
        if victim.cause == "preempted" and victim.final and victim.task and not victim.gang:
            yield f"job {victim.id} was preempted, and did not run again", victim.finished, [victim]
        work = record.holds.get((victim.id, victim.token))
        if not (work and work.until):
            continue
        for a in attempts:
            is_after = a.token > victim.token and a.host == victim.host
            hold = is_after and record.holds.get((a.id, a.token))
            if hold and hold.until and hold.since < work.until and {*hold.slots} & {*work.slots}:
                yield f"request {a.id} began beside its victim", hold.since, [work, hold]


def gangs(record):
    """All members start or none, on different hosts, and a job completes only if all did."""
    members, notes = collections.defaultdict(list), collections.defaultdict(list)
    for a in sorted(_in_lab(record), key=lambda a: a.rank or 0):
        members[a.gang, a.attempt].append(a)
    for event in record.events["began"]:
        notes[event["id"], event["attempt"]].append(event)
    finished = {event["token"] for event in record.events["finished"]}
    asked = {event["id"]: event["hosts"] for event in record.events["gang"]}
    for job in _in_lab(record):
        if not job.hosts:
            continue
        found = members[job.id, job.attempt]
        hosts, count = [a.host for a in found], asked.get(job.id, job.hosts)
        if not len(hosts) == len(set(hosts)) == count or any(
            a.admitted != job.admitted for a in found
        ):
            what = f"job {job.id} did not start on {count} hosts at once"
            yield what, job.admitted, [job, *found]
        for event in notes[job.id, job.attempt]:
            if event["peers"] != hosts or hosts[event["rank"]] != event["actor"].partition(".")[0]:
                yield f"a member of {job.id} was told wrong peers", event["at"], [event, *found]
        is_done = found and all(a.token in finished for a in found) and job.result == found[0].token
        if job.state == "completed" and not is_done:
            yield f"job {job.id} completed, and not all members did", job.finished, [job, *found]
        if any(a.finished > job.finished for a in found):
            yield f"job {job.id} ended before its members", job.finished, [job, *found]
