"""Fixtures for every test: one real server per pytest process, and a fresh database per test.

The server runs on $COORDINATOR_POSTGRES_BIN, or on what the embedded database would find.
$COORDINATOR_TEST_DSN names an existing server instead, as a superuser.
With --pgbouncer, every test's database is behind PgBouncer (see tests/support/pooling.py).
"""

import contextlib
import gc
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import namedtuple_row

from coordinator.db.embedded.account import Account
from coordinator.db.embedded.binaries import find_binaries
from tests.support import pooling
from tests.support.clock import Clock
from tests.support.pgbouncer import run_pgbouncer
from tests.support.server import Server, database, destroy, install
from tests.support.shared_server import SharedServer

RUN_FOLDER = "COORDINATOR_TEST_FOLDER"
DATA_FOLDER = "COORDINATOR_TEST_DATA"


def new_folder(parent, prefix=""):
    """Not one of pytest's own, which under root the server's user cannot enter."""
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).resolve()
    folder.chmod(0o755)
    return folder


def place_for_data():
    """A database is 600 files, which are much cheaper to copy in memory than on a disk."""
    memory = Path("/dev/shm")  # macOS has none, and a container's is tiny
    return memory if memory.is_dir() and shutil.disk_usage(memory).free > 4 * 2**30 else "/tmp"


def pytest_addoption(parser):
    parser.addoption(
        "--pgbouncer", action="store_true", help="reach databases through a transaction pooler"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "direct: needs a session of its own, so never a pooler")
    config.addinivalue_line("markers", "django: is in tests/django")
    # A shell's background job ignores Ctrl-C, and so would every process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Likewise nohup and SIGHUP. A handler, unlike SIG_IGN, is not inherited.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)
    if hasattr(config, "workerinput"):
        return  # an xdist worker inherits all this
    folder = new_folder("/tmp", "coordinator-test-")
    data = new_folder(place_for_data(), "coordinator-data-")
    cleaner = subprocess.Popen(
        [sys.executable, "-m", "tests.support.server", folder, data],
        cwd=config.rootpath,
        stdin=subprocess.PIPE,
        start_new_session=True,
    )
    config.add_cleanup(lambda: cleaner.communicate(b"."))

    # No test may reach the developer's own databases.
    for name in ("COORDINATOR_DSN", "COORDINATOR_SCHEMA", "COORDINATOR_EMBEDDED"):
        os.environ.pop(name, None)
    os.environ.pop("COORDINATOR_LISTEN_DSN", None)
    # Tests start hundreds of interpreters, which must not each compile the package.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["COORDINATOR_HOME"] = str(folder / "home")
    os.environ[RUN_FOLDER] = str(folder)
    os.environ[DATA_FOLDER] = str(data)
    binaries = find_binaries(Account.for_new_cluster(), folder)
    os.environ["COORDINATOR_POSTGRES_BIN"] = str(binaries)
    os.environ["PATH"] = f"{binaries}{os.pathsep}{os.environ['PATH']}"  # for the docs' psql


def pytest_itemcollected(item):
    if item.nodeid.startswith("tests/django/"):
        item.add_marker("django")
    if item.get_closest_marker("large"):
        item.add_marker("slow")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is loaded stays. Looking for garbage in it would take long, and stall every thread."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_report_header():
    return f"PostgreSQL: {os.environ['COORDINATOR_POSTGRES_BIN']}"


@pytest.fixture(scope="session")
def postgres_bin():
    """The folder with psql, pg_dump and the server's programs."""
    return Path(os.environ["COORDINATOR_POSTGRES_BIN"])


@pytest.fixture(scope="session")
def server_dsn(pytestconfig, postgres_bin):
    """A superuser's DSN on the server that this process's tests share."""
    with contextlib.ExitStack() as stack:
        if not (dsn := os.environ.get("COORDINATOR_TEST_DSN")):
            folder = Path(tempfile.mkdtemp(prefix="shared-", dir=os.environ[RUN_FOLDER]))
            data = new_folder(os.environ[DATA_FOLDER])
            dsn = stack.enter_context(SharedServer(postgres_bin, folder, data)).dsn
        with pooling.before(dsn, os.environ[RUN_FOLDER], on=pytestconfig.option.pgbouncer):
            yield dsn


