"""Shell commands as jobs: when they are done, how they are stopped, and what they can reach."""

import os
import signal
import sys
from unittest import mock

import psycopg
import pytest
from psycopg.types.json import Jsonb

from coordinator import Coordinator, InvalidArgument
from coordinator.credentials import withheld_variables, without_credentials
from coordinator.shelltext import uses_bash_redirect, why_unfinished
from tests.support import wait_until

# It takes longer to save than a worker gives other handlers to unwind.
SAVES = "trap 'sleep 4; echo > saved; exit 0' TERM; echo > started; sleep 600 & wait"
TOKEN = "co_op_" + "a-b_" * 11


@pytest.fixture
def co(dsn):
    with Coordinator(dsn) as co:
        yield co


def detach(cli, *lines, options=()):
    (cli.folder / "jobs.txt").write_text("\n".join(lines))
    cli("batch", "jobs.txt", "--name", "b", "--detach", *options, inline=True)


@pytest.mark.parametrize(
    "line",
    [
        *("make \\", "make \\ \t", "make \\\\\\", "cd build &&", "a ||  # or", "ls |", "f() {"),
        *("echo 'a", 'echo "a\\"', "echo `a", "for f in *; do", "if a; then", "cat <<EOF > f"),
    ],
)
def test_a_command_that_goes_on_in_the_next_line_is_known(line):
    assert why_unfinished(line)


@pytest.mark.parametrize(
    "line",
    [
        *("echo \\\\", "echo 'a\\'", "# C:\\", "true # it's C:\\", "echo a#b '|'", "echo \\|"),
        *("""echo "$(echo "it's")" """, "echo `date`", "echo $((1 << 2)) '<<'", "echo what to do"),
        *("a &", "for f in *; do a; done", """echo "$(echo "<<")" """, "find -exec a {} \\;"),
    ],
)
def test_a_whole_command_is_let_through(line):
    assert why_unfinished(line) is None


def test_only_an_unquoted_redirection_is_taken_for_bashs():
    lines = ["a &>log", "a &>>log", "a >log 2>&1", "bash -c 'a &>log'", "a &&>log b", "a # &>"]
    assert [*filter(uses_bash_redirect, lines)] == lines[:2]


@pytest.mark.skipif(sys.platform != "linux", reason="orphans are adopted on Linux")
@pytest.mark.slow
def test_a_line_completes_only_if_all_of_it_did(cli, rows):
    lines = ["sleep 600 &", "(setsid sleep 600 &)", "false &>/dev/null", "(sleep 0.1; echo a) &"]
    done = cli("batch", "--concurrency", 4, feed="\n".join(lines), status=1)
    assert [row.state for row in rows("history")] == ["failed", "failed", "failed", "completed"]
    assert "line 1 (job 1): stopped 1 process that the command left running" in done.stderr
    assert done.stdout == "a\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "state"),
    [("cancel", "cancelled"), ("limit", "failed"), ("ctrl-c", "interrupted")],
)
def test_a_stopped_line_keeps_its_slot_while_it_saves_its_work(cli, rows, how, state):
    detach(cli, SAVES, options=["--timeout", 2] if how == "limit" else [])
    batch = cli.start("batch", "--resume", "b")
    cli.read("started")
    if how == "cancel":
        cli("cancel", "--batch", "b")
    elif how == "ctrl-c":
        os.killpg(batch.pid, signal.SIGINT)
    (row,) = wait_until(lambda: rows("history"))
    assert (row.state, (cli.folder / "saved").exists()) == (state, True)
    cli.finish(batch, 130 if how == "ctrl-c" else 1)


@pytest.mark.slow
def test_a_worker_that_is_told_twice_to_stop_still_gives_the_grace(cli, rows):
    detach(cli, SAVES)
    worker = cli.start("worker", "--shell")
    cli.read("started")
    worker.terminate()
    while "SIGTERM" not in worker.stderr.readline():
        assert worker.poll() is None
    worker.terminate()
    (row,) = wait_until(lambda: rows("history"))
    assert (row.cause, (cli.folder / "saved").exists()) == ("shutdown", True)
    cli.finish(worker)


@pytest.mark.slow
def test_a_line_is_killed_once_its_stop_grace_is_over(cli, rows):
    detach(cli, SAVES, options=["--stop-grace", "100ms", "--timeout", 1])
    cli("batch", "--resume", "b", status=1)
    assert [row.cause for row in rows("history")] == ["timeout"]
    assert not (cli.folder / "saved").exists()


