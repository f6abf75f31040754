import base64
import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from coordinator.cli.batch.lines import MAX_LINE_BYTES
from tests.support import wait_until

pytestmark = pytest.mark.usefixtures("gpu")

# The first attempt names its worker and its child, and never ends. The next looks for the child.
STUCK_ONCE = (
    "if [ -e child ]; then ps -o stat= -p $(cat child) | grep -v Z; echo again; "
    "else sleep 600 & echo $! > child; echo $COORDINATOR_WORKER_PID > worker; wait; fi"
)


def write(cli, *lines, name="jobs.txt"):
    (cli.folder / name).write_text("".join(f"{line}\n" for line in lines))
    return name


def printed_name(stderr):
    return re.search(r"batch (\S+): ", stderr)[1]


@pytest.mark.large
def test_lines_run_under_the_capacity_and_their_output_is_whole(cli, rows):
    line = "mkdir $DEVICE; echo {0} begins; sleep 0.05; echo {0} ends; rmdir $DEVICE"
    jobs = write(cli, "# a comment", "", *map(line.format, range(8)), "  ", "  # another")
    done = cli("batch", jobs, "-r", "cpu", "--capacity", 2, "--workers", 3, "--slots-env", "DEVICE")
    pairs = re.findall(r"(\d) begins\n\1 ends\n", done.stdout)
    assert sorted(pairs) == list("01234567")
    assert "mkdir" not in done.stderr
    assert re.search(r"8 lines, 8 completed.*\n +slot use +\d+% of 2.*\n +waits", done.stderr)
    assert [row.args["line"] for row in rows("history")] == list(range(3, 11))


@pytest.mark.slow
def test_identical_lines_from_standard_input_are_separate_jobs(cli):
    assert cli("batch", feed="cat; echo same\n" * 3).stdout == "same\n" * 3


def test_an_empty_batch_succeeds(cli):
    assert "0 lines" in cli("batch", "-", feed="# nothing\n").stderr


@pytest.mark.slow
def test_a_failed_line_is_not_retried_until_that_is_asked(cli, rows):
    jobs = write(cli, "echo fine", "echo out; echo err > /dev/stderr; test -e fixed")
    done = cli("batch", jobs, "-k", "--name", "b", status=1)
    assert done.stdout == "fine\nout\n"
    assert "err\ncoordinator: line 2 (job 2): exit status 1" in done.stderr
    assert "2 lines, 1 completed, 1 failed" in done.stderr
    assert cli("batch", "--resume", "b", status=1).stdout == ""
    assert [row.state for row in rows("history")] == ["completed", "failed"]

    (cli.folder / "fixed").touch()
    assert cli("batch", "--resume", "b", "--retry-failed").stdout == "out\n"
    assert cli("batch", "--resume", "b", "--replay").stdout == "fine\nout\n"
    assert len(rows("history")) == 3


@pytest.mark.slow
def test_retries_are_counted(cli, rows):
    jobs = write(cli, "echo $COORDINATOR_ATTEMPT; [ $COORDINATOR_ATTEMPT = 2 ]", "false")
    done = cli("batch", jobs, "--name", "b", "--retries", 2, "-o", "backoff=0", status=1)
    assert done.stdout == "2\n"
    assert [row.state for row in rows("history")] == ["failed", "completed", *["failed"] * 3]
    cli("batch", "--resume", "b", "--retry-failed", status=1)
    assert [row.attempt for row in rows("history") if row.id == 2] == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_max_attempts_alone_also_retries(cli, rows):
    cli("batch", "-o", "max_attempts=2", "-o", "backoff=0", feed="false\n", status=1)
    assert [row.state for row in rows("history")] == ["failed"] * 2


@pytest.mark.slow
def test_a_line_over_its_time_limit_fails_with_its_output(cli, rows):
    done = cli("batch", "--timeout", 1.5, feed="echo so far; sleep 600\n", status=1)
    assert done.stdout == "so far\n"
    assert [(row.state, row.cause) for row in rows("history")] == [("failed", "timeout")]
    assert "timeout" not in rows("history")[0].args  # it is the job's own, which SQL plans with
    assert "@" in rows("history")[0].submitted_by


@pytest.mark.slow
def test_output_of_any_size_and_encoding_is_printed_exactly(cli):
    noise = os.urandom(2_500_000)
    (cli.folder / "noise").write_bytes(noise)
    jobs = write(
        cli, "cat noise", r"printf 'a\0b'", r"printf 'caf\351\r\n' >&2", r"printf '\033[1m[red]é'"
    )
    done = cli("batch", jobs, "--keep-order", "--name", "b", text=False)
    assert done.stdout == noise + b"a\0b" + "\x1b[1m[red]é".encode()
    assert b"caf\xe9\r\n" in done.stderr

    report = cli("batch", "--resume", "b", "--replay", "--json").stdout
    *lines, last = map(json.loads, report.splitlines())
    assert base64.b64decode(lines[0]["stdout_base64"]) == noise
    assert (lines[1]["line"], lines[1]["status"], lines[1]["stdout"]) == (2, 0, "a\0b")
    assert last["summary"]["completed"] == 4