@pytest.fixture
def direct(request, monkeypatch):
    """Whether the test is marked as one that needs a session of its own."""
    marked = request.node.get_closest_marker("direct") is not None
    if marked:  # it may name a database that a whole package shares
        monkeypatch.delenv("COORDINATOR_LISTEN_DSN", raising=False)
    return marked


@pytest.fixture(scope="session")
def template(server_dsn):
    """The name of a database with the schema installed, for `tests.support.server.database`."""
    with database(server_dsn, direct=True) as dsn:
        install(dsn)
        yield conninfo_to_dict(dsn)["dbname"]


@pytest.fixture(scope="session")
def in_background(server_dsn):
    """Dropping a database is mostly waiting, which the next test need not do."""
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit


@pytest.fixture
def dsn(server_dsn, template, in_background, direct):
    """A fresh database with the schema installed."""
    with database(server_dsn, template, in_background, direct) as dsn:
        yield dsn


@pytest.fixture
def empty_dsn(server_dsn, direct):
    """A fresh database without the schema."""
    with database(server_dsn, direct=direct) as dsn:
        yield dsn


@pytest.fixture
def connect(request):
    """Opens autocommit connections with named rows: to `dsn`, unless given another DSN."""
    opened = []

    def connect(dsn=None, **options):
        options = {"autocommit": True, "row_factory": namedtuple_row} | options
        opened.append(pooling.connect(dsn or request.getfixturevalue("dsn"), **options))
        return opened[-1]

    yield connect
    for conn in opened:
        conn.close()


@pytest.fixture
def sql(dsn, connect):
    """One autocommit connection to `dsn`."""
    return connect(dsn)


@pytest.fixture
def clock(dsn, connect):
    """Freezes the database's clock. It has `.now` and `.advance(seconds)`."""
    return Clock(connect(dsn))


@pytest.fixture
def service(dsn):
    """The HTTP service on `dsn`: `.url`, `.token(kind, workspace)`, `.client(secret)`."""
    from tests.support.service import run_service  # only these tests pay for loading FastAPI

    with run_service(dsn) as service:
        yield service


@pytest.fixture
def open_folder():
    """Like `tmp_path`, but short, and open to other users. Servers under it are stopped."""
    folder = new_folder(os.environ[RUN_FOLDER])
    yield folder
    destroy(folder)


@pytest.fixture
def embedded_home(open_folder, monkeypatch):
    """Sets $COORDINATOR_HOME to a new folder, and stops its server after the test."""
    home = open_folder / "home"
    monkeypatch.setenv("COORDINATOR_HOME", str(home))
    return home


@pytest.fixture
def own_server():
    """A private server with the schema installed: `.dsn`, `.stop()`, `.crash()`, `.start()`."""
    folder = new_folder(os.environ[DATA_FOLDER])
    server = Server(folder / "own")
    server.copy_from(Path(os.environ[DATA_FOLDER], "installed"), install)
    server.start()
    with psycopg.connect(server.dsn) as conn:  # or the kernel would take the copy for a restart
        conn.execute(
            "update coordinator._uptime set server_started_at = pg_postmaster_start_time()"
        )
    yield server
    destroy(folder)


@pytest.fixture
def pgbouncer(dsn, open_folder, monkeypatch):
    """PgBouncer in transaction mode before `dsn`: `.dsn`, `.direct_dsn`, `.pool_size`."""
    monkeypatch.delenv("COORDINATOR_LISTEN_DSN", raising=False)
    folder = open_folder / "pgbouncer"
    folder.mkdir(mode=0o700)
    with run_pgbouncer(pooling.direct(dsn), folder) as bouncer:
        yield bouncer
