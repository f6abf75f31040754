"""`submit`, `logs` and `wait`, with real workers."""

import getpass
import json
import os
import pty
import sys

import pytest

pytestmark = pytest.mark.usefixtures("gpu")


def submit(cli, *command, flags=()):
    return int(cli("submit", "gpu", *flags, "--", *command).stdout)


@pytest.mark.slow
def test_commands_run_as_they_were_typed_and_wait_exits_as_they_did(cli, rows, dsn):
    (cli.folder / "work").mkdir()
    cli.env |= {"NAMED": "a 'b'", "UNNAMED": "x"}
    words = submit(cli, "printf", "<%s>", "a b", "", "$HOME", "--", "*", flags=["--name", "words"])
    show = 'echo "$(pwd -P)|$PWD|$NAMED|$SET|$UNNAMED|$GPU|$COORDINATOR_DSN|$PYTHONUNBUFFERED"'
    flags = ["-C", "work", "-e", "NAMED", "-e", "SET=1=2", "--slots-env", "GPU", "--weight", 2]
    placed = submit(cli, "sh", "-c", show, flags=[*flags, "--tenant", "vision"])
    failing = submit(cli, "sh", "-c", "echo out; echo err >&2; exit 7")
    retried = submit(
        cli, "sh", "-c", "echo $COORDINATOR_ATTEMPT; false", flags=["--retries", 1, "--backoff", 0]
    )
    slow = submit(cli, "sleep", 600, flags=["--time-limit", "200ms"])
    homeless = submit(cli, "true", flags=["--chdir", "/no/such/place"])
    missing = submit(cli, "no-such-program")
    cancelled = submit(cli, "true")
    cli("cancel", cancelled)
    assert "has not ended" in cli("wait", words, "--timeout", 0, status=124).stderr
    assert "is waiting" in cli("logs", words).stderr
    assert "words: printf '<%s>' 'a b' ''" in cli("queue").stdout
    del cli.env["NAMED"], cli.env["UNNAMED"]
    cli("worker", "--shell", "-r", "gpu", "--until-empty", cwd="/")

    assert cli("logs", words).stdout == "<a b><><$HOME><--><*>"
    work = cli.folder / "work"
    assert cli("logs", placed).stdout == f"{work}|{work}|a 'b'|1=2||0,1|{dsn}|1\n"
    done = cli("logs", "-f", failing)
    assert (done.stdout, done.stderr) == ("out\n", "err\n")
    done = cli("logs", retried)
    assert (done.stdout, done.stderr) == ("1\n2\n", "coordinator: attempt 2\n")
    assert json.loads(cli("logs", retried, "--attempt", 2, "--json").stdout)["text"] == "2\n"
    assert "there is no directory /no/such/place on" in cli("logs", homeless).stderr

    statuses = {words: 0, failing: 7, slow: 152, homeless: 125, missing: 127, cancelled: 143}
    for id, status in (statuses | {999: 125}).items():
        cli("wait", id, status=status)
    report = cli.json("wait", *statuses, status=7)
    assert {each["id"]: each["status"] for each in report} == statuses
    assert [row.id for row in rows("history") if row.attempt > 1] == [retried]
    assert f"{getpass.getuser()}@" in cli("history", words).stdout


@pytest.mark.slow
def test_output_is_live_and_outlasts_its_killed_worker(cli, rows):
    program = (
        "import os, time; n = os.environ['COORDINATOR_ATTEMPT']; print('\\x1b[2Jstep', n)\n"
        "time.sleep(600 * (n == '1'))"
    )
    id = submit(cli, sys.executable, "-c", program, flags=["--lease", 2, "--backoff", 0])
    terminal, tty = pty.openpty()
    follower = cli.start("logs", "-f", id, stdout=tty)
    worker = cli.start("worker", "--shell", "-r", "gpu")
    screen = b""
    while b"step 1" not in screen:
        screen += os.read(terminal, 4096)
    worker.kill()
    cli("worker", "--shell", "-r", "gpu", "--until-empty")
    assert "attempt 2" in cli.finish(follower).stderr
    assert (screen + os.read(terminal, 4096)).split() == rb"\x1b[2Jstep 1 \x1b[2Jstep 2".split()
    assert [row.state for row in rows("history")] == ["interrupted", "completed"]
    assert cli("logs", id, "--attempt", 1).stdout == "\x1b[2Jstep 1\n"
    os.close(terminal)
    os.close(tty)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("gpu", 2, "then the command"),
        ("gpu echo a", 2, "put -- before the command"),
        ("gpu echo -- a", 2, "put -- before the command"),
        ("gpu -e NO_SUCH_VARIABLE -- true", 2, "is not set here"),
        ("gpu -e A=1 -e A=2 -- true", 2, "given twice"),
        ("gpu -C a --no-chdir -- true", 2, "--chdir or --no-chdir"),
        ("gpu -o env=1 -- true", 2, "no option 'env'"),
        ("tpu -- true", 1, 'unknown resource "tpu"'),
    ],
)
def test_a_mistake_is_named_and_queues_nothing(cli, rows, arguments, status, cause):
    assert cause in cli.refuses("submit", *arguments.split(), status=status)
    assert rows("queue") == []
