"""The commands for trees, releases, schedules and changes by filter."""

import pytest

from coordinator import Coordinator, current_job


@pytest.fixture
def co(dsn):
    with Coordinator(dsn) as co:
        yield co


def test_tree_shows_a_failure_and_retries_it_with_more_budget(cli, co):
    @co.task
    def part(n: int) -> int:
        current_job().charge(calls=1)
        return n

    @co.task(tree_budget={"calls": 2})
    def whole() -> int:
        return sum(current_job().fan_out("pa\x1brts", part, [{"n": n} for n in range(3)]).results())

    job = whole.enqueue()
    co.work(1, until_empty=True, release="v1")
    shown = cli("tree", job.id).stdout
    assert "whole on default, failed: child job 4 failed" in shown
    assert "rts[2]: 4 part on default, failed" in shown
    assert "\x1b" not in shown
    assert ["calls", "2", "2"] in [line.split() for line in shown.splitlines()]
    assert "among the rest" not in shown
    cut = cli("tree", job.id, "--limit", 1).stdout
    assert "… 2 more" in cut
    assert ["4", "1", "part", "failed"] in [line.split()[:4] for line in cut.splitlines()]
    assert "unknown request 99" in cli.refuses("tree", 99)

    assert "2 jobs" in cli("tree", job.id, "--budget", "calls=3", "--retry").stderr
    assert "v1" in cli("releases", "v1", "--drain", status=1).stdout
    assert 'of release "v1"' in co.why(job.id).reason
    co.work(until_empty=True, release="v1")
    assert {node["state"] for node in cli.json("tree", job.id)} == {"completed"}
    assert [row["retirable"] for row in cli.json("releases", "v1")] == [True]


def test_dependencies_and_changes_by_filter(cli, co):
    first = cli.json("enqueue", "a", "--tenant", "acme")["id"]
    second = cli.json("enqueue", "b", "--depends-on", first)["id"]
    assert f"blocked (depends on {first})" in cli("tree", second).stdout
    assert cli("cancel", "--all", "--dry-run").stdout == "Would cancel: 2 requests.\n"
    assert cli.json("cancel", "--until", "2h")["changed"] == 0
    assert cli("cancel", "--since", "2h", "--tenant", "acme").stdout == "Cancelled: 1 request.\n"
    assert co.inspect(second).cause == "dependency"
    assert cli.json("retry", "--all")["changed"] == 0
    assert cli.json("retry", "--state", "cancelled")["changed"] == 2
    for mistake in ([], [first, "--task", "a"], [first, "--dry-run"]):
        cli("cancel", *mistake, status=2)
    assert len(co.queue()) == 2


@pytest.mark.slow
def test_schedules(cli, co):
    line = ["nightly", "30 2 * * *", "tidy", '{"days": 7}']
    assert "runs next at" in cli("schedule", "set", *line, "--tz", "Europe/Berlin").stdout
    assert "unknown time zone" in cli.refuses("schedule", "set", *line, "--tz", "Berlin")
    assert "bad cron line" in cli.refuses("schedule", "times", "61 * * * *")
    assert cli("schedule", "times", "30 12 * * *", "-n", 2).stdout.count("12:30") == 2
    cli("schedule", "pause", "nightly")
    assert "paused" in cli("schedule").stdout
    job = cli.json("schedule", "run", "nightly")["id"]
    assert [(entry.id, entry.args) for entry in co.queue()] == [(job, {"days": 7})]
    cli("schedule", "resume", "nightly")
    assert cli.json("schedule", "show", "nightly")["timezone"] == "Europe/Berlin"
    cli("schedule", "drop", "nightly")
    assert "unknown schedule" in cli.refuses("schedule", "drop", "nightly")
