"""Real PostgreSQL servers for tests, on the product's own embedded machinery."""

import contextlib
import operator
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import psycopg
from filelock import FileLock

from coordinator.db.embedded import Cluster, control
from tests.support import pooling
from tests.support.dsns import with_options

# Commits still reach the kernel, so they survive a crash of the server, if not of the machine.
FAST = {"fsync": "off", "full_page_writes": "off"}


@contextlib.contextmanager
def database(server_dsn, template="template0", dispose=operator.call, direct=False):
    """Yield the DSN of a new database, and then have `dispose` call a function that drops it.

    They all share the usual roles, so that a test can name those.
    """
    name = f"coordinator_test_{uuid.uuid4().hex}"
    with psycopg.connect(server_dsn, autocommit=True) as conn:
        conn.execute(f"create database {name} template {template} strategy file_copy")
        conn.execute(f"alter database {name} set coordinator.shared_roles = on")
    try:
        dsn = with_options(server_dsn, dbname=name)
        with contextlib.nullcontext(dsn) if direct else pooling.route(dsn) as routed:
            yield routed
    finally:
        dispose(_drop, server_dsn, name)


def _drop(server_dsn, name):
    with psycopg.connect(server_dsn, autocommit=True) as conn:
        conn.execute(f"drop database if exists {name} with (force)")


class Server:
    """A server that a test may stop, crash and start. Its DSN stays the same."""

    def __init__(self, home):
        self.cluster = Cluster(home, FAST)

    @property
    def dsn(self):
        return self.cluster.dsn

    def copy_from(self, home):
        """Begin as a copy of the unused cluster there, which is much quicker than initdb."""
        pristine = Cluster(home, FAST)
        with FileLock(f"{home}.lock"):
            if not pristine.data.exists():
                pristine.start()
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
    """Stop every embedded server under a folder, and remove all that they made."""
    for lock in list(folder.rglob("embedded.lock")):
        cluster = Cluster(lock.parent)
        cluster.stop()
        for made in (cluster.socket_folder, cluster.base):
            shutil.rmtree(made, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    # The test run holds our standard input, so this cleans up even after it is killed.
    sys.stdin.buffer.read(1)
    destroy(Path(sys.argv[1]))
