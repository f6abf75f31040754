"""A job that kills its process takes no other job with it."""

import subprocess
import sys

import pytest

from coordinator import Coordinator

WORKER = """
import os, signal, sys, time
from coordinator import Coordinator
co = Coordinator(sys.argv[1], lease_ttl=2)

@co.task
def work(poison: bool):
    time.sleep(0.1 if poison else 0.5)
    if poison:
        os.kill(os.getpid(), signal.SIGKILL)

co.work(until_empty=True)
"""


@pytest.mark.slow
def test_its_neighbours_complete(dsn):
    with Coordinator(dsn) as co:
        jobs = co.enqueue_many("work", [{"poison": n == 0} for n in range(8)])
        for _ in range(20):
            if subprocess.run([sys.executable, "-c", WORKER, dsn]).returncode == 0:
                break
        assert [job.wait(0).state for job in jobs] == ["interrupted"] + ["completed"] * 7
        assert "count too" in jobs[0].wait().error
