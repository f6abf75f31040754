"""What must hold after a run. When machines and handlers lived is their word, not the product's."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from tests.chaos.fleet.settings import CAP, MAXIMUM


@dataclass
class Attempt:
    job: int
    machine: str
    began: float
    ended: float


class Record:
    def __init__(self, notes):
        self.notes = defaultdict(list)
        for note in sorted(notes, key=lambda note: note["at"]):
            self.notes[note["kind"]].append(note)
        self.jobs = {note["job"]: note for note in self.notes["enqueued"]}
        self.cancelled = self.first("cancelled", "job")
        self.harmed = self.first("harmed", "machine")
        self.gone = self.first("gone", "machine")
        ends = self.first("left", "machine"), self.harmed, self.gone
        self.attempts = [
            Attempt(n["job"], n["machine"], n["at"], min(end[n["machine"]] for end in ends))
            for n in self.notes["began"]
        ]

    def first(self, kind, subject):
        """When that first happened to each, or else infinity."""
        times = {note[subject]: note["at"] for note in reversed(self.notes[kind])}
        return defaultdict(lambda: math.inf, times)

    def running(self, at):
        return [attempt for attempt in self.attempts if attempt.began <= at < attempt.ended]

    def capped_at_once(self):
        """For each attempt of the capped workspace, how many of them ran when it began."""
        capped = [a for a in self.attempts if self.jobs[a.job]["workspace"] == "capped"]
        return [(new, sum(a.began <= new.began < a.ended for a in capped)) for new in capped]

    def machines_at_once(self):
        """For each start, how many machines its template then had.

        Nobody can count one that has no job to speak of, once two listings in a row deny it.
        """
        counts_until = self.gone.copy()
        for before, listing in pairwise(self.notes["listed"]):
            if twice := set(before["missing"]) & set(listing["missing"]):
                for name in twice - {attempt.machine for attempt in self.running(listing["at"])}:
                    counts_until[name] = min(counts_until[name], listing["at"])
        counted = []
        for start in self.notes["started"]:
            counted = [n for n in [*counted, start] if start["at"] < counts_until[n["machine"]]]
            yield start, sum(each["template"] == start["template"] for each in counted)


def jobs(record):
    """Each ends once: cancelled if it was, or else with the result of a handler that finished."""
    finished = {(note["job"], note["machine"]) for note in record.notes["finished"]}
    endings = defaultdict(list)
    for row in record.notes["recorded"]:
        if row["final"]:
            endings[row["job"]].append(row)
    for job in record.jobs:
        wanted = "cancelled" if record.cancelled[job] < math.inf else "completed"
        if (states := [row["state"] for row in endings[job]]) != [wanted]:
            yield f"job {job} should be {wanted}, and ended as {states}"
        elif wanted == "completed" and (job, endings[job][0]["result"]) not in finished:
            yield f"job {job} has a result from no handler that finished"


def stops(record):
    """No machine is stopped under a handler, unless its job was cancelled or has a short lease."""
    for stop in record.notes["stopped"]:
        for attempt in record.running(stop["at"]):
            # A short lease may be lost in an outage, and then its machine is of no more use.
            lost = record.cancelled[attempt.job] < stop["at"] or _may_expire(record, attempt.job)
            if attempt.machine == stop["machine"] and not lost:
                yield f"{attempt.machine} was stopped, while healthy and running job {attempt.job}"


def attempts(record):
    """None is lost, by the product's record or the handlers', unless a fault hit its machine."""
    rows = record.notes["recorded"]
    kept = {(row["job"], row["host"]) for row in rows if row["state"] == "completed"}
    made = {(a.job, a.machine): "it is not on record" for a in record.attempts}
    made |= {(row["job"], row["host"]): row["cause"] for row in rows}
    for (job, machine), cause in made.items():
        hit = min(record.harmed[machine], record.cancelled[job]) < math.inf
        if not ((job, machine) in kept or hit or _may_expire(record, job)):
            yield f"job {job} lost its attempt on {machine}, which no fault hit: {cause}"


def _may_expire(record, job):
    return record.jobs[job]["short_lease"]


def overlaps(record):
    """No job runs on two machines at once."""
    for attempt in record.attempts:
        for other in record.running(attempt.began):
            if other.job == attempt.job and other is not attempt:
                yield f"job {attempt.job} began on {attempt.machine}, and ran on {other.machine}"


def maximum(record):
    for start, count in record.machines_at_once():
        if count > MAXIMUM[start["template"]]:
            yield f"{start['machine']} made {count} machines of its template"


def cap(record):
    for attempt, count in record.capped_at_once():
        if count > CAP:
            yield f"job {attempt.job} made {count} at once in a workspace with a cap of {CAP}"


def leftovers(record):
    [end] = record.notes["end"]
    yield from (f"{name} is still in the cloud" for name in end["cloud"])
    yield from (f"{name} is still open in `runners`" for name in end["open"])


def surprises(record):
    yield from (note["error"] for note in record.notes["surprise"])


CHECKS = [surprises, stops, overlaps, maximum, cap, attempts, jobs, leftovers]


def violations(record):
    return [(check.__name__, text) for check in CHECKS for text in check(record)]


def summary(record):
    def counted(what, names):
        counts = Counter(names)
        return f"{counts.total():,} {what}: " + ", ".join(
            f"{count:,} {name}" for name, count in counts.most_common()
        )

    def fate(name):
        stopped = stops[name] < record.harmed[name]
        return "stopped" if stopped else "hit" if record.harmed[name] < math.inf else "exited"

    rows, stops, peaks = record.notes["recorded"], record.first("stopped", "machine"), Counter()
    for start, count in record.machines_at_once():
        peaks[start["template"]] = max(peaks[start["template"]], count)
    peaks["capped"] = max((count for _, count in record.capped_at_once()), default=0)
    listings = record.notes["listed"]
    return "\n".join(
        [
            counted("jobs", (row["state"] for row in rows if row["final"])),
            counted("attempts", (row["state"] for row in rows if row["host"])),
            counted("machines", (fate(note["machine"]) for note in record.notes["started"])),
            counted("listings", ("short" if each["missing"] else "whole" for each in listings)),
            counted("faults", (note["name"] for note in record.notes["struck"])),
            "most at once: " + ", ".join(f"{count} {name}" for name, count in peaks.items()),
        ]
    )
