import contextlib
import os
import pty
import select
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest

from coordinator.process.supervision import Launcher
from tests.support import wait_until

pytestmark = pytest.mark.usefixtures("gpu")

# A child, and a grandchild that leaves the session and is orphaned.
FAMILY = (
    "sleep 600 & echo $! > child; (setsid sleep 600 & echo $! > daemon); echo $$ > command; wait"
)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="orphans are adopted on Linux")


def start_family(cli, *options, prelude=""):
    run = cli.start("run", "gpu", *options, "--", "sh", "-c", prelude + FAMILY)
    return run, [cli.process(name) for name in ("command", "child", "daemon")]


def fill(sql):
    return sql.execute("select * from coordinator.acquire('gpu', weight => 2)").fetchone()


def test_the_command_gets_its_lease_and_our_streams(cli, sql, rows):
    sql.execute("select coordinator.register_resource('h100', per_host => 4)")
    script = "cat; echo $COORDINATOR_ID $COORDINATOR_TOKEN $COORDINATOR_SLOT $DEVICES"
    done = cli(
        *("run", "h100", "--weight", 2, "--host", "node7", "--tenant", "acme", "--priority", -3),
        *("--also", "gpu=2", "--slots-env", "DEVICES", "--agent", "a", "-o", "mission=m", "--"),
        *("sh", "-c", script + " $COORDINATOR_SLOTS_GPU; echo oops >&2"),
        feed="in\n",
    )
    (row,) = rows("history")
    assert done.stdout == f"in\n{row.id} {row.token} 0 0,1 0,1\n"
    assert done.stderr == "oops\n"
    assert (row.state, row.host, row.tenant, row.priority) == ("completed", "node7", "acme", -3)
    assert (row.agent, row.mission, row.metadata) == ("a", "m", {"program": "sh"})


@pytest.mark.slow
def test_the_command_inherits_descriptors_and_ignored_signals_but_nothing_of_ours(cli):
    (cli.folder / "script").write_text("kill -HUP $$; cat <&7; yes | head -n1; ls /dev/fd | wc -l")
    (cli.folder / "script").chmod(0o755)
    (cli.folder / "data").write_text("seven\n")

    def output(prefix):
        line = f"trap '' HUP; {prefix} ./script 7<data"
        return subprocess.run(line, shell=True, cwd=cli.folder, env=cli.env, capture_output=True)

    bare, supervised = output(""), output(f"{shlex.join(cli.program)} run gpu --")
    assert bare.stdout.startswith(b"seven\ny\n")
    assert (supervised.stdout, supervised.stderr) == (bare.stdout, b"")


@pytest.mark.parametrize(
    ("script", "status", "error"),
    [("exit 3", 3, "exit status 3"), ("kill -KILL $$", 137, "killed by signal 9")],
)
def test_a_failure_is_passed_on_and_recorded(cli, rows, script, status, error):
    assert cli("run", "gpu", "--", "sh", "-c", script, status=status).stderr == ""
    (row,) = rows("history")
    assert row.state == "failed" and row.error.startswith(error)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("gpu -- no-such-program", 127, "no-such-program: command not found"),
        ("gpu -- ./", 126, "not executable"),
        ("tpu -- true", 125, 'unknown resource "tpu"'),
        ("gpu --capacity 3 -- true", 125, "capacity 2, not 3"),
        ("new --capacity 0 -- true", 125, "capacity must be at least 1"),
        ("gpu --weight 3 -- true", 125, "weight"),
        ("gpu --lease soon -- true", 2, "'soon' is not a duration"),
        ("gpu echo --timeout 5", 2, "put -- before the command"),
    ],
)
def test_bad_input_runs_nothing(cli, rows, arguments, status, cause):
    assert cause in cli.refuses("run", *arguments.split(), status=status)
    assert rows("history") == rows("queue") == []


