"""A short run passes, and the checker finds each wrong fact in a record."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.fleet import checker
from tests.chaos.fleet.faults import ROUND
from tests.chaos.fleet.settings import CAP, MAXIMUM


@pytest.mark.chaos
@pytest.mark.timeout(600)
def test_a_fleet_heals_from_every_kind_of_fault():
    run = subprocess.run(
        [sys.executable, "-m", "tests.chaos.fleet", "--seed", "1"],
        cwd=Path(__file__).parents[3],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(run.stdout)
    assert run.returncode == 0
    [struck] = re.findall(r"^\d+ faults: (.*)", run.stdout, re.MULTILINE)
    assert set(re.findall(r"[a-z_]+", struck)) == {fault.__name__ for fault in ROUND}
    [peaks] = re.findall(r"^most at once: (.*)", run.stdout, re.MULTILINE)
    limits = {**MAXIMUM, "capped": CAP}
    assert set(peaks.split(", ")) == {f"{most} {name}" for name, most in limits.items()}


def note(at, kind, **facts):
    return {"at": at, "kind": kind, **facts}


def started(at, machine):
    return note(at, "started", machine=machine, template="vm")


def recorded(job, machine, state, final=True):
    facts = {"job": job, "host": machine, "result": machine, "cause": None}
    return note(99, "recorded", state=state, final=final, **facts)


def job(number, machine, began, ended):
    return [
        note(0, "enqueued", job=number, workspace="capped", short_lease=False),
        note(began, "began", job=number, machine=machine),
        note(ended, "finished", job=number, machine=machine),
        note(ended, "left", machine=machine),
        recorded(number, machine, "completed"),
    ]


def sound():
    """Job 1 loses machine a and completes on b. Job 2 is cancelled on c, and job 3 runs on d."""
    return [
        *(started(1, machine) for machine in "abcd"),
        note(2, "began", job=1, machine="a"),
        note(3, "harmed", machine="a"),
        note(4, "stopped", machine="a"),
        note(4, "gone", machine="a"),
        recorded(1, "a", "interrupted", final=False),
        *job(1, "b", 5, 10),
        note(11, "stopped", machine="b"),
        note(0, "enqueued", job=2, workspace="acme", short_lease=False),
        note(2, "began", job=2, machine="c"),
        note(3, "cancelled", job=2),
        note(4, "stopped", machine="c"),
        note(4.2, "gone", machine="c"),
        recorded(2, "c", "cancelled"),
        *job(3, "d", 5, 10),
        *(started(5, f"spare-{number}") for number in range(MAXIMUM["vm"] - 2)),
        note(99, "end", cloud=[], open=[]),
    ]


def failed(notes):
    return {check for check, _ in checker.violations(checker.Record(notes))}


def test_a_sound_record_passes():
    assert failed(sound()) == set()


@pytest.mark.parametrize(
    ("which", "change", "check"),
    [
        ({"kind": "recorded", "job": 3}, {"final": False}, "jobs"),
        ({"kind": "recorded", "job": 1, "host": "a"}, {"final": True}, "jobs"),
        ({"kind": "recorded", "job": 2}, {"state": "interrupted"}, "jobs"),
        ({"kind": "recorded", "job": 1, "host": "b"}, {"result": "a"}, "jobs"),
        ({"kind": "stopped", "machine": "b"}, {"at": 7}, "stops"),
        ({"kind": "stopped", "machine": "a"}, {"at": 2.5}, "stops"),
        ({"kind": "cancelled"}, {"at": 4.5}, "stops"),
        ({"kind": "recorded", "job": 1, "host": "a"}, {"host": "spare-0"}, "attempts"),
        ({"kind": "began", "machine": "d"}, {"machine": "spare-0"}, "attempts"),
        ({"kind": "began", "machine": "b"}, {"at": 2.5}, "overlaps"),
        ({"kind": "gone", "machine": "c"}, {"at": 6}, "maximum"),
        ({"kind": "end"}, {"cloud": ["b"]}, "leftovers"),
        ({"kind": "end"}, {"open": ["b"]}, "leftovers"),
    ],
)
def test_one_wrong_fact_is_found(which, change, check):
    notes = [each | change if which.items() <= each.items() else each for each in sound()]
    assert failed(notes) == {check}


def test_one_job_over_the_cap_is_found():
    assert failed(sound() + job(4, "spare-0", 9, 12)) == {"cap"}


@pytest.mark.parametrize(
    ("missing", "checks"),
    [(["spare-0"], {"maximum"}), (["d", "d"], {"maximum"}), (["spare-0", "spare-0"], set())],
)
def test_only_a_machine_with_no_job_that_is_missing_twice_is_not_counted(missing, checks):
    listings = [note(6 + n, "listed", missing=[name]) for n, name in enumerate(missing)]
    assert failed([*sound(), *listings, started(9, "more")]) == checks
