"""The embedded server, in real processes."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import psycopg
import pytest

from coordinator.db.embedded import Cluster, binaries, control
from coordinator.db.embedded.account import Account
from coordinator.db.embedded.layout import default_home
from coordinator.db.target import resolve_dsn
from coordinator.errors import ConfigurationError
from tests.support import wait_until
from tests.support.schema import check_schema
from tests.support.server import FAST, Server

RESOLVE = """
import sys
from coordinator.db.target import resolve_dsn
resolve_dsn(None, "coordinator")
print(resolve_dsn(None, "coordinator"), flush=True)
"""
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def python(program, **options):
    """Capturing the output also proves that the server does not hold the starter's pipes."""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=100, **options
    )
    assert result.returncode == 0, result.stderr
    return result


def ask(dsn, query):
    with psycopg.connect(dsn) as conn:
        return conn.execute(query).fetchone()[0]


def started(home):
    cluster = Cluster(home, FAST)
    cluster.start()
    return cluster


def fake_binaries(folder, version):
    """Programs that only know their version, to see which ones get chosen."""
    folder.mkdir(mode=0o755, parents=True)
    for name in ("postgres", "initdb", "pg_ctl"):
        (folder / name).write_text(
            f'#!/bin/sh\necho "{name} (PostgreSQL) {version}"\n[ "$1" = --version ]\n'
        )
        (folder / name).chmod(0o755)
    return folder


@pytest.fixture
def installed(monkeypatch):
    """The folders in which this machine appears to have PostgreSQL: none at first."""
    folders = []
    monkeypatch.delenv("COORDINATOR_POSTGRES_BIN")
    monkeypatch.setattr(binaries, "_installed_folders", lambda: folders)
    return folders


@pytest.mark.slow
def test_many_processes_starting_at_once_share_one_private_durable_server(embedded_home):
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(python, [RESOLVE] * 6))
    [dsn] = {result.stdout.strip() for result in results}
    for result in results:
        [notice] = result.stderr.splitlines()
        assert f"using the embedded database in {embedded_home}" in notice
    cluster = Cluster(embedded_home)
    assert cluster.log.read_text().count("ready to accept connections") == 1

    check_schema(dsn)
    shown = [ask(dsn, f"show {name}") for name in ("fsync", "synchronous_commit")]
    assert shown == ["on", "on"]
    assert ask(dsn, "show listen_addresses") == ""
    assert cluster.socket_folder.stat().st_mode & 0o777 == 0o700
    assert control.postmaster(cluster).uids().real != 0

    heavy = "{'alembic', 'sqlalchemy', 'rattler', 'filelock', 'typer'}"
    assert python(f"{RESOLVE}print({heavy} & set(sys.modules))").stdout == f"{dsn}\nset()\n"


@pytest.mark.slow
def test_changed_code_is_reinstalled_and_a_newer_schema_is_left_alone(embedded_home, connect):
    conn = connect(started(embedded_home).dsn)
    resolve_dsn(None, "coordinator")
    tamper = """
        comment on table coordinator._revision is 'another sql/';
        create or replace function coordinator._quiet_size() returns bigint return 1;
    """
    tampered = "select coordinator._quiet_size() = 1"
    conn.execute(tamper)
    resolve_dsn(None, "coordinator")
    assert conn.execute(tampered).fetchone() == (False,)

    conn.execute(tamper + "update coordinator._revision set version_num = '9999'")
    resolve_dsn(None, "coordinator")
    assert conn.execute(tampered).fetchone() == (True,)


@pytest.mark.slow
def test_the_server_outlives_its_starters_ctrl_c_and_hangup(embedded_home):
    program = f"""
import signal, time
from coordinator.db.embedded import Cluster
for number in signal.SIGINT, signal.SIGHUP:
    signal.signal(number, lambda *_: print("signalled", flush=True))
Cluster(settings={FAST}).start()
print("up", flush=True)
time.sleep(100)
"""
    cluster = Cluster(embedded_home)
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as starter:
        try:
            assert starter.stdout.readline() == b"up\n"
            server = control.postmaster(cluster)
            for number in (signal.SIGINT, signal.SIGHUP):
                os.killpg(starter.pid, number)
                assert starter.stdout.readline() == b"signalled\n"
        finally:
            os.killpg(starter.pid, signal.SIGKILL)
        assert starter.stdout.read() == b""
    assert os.getsid(server.pid) != starter.pid
    assert ask(cluster.dsn, "select 1") == 1