@pytest.mark.slow
def test_runs_never_share_a_slot(cli):
    script = "mkdir slot$COORDINATOR_SLOT && sleep 0.1 && rmdir slot$COORDINATOR_SLOT"
    arguments = ("run", "new", "--capacity", 1, "--", "sh", "-c", script)
    for run in [cli.start(*arguments) for _ in range(4)]:
        cli.finish(run)


@pytest.mark.slow
def test_it_says_why_it_waits_and_starts_when_a_slot_is_free(cli, sql):
    held = fill(sql)
    run = cli.start("run", "gpu", "--", "echo", "ran")
    assert "waits at position 1" in run.stderr.readline()
    sql.execute("select coordinator.release(%s, %s)", [held.id, held.token])
    assert cli.finish(run).stdout == "ran\n"


@pytest.mark.parametrize("option", ["--timeout=0", "--queue-timeout=200ms"])
def test_it_can_give_up_waiting(cli, sql, rows, option):
    fill(sql)
    cli.refuses("run", "gpu", "-q", option, "--", "echo", "ran", status=124)
    assert rows("queue") == []


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, -2)])
def test_a_signal_withdraws_a_waiting_request(cli, sql, rows, number, status):
    fill(sql)
    run = cli.start("run", "gpu", "-q", "--", "echo", "ran")
    wait_until(lambda: rows("queue"))
    run.send_signal(number)
    assert cli.finish(run, status).stderr == ""
    assert [row.state for row in rows("history")] == ["cancelled"]


@pytest.mark.slow
def test_an_idempotency_key_runs_the_command_once(cli):
    arguments = ("run", "gpu", "--idempotency-key", "k", "--")
    first = cli.start(*arguments, "sh", "-c", "echo > started; read _", stdin=subprocess.PIPE)
    cli.read("started")
    assert "has not ended" in cli.refuses(*arguments, "echo", "again", status=125)
    cli.finish(first, feed="\n")
    assert "already completed" in cli.refuses(*arguments, "echo", "again", status=0)


@pytest.mark.slow
def test_each_signal_reaches_the_command_once(cli):
    program = """
import signal
numbers = {signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print("ready", flush=True)
while True:
    print(name := signal.sigwait(numbers).name, flush=True)
    if name == "SIGTERM":
        raise SystemExit(5)
"""
    run = cli.start("run", "gpu", "--", sys.executable, "-Sc", program)
    assert run.stdout.readline() == "ready\n"
    for send, number in [
        (os.kill, signal.SIGINT),
        (os.killpg, signal.SIGUSR1),
        (os.kill, signal.SIGHUP),
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGTERM),
    ]:
        send(run.pid, number)
        assert run.stdout.readline() == f"{number.name}\n"
    cli.finish(run, 5)


@linux_only
@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_nothing_outlives_a_killed_run(cli, kill):
    run, family = start_family(cli, prelude="trap '' TERM; ")
    everyone = psutil.Process(run.pid).children(recursive=True)
    assert set(family) < set(everyone)
    kill(run.pid, signal.SIGKILL)
    wait_until(lambda: all(map(cli.is_dead, everyone)))


@linux_only
@pytest.mark.slow
def test_the_command_of_a_frozen_run_dies_before_its_slot_can_be_given_away(cli, sql, rows):
    run, family = start_family(cli, "--lease", 3, prelude="trap '' TERM; ")
    run.send_signal(signal.SIGSTOP)
    wait_until(lambda: all(map(cli.is_dead, family)))
    run.send_signal(signal.SIGCONT)
    assert "lease" in cli.finish(run, 125).stderr
    wait_until(lambda: sql.execute("select coordinator.recover()") and rows("history"))
    assert [row.state for row in rows("history")] == ["interrupted"]


@linux_only
def test_a_thawed_holder_that_repeats_its_deadline_is_told_that_the_lease_ran_out(cli):
    script = "(trap '' TERM; echo $$ > command; exec sleep 600) & wait"
    settings = {
        "streams": (0, 1, 2),
        "grace": 60,
        "foreground": False,
        "directory": str(cli.folder),
    }
    now = time.monotonic()
    with contextlib.closing(Launcher()) as launcher:
        command = launcher.start(["sh", "-c", script], os.environ, deadline=now + 600, **settings)
        with contextlib.closing(command):
            shell = cli.process("command")
            command.extend(now)
            wait_until(lambda: not shell.is_running())  # its child is still there
            command.extend(now)
            command.stop(0)
            assert command.wait().interruption == "the lease was not renewed in time"


