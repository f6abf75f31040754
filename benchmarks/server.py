"""The PostgreSQL server that a run uses."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psycopg

from coordinator.db.embedded import Cluster
from coordinator.db.embedded.account import Account
from coordinator.db.embedded.binaries import find_binaries

SETTINGS = {"shared_buffers": "512MB", "max_wal_size": "4GB"}
_SHOWN = ("server_version", "fsync", "synchronous_commit", "shared_buffers")


@contextmanager
def temporary_server() -> Iterator[str]:
    # Not in /tmp, which is often in memory, where a commit would cost nothing.
    home = Path(tempfile.mkdtemp(prefix="coordinator-bench-", dir="/var/tmp"))
    home.chmod(0o755)  # under root, the server runs as another user
    cluster = Cluster(home, SETTINGS)
    try:
        cluster.start()
        yield cluster.dsn
    finally:
        cluster.stop()
        for folder in (cluster.socket_folder, cluster.base, home):
            shutil.rmtree(folder, ignore_errors=True)


def program(name: str) -> Path:
    return find_binaries(Account.for_new_cluster(), Path(tempfile.gettempdir())) / name


def describe(dsn: str) -> str:
    with psycopg.connect(dsn) as conn:
        query = "select name, current_setting(name) from unnest(%s::text[]) name"
        return ", ".join(f"{name} {value}" for name, value in conn.execute(query, [list(_SHOWN)]))
