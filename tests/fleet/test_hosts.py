"""Real runners on one host, and the commands that they run there."""

import contextlib
import os
import signal

import pytest

from tests.support import wait_until

pytestmark = pytest.mark.slow


def test_a_command_that_is_signalled_with_its_runner_goes_back_to_the_queue(yard):
    def start(name):
        file = yard.folder / name
        command = f"echo $$ > {name}.new; mv {name}.new {name}; exec sleep 600"
        job = yard.enqueue("shell", options={"max_attempts": 1}, command=command)
        wait_until(file.exists, 60)
        return job, int(file.read_text())

    runner = yard.runner("--shell", "--grace", 600)
    alone, command = start("alone")
    os.kill(command, signal.SIGTERM)
    assert wait_until(lambda: yard.attempts(alone)) == [("failed", "error")]

    both, command = start("both")
    runner.terminate()
    os.kill(command, signal.SIGTERM)
    assert runner.wait(60) == 0
    assert yard.attempts(both) == [("interrupted", "shutdown")]
    assert yard.co.inspect(both.id).status == "queued"


def test_so_does_a_shell_that_outlives_its_child_if_there_is_no_grace(yard):
    runner = yard.runner("--shell", "--grace", 0)
    job = yard.enqueue("shell", command="sleep 600 & echo $! > new; mv new child; wait; true")
    wait_until((yard.folder / "child").exists, 60)
    child = int((yard.folder / "child").read_text())
    runner.terminate()
    with contextlib.suppress(ProcessLookupError):
        os.kill(child, signal.SIGTERM)
    assert runner.wait(60) == 0
    assert yard.attempts(job) == [("interrupted", "shutdown")]


def test_runners_on_one_host_get_different_gpus(yard):
    gpu = f"gpu-{yard.workspace}"
    yard.co.register_resource(gpu, per_host=4, slots_per_device=2)
    token = yard.token("runner")
    for _ in range(2):
        yard.start(
            "runner", "--shell", "-l", "linux", COORDINATOR_API_TOKEN=token, COORDINATOR_HOST="ada"
        )
    # Each ends only once both run.
    command = "touch gpu$CUDA_VISIBLE_DEVICES; until [ -e gpu0 -a -e gpu1 ]; do sleep 0.05; done"
    arguments = {"command": command, "slots_variable": "CUDA_VISIBLE_DEVICES"}
    options = {"resource": gpu, "devices": 1}
    for job in [yard.enqueue("shell", options=options, **arguments) for _ in range(2)]:
        job.result(60)
        assert [row.host for row in yard.co.history(id=job.id)] == ["ada"]


def test_a_job_enqueued_by_name_has_its_tasks_time_limit(yard):
    yard.co.register_resource(yard.workspace, capacity=1, default_time_limit=0.1)
    yard.runner()
    job = yard.enqueue("patient", options={"resource": yard.workspace})
    job.result(60)
    assert yard.attempts(job) == [("completed", None)]
