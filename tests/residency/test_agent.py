"""`coordinator host` with real processes, and the commands that steer it."""

import codecs
import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from coordinator import ConfigurationError, Coordinator, ModelLoadFailed, RuntimeUnavailable
from coordinator.residency.config import read_settings
from tests.residency.agents import TOY, is_dead, run_agent, toys
from tests.support.command import run_inline
from tests.support.server import database
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def states(co, host="a"):
    return {m["model"]: m["state"] for m in co.models(host=host) if m["state"] != "unloaded"}


def use(co, model, **options):
    with co.acquire("inference", model=model, timeout=30, **options) as lease:
        assert httpx.get(lease.placement.url, trust_env=False, verify=False).status_code == 200


def last_event(co, model, event):
    return next((e for e in co.model_events(model=model) if e["event"] == event), None)


@pytest.fixture(scope="module")
def co(server_dsn, template):
    with database(server_dsn, template) as dsn, Coordinator(dsn) as co:
        yield co


@pytest.fixture(scope="module")
def shared_agent(co, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        runtimes = {
            "toys": toys(
                x={"aliases": ["ex"]},
                y={},
                stubborn={"env": {"TOY_STUBBORN": 1}},
                slow={"command": [*TOY, 600], "load_timeout": "200ms"},
                broken={"command": ["sh", "-c", "echo no such weights >&2; exit 3"]},
                squatted={"port": taken.getsockname()[1]},
            ),
            "desktop": {"kind": "advisory", "models": {"browser": {"memory": 10}}},
        }
        folder = tmp_path_factory.mktemp("agent")
        with run_agent(co.dsn, folder, runtimes=runtimes, stop_grace="100ms") as agent:
            yield agent


@pytest.fixture
def agent(shared_agent, co):
    yield shared_agent
    for model in states(co):
        co.unload_model(model, host="a")
    wait_until(lambda: states(co) == {"browser": "ready"})
    assert shared_agent.runners() == []


@pytest.fixture
def cli(co):
    return lambda *words, status=0: run_inline(words, status, {"COORDINATOR_DSN": co.dsn})


def test_a_swap_starts_one_process_only_once_the_other_is_dead(co, agent):
    use(co, "stubborn")
    [first] = agent.runners()
    use(co, "ex")
    assert is_dead(first)
    assert states(co) == {"browser": "ready", "x": "ready"}
    assert last_event(co, "stubborn", "unloaded")["id"] < last_event(co, "x", "load_started")["id"]
    assert "COORDINATOR_DSN" not in agent.runners()[0].environ()


def test_a_runner_that_exits_is_dropped_and_loaded_again_on_demand(co, agent):
    use(co, "y")
    agent.runners()[0].kill()
    wait_until(lambda: "y" not in states(co))
    event = last_event(co, "y", "unloaded")
    assert (event["reason"], event["details"]["exit_code"]) == ("runner_exit", 137)
    use(co, "y", keep_alive=0)
    wait_until(lambda: "y" not in states(co))
    assert last_event(co, "y", "unloaded")["reason"] == "expired"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("slow", "not ready after 0.2 s"),
        ("broken", "exit status 3: no such weights"),
        ("squatted", "cannot listen on 127.0.0.1: Address already in use"),
    ],
)
def test_a_failed_load_says_why_and_frees_its_memory(co, agent, model, message):
    with pytest.raises(ModelLoadFailed, match=message):
        use(co, model)
    wait_until(lambda: model not in states(co))


def test_the_models_command(co, agent, cli):
    assert cli("models", "load", "x").stdout == "x on a: loaded\n"
    assert "x on a: extended" in cli("models", "extend", "x", "-1").stdout
    plan = cli("models", "plan", "y").stdout
    assert "a: fits after evicting x (130 B needed of 100 B)" in plan
    assert "not ours to free" in plan

    cli("models", "pin", "x")
    assert "nothing changed" in cli("models", "unload", "x", status=1).stdout
    assert "can never fit" in cli("models", "plan", "y").stdout
    assert "can never fit" in cli("models", "load", "y", status=1).stderr
    [line] = [line for line in cli("models").stdout.splitlines() if line.startswith("x ")]
    assert line.split()[:4] == ["x", "a", "toys", "ready"] and "pinned" in line
    assert json.loads(cli("models", "hosts", "--json").stdout)[0]["free_bytes"] == 30

    cli("models", "unpin", "x")
    assert "unloading" in cli("models", "unload", "x").stdout
    assert "unpinned" in cli("models", "events", "x").stdout
    assert "unknown model" in cli("models", "pin", "z", status=1).stderr
    assert "has an agent" in cli("models", "forget", "a", status=1).stderr


def test_a_plan_from_a_file(cli, tmp_path):
    resident = {"adapter_id": "r", "model": "old", "bytes": 8, "residency_control": "full"}
    given = {"budget_bytes": 10, "residents": [resident], "request": {"model": "new", "bytes": 5}}
    (file := tmp_path / "input.json").write_text(json.dumps(given), "utf-8-sig")
    assert cli("models", "plan", "--input", file).stdout.startswith("fits after evicting old")


def test_run_with_memory_evicts_idle_models_and_holds_the_bytes(co, agent):
    use(co, "x")
    run = [sys.executable, "-m", "coordinator", "run", "--dsn", co.dsn, "--host", "a", "-q"]
    with subprocess.Popen([*run, "--memory", "80", "--", "cat"], stdin=subprocess.PIPE) as training:
        wait_until(lambda: co.model_hosts()[0]["plain_bytes"] == 80)
        assert agent.runners() == []
        ticket = co.request("inference", model="x")
        assert co.why(ticket.id).gate == "memory"
    assert training.returncode == 0
    ticket.wait(30).release()

    too_much = subprocess.run([*run, "--memory", "91", "--", "true"], capture_output=True)
    assert too_much.returncode == 125 and b"memory asked for can never fit" in too_much.stderr
    show = ["--", "printenv", "COORDINATOR_MODEL"]
    assert subprocess.check_output([*run, "default", "--model", "ex", *show]) == b"x\n"


