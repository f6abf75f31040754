import json
import re
import signal
from importlib.metadata import version

import pytest
import typer

from coordinator.cli import COMMANDS
from coordinator.cli.dispatch import _load
from coordinator.cli.options import parse_duration
from coordinator.client.options import ResourceSettings
from coordinator.db.schema import migration
from coordinator.durations import duration
from tests.support import wait_until

HOSTILE = "[red]x[/b]\x1b[2J\x9b\u202e\nnext"
SHOWN = r"[red]x[/b]\x1b[2J\x9b\u202e"
APP = """
import time
from pathlib import Path
from coordinator import Coordinator

co = Coordinator()

@co.task(resource="gpu")
def add(a: int, b: int) -> int:
    return a + b

@co.task(resource="gpu")
def fail(text: str) -> None:
    raise ValueError(text)

@co.task(resource="gpu")
def linger() -> None:
    while not Path("go").exists():
        time.sleep(0.02)
"""


@pytest.fixture
def app(cli, gpu):
    (cli.folder / "app.py").write_text(APP)


def call(sql, expression, *arguments):
    return sql.execute(f"select * from coordinator.{expression}", arguments).fetchone()


def test_version_and_help(cli):
    assert cli("--version").stdout == f"coordinator {version('pg-coordinator')}\n"
    page = cli("--help").stdout
    assert all(f"\n  {name} " in page for name in COMMANDS)
    assert "Did you mean 'status'?" in cli.refuses("stauts", status=2)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_loads_and_has_help(name, capsys):
    _load(name, COMMANDS[name][0]).main(["--help"], name, standalone_mode=False)
    assert "--dsn" in capsys.readouterr().out


def test_every_resource_setting_has_a_flag():
    create = _load("resource", COMMANDS["resource"][0]).commands["create"]
    flags = {flag for parameter in create.params for flag in parameter.opts}
    settings = ResourceSettings.__annotations__.keys() - {"create_only"}
    assert {f"--{setting.replace('_', '-')}" for setting in settings} <= flags


@pytest.mark.parametrize(
    ("text", "seconds", "shown"),
    [
        ("0", 0, "0s"),
        ("250ms", 0.25, "250ms"),
        ("1.5", 1.5, "1.5s"),
        ("90 Seconds", 90, "1m30s"),
        ("1h 30m", 5400, "1h30m"),
        ("2d", 172_800, "2d"),
    ],
)
def test_durations(text, seconds, shown):
    assert parse_duration(text) == seconds
    assert duration(seconds) == shown


@pytest.mark.parametrize("text", ["", "-1", "nan", "1h30", "1,5s", "5 parsecs", "9" * 400])
def test_what_is_not_a_duration(text):
    with pytest.raises(typer.BadParameter):
        parse_duration(text)


def test_the_dsn_and_schema_can_come_before_or_after_the_command(cli, empty_dsn):
    assert "coordinator db upgrade" in cli.refuses("--dsn", empty_dsn, "status")
    migration.upgrade(empty_dsn, "other")
    created = cli.json("--schema", "other", "resource", "create", "x", "--dsn", empty_dsn)
    assert created["capacity"] == 1
    assert [row["name"] for row in cli.json("resource")] == ["default"]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("status --dsn nonsense", 1, "the DSN is not valid"),
        ("resource update tpu --capacity 2", 1, "tpu"),
        ("resource create default", 1, "exists"),
        ("resource create x --capacity 99999999999", 1, "out of range"),
        ("enqueue t {a}", 2, "not JSON"),
        ("enqueue t [1]", 2, "not a JSON object"),
        ("enqueue t -o colour=red", 1, 'unknown option "colour"'),
        ("why 404", 1, "unknown request 404"),
        ("cancel 404", 1, "does not exist"),
        ("history --since yesterday", 2, "neither a time nor an age"),
        ("history -r tpu", 1, "tpu"),
        ("worker nowhere:co", 1, "no module nowhere"),
        ("worker json:loads", 1, "does not name a Coordinator"),
        ("worker --shell -r tpu", 1, "tpu"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, status, cause):
    assert cause in cli.refuses(*arguments.split(), status=status)


def test_arguments_over_the_limit_are_refused(cli):
    assert "limit" in cli.refuses("enqueue", "t", "-", feed=json.dumps({"a": "x" * 2**20}))


