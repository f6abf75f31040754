"""`doctor` names a slot that eats jobs, and no slot when it is the work that is broken."""

import itertools
import re
import shlex

import pytest
from psycopg.types.json import Jsonb

from tests.support.command import run_inline


class Lab:
    """Writes history for new resources, to try many stories on one database."""

    def __init__(self, kernel, dsn):
        self.kernel, self.dsn = kernel, dsn
        self.numbers = itertools.count(1000)
        kernel.end(kernel.start("a"))  # which makes today's partition

    def resource(self, **settings):
        self.name = f"gpu {next(self.numbers)}"
        self.kernel.call("register_resource", name=self.name, **(settings or {"per_host": 4}))

    def ran(self, story, *slots, host="h1", task="t", args=None, took=0, age=0, id=None):
        """A job for each letter: `.` completed and `F` failed."""
        for letter in story:
            token = next(self.numbers)
            self.kernel.conn.execute(
                """
                insert into coordinator._archive (
                    id, resource_id, attempt, spent, token, enqueued_at, ready_at, admitted_at,
                    finished_at, weight, state, cause, task, host, slots, options, args)
                select %s, id, %s, 1, %s, began, began, began, ended, 1, %s, 'error', %s, %s, %s,
                    '{}', %s
                from coordinator._resource,
                    lateral (select coordinator._now() - %s * interval '1 s') ending (ended),
                    lateral (select ended - %s * interval '1 s') start (began)
                where name = %s""",
                [
                    *(id or token, token, token, "failed" if letter == "F" else "completed"),
                    *(task, host, list(slots), Jsonb(args), age, took, self.name),
                ],
            )

    def cures(self):
        query = "select cure from coordinator.diagnoses where subject = %s and code ~ '^failing'"
        return sorted(row.cure for row in self.kernel.conn.execute(query, [self.name]))

    def named(self):
        return [cure.rpartition("' ")[2] for cure in self.cures()]

    def cure(self):
        for cure in self.cures():
            for command in cure.partition("run: ")[2].split(" && "):
                run_inline(shlex.split(command)[1:], env={"COORDINATOR_DSN": self.dsn})


@pytest.fixture
def lab(kernel, dsn, clock):
    return Lab(kernel, dsn)


def test_a_slot_that_eats_a_sweep_is_named_until_it_is_disabled(co, kernel, dsn):
    co.register_resource("gpu", per_host=4)
    co.set_host("gpu", "h1", disabled_slots=[3])
    co.enqueue_many("a", [{}] * 12, resource="gpu", max_attempts=1)
    kernel.call("register_worker", owner="w", resources=["gpu"], tasks={"a": {}}, host="h1")
    seen, good = 0, []
    while (reply := kernel.call("exchange", owner="w", want=3 - len(good), seen=seen)).jobs:
        seen = reply.seen
        for job in reply.jobs:
            if job["slots"] == [1]:
                kernel.call("release", id=job["id"], token=job["token"], state="failed")
            else:
                good.append(job)

    def doctor():
        return run_inline(["doctor"], 1, {"COORDINATOR_DSN": dsn}).stdout  # fsync is off

    assert "failed at once" not in doctor()
    kernel.call("release", id=good[0]["id"], token=good[0]["token"])
    printed = doctor()
    assert 'slot 1 of "gpu" on host "h1": the last 10 jobs there failed at once' in printed
    command = re.search(r"run: coordinator (resource .*)", printed)[1]
    assert command == "resource host gpu h1 --disabled-slots 1,3"
    run_inline(command.split(), env={"COORDINATOR_DSN": dsn})
    assert "failed at once" not in doctor()


def test_the_cure_fits_the_slot_device_or_host(lab):
    lab.resource(per_host=8, slots_per_device=4)
    lab.ran("FFF", 4), lab.ran("FF", 5), lab.ran(".", 0)
    assert lab.named() == ["h1 --disabled-slots 4,5,6,7"]
    lab.ran(".", 6)
    assert lab.named() == []

    lab.resource()
    lab.ran("FFFFF", 0, 1), lab.ran("..", 2, 3)
    assert lab.named() == ["h1 --disabled-slots 0,1"]
    lab.ran("F", 1)
    assert lab.named() == ["h1 --disabled-slots 1"]

    lab.resource()
    lab.ran(".", 0)
    for slot in range(4):
        lab.ran("FF", slot, host="h2", task=None), lab.ran("FF", slot, host="h2")
    assert lab.named() == ["h2 --capacity 0"]
    lab.cure()
    assert lab.named() == []

    lab.resource(capacity=3)
    lab.ran("..", 0, task=None), lab.ran("FFFFF", 1, task=None)
    assert lab.named() == ["h1 --disabled-slots 1"]
    lab.cure()
    assert lab.named() == []


def test_a_slot_that_is_held_through_also_counts(co, kernel):
    options = {"also": {"other": 1}}
    good = kernel.call("acquire", resource="default", host="h", options=options)
    for _ in range(5):
        kernel.end(kernel.call("acquire", resource="default", host="h", options=options), "failed")
    kernel.end(good)
    query = "select problem from coordinator.diagnoses where code = 'failing_slot'"
    assert kernel.conn.execute(query).fetchone().problem.startswith('slot 1 of "other": the last 5')


def test_broken_work_blames_no_slot(lab):
    def command(text):
        return {"task": "shell", "args": {"command": text.split()}}

    stories = {
        "too few": [("FFFF", 0, {}), (".", 1, {})],
        "one job's retries": [("FFFFFF", 0, {"id": 1}), (".", 1, {})],
        "slow failures": [("FFFFFF", 0, {"took": 600}), (".", 1, {})],
        "everywhere": [("FFFFFF", slot, {}) for slot in range(4)],
        "broken halfway": [*((".FFFFFF", slot, {}) for slot in range(3)), (".", 3, {})],
        "often": [("F.FF.FFFFF", 0, {}), ("FFF.FF.", 1, {})],
        "broken since": [(".", 1, {"age": 10}), (".", 2, {"took": 3600}), ("FFFFFF", 0, {})],
        "other work": [("FFFFFF", 0, {}), (".", 1, {"task": "u"})],
        "another script": [("FFFFF", 0, command("python a.py")), (".", 1, command("python b.py"))],
    }
    for name, story in stories.items():
        lab.resource()
        for letters, slot, how in story:
            lab.ran(letters, slot, **how)
        assert lab.named() == [], name
    lab.ran(".", 2, **command("python a.py --seed 2"))
    assert lab.named() == ["h1 --disabled-slots 0"]