@pytest.mark.slow
def test_a_line_whose_output_is_over_the_limit_fails_and_keeps_its_end(cli, sql):
    sql.execute(
        "create or replace function coordinator._output_limit(p_id bigint) returns bigint"
        " language sql return 200000"
    )
    done = cli("batch", write(cli, "seq 100000"), "--name", "b", status=1)
    whole = "".join(f"{n}\n" for n in range(1, 100_001))
    assert 0 < len(done.stdout) < 200_000
    assert whole.endswith(done.stdout)
    dropped = len(whole) - len(done.stdout)
    assert f"line 1 (job 1): {dropped:,} bytes of its stdout were dropped" in done.stderr
    assert "its stdout was too long" in done.stderr
    report = cli("batch", "--resume", "b", "--replay", "--json", status=1, inline=True).stdout
    assert json.loads(report.splitlines()[0])["stdout_dropped"] == dropped


@pytest.mark.slow
def test_a_file_saved_on_windows_gives_the_same_result(cli):
    (cli.folder / "jobs.txt").write_bytes("\ufeff# title\r\necho é\r\n\r\necho b".encode())
    assert cli("batch", "jobs.txt", "-k", text=False).stdout == "é\nb\n".encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("echo a\n".encode("utf-16"), "line 1: not UTF-8"),
        (b"echo a\necho \0\n", "line 2: a NUL byte"),
        (b"true\n" * 5000 + b"x" * (MAX_LINE_BYTES + 1), "line 5001: over the limit"),
        (b"true\r\nrm -r build \\ \r\n  --dry-run\r\n", "line 2: it ends in a backslash"),
    ],
    ids=["utf-16", "nul", "long", "backslash"],
)
def test_a_bad_line_is_named_and_nothing_is_enqueued(cli, rows, content, cause):
    (cli.folder / "jobs.txt").write_bytes(content)
    assert cause in cli.refuses("batch", "jobs.txt")
    assert rows("queue") == []


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("missing.txt", 1, "missing.txt: No such file"),
        ("jobs.txt -r tpu", 1, 'unknown resource "tpu"'),
        ("jobs.txt -r gpu --capacity 5", 1, "capacity 2, not 5"),
        ("jobs.txt -r gpu --weight 3", 1, "weight"),
        ("jobs.txt --capacity 2", 2, "needs --resource"),
        ("jobs.txt --name *", 1, "a batch's name"),
        ("jobs.txt -r gpu -r default", 2, "--resource/-r: it is given twice"),
        ("jobs.txt --detach --directory .", 2, "--directory: it has no effect with --detach"),
        ("jobs.txt --detach -w 2", 2, "--workers: it has no effect with --detach"),
        ("jobs.txt --detach -k", 2, "--keep-order: it has no effect"),
        ("jobs.txt -w 0 --concurrency 2", 2, "--concurrency: it has no effect"),
        ("jobs.txt --retries 2 -o max_attempts=2", 2, "no room for --retries"),
        ("jobs.txt --resource=", 1, 'unknown resource ""'),
        ("jobs.txt --list", 2, "read no FILE"),
        ("jobs.txt --resume b", 2, "read no FILE"),
        ("--list -r gpu", 2, "--resource: it has no effect with --list"),
        ("--resume b --timeout 5", 2, "--time-limit: it has no effect with --resume"),
        ("--resume nothing", 1, 'unknown batch "nothing"'),
    ],
)
def test_bad_input_leaves_no_batch(cli, sql, arguments, status, cause):
    write(cli, "true")
    assert cause in cli.refuses("batch", *arguments.split(), status=status)
    assert sql.execute("table coordinator.batches").fetchall() == []


