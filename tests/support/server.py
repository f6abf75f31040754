"""New databases for tests, and private servers on the product's own embedded machinery."""

import atexit
import contextlib
import functools
import operator
import shutil
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import psutil
import psycopg
from filelock import FileLock
from pytest_postgresql.janitor import DatabaseJanitor

from coordinator.db.embedded import Cluster, control
from coordinator.db.schema import migration
from tests.support import pooling
from tests.support.dsns import with_options

# Commits still reach the kernel, so they survive a crash of the server, if not of the machine.
FAST = {"fsync": "off", "full_page_writes": "off"}


@functools.cache
def _kept_connection(server_dsn, thread):
    """New ones would cost nearly as much as copying the database. No thread waits for another's."""
    conn = psycopg.connect(server_dsn, autocommit=True)
    atexit.register(conn.close)
    return conn


class Janitor(DatabaseJanitor):
    """Connects by a DSN, which may say more than a host and a password."""

    def __init__(self, server_dsn, name, template):
        super().__init__(user="", host="", port="", dbname=name, template_dbname=template)
        self.server_dsn = server_dsn
        self.strategy = "FILE_COPY"  # as an argument, it brings a setting that only 18 has

    def cursor(self):
        return _kept_connection(self.server_dsn, threading.current_thread()).cursor()


@contextlib.contextmanager
def database(server_dsn, template="template0", dispose=operator.call, direct=False):
    """Yield the DSN of a new database, and then have `dispose` call a function that drops it.

    They all share the usual roles, so that a test can name those.
    """
    janitor = Janitor(server_dsn, f"coordinator_test_{uuid.uuid4().hex}", template)
    janitor.init()
    try:
        with janitor.cursor() as cursor:
            cursor.execute(f"alter database {janitor.dbname} set coordinator.shared_roles = on")
        dsn = with_options(server_dsn, dbname=janitor.dbname)
        with contextlib.nullcontext(dsn) if direct else pooling.route(dsn) as routed:
            yield routed
    finally:
        dispose(janitor.drop)


def install(dsn):
    """Install the schema in a database that is going to be copied."""
    migration.upgrade(dsn)
    # A fifth of the database is now dead catalog rows, which every copy would carry and prune.
    # Not our own tables: the planner would then know that they are empty.
    with psycopg.connect(dsn, autocommit=True) as conn:
        catalogs = conn.execute("""
            select string_agg(relname, ', ') from pg_class
            where relnamespace = 'pg_catalog'::regnamespace and relkind = 'r' and not relisshared
        """).fetchone()[0]
        conn.execute(f"vacuum (full, freeze) {catalogs}")
    psycopg.connect(dsn).close()  # writes the catalogs' cache file again


class Server:
    """A server that a test may stop, crash and start. Its DSN stays the same."""

    def __init__(self, home):
        self.cluster = Cluster(home, FAST)

    @property
    def dsn(self):
        return self.cluster.dsn

    def copy_from(self, home, prepare=lambda dsn: None):
        """Begin as a copy of the unused cluster there. The first to ask makes and prepares it."""
        pristine = Cluster(home, FAST)
        with FileLock(f"{home}.lock"):
            if not pristine.data.exists():
                pristine.start()
                prepare(pristine.dsn)
                pristine.stop()
        self.cluster.base.mkdir(parents=True)
        for folder in (self.cluster.home, self.cluster.base):
            folder.chmod(0o755)
        (self.cluster.home / "embedded.lock").touch()  # by which `destroy` finds it
        subprocess.run(["cp", "-Rp", pristine.data, self.cluster.data], check=True)

    def start(self):
        self.cluster.start()

    def stop(self):
        self.cluster.stop()

    def crash(self):
        """Kill every process of the server at once, leaving its pid file behind."""
        postmaster = control.postmaster(self.cluster)
        postmaster.suspend()
        for process in [*postmaster.children(), postmaster]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        while control.postmaster(self.cluster):
            psutil.wait_procs([postmaster], timeout=0.02)


def destroy(folder):
    """Stop every server under a folder, and remove all that they made."""
    for pg_ctl in folder.glob("*.pg_ctl"):  # a SharedServer's
        stop = [pg_ctl, "stop", "--mode=immediate", "-D", pg_ctl.with_suffix("") / "data"]
        subprocess.run(stop, capture_output=True)
    for lock in list(folder.rglob("embedded.lock")):
        cluster = Cluster(lock.parent)
        cluster.stop()
        for made in (cluster.socket_folder, cluster.base):
            shutil.rmtree(made, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    # The test run holds our standard input, so this cleans up even after it is killed.
    sys.stdin.buffer.read(1)
    for folder in sys.argv[1:]:
        destroy(Path(folder))
