"""Real runners on one host, and the commands that they run there."""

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
