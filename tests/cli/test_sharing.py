"""Per-host slots and overload, from the command line."""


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
    assert "full" in cli.refuses(*run, status=125)
    cli("resource", "drain", "gpu")
    assert "draining" in cli.refuses("enqueue", "t", "-r", "gpu")
    assert "share" in cli.refuses("resource", "tenant", "gpu", "acme", "--share", 0)
    assert [row.cause for row in rows("history")] == ["deadline"]
