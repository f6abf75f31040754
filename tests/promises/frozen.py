"""What a release promised, kept in releases/VERSION/. `make freeze` writes this version's."""

import json
import lzma
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import psycopg
from psycopg.rows import namedtuple_row

from coordinator.db.schema import migration
from tests.promises import sample, surface
from tests.support.server import Server, destroy

RELEASES = Path(__file__).with_name("releases")
OLDEST_SERVER = 15  # whose dumps every later one reads


def run(program, dsn, *options, script=None):
    command = [Path(os.environ["COORDINATOR_POSTGRES_BIN"], program), *options, "--dbname", dsn]
    done = subprocess.run(command, input=script, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def dump(dsn, *options):
    text = run("pg_dump", dsn, "--no-owner", "--encoding=UTF8", *options)
    text = re.sub(r"CONSTRAINT \w+_not_null ", "", text)  # names that PostgreSQL 18 makes up
    noise = ("\\restrict ", "\\unrestrict ", "-- Dumped ")  # a random key, and versions
    return "".join(line for line in text.splitlines(keepends=True) if not line.startswith(noise))


def restore(dsn, script):
    run("psql", dsn, "-X", "-q", "-vON_ERROR_STOP=1", "--single-transaction", "-f-", script=script)


def reinstall(dsn):
    """Upgrade as a later release would, even if no function has changed."""
    with psycopg.connect(dsn) as conn:
        conn.execute("comment on table coordinator._revision is 'an earlier release'")
    assert migration.upgrade(dsn).changed


def write(folder, dsn):
    """Freeze the installation at `dsn`, which is empty. Returns the tables left without rows."""
    now = sample.fill(dsn)
    with psycopg.connect(dsn, autocommit=True, row_factory=namedtuple_row) as conn:
        shown = {"now": now.isoformat(), "views": sample.views(conn)}
        reinstall(dsn)  # brings back the real clock
        conn.execute("drop table public.test_clock")
        described = surface.describe(conn)
        tables = conn.execute("select tablename from pg_tables where schemaname = 'coordinator'")
        empty = [
            name
            for (name,) in tables.fetchall()
            if not name[-1].isdigit() and not conn.execute(f"table coordinator.{name}").rowcount
        ]
    script = dump(dsn)
    folder.mkdir(parents=True)
    (folder / "surface.txt").write_text(described, "utf-8")
    (folder / "database.sql.xz").write_bytes(lzma.compress(script.encode()))
    (folder / "views.json.xz").write_bytes(lzma.compress(json.dumps(shown).encode()))
    return empty


def read(folder, name):
    return lzma.decompress((folder / f"{name}.xz").read_bytes()).decode()


def main():
    folder = RELEASES / version("pg-coordinator")
    if folder.exists():
        sys.exit(f"{folder} exists: raise the version, or remove it if it was never released")
    home = Path(tempfile.mkdtemp(prefix="coordinator-freeze-", dir="/tmp"))
    try:
        home.chmod(0o755)
        server = Server(home / "server")
        server.start()
        if f"version {OLDEST_SERVER}." not in run("pg_dump", server.dsn, "--schema-only"):
            sys.exit(f"set COORDINATOR_POSTGRES_BIN to PostgreSQL {OLDEST_SERVER}'s programs")
        migration.upgrade(server.dsn)
        empty = write(folder, server.dsn)
    finally:
        destroy(home)
    print(f"Wrote {folder}. The sample has no rows in: {', '.join(sorted(empty))}.")


if __name__ == "__main__":
    main()