def test_the_life_of_a_resource(cli):
    created = cli.json(
        *("resource", "create", "gpu", "--per-host", 4, "--tenant-limit", 2, "--fair-share"),
        *("--lease", "2m", "--aging", "off", "--max-depth", 9, "--metadata", '{"rack": 1}'),
    )
    assert (created["per_host"], created["lease_ttl"], created["aging"]) == (4, 120, None)
    updated = cli.json("resource", "update", "gpu", "--no-fair-share", "--reset", "max-depth")
    assert updated == created | {"fair_share": False, "max_depth": None}

    assert cli.json("resource", "host", "gpu", "big", "--capacity", 8)["capacity"] == 8
    assert cli.json("resource", "tenant", "gpu", "acme", "--limit", 3, "--share", 2)["share"] == 2
    shown = cli("resource", "show", "gpu").stdout
    assert re.search(r"lease ttl +2m\n(?s:.*)\nbig +8 (?s:.*)\nacme +3 +2 ", shown)

    for verb, state in [("pause", "paused"), ("drain", "draining"), ("resume", "available")]:
        assert re.search(f"gpu +{state} +4 per host", cli("resource", verb, "gpu").stdout)
    cli("resource", "drop", "gpu")
    assert "gpu" not in cli("resource", "list").stdout


def test_status_queue_and_why_show_the_present(cli, sql, gpu, clock):
    holder = call(sql, "acquire('gpu', weight => 2, tenant => 'acme', host => 'node7')")
    later = call(sql, "acquire('gpu')")
    sooner = call(sql, "acquire('gpu', priority => 5, interactive => true)")
    clock.advance(7)

    assert re.search(rf"{holder.id} +gpu +0,1 +acme +node7", cli("status").stdout)
    assert cli.json("status")["totals"]["queued"] == 2
    assert [row["id"] for row in cli.json("queue", "gpu")] == [sooner.id, later.id]
    first = cli("queue", "--limit", 1)
    assert re.search(rf"\ngpu +1 +{sooner.id} +112 [^\n]*\n$", first.stdout)
    assert "--limit 0" in first.stderr
    assert "112 = 5 priority + 100 interactive + 7 aging" in cli("why", sooner.id).stdout
    answer = cli.json("why", later.id)
    assert (answer["gate"], answer["position"]) == ("slots", 2)


def test_recover_and_history(cli, sql, gpu, clock):
    dead = call(sql, "acquire('gpu', tenant => 'acme')")
    clock.advance(3600)
    assert cli.json("recover")["requests_reconciled"] == 1
    boundary = clock.advance(60).isoformat()
    for _ in range(3):
        last = call(sql, "acquire('gpu')")
        call(sql, "release(%s, %s)", last.id, last.token)

    assert re.search(rf"{dead.id} +1 +interrupted .* lease expired", cli("history").stdout)
    for only in (["--state", "Interrupted"], ["--tenant", "acme"], ["--until", boundary]):
        assert [row["id"] for row in cli.json("history", *only)] == [dead.id]
    assert [row["id"] for row in cli.json("history", "-n", 2)] == [last.id - 1, last.id]
    assert cli.json("history", "--task", "none") == []


def test_a_job_is_enqueued_cancelled_retried_and_run(cli, app, rows):
    job = cli("enqueue", "add", '{"a": 1, "b": 2}', "-r", "gpu").stdout.strip()
    assert "has not ended" in cli.refuses("retry", job)
    assert [row["status"] for row in cli.json("cancel", job, 404, status=1)] == [
        "cancelled",
        "not_found",
    ]
    cli("retry", job)
    waiting = cli.start("enqueue", "add", "-", "-r", "gpu", "--wait", stdin=-1)
    worker = cli.start("worker", "app.py")
    assert cli.finish(waiting, feed='\ufeff{"a": 3, "b": 4}\r\n').stdout == "7\n"
    worker.terminate()
    cli.finish(worker)
    assert [row.result for row in rows("history")] == [None, 3, 7]


def test_a_worker_lets_its_job_finish_after_sigterm(cli, app, sql, rows):
    call(sql, "enqueue('linger', '{}', resource => 'gpu')")
    worker = cli.start("worker", "app:co", "--concurrency", 1, "--task", "linger")
    wait_until(lambda: rows("leases"))
    worker.send_signal(signal.SIGTERM)
    assert any("stopping" in line for line in worker.stderr)
    (cli.folder / "go").touch()
    cli.finish(worker)
    assert [row.state for row in rows("history")] == ["completed"]


def test_users_text_is_never_markup_or_an_escape(cli, app, sql):
    call(sql, "register_resource(%s)", HOSTILE)
    options = json.dumps({"max_attempts": 1, "tenant": HOSTILE})
    arguments = json.dumps({"text": HOSTILE})
    (job,) = call(sql, "enqueue('fail', %s, resource => 'gpu', options => %s)", arguments, options)
    outputs = [cli(*command.split()).stdout for command in ("queue", "status", f"why {job}")]
    outputs.append(cli("worker", "app:co", "--until-empty").stderr)
    outputs += [cli("history").stdout, cli("history", "--full").stdout]
    outputs.append(cli.refuses("resource", "create", HOSTILE))
    for output in outputs:
        assert SHOWN in output
        assert output.replace("\n", "").isprintable()
    assert cli.json("history")[0]["tenant"] == HOSTILE


def test_a_closed_pipe_ends_output_quietly(cli):
    process = cli.start("status")
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)