@pytest.mark.slow
def test_a_command_may_run_for_longer_than_its_lease(cli, rows):
    run = cli.start("run", "gpu", "--lease", 3, "--", "cat", stdin=subprocess.PIPE)
    (first,) = wait_until(lambda: rows("leases"))
    wait_until(lambda: rows("leases")[0].expires_at > first.expires_at + first.lease_ttl)
    cli.finish(run, feed="")


@linux_only
def test_a_lost_lease_stops_the_command_even_if_it_then_exits_with_0(cli, sql, rows):
    run, family = start_family(cli, "--lease", 4, prelude="trap 'exit 0' TERM; ")
    (lease,) = rows("leases")
    sql.execute("select coordinator.release(%s, %s, 'interrupted')", [lease.id, lease.token])
    assert "the lease was lost" in cli.finish(run, 125).stderr
    assert all(map(cli.is_dead, family))


@linux_only
@pytest.mark.slow
def test_a_cancelled_command_keeps_its_slot_until_it_is_dead(cli, rows):
    prelude = "trap 'echo > warned; while :; do sleep 0.05; done' TERM; "
    run, family = start_family(cli, "--grace", 1, prelude=prelude)
    assert "told to stop" in cli("cancel", rows("leases")[0].id).stdout
    (row,) = wait_until(lambda: rows("history"))
    assert row.state == "cancelled" and all(map(cli.is_dead, family))
    assert (cli.folder / "warned").exists()
    assert "cancelled" in cli.finish(run, 125).stderr


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("grace", [10, 0])
def test_a_command_whose_leftovers_had_to_be_stopped_did_not_complete(cli, rows, grace):
    run = ("run", "gpu", "--stop-grace", grace, "--", "sh", "-c")
    assert cli(*run, "(sleep 0.1; echo flushed) &").stdout == "flushed\n"
    done = cli(*run, "sleep 600 &", status=125)
    assert "stopped 1 process that the command left running" in done.stderr
    assert [row.state for row in rows("history")] == ["completed", "failed"]


def test_an_interactive_command_has_the_terminal_and_job_control(cli, rows):
    terminal, tty = pty.openpty()
    become_shell = "import os; os.login_tty(0); os.execvp('bash', ['bash', '--norc', '-i'])"
    shell = subprocess.Popen(
        [sys.executable, "-Sc", become_shell], stdin=tty, cwd=cli.folder, env=cli.env
    )
    screen = bytearray()

    def type_and_see(keys, expected):
        def seen():
            while select.select([terminal], [], [], 0)[0]:
                screen.extend(os.read(terminal, 4096))
            return expected.encode() in screen

        screen.clear()
        os.write(terminal, keys.encode())
        wait_until(seen)

    echo = """sh -c 'echo rea""dy; while read x </dev/tty; do echo "got $x"; done'"""
    try:
        type_and_see(f"{shlex.join(cli.program)} run gpu -- {echo} | cat\n", "ready")
        type_and_see("one\n", "got one")
        type_and_see("\x1a", "Stopped")
        type_and_see("fg\n", "run gpu")
        type_and_see("two\n", "got two")
        os.write(terminal, b"\x03")
        (row,) = wait_until(lambda: rows("history"))
        assert row.error.startswith("killed by signal 2")
        type_and_see("echo status ${PIPESTATUS[0]}\n", "status 130")
    finally:
        shell.kill()
        shell.wait()
        os.close(terminal)
        os.close(tty)


@pytest.mark.slow
def test_it_loads_only_what_it_needs(cli):
    imports = cli("run", "gpu", "--", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "psycopg" in modules
    assert modules.isdisjoint({"rich", "alembic", "sqlalchemy", "fastapi"})
