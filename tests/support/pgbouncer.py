"""A real PgBouncer in transaction mode, on a Unix socket of its own."""

import contextlib
import os
import shutil
import subprocess
from dataclasses import dataclass

import psycopg
from psycopg import pq

from coordinator.db.embedded.account import Account
from tests.support import missing, wait_until
from tests.support.dsns import with_options

POOL_SIZE = 3


@dataclass
class PgBouncer:
    dsn: str
    direct_dsn: str
    pool_size: int = POOL_SIZE


@contextlib.contextmanager
def run_pgbouncer(dsn, folder, pool_size=POOL_SIZE, connect_query=None):
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        missing("pgbouncer is not installed")
    with psycopg.connect(dsn) as conn:
        info = conn.info
        target = f"host='{info.host}' port={info.port} user='{info.user}'"
        if info.password:
            target += f" password='{info.password}'"
    if connect_query:
        target += f" connect_query='{connect_query}'"
    config = folder / "pgbouncer.ini"
    config.write_text(
        f"[databases]\n* = {target}\n"
        "[pgbouncer]\n"
        f"unix_socket_dir = {folder}\n"
        "listen_port = 6432\n"
        "auth_type = any\n"
        "pool_mode = transaction\n"
        f"default_pool_size = {pool_size}\n"
        "server_round_robin = 1\n"  # so that a client seldom meets the same backend twice running
        "max_client_conn = 500\n"
    )
    account = Account.for_new_cluster()  # PgBouncer, too, refuses to run as root
    account.chown(folder)
    account.chown(config)
    user = {"user": account.uid, "group": account.gid} if os.geteuid() == 0 else {}
    pooled = with_options(dsn, host=str(folder), port="6432")
    with subprocess.Popen([program, "--quiet", config], **user) as process:
        try:
            wait_until(lambda: pq.PGconn.ping(pooled.encode()) == pq.Ping.OK)
            yield PgBouncer(pooled, dsn, pool_size)
        finally:
            process.kill()