@pytest.mark.slow
def test_a_killed_worker_is_replaced_and_its_line_does_not_run_beside_the_retry(cli, rows):
    batch = cli.start("batch", write(cli, STUCK_ONCE), "--lease", 3, "-o", "backoff=0")
    cli.process("worker").kill()
    done = cli.finish(batch)
    assert done.stdout == "again\n"
    assert "killed by signal 9; another takes its place" in done.stderr
    assert [row.state for row in rows("history")] == ["interrupted", "completed"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_a_stopped_batch_resumes_by_name_from_anywhere(cli, sql, rows, number, status):
    jobs = write(cli, "echo first | tee -a log", STUCK_ONCE, "echo last | tee -a log")
    batch = cli.start("batch", jobs, "--workers", 1, "-o", "backoff=0")
    assert batch.stdout.readline() == "first\n"
    cli.process("child")
    # A crash between printing a line and recording that would print it again.
    wait_until(
        lambda: sql.execute("select count(reported) from coordinator._batch_line").fetchone()[0]
    )
    assert cli.json("batch", "--list", inline=True)[0]["unfinished"] == 2
    everyone = psutil.Process(batch.pid).children(recursive=True)
    os.killpg(batch.pid, number)
    name = printed_name(cli.finish(batch, status).stderr)
    wait_until(lambda: all(map(cli.is_dead, everyone)))
    assert rows("leases") == []

    (cli.folder / jobs).unlink()
    assert cli("batch", "--resume", name, "-k", cwd="/").stdout == "again\nlast\n"
    assert (cli.folder / "log").read_text() == "first\nlast\n"


@pytest.mark.slow
def test_only_a_shell_worker_runs_a_detached_batch_and_in_its_own_place(cli, rows):
    jobs = write(cli, "echo $WHO $(pwd -P)")
    name = cli("batch", jobs, "-r", "gpu", "--detach", inline=True).stdout.strip()
    assert "exists" in cli.refuses("batch", jobs, "--name", name)
    assert cli("batch", "-r", "gpu", feed="echo mine\n").stdout == "mine\n"
    (cli.folder / "app.py").write_text(
        "import coordinator\nco = coordinator.Coordinator()\nco.task(lambda: 1, name='t')"
    )
    cli("worker", "app:co", "-r", "gpu", "--until-empty")
    assert [row.task for row in rows("queue")] == [f"shell:{name}"]

    follower = cli.start("batch", "--resume", name, "--workers", 0)
    cli("worker", "--shell", "-r", "gpu", "--until-empty", cwd="/", env={"WHO": "remote"})
    assert cli.finish(follower).stdout == "remote /\n"


@pytest.mark.slow
def test_a_batch_can_be_cancelled_and_retried_as_a_whole(cli, rows):
    jobs = write(cli, STUCK_ONCE, *["true"] * 250)
    batch = cli.start("batch", jobs, "-r", "gpu", "--weight", 2, "--name", "b")
    child = cli.process("child")
    assert cli.json("cancel", "--batch", "b")["changed"] == 251
    assert "0 completed, 251 cancelled" in cli.finish(batch, 1).stderr
    assert cli.is_dead(child)
    assert cli.json("retry", "--batch", "b")["changed"] == len(rows("queue")) == 251


@pytest.mark.slow
def test_workers_do_not_import_from_the_batchs_directory(cli):
    (cli.folder / "work").mkdir()
    (cli.folder / "work" / "json.py").write_text("raise SystemExit(1)")
    assert cli("batch", "--directory", "work", feed="ls\n").stdout == "json.py\n"


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(cli):
    terminal, tty = pty.openpty()
    jobs = write(cli, "true", "until [ -e go ]; do sleep 0.02; done")
    batch = cli.start("batch", jobs, stderr=tty, env={"TERM": "xterm"})
    screen = b""
    while b"1/2 done" not in screen:
        screen += os.read(terminal, 4096)
    assert "━".encode() in screen
    (cli.folder / "go").touch()
    assert cli.finish(batch).stdout == ""
    os.close(terminal)
    os.close(tty)


@pytest.mark.slow
def test_a_batch_is_forgotten_after_its_history(cli, sql, clock):
    cli("batch", "--name", "ended", feed="head -c 9 /dev/zero\n")
    cli("batch", write(cli, "true"), "--name", "waiting", "--detach", inline=True)

    def prune():
        sql.execute("select coordinator.prune_batches()")
        return {row.name for row in sql.execute("table coordinator.batches")}

    clock.advance(40 * 86400)
    assert prune() == {"ended", "waiting"}
    sql.execute("select coordinator.prune_history()")
    assert "1 forgotten" in cli("batch", "--resume", "ended", "--replay", status=1).stderr
    assert prune() == {"waiting"}


@pytest.mark.slow
def test_the_manuals_recipe_never_runs_a_files_name(cli):
    manual = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    recipe = re.search(r"^\$ (.*) > jobs.txt$", manual, re.MULTILINE)[1]
    flac = cli.folder / "flac"
    flac.write_text('#!/bin/sh\ntest $# = 1 && test -f "$1" && echo "$1"')
    flac.chmod(0o755)
    env = {"PATH": f"{cli.folder}:{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def batch(names, status):
        for name in names:
            (cli.folder / name).touch()
        lines = subprocess.check_output(recipe, shell=True, cwd=cli.folder, env=env, text=True)
        return cli("batch", feed=lines, env=env, status=status)

    names = [
        "$(touch ran).wav",
        "`touch ran`.wav",
        'a"; touch ran; ".wav',
        "it's &> é.wav",
        "-f.wav",
    ]
    assert sorted(batch(names, 0).stdout.splitlines()) == sorted(f"./{name}" for name in names)
    assert "leaves a quote" in batch(["a\ntouch ran\n.wav"], 1).stderr
    assert not (cli.folder / "ran").exists()
