"""Per-host slots and overload, from the command line."""

import pytest

pytestmark = pytest.mark.slow


def test_a_heavy_command_gets_devices_of_its_own_host(cli, sql):
    cli("resource", "create", "gpu", "--per-host", 4)
    for host, weight in [("a", 4), ("b", 1), ("c", 3)]:
        sql.execute("select coordinator.acquire('gpu', host => %s, weight => %s)", [host, weight])
    run = ("run", "gpu", "--weight", 2, "--slots-env", "DEVICES", "--timeout", 0)
    assert cli(*run, "--host", "b", "--", "printenv", "DEVICES").stdout == "1,2\n"
    assert "no slot" in cli.refuses(*run, "--host", "c", "--", "true", status=124)

    cli("resource", "host", "gpu", "c", "--capacity", 5)
    line = {"feed": "echo $COORDINATOR_SLOTS\n", "env": {"COORDINATOR_HOST": "c"}}
    assert cli("batch", "-r", "gpu", "--weight", 2, **line).stdout == "3,4\n"
    assert cli.json("resource", "host", "gpu", "c", "--reset")["capacity"] == 4


def test_each_kind_of_overload_has_its_own_message(cli, rows):
    cli("resource", "create", "gpu", "--max-depth", 1, "--state", "paused")
    run = ("run", "gpu", "--queue-timeout", "50ms", "--", "true")
    assert "queue_timeout" in cli.refuses(*run, status=124)
    job = cli("enqueue", "t", "-r", "gpu").stdout.strip()
    assert cli.json("why", job)["gate"] == "paused"
    assert "full" in cli.refuses("run", "gpu", "--", "true", status=125)
    cli("resource", "drain", "gpu")
    assert "draining" in cli.refuses("enqueue", "t", "-r", "gpu")
    assert "share" in cli.refuses("resource", "tenant", "gpu", "acme", "--share", 0)
    assert [row.cause for row in rows("history")] == ["deadline"]


def test_rates_are_set_shown_and_named_by_why(cli):
    cli("resource", "create", "api", "--tenant-rate", "5/min")
    shown = cli("rate", "set", "api", "10/hour", "1k tokens/day", "--adaptive").stdout
    assert all(word in shown for word in ("1k tokens/day", "adaptive", "each tenant"))
    cli("rate", "set", "api", "1000 tokens/day")
    run = ("run", "api", "--cost", "tokens=800", "--timeout", 0, "--", "true")
    cli(*run)
    assert "no slot" in cli.refuses(*run, status=124)
    assert "cannot read the rate" in cli.refuses("rate", "set", "api", "fast")
    assert "numbers" in cli.refuses("enqueue", "t", "-r", "api", "--cost", "tokens=many")
    cli("rate", "drop", "api")
    assert [row["rule"] for row in cli.json("rate", "list")] == ["5/min"]


def test_budgets_are_set_charged_and_shown(cli):
    cli("budget", "set", "llm", "usd=10", "--per-tenant", "--period", "month")
    acme = ("--tenant", "acme")
    assert cli("budget", "reserve", "llm", "r", "usd=9.5", *acme).stdout == '{"usd": 9.5}\n'
    assert "other charges" in cli.refuses("budget", "reserve", "llm", "r", "usd=1", *acme)
    run = ("run", "default", "--budget", "llm", "--cost", "usd=1", *acme, "--timeout", 0)
    cli.refuses(*run, "--", "true", status=124)
    assert cli.json("budget", "settle", "llm", "r", "usd=2", *acme)[0]["remaining"] == 8
    cli(*run, "--", "true")
    assert cli.json("budget", "list", *acme)[0]["used"] == 3
    cli("budget", "drop", "llm")
    assert "no budget" in cli.refuses("budget", "list", "llm")
