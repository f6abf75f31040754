"""The files of ops/, each before its own validator, and against the product where it can run."""

import configparser
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import psycopg
import pytest
import yaml
from psycopg import pq

from coordinator import Coordinator
from coordinator.db.embedded.account import Account
from tests.monitoring.busy import furnish
from tests.support import missing, wait_until
from tests.support.command import run_inline
from tests.support.server import with_options

OPS = Path(__file__).parents[2] / "ops"
UNITS = sorted(OPS.glob("systemd/*.service"))
MANIFESTS = [d for f in OPS.glob("kubernetes/*.yaml") for d in yaml.safe_load_all(f.read_text())]
BIN = Path(sys.executable).parent


def tool(name):
    path = os.pathsep.join([str(BIN), os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=path) or missing(f"{name} is not installed")


def check(name, *arguments, **options):
    done = subprocess.run([tool(name), *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield
        finally:
            process.kill()


def test_every_command_line_is_one_that_the_command_takes():
    compose = yaml.safe_load((OPS / "docker/compose.yaml").read_text())
    commands = [each["command"] for each in compose["services"].values() if "command" in each]
    commands += [json.loads((OPS / "docker/Dockerfile").read_text().rpartition("CMD")[2])]
    commands += [shlex.split(re.search("ExecStart=(.*)", u.read_text())[1])[1:] for u in UNITS]
    pods = [each["spec"]["template"]["spec"] for each in MANIFESTS if "template" in each["spec"]]
    commands += [pod["containers"][0]["args"] for pod in pods]
    assert len(commands) == 10
    for command in commands:
        assert "Usage:" in run_inline([*command, "--help"]).stdout
    assert "No such option" in run_inline(["serve", "--prot", "1", "--help"], 2).stderr


def test_each_scaler_names_a_deployment():
    scaled = {m["spec"]["scaleTargetRef"]["name"] for m in MANIFESTS if m["kind"] == "ScaledObject"}
    assert scaled == {"coordinator-runner", "coordinator-worker"}
    assert scaled <= {m["metadata"]["name"] for m in MANIFESTS if m["kind"] == "Deployment"}


@pytest.mark.slow
def test_docker_files():
    check("hadolint", OPS / "docker/Dockerfile")
    env = os.environ | {"POSTGRES_PASSWORD": "a@b/c"}
    shown = check("docker-compose", "--file", OPS / "docker/compose.yaml", "config", env=env)
    build = yaml.safe_load(shown)["services"]["service"]["build"]
    assert Path(build["context"], build["dockerfile"]).samefile(OPS / "docker/Dockerfile")


@pytest.mark.slow
def test_systemd_units(tmp_path):
    for unit in UNITS:
        text = unit.read_text().replace("/opt/coordinator/bin", str(BIN))
        (tmp_path / unit.name).write_text(text)
    # It only warns of a key that it does not know.
    assert check("systemd-analyze", "verify", *tmp_path.iterdir()) == ""


@pytest.mark.slow
def test_kubernetes_manifests():
    files = [path for path in OPS.glob("kubernetes/*.yaml") if path.name != "keda.yaml"]
    report = check("kubernetes-validate", "--strict", *files)
    assert report.count("passed for resource") == sum(
        "keda" not in m["apiVersion"] for m in MANIFESTS
    )


@pytest.mark.slow
def test_a_worker_runs_and_listens_through_pgbouncer(dsn, sql, open_folder):
    ini = configparser.ConfigParser()
    ini.read(OPS / "pgbouncer/pgbouncer.ini")
    info = sql.info
    ours = f"host='{info.host}' port={info.port} dbname={info.dbname}"
    for name, target in ini["databases"].items():
        ini["databases"][name] = target.replace("host=db.example.com port=5432 dbname=app", ours)
    users = open_folder / "userlist.txt"
    users.write_text(f'"{info.user}" "{info.password or "secret"}"\n')
    local = {"listen_addr": "", "unix_socket_dir": str(open_folder), "auth_file": str(users)}
    ini["pgbouncer"].update(local)
    with (open_folder / "pgbouncer.ini").open("w") as file:
        ini.write(file)
    account = Account.for_new_cluster()
    account.chown(open_folder)
    user = {"user": account.uid, "group": account.gid} if os.geteuid() == 0 else {}
    place = {"host": str(open_folder), "port": "6432", "password": info.password or "secret"}
    pooled, session = (with_options(dsn, dbname=name, **place) for name in ini["databases"])

    with running([tool("pgbouncer"), "--quiet", file.name], **user):
        wait_until(lambda: pq.PGconn.ping(pooled.encode()) == pq.Ping.OK)
        with Coordinator(pooled, listen_dsn=session) as co:

            @co.task
            def listens():
                return wait_until(lambda: co.health().listening)

            job = listens.enqueue()
            co.work(until_empty=True)
            assert job.result() is True


@pytest.mark.slow
def test_alerts_fire_when_they_should():
    check("promtool", "check", "rules", OPS / "prometheus/alerts.yml")
    check("promtool", "test", "rules", Path(__file__).with_name("alert_cases.yml"))


@pytest.mark.slow
def test_prometheus_scrapes_the_service_and_every_panel_has_data(service, dsn, tmp_path):
    def query(expression):
        answer = http.get("/api/v1/query", params={"query": expression}).raise_for_status()
        return answer.json()["data"]["result"]

    def is_ready():
        try:
            return http.get("/-/ready").is_success
        except httpx.TransportError:
            return False

    furnish(dsn, service)
    with psycopg.connect(dsn, autocommit=True) as conn:
        conn.execute("select coordinator.register_resource('models', max_depth => 10)")
    scraped = service.client(secret := service.token("operator", role="admin-observer"))
    text = scraped.get("/metrics").text
    assert check("promtool", "check", "metrics", input=text) == ""
    rules = (OPS / "prometheus/alerts.yml").read_text()
    assert set(re.findall(r"coordinator_\w+", rules)) <= set(re.findall(r"(?m)^\w+", text))

    config = (OPS / "prometheus/prometheus.yml").read_text().replace("15s", "1s")
    config = config.replace("127.0.0.1:8080", service.url.removeprefix("http://"))
    (tmp_path / "prometheus.yml").write_text(config)
    (tmp_path / "alerts.yml").write_text(rules)
    (tmp_path / "coordinator.token").write_text(secret + "\n")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [tool("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with (
        running([*command, f"--web.listen-address={address}"], cwd=tmp_path),
        httpx.Client(base_url=f"http://{address}", trust_env=False) as http,
    ):
        wait_until(is_ready, interval=0.2)
        board = json.loads((OPS / "grafana/coordinator.json").read_text())
        for target in (target for panel in board["panels"] for target in panel["targets"]):
            filled = target["expr"].replace("$resource", ".*").replace("$__rate_interval", "1m")
            [first, *_] = wait_until(lambda filled=filled: query(filled), interval=0.2)
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= first["metric"].keys()