def test_a_frozen_agent_loses_its_runners_and_its_host(dsn, tmp_path):
    settings = {"runtimes": {"toys": toys(x={"pinned": True})}}
    with (
        Coordinator(dsn) as co,
        run_agent(dsn, tmp_path, lease_ttl=3, until="x is ready", **settings) as first,
        run_agent(dsn, tmp_path, until="already has an agent", **settings) as second,
    ):
        [runner] = first.runners()
        first.process.send_signal(signal.SIGSTOP)
        second.says("acting for host")
        assert is_dead(runner)
        second.says("x is ready")
        use(co, "x")
        first.process.send_signal(signal.SIGCONT)
        assert first.process.wait(30) == 1
        assert "does not hold host" in first.output
        assert states(co) == {"x": "ready"}


def test_shutdown_bars_new_work_fails_waiters_and_lets_calls_end(dsn, tmp_path):
    with (
        Coordinator(dsn) as co,
        run_agent(dsn, tmp_path, shutdown_grace=60, runtimes={"toys": toys(x={})}) as agent,
    ):
        with co.acquire("inference", model="x", timeout=30):
            waiter = co.request("inference", model="x")
            [runner] = agent.runners()
            agent.process.terminate()
            for refused in (lambda: waiter.wait(30), lambda: use(co, "x")):
                with pytest.raises(RuntimeUnavailable, match="shutting down"):
                    refused()
            assert not is_dead(runner)
        assert agent.process.wait(30) == 0
        assert is_dead(runner)
        assert [(h["state"], h["model_bytes"]) for h in co.model_hosts()] == [("down", 0)]


def test_a_second_signal_or_a_kill_leaves_no_runner(dsn, tmp_path):
    with Coordinator(dsn) as co:
        for last_signal in (signal.SIGINT, signal.SIGKILL):
            with run_agent(dsn, tmp_path, shutdown_grace=60, runtimes={"t": toys(x={})}) as agent:
                assert states(co) == {}
                with co.acquire("inference", model="x", timeout=30):
                    [runner] = agent.runners()
                    agent.process.terminate()
                    agent.says("stopping")
                    agent.process.send_signal(last_signal)
                    agent.process.wait(30)
                    wait_until(lambda: is_dead(runner))  # noqa: B023


def test_a_runner_outlives_a_database_restart(own_server, tmp_path):
    settings = {"lease_ttl": 60, "runtimes": {"toys": toys(x={}, y={})}}
    with Coordinator(own_server.dsn) as co, run_agent(co.dsn, tmp_path, **settings) as agent:
        use(co, "x")
        runners = agent.runners()
        own_server.crash()
        agent.says("database")
        own_server.start()
        use(co, "x")
        assert agent.runners() == runners
        use(co, "y")


def test_settings_as_people_save_them(tmp_path):
    text = (
        'memory = "50%"\nmax_wait = "1m"\n[runtimes.o]\nkind = "Ollama"\nurl = "http://h:1/v1/"\n'
    )
    (file := tmp_path / "host.toml").write_bytes(
        codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()
    )
    settings = read_settings(file)
    assert (settings.max_wait, settings.runtimes["o"].url) == (60, "http://h:1")
    assert int(settings.memory) > 10**8

    ollama = 'memory = 1\n[runtimes.r]\nkind = "ollama"\n'
    for text, message in {
        "": "memory: this setting is required",
        "memroy = 1": "memroy: unknown setting",
        "memory = 8GB": "not TOML.*line 1",
        'memory = 1\nmax_wait = "soon"': "max_wait: 'soon' is not a duration",
        "memory = 1\n[runtimes.r]": "runtimes.r: it needs a kind",
        'memory = 1\n[runtimes.r]\nkind = "ollama"\nurl = "http://u:p@h"': "url: must have no",
        'memory = 1\n[runtimes.r]\nkind = "advisory"\n[runtimes.r.models.m]': "r.models.m.memory",
        'memory = 1\n[runtimes.r]\nkind = "Remote"': "runtimes.r: a remote.*coordinator apply",
        f"{ollama}models.m.input_price = 1": "m.input_price: .*coordinator apply",
        f'{ollama}models.m.fallbacks = ["n"]': "m.fallbacks: .*coordinator apply",
        f'{ollama}models.m = {{}}\nmodels."M:latest" = {{}}': "'m' and 'M:latest' are the same",
    }.items():
        file.write_text(text)
        with pytest.raises(ConfigurationError, match=message):
            read_settings(file)


def test_settings_that_cannot_work_stop_the_agent_at_once(co, tmp_path):
    for message, model in {
        'memory of model "x" must be a number of bytes': {"memory": "much"},
        "no-such-server: command not found": {"command": ["no-such-server"]},
    }.items():
        runtimes = {"toys": toys(x=model)}
        with run_agent(co.dsn, tmp_path, name="b", until=message, runtimes=runtimes) as agent:
            assert agent.process.wait(30) == 1


def test_the_example_is_valid():
    settings = read_settings(Path(__file__).parents[2] / "examples/host.toml")
    kinds = {runtime.kind for runtime in settings.runtimes.values()}
    assert kinds == {"ollama", "llama-server", "process", "advisory"}