@pytest.mark.slow
def test_a_batchs_workers_leave_other_jobs_of_its_task_alone(cli, co, rows):
    stranger = "shell:b", {"command": "echo > intruded", "line": 1}
    retried = co.enqueue(*stranger)
    co.cancel(retried.id)
    co.enqueue(*stranger, tenant="acme")
    detach(cli, "true", "true", options=["--tenant", "acme", "--priority", -100])
    co.retry(retried.id)
    co.enqueue(*stranger, tenant="acme", priority=-100, delay=0.001)
    co.set_schedule("s", "0 0 1 1 *", *stranger)
    co.run_schedule("s")
    cli("batch", "--resume", "b")
    assert len(rows("queue")) == 4
    assert not (cli.folder / "intruded").exists()


def test_nobody_can_pass_a_job_off_as_a_line(cli, co, sql):
    detach(cli, "true")
    with pytest.raises(InvalidArgument, match='option "batch"'):
        co.enqueue("shell:b", {}, batch="b")
    with pytest.raises(InvalidArgument, match='option "batch"'):
        co.set_schedule("s", "0 0 1 1 *", "shell:b", batch="b")
    lines = Jsonb([{"line": 2, "command": "true"}])
    with pytest.raises(psycopg.Error, match="takes no more lines"):
        sql.execute("select coordinator.add_batch_lines('b', %s)", [lines])


@pytest.mark.slow
def test_a_batch_of_format_1_resumes_and_runs_no_other_job(cli, co, sql, rows):
    stranger = co.enqueue("shell:b", {"command": "echo > intruded"})
    line = co.enqueue("shell:b", {"command": "echo mine", "line": 1})
    sql.execute(
        "with b as (insert into coordinator._batch (name, resource, directory, created_at)"
        " values ('b', 'default', %s, now()) returning id)"
        " insert into coordinator._batch_line select id, 1, %s from b",
        [str(cli.folder), line.id],
    )
    assert cli("batch", "--resume", "b", "--workers", 1).stdout == "mine\n"
    assert (rows("history")[0].id, rows("history")[0].state) == (stranger.id, "failed")
    assert not (cli.folder / "intruded").exists()


def test_credentials_are_known_by_name_and_by_value(tmp_path):
    names = (
        "PGPASSFILE PGSERVICE POSTGRES_USER APP_DSN DATABASE_URL DB_PASS MYSQL_PWD COORDINATOR_HOME"
        " COORDINATOR_LISTEN_DSN COORDINATOR_API_TOKEN COORDINATOR_UPSTREAM_KEY_A"
    )
    secret = dict.fromkeys(names.split(), "x") | {
        "A": "postgresql+psycopg://app@db/app",
        "B": "host=db user=app",
        "C": "user=app password='hunter 2'",
        "D": "hunter 2",
        "E": f"Bearer {TOKEN}",
        "F": "redis://:secret@cache",
        "G": '{"url": "jdbc:postgresql://db/app"}',
    }
    harmless = {
        "HOME": str(tmp_path),
        "PATH": "/usr/lib/postgresql/18/bin:/bin",
        "https_proxy": "http://me:secret@proxy:3128",
        "CUDA_VISIBLE_DEVICES": "0",
        "COORDINATOR_SCHEMA": "jobs",
        "COORDINATOR_PASS_ENV": "PGHOST, PGPORT",
        "PGHOST": "db",
    }
    with mock.patch.dict(os.environ, secret | harmless, clear=True):
        assert withheld_variables() == sorted(secret)
        assert without_credentials() == harmless | {"COORDINATOR_EMBEDDED": "off"}
        (tmp_path / ".pgpass").touch()
        assert without_credentials()["PGPASSFILE"] == "/dev/null/none"


@pytest.mark.slow
def test_a_workspaces_command_inherits_no_credential_and_a_batchs_line_does(cli, co, dsn):
    show = 'echo "$COORDINATOR_DSN|$PGPASSWORD|$SPARE|$MINE"'
    detach(cli, show, options=["--tenant", "acme"])
    theirs = co.enqueue("shell:b", {"command": show}, tenant="acme")
    client = f"{sys.executable} -m coordinator status 2>&1 || true"
    embedded = co.enqueue("shell:b", {"command": client}, tenant="acme")
    env = {"PGPASSWORD": "hunter2", "SPARE": TOKEN, "MINE": "kept"}
    cli("worker", "--shell", "--until-empty", env=env)
    assert theirs.result()["stdout"] == "|||kept\n"
    assert "forbids the embedded one" in embedded.result()["stdout"]
    assert cli("batch", "--resume", "b").stdout == f"{dsn}|hunter2|{TOKEN}|kept\n"