@pytest.mark.slow
def test_a_starter_killed_while_creating_the_cluster_does_no_harm(embedded_home):
    cluster = Cluster(embedded_home, FAST)
    with subprocess.Popen([sys.executable, "-c", RESOLVE]) as starter:
        wait_until(lambda: list(cluster.base.glob("initdb-*/PG_VERSION")) or cluster.data.exists())
        starter.kill()
    cluster.start()
    assert ask(cluster.dsn, "select 1") == 1


@pytest.mark.parametrize("name", ["long" * 40, 'it\'s "$odd", `é` 100%', "plain but spaced"])
@pytest.mark.slow
def test_any_home_path_works_and_keeps_its_dsn_and_data(open_folder, name):
    cluster = started(open_folder / name)
    dsn = cluster.dsn
    ask(dsn, "select lo_create(4242)")
    assert [cluster.stop(), cluster.stop()] == [True, False]
    with pytest.raises(psycopg.OperationalError):
        ask(dsn, "select 1")
    started(open_folder / name)
    assert ask(dsn, "select oid from pg_largeobject_metadata") == 4242


@pytest.mark.slow
def test_the_callers_postgresql_settings_do_not_reach_the_server(embedded_home, monkeypatch):
    for name in ("PGPORT", "PGDATA", "PGUSER", "PGHOSTADDR", "LANG"):
        monkeypatch.setenv(name, "not valid")
    previous = os.umask(0o077)
    try:
        cluster = started(embedded_home / "deeper")
    finally:
        os.umask(previous)
    assert ask(cluster.dsn, "show server_encoding") == "UTF8"

    monkeypatch.setenv("PGSSLMODE", "not valid")
    with pytest.raises(ConfigurationError, match=r"PG\* environment variables"):
        cluster.start()


@pytest.mark.slow
def test_a_stale_pid_that_another_process_now_has_is_ignored(embedded_home):
    server = Server(embedded_home)
    server.start()
    server.crash()
    cluster = server.cluster
    user = {"user": Account.owning(cluster.data).uid} if os.geteuid() == 0 else {}
    with subprocess.Popen(["sleep", "100"], **user) as bystander:
        try:
            for path in [cluster.data / "postmaster.pid", *cluster.socket_folder.glob("*.lock")]:
                path.write_text(f"{bystander.pid}\n" + path.read_text().partition("\n")[2])
            assert not cluster.stop()
            cluster.start()
            assert ask(cluster.dsn, "select 1") == 1
            assert bystander.poll() is None
        finally:
            bystander.kill()


@pytest.mark.slow
def test_a_start_waits_for_a_killed_servers_children(embedded_home, connect):
    cluster = started(embedded_home)
    child = psutil.Process(connect(cluster.dsn).info.backend_pid)
    child.suspend()
    control.postmaster(cluster).kill()
    wait_until(lambda: control.postmaster(cluster) is None)
    with ThreadPoolExecutor() as pool:
        start = pool.submit(cluster.start)
        try:
            wait_until(lambda: "pre-existing shared memory block" in cluster.log.read_text())
        finally:
            child.kill()
    start.result()
    assert ask(cluster.dsn, "select 1") == 1


def test_a_server_whose_socket_was_deleted_is_restarted(embedded_home):
    cluster = started(embedded_home)
    cluster.socket.unlink()
    cluster.start()
    assert ask(cluster.dsn, "select 1") == 1


@pytest.mark.slow
def test_a_new_cluster_does_not_use_a_deleted_ones_server(open_folder):
    home = open_folder / ("long" * 40)  # so that the socket is elsewhere, and survives
    old_server = control.postmaster(started(home))
    try:
        shutil.rmtree(home)
        with psycopg.connect(started(home).dsn) as conn:
            assert psutil.Process(conn.info.backend_pid).ppid() != old_server.pid
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            old_server.send_signal(signal.SIGQUIT)


def test_faults_are_named(embedded_home):
    cluster = started(embedded_home)
    cluster.socket_folder.chmod(0o755)
    with pytest.raises(ConfigurationError, match=r"only user \d+ can enter"):
        cluster.start()
    cluster.socket_folder.chmod(0o700)

    cluster.stop()
    (cluster.data / "postgresql.auto.conf").write_text("shared_buffers = plenty\n")
    with pytest.raises(ConfigurationError, match=r"cannot start.*contains errors.*server\.log"):
        cluster.start()

    with pytest.raises(ConfigurationError, match="set COORDINATOR_HOME to another folder"):
        started(cluster.log)


