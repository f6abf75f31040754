"""A tree of jobs on a fleet of runners."""

from pathlib import Path

import pytest

from tests.support import wait_until

pytestmark = pytest.mark.slow

TASKS = Path(__file__).with_name("tree_tasks.py")


def test_one_machine_runs_a_whole_tree(yard):
    template = f'labels = ["linux"]\nmaximum = 1\nrunner = ["{TASKS}"]'
    yard.provisioner(f"[templates.one]\n{template}")
    job = yard.enqueue("root")
    yard.co.task(name="for_workers")(lambda: 100)
    query = "select task, labels from coordinator.history where root = %s and final order by id"
    wait_until(lambda: len(yard.sql.execute(query, [job.id]).fetchall()) == 3, 90)
    yard.co.work(until_empty=True)
    assert job.result(60) == 103
    assert yard.sql.execute(query, [job.id]).fetchall() == [
        ("root", ["linux"]),
        ("branch", ["linux"]),
        ("for_workers", None),
        *[("leaf", ["linux"])] * 2,
    ]
