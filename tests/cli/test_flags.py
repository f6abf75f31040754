"""No flag is dropped unseen."""

import shlex

import pytest
from typer.core import TyperOption

from coordinator.cli import COMMANDS
from coordinator.cli.dispatch import _load


def every_command(path, command):
    yield path, command
    for name, below in getattr(command, "commands", {}).items():
        yield from every_command([*path, name], below)


@pytest.mark.parametrize("name", COMMANDS)
def test_no_command_takes_two_values_for_one_flag(cli, name):
    for path, command in every_command([name], _load(name, COMMANDS[name][0])):
        options = [each for each in command.params if isinstance(each, TyperOption)]
        first = next(each for each in options if not (each.multiple or each.is_flag))
        done = cli(*path, first.opts[0], 1, first.opts[-1], 2, status=2, inline=True)
        assert "given twice" in done.stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--schema a status --schema b", "--schema: it is given twice"),
        ("resource set a --notify --no-notify", "given twice"),
        ("status --dsn http://localhost --schema a", "the service chooses the schema"),
        ("enqueue t --priority 1 -o priority=2", "'priority' is given twice"),
        ("enqueue t -o max-attempts=1 -o max_attempts=2", "'max_attempts' is given twice"),
        ("enqueue t --cost usd=1 --cost usd=2", "'usd' is given twice"),
        ("enqueue t --also gpu --also gpu=2", "'gpu' is given twice"),
        ("""enqueue t '{"a": {"b": 1, "b": 2}}'""", "'b' is given twice"),
        ("enqueue t -o task=u", "no setting or option 'task'"),
        ("enqueue t --on-dependency-failure run", "needs --depends-on"),
        ("enqueue t --label linux --release v1", "a runner has no release"),
        ("run default --host a -o host=b -- true", "given twice"),
        ("cancel --all --task t", "not both"),
        ("cancel 1 --metadata {}", "it is empty"),
        ("history --format table --csv", "choose one"),
        ("history --task t --batch b", "--task or --batch"),
        ("top --once --interval 5", "--interval: it has no effect"),
    ],
)
def test_what_would_be_dropped_is_refused(cli, rows, line, cause):
    assert cause in cli.refuses(*shlex.split(line), status=2)
    assert rows("queue") == rows("history") == []


def test_a_repeat_that_loses_nothing_is_taken(cli):
    assert cli.json("queue", "--task", "a", "--task", "b", "--json") == []


def test_stop_grace_is_a_flag_of_jobs_and_schedules(cli, sql):
    cli("enqueue", "shell", "--stop-grace", "1m")
    cli("schedule", "set", "s", "0 0 1 1 *", "shell", "--stop-grace", "2m")
    cli("schedule", "run", "s")
    graces = sql.execute("select options -> 'stop_grace' from coordinator._waiting order by id")
    assert [row[0] for row in graces] == [60, 120]


def test_every_command_that_makes_requests_passes_their_flags_on(cli, rows):
    flags = ["--agent", "ada", "--weight", 2, "--interactive", "--metadata", '{"a": 1}']
    cli("enqueue", "t", *flags)
    cli("schedule", "set", "s", "0 0 1 1 *", "t", *flags)
    cli("schedule", "run", "s")
    cli("batch", "--detach", *flags, feed="true\n")
    stored = [(row.agent, row.weight, row.interactive, row.metadata["a"]) for row in rows("queue")]
    assert stored == [("ada", 2, True, 1)] * 3
