"""The commands on a resource with hosts, devices, time limits and preemption."""

import json
import re

import pytest

from coordinator import Coordinator
from tests.support import wait_until

SAVES = "trap 'echo > saved; exit 0' TERM; echo > started; sleep 600 & wait"


@pytest.fixture
def co(dsn):
    with Coordinator(dsn, host="h1") as co:
        yield co


def endings(rows, id):
    return [(row.state, row.cause) for row in rows("history") if row.id == id]


def test_settings_of_resources_hosts_and_tenants(cli):
    flags = "--per-host 8 --slots-per-device 4 --backfill --max-time-limit 1d --declared-hosts-only"
    made = cli.json("resource", "create", "gpu", *flags.split(), "--default-time-limit", "1h")
    assert (made["backfill"], made["slots_per_device"]) == (True, 4)
    assert (made["default_time_limit"], made["max_time_limit"]) == (3600, 86400)

    def host(*flags):
        row = cli.json("resource", "host", "gpu", "h1", *flags)
        return [row[key] for key in ("capacity", "idle", "tags", "disabled_slots")]

    assert host() == [8, 8, [], []]
    assert host("--tags", "b, a", "--tag", "c", "--capacity", 4) == [4, 4, ["a", "b", "c"], []]
    assert host("--disabled-slots", "1,3", "--reset") == [8, 6, ["a", "b", "c"], [1, 3]]
    assert re.search(r"1,3 +a,b,c +no worker", cli("status").stdout)
    assert host("--tags", "", "--disabled-slots", "") == [8, 8, [], []]
    assert host("--no-declared") == [0, 0, [], []]
    assert "not declared" in cli("resource", "show", "gpu").stdout
    bad = ("resource", "host", "gpu", "h1", "--disabled-slots")
    assert "as 1,3" in cli.refuses(*bad, "one", status=2)
    assert "slot 8 cannot be disabled" in cli.refuses(*bad, 8)

    assert cli.json("resource", "tenant", "gpu", "acme")["declared"] is True
    assert cli.json("resource", "tenant", "gpu", "acme", "--no-declared") is None


def test_reports_show_who_gives_way_to_whom(cli, co):
    co.register_resource("gpu", per_host=2, backfill=True)
    co.set_host("gpu", "h1", tags="a100")
    asked = "-r gpu --time-limit 2m --devices 2 --requires a100|h100 --preemptible --hosts 1"
    cli("enqueue", "train", *asked.split(), "--delay", "1h")
    (job,) = cli.json("queue")
    assert (job["time_limit"], job["weight"], job["requires"]) == (120, 2, ["a100|h100"])
    assert (job["preemptible"], job["hosts"]) == (True, 1)

    with co.acquire("gpu", preemptible=True, time_limit=600) as victim:
        urgent = co.request("gpu", weight=2, priority=1000)
        assert victim.wait_cancel(30)
        status = cli.json("status")
        (lease,), (promise,) = status["leases"], status["promises"]
        assert (lease["stop_reason"], lease["stopped_for"]) == ("preempted", urgent.id)
        assert (lease["time_limit"], lease["cancel_requested"]) == (600, False)
        assert (promise["id"], promise["host"], promise["slots"]) == (urgent.id, "h1", [0, 1])
        for command in ("status", "top"):
            assert f"preempted for {urgent.id}" in cli(command).stdout
    assert "preempted" in cli("history").stdout


@pytest.mark.slow
def test_run_stops_its_command_when_preempted_and_at_its_time_limit(cli, co, rows):
    co.register_resource("gpu", capacity=4, slots_per_device=2)
    flags = ("--devices", 2, "--preemptible", "--slots-env", "GPUS")
    victim = cli.start("run", "gpu", *flags, "--", "sh", "-c", f"echo $GPUS; {SAVES}")
    cli.read("started")
    stubborn = "cat saved; trap '' TERM; sleep 600"
    flags = ("--priority", 1000, "--time-limit", 0.3, "--stop-grace", 0.1)
    urgent = cli("run", "gpu", *flags, "--", "sh", "-c", stubborn, status=124)
    assert urgent.stdout == "\n"
    assert "because it reached its time limit of 300ms" in urgent.stderr
    stopped = cli.finish(victim, 125)
    assert stopped.stdout == "0,1\n"
    assert "because it was preempted" in stopped.stderr
    assert endings(rows, 1) + endings(rows, 2) == [
        ("interrupted", "preempted"),
        ("failed", "timeout"),
    ]


@pytest.mark.slow
def test_a_preempted_line_keeps_its_retries(cli, co, gpu, rows):
    line = f"case $COORDINATOR_ATTEMPT in 1) {SAVES};; 2) false;; esac"
    (cli.folder / "jobs.txt").write_text(line)
    flags = ("--weight", 2, "--preemptible", "--retries", 1, "-o", "backoff=0")
    batch = cli.start("batch", "jobs.txt", "-r", "gpu", *flags)
    cli.read("started")
    with co.acquire("gpu", priority=1000, timeout=60):
        assert (cli.folder / "saved").exists()
    cli.finish(batch)
    expected = [("interrupted", "preempted"), ("failed", "error"), ("completed", None)]
    assert endings(rows, 1) == expected


@pytest.mark.slow
def test_a_gangs_commands_find_each_other_and_an_undeclared_host_is_told(cli, co):
    co.register_resource("gpu", per_host=2, declared_hosts_only=True)
    for host in ("h1", "h2"):
        co.set_host("gpu", host)
        cli.start("worker", "--shell", "-r", "gpu", "--host", host)
    laptop = cli.start("worker", "--shell", "-r", "gpu", "--host", "laptop")
    job = co.submit(
        ["sh", "-c", "env > $RANK.env"], resource="gpu", hosts=2, weight=2, directory=cli.folder
    )
    job.result(60)
    first, second = (
        dict(line.partition("=")[::2] for line in cli.read(f"{rank}.env").splitlines())
        for rank in (0, 1)
    )
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        assert first[name] == second[name] == second[f"PET_{name}"]
    names = ("COORDINATOR_ID", "WORLD_SIZE", "PET_NNODES", "PET_NPROC_PER_NODE", "PET_NODE_RANK")
    assert [second[name] for name in names] == [str(job.id), "2", "2", "2", "1"]
    assert sorted(first["COORDINATOR_PEERS"].split(",")) == ["h1", "h2"]

    wait_until(lambda: "coordinator resource host gpu laptop" in laptop.stderr.readline())
    here = {"COORDINATOR_HOST": "laptop"}
    done = cli("batch", "-r", "gpu", "--name", "b", "--json", feed="true", env=here)
    assert "no line runs here" in done.stderr
    assert json.loads(done.stdout.splitlines()[-1])["summary"]["completed"] == 1
    # However soon the other hosts finish.
    assert "no line runs here" in cli("batch", "--resume", "b", env=here).stderr


@pytest.mark.slow
def test_a_shell_worker_has_a_place_for_each_slot_of_its_host(cli, co):
    co.register_resource("gpu", per_host=4)
    co.set_host("gpu", "h1", 32, disabled_slots=[0])
    done = cli("worker", "--shell", "-r", "gpu", "--host", "h1", "--until-empty")
    assert "runs up to 31 jobs" in done.stderr


def test_a_ticket_may_name_another_host_than_its_clients(co):
    co.register_resource("gpu", per_host=1)
    with co.acquire("gpu"), co.acquire("gpu", host="h2", timeout=0):
        assert [(host.host, host.busy) for host in co.status().hosts] == [("h1", 1), ("h2", 1)]
