"""The server that one process's tests share, from pytest-postgresql.

Its ready-made fixtures cannot run as root, and open a TCP port without a password. So this uses
the executor that they are made of.
"""

import os
import shlex

from psycopg import pq
from pytest_postgresql.executors import PostgreSQLExecutor

from coordinator.db.embedded.account import Account
from tests.support.dsns import with_options

# At exit, any pytest kills the servers whose mirakuru_uuid happens to contain its process id.
PG_CTL = """#!/bin/sh
unset mirakuru_uuid LC_ALL
export LC_COLLATE=C
export MALLOC_TOP_PAD_=16777216 # or a backend keeps returning memory and asking for it again
[ "$1" = initdb ] && set -- "$@" -o --no-sync
cd / && exec {command} "$@"
"""
# Tables that were never analysed look large, so Debian's build would compile most views first.
OPTIONS = "--listen_addresses= --max_connections=500 --full_page_writes=off --jit=off"


class SharedServer(PostgreSQLExecutor):
    """Reached by a socket in `folder`, which only the server's user can enter. Lives in `data`."""

    def __init__(self, binaries, folder, data):
        account, command = Account.for_new_cluster(), [str(binaries / "pg_ctl")]
        if os.geteuid() == 0:
            user = [f"--reuid={account.uid}", f"--regid={account.gid}", "--clear-groups"]
            command = ["setpriv", *user, *command]
        pg_ctl = folder.with_suffix(".pg_ctl")  # root runs it, so not in the other user's folder
        pg_ctl.write_text(PG_CTL.format(command=shlex.join(command)))
        pg_ctl.chmod(0o700)
        account.chown(folder)
        account.chown(data)
        (folder / "data").symlink_to(data / "data")  # by which `destroy` finds it
        super().__init__(
            executable=str(pg_ctl),
            host=str(folder),
            port=5432,
            datadir=str(data / "data"),
            unixsocketdir=str(folder),
            logfile=str(folder / "server.log"),
            startparams="--silent",
            dbname="postgres",
            sleep=0.02,
            postgres_options=OPTIONS,
        )
        self.dsn = with_options("", user=self.user, host=self.host, port=5432, dbname=self.dbname)

    def pre_start_check(self):
        """Whether it accepts connections. The executor would try TCP."""
        return pq.PGconn.ping(self.dsn.encode()) == pq.Ping.OK
