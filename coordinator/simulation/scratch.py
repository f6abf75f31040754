"""A PostgreSQL server of the replay's own, so that no other is written to or slowed."""

import contextlib
import itertools
import subprocess
import tempfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from coordinator.db.embedded import Cluster
from coordinator.db.schema import migration
from coordinator.db.schema.sources import DEFAULT_SCHEMA

Connection = psycopg.Connection[Any]

# Nothing in it is worth keeping, and the replay vacuums for itself.
_SETTINGS = {
    **dict.fromkeys(
        ("fsync", "synchronous_commit", "full_page_writes", "autovacuum", "jit"), "off"
    ),
    "wal_level": "minimal",
    "max_wal_senders": "0",
    "max_connections": "50",
    "search_path": DEFAULT_SCHEMA,
    "replay.microseconds": "0",
}
# It outlives us however we end. The server's file is there only if we did not stop it.
_JANITOR = """
    read -r line
    for file in $(cd "$0" && find . -name postmaster.pid); do
        kill -QUIT "$(head -n 1 "$0/$file")" 2>/dev/null && sleep 1
    done
    exec rm -rf "$0"
"""


class Scratch:
    """Hands out fresh installations, each with a stopped clock."""

    def __init__(self, dsn: str) -> None:
        self._dsn = dsn
        self._numbers = itertools.count()
        migration.upgrade(dsn, DEFAULT_SCHEMA)
        with self._connect("postgres") as conn:
            conn.execute(resources.files(__package__).joinpath("replay.sql").read_bytes())

    @contextlib.contextmanager
    def database(self) -> Iterator[Connection]:
        name = f"replay_{next(self._numbers)}"
        with self._connect("template1") as server:
            create = sql.SQL("create database {} template postgres strategy file_copy")
            server.execute(create.format(sql.Identifier(name)))
            with self._connect(name) as conn:
                yield conn
            server.execute(sql.SQL("drop database {}").format(sql.Identifier(name)))

    def _connect(self, name: str) -> Connection:
        # The user's $PGOPTIONS are for their own database, and may well make it read-only.
        return psycopg.connect(self._dsn, dbname=name, autocommit=True, client_encoding="UTF8")


@contextlib.contextmanager
def scratch_server() -> Iterator[Scratch]:
    home = Path(tempfile.mkdtemp(prefix="coordinator-replay-"))
    janitor = ["/bin/sh", "-c", _JANITOR, str(home)]
    with subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True):
        cluster = Cluster(home, _SETTINGS, downloads=Cluster().base)
        try:
            cluster.start()
            yield Scratch(f"{cluster.dsn}&options=&sslmode=disable&target_session_attrs=any")
        finally:
            cluster.stop()
