"""examples/provisioner/slurm.toml on a real Slurm, whose one node has two GPUs."""

import os
import sys
import time
from pathlib import Path

import pytest

from coordinator import JobCancelled
from tests.fleet.slurm import run_slurm
from tests.support import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(300)]

EXAMPLE = Path(__file__).parents[2] / "examples/provisioner/slurm.toml"
RESERVATION_TTL = 5
FOR_COMMANDS = """
[templates.commands]
labels = ["commands"]
maximum = 1
runner = ["--shell"]
vars = { partition = "gpu", gpus = 2, time = "10" }
"""


@pytest.fixture
def slurm(open_folder, yard):
    """With the example's provisioner, which must leave no job of Slurm's behind."""
    program = yard.folder / "bin/coordinator"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m coordinator "$@"')
    program.chmod(0o755)
    text = EXAMPLE.read_text().replace("myapp.tasks:co", "TASKS")
    text = text.replace("https://coordinator.example.com", yard.url)
    with run_slurm(open_folder) as slurm:
        provisioner = yard.provisioner(
            f"reservation_ttl = {RESERVATION_TTL}\n{text}{FOR_COMMANDS}",
            PATH=f"{program.parent}{os.pathsep}{os.environ['PATH']}",
            COORDINATOR_HOST="login",
            **slurm.variables,
        )
        try:
            yield slurm
            until(lambda: not slurm.live() and not yard.instances())
        finally:
            provisioner.terminate()
            status = provisioner.wait(60)
        assert status == 0


def until(condition):
    """Half of the 180 s after which a lease would expire by itself."""
    return wait_until(condition, 90, interval=0.2)


def test_jobs_wait_in_slurms_queue_and_each_submits_one_job(yard, slurm):
    running = [yard.hold(labels=["gpu"]) for _ in range(2)]
    assert {held.runner().environ()["CUDA_VISIBLE_DEVICES"] for held in running} == {"0", "1"}
    waiting = [yard.enqueue("square", ["gpu"], n=n) for n in range(3)]
    until(lambda: len(slurm.jobs("pending")) == 3)
    submitted = slurm.jobs()
    time.sleep(5 * RESERVATION_TTL)  # and more than two listings
    assert slurm.live() == slurm.jobs() == submitted

    waiting.pop().cancel()
    until(lambda: len(slurm.jobs("pending")) == 2)
    assert len(slurm.jobs("cancelled")) == 1

    for held in running:
        held.release()
    assert [job.result(90) for job in waiting] == [0, 1]
    until(lambda: not slurm.live())
    assert slurm.jobs() == submitted
    for job in (*running, *waiting):
        assert [(row.state, row.host) for row in yard.co.history(id=job.id)] == [
            ("completed", slurm.host)
        ]
    assert [log.name for log in yard.folder.glob("runners-*")] == [f"runners-{slurm.host}.log"]


def test_scancel_gives_a_job_back_without_spending_an_attempt(yard, slurm):
    held = yard.hold(options={"max_attempts": 1})
    held.runner()
    slurm.run("scancel", *slurm.live())
    held.job.result(90)
    assert [state for state, _ in yard.attempts(held)] == ["interrupted", "completed"]
    assert len(slurm.jobs()) == 2


def test_so_it_does_a_command_though_slurm_signals_that_too(yard, slurm):
    command = "test -e started || { touch started; sleep 600; }; echo $CUDA_VISIBLE_DEVICES"
    job = yard.enqueue("shell", ["commands"], {"max_attempts": 1}, command=command)
    until((yard.folder / "started").exists)
    slurm.run("scancel", *slurm.live())
    job.result(90)
    assert [state for state, _ in yard.attempts(job)] == ["interrupted", "completed"]
    assert "".join(job.logs()) == "0,1\n"


def test_the_job_of_a_killed_machine_does_not_wait_for_its_lease(yard, slurm):
    held = yard.hold(options={"max_attempts": 2, "backoff": 0, "lease_ttl": 600})
    held.runner().kill()
    held.job.result(90)
    assert yard.attempts(held) == [("interrupted", "lease_expired"), ("completed", None)]


def test_cancelling_a_running_job_ends_slurms(yard, slurm):
    held = yard.hold("deaf")
    held.runner()
    held.job.cancel()
    with pytest.raises(JobCancelled):
        held.job.result(90)
