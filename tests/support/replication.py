"""A primary and a real streaming standby, which can change places any number of times."""

import os
import shutil
from pathlib import Path

import psycopg

from coordinator.db.embedded.account import Account
from coordinator.db.embedded.binaries import find_binaries
from tests.support.server import Server, with_options
from tests.support.waiting import wait_until

APPLICATION = "harness"
SETTINGS = {
    "dynamic_shared_memory_type": "mmap",  # so that a crashed server leaves nothing in /dev/shm
    "wal_keep_size": "512MB",
    "max_wal_size": "128MB",  # keeps crash recovery short
    "wal_retrieve_retry_interval": "100ms",
}


def ask(dsn, statement, *parameters):
    """The first value of the statement's answer, if it has one."""
    with psycopg.connect(dsn, autocommit=True, application_name=APPLICATION) as conn:
        cursor = conn.execute(statement, parameters or None)
        row = cursor.fetchone() if cursor.description else None
        return row and row[0]


def multi_host(*dsns, **options):
    """One DSN that names all of these servers, in order."""
    parts = [psycopg.conninfo.conninfo_to_dict(dsn) for dsn in dsns]
    lists = {key: ",".join(part[key] for part in parts) for key in ("host", "port")}
    return with_options(dsns[0], **lists, **options)


class Pair:
    """Each server keeps its DSN, whichever part it plays. Call `add_standby` for the second."""

    def __init__(self, folder, *, synchronous, settings=()):
        self.synchronous = synchronous
        self.servers = [Server(folder / name) for name in ("east", "west")]
        self.primary, self.standby = self.servers
        for server in self.servers:
            server.cluster.settings |= SETTINGS | dict(settings)
        if run_folder := os.environ.get("COORDINATOR_TEST_FOLDER"):
            self.primary.copy_from(Path(run_folder, "pristine"))
        self.primary.start()

    @property
    def dsn(self):
        return multi_host(*(server.dsn for server in self.servers))

    def add_standby(self):
        """Make the other server a fresh copy, and return once it has all that was committed."""
        cluster, account = self.standby.cluster, Account.for_new_cluster()
        shutil.rmtree(cluster.data, ignore_errors=True)
        cluster.data.mkdir(parents=True, mode=0o700)
        for folder in (cluster.home, cluster.base):
            folder.chmod(0o755)
        account.chown(cluster.data)
        program = find_binaries(account, cluster.base) / "pg_basebackup"
        flags = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
        copy = account.run([program, *flags, "-D", cluster.data, "-d", self.primary.dsn])
        assert copy.returncode == 0, copy.stdout
        self.standby.start()
        if self.synchronous:
            ask(self.primary.dsn, "alter system set synchronous_standby_names = '*'")
            ask(self.primary.dsn, "select pg_reload_conf()")
        self.catch_up()

    def catch_up(self):
        state = "sync" if self.synchronous else "async"
        streaming = "select true from pg_stat_replication where state = 'streaming'"
        wait_until(lambda: ask(self.primary.dsn, f"{streaming} and sync_state = %s", state), 120)
        written = ask(self.primary.dsn, "select pg_current_wal_flush_lsn()")
        replayed = "select pg_last_wal_replay_lsn() >= %s"
        wait_until(lambda: ask(self.standby.dsn, replayed, written), 120)

    def cut_standby_off(self):
        """The standby stays up, and receives nothing more."""
        ask(self.standby.dsn, "alter system set primary_conninfo = ''")
        ask(self.standby.dsn, "select pg_reload_conf()")
        wait_until(lambda: ask(self.primary.dsn, "select count(*) = 0 from pg_stat_replication"))

    def promote(self):
        """The new primary commits alone until `add_standby`."""
        assert ask(self.standby.dsn, "select pg_promote(wait_seconds => 120)")
        self.primary, self.standby = self.standby, self.primary

    def fail_over(self):
        self.primary.crash()
        self.promote()