@pytest.mark.slow
def test_a_cluster_keeps_the_major_version_that_made_it(
    embedded_home, open_folder, postgres_bin, installed, monkeypatch
):
    monkeypatch.setenv("COORDINATOR_POSTGRES_BIN", str(postgres_bin))
    cluster = started(embedded_home)
    made_by = ask(cluster.dsn, "show server_version")
    cluster.stop()
    other = fake_binaries(open_folder / "other", "17.1" if made_by.startswith("18") else "18.1")
    installed += [postgres_bin, other]
    monkeypatch.setenv("COORDINATOR_POSTGRES_BIN", str(other))
    cluster.start()
    assert ask(cluster.dsn, "show server_version") == made_by


def test_the_newest_supported_installation_is_chosen(open_folder, installed, monkeypatch):
    installed += [fake_binaries(open_folder / v, v) for v in ("14.9", "17.2", "16.1", "19beta1")]
    installed.append(open_folder / "empty")
    account = Account.for_new_cluster()
    assert binaries.find_binaries(account, open_folder).name == "17.2"
    for unusable in ("14.9", "empty"):
        monkeypatch.setenv("COORDINATOR_POSTGRES_BIN", str(open_folder / unusable))
        with pytest.raises(ConfigurationError, match=r"COORDINATOR_POSTGRES_BIN=.* 15 or later"):
            binaries.find_binaries(account, open_folder)


@pytest.mark.network
@pytest.mark.timeout(600)
def test_without_postgresql_it_is_downloaded_once(embedded_home, installed, capsys):
    cluster = started(embedded_home)
    cluster.stop()
    dsn = resolve_dsn(None, "coordinator")
    assert ask(dsn, "show server_version").startswith("18.")
    assert capsys.readouterr().err.count("downloading PostgreSQL 18") == 1


@pytest.mark.network
def test_a_failed_download_says_what_to_do(open_folder):
    with pytest.raises(
        ConfigurationError, match=r"cannot download .* set COORDINATOR_DSN"
    ) as caught:
        binaries.download(open_folder / "prefix", 1)
    assert "\n" not in str(caught.value)


@as_root
def test_under_root_the_default_home_is_outside_roots_own(monkeypatch):
    monkeypatch.delenv("COORDINATOR_HOME")
    assert str(default_home()) == "/var/lib/coordinator"


@as_root
def test_under_root_an_empty_private_home_is_opened_for_passing_through(embedded_home):
    embedded_home.mkdir(mode=0o700)
    assert started(embedded_home).base == embedded_home / "embedded"
    assert embedded_home.stat().st_mode & 0o777 == 0o711


@as_root
@pytest.mark.slow
def test_under_root_a_closed_home_gets_a_link_to_a_cluster_outside(open_folder, monkeypatch):
    monkeypatch.setattr(control, "ROOT_HOME", open_folder / "var")
    closed = open_folder / "root"
    closed.mkdir(mode=0o700)
    cluster = started(closed / "home")
    assert cluster.base.parent == open_folder / "var"
    assert ask(Cluster(closed / "home").dsn, "select 1") == 1
    assert closed.stat().st_mode & 0o777 == 0o700

    cluster.stop()
    cluster.base.rename(open_folder / "moved")
    with pytest.raises(ConfigurationError, match="which is gone"):
        cluster.start()


@as_root
@pytest.mark.slow
def test_an_ordinary_user_gets_a_server_of_their_own(open_folder):
    roots = started(open_folder / "roots")
    home = open_folder / "user"
    home.mkdir(mode=0o700)
    os.chown(home, 65534, 65534)
    # Everything is imported first: Python itself may live in root's home.
    program = f"""
import os, pathlib, psycopg
from coordinator.db.embedded import Cluster, control
from coordinator.errors import ConfigurationError
os.setgroups([]); os.setgid(65534); os.setuid(65534)
cluster = Cluster(settings={FAST})
cluster.start()
print(cluster.home.is_relative_to(os.environ["HOME"]), control.postmaster(cluster).uids().real)
try:
    Cluster(pathlib.Path({str(roots.home)!r})).start()
except ConfigurationError as error:
    print(error)
"""
    environment = {"HOME": str(home)} | {
        name: os.environ[name] for name in ("PATH", "COORDINATOR_POSTGRES_BIN")
    }
    own, *others = python(program, env=environment).stdout.splitlines()
    assert own == "True 65534"
    if Account.owning(roots.data).uid != 65534:
        assert "set COORDINATOR_HOME to a folder of your own" in others[0]
