"""The command that a batch prints continues it where and as it ran."""

import os
import shlex
import signal

import pytest

from coordinator.cli.batch.follow import Follower
from tests.support.dsns import with_options


@pytest.fixture
def interrupted(cli, monkeypatch):
    """Runs `batch`, presses Ctrl-C once it follows, and gives the words after `--resume b`."""
    monkeypatch.setattr(Follower, "_follow", lambda *_: os.kill(os.getpid(), signal.SIGINT))
    (cli.folder / "jobs").write_text("true\n")

    def interrupted(*arguments):
        printed = cli("batch", *arguments, inline=True, status=130).stderr
        return shlex.split(printed.partition("To continue: coordinator batch --resume b")[2])

    return interrupted


def test_the_hint_after_ctrl_c_keeps_the_flags_and_no_password(cli, dsn, interrupted):
    flags = ["--workers", "0", "--keep-order", "--no-progress", "--schema", "coordinator"]
    assert interrupted("jobs", "--name", "b", "--priority", 5, *flags) == flags
    assert interrupted("--resume", "b", *flags) == flags
    secret = with_options(dsn, sslpassword="hunter2")
    assert interrupted("--resume", "b", "-w", 0, "--dsn", secret)[2:] == ["--dsn", "YOUR_DSN"]


@pytest.mark.slow
def test_the_hint_keeps_the_local_workers_and_their_directory(cli, interrupted):
    cli("batch", "jobs", "--name", "b", "-r", "r", "--capacity", 1, "--detach", inline=True)
    cli("resource", "pause", "r")
    flags = ["--workers", "1", "--concurrency", "3", "--directory"]
    assert interrupted("--resume", "b", *flags, ".") == [*flags, str(cli.folder.resolve())]
