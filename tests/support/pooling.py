"""`--pgbouncer`: the suite as it runs behind a transaction pooler.

Each database's DSN then names PgBouncer, and $COORDINATOR_LISTEN_DSN the server itself, as the
manual advises. A test that needs a session of its own is marked `direct`, or calls `direct`.
Without the option, all of this changes nothing.
"""

import contextlib
import os
import tempfile
from pathlib import Path

import psycopg
from psycopg.conninfo import conninfo_to_dict

from tests.support.dsns import with_options
from tests.support.pgbouncer import run_pgbouncer

POOL_SIZE = 12  # some tests stage that many open transactions

_poolers = None


class _Poolers(contextlib.ExitStack):
    """One PgBouncer for each session setting in use, since a client cannot bring its own."""

    def __init__(self, server_dsn, folder):
        super().__init__()
        self.server = {"port": "5432"} | conninfo_to_dict(server_dsn)
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.folder.chmod(0o755)
        self.listen_dsns = []
        self._server_dsn = server_dsn
        self._started = {}

    def dsn_for(self, dsn, setup=None):
        if setup not in self._started:
            folder = Path(tempfile.mkdtemp(prefix="", dir=self.folder))
            bouncer = run_pgbouncer(self._server_dsn, folder, POOL_SIZE, setup)
            self._started[setup] = conninfo_to_dict(self.enter_context(bouncer).dsn)
        pooler = self._started[setup]
        return with_options(dsn, host=pooler["host"], port=pooler["port"])

    def announce_listen_dsn(self):
        os.environ.pop("COORDINATOR_LISTEN_DSN", None)
        if self.listen_dsns:
            os.environ["COORDINATOR_LISTEN_DSN"] = self.listen_dsns[-1]


@contextlib.contextmanager
def before(server_dsn, folder, *, on):
    global _poolers  # noqa: PLW0603
    with _Poolers(server_dsn, folder) if on else contextlib.nullcontext() as _poolers:
        yield
    _poolers = None


@contextlib.contextmanager
def route(dsn):
    """Yield the DSN by which a test reaches this database."""
    if not _poolers:
        yield dsn
        return
    _poolers.listen_dsns.append(dsn)
    _poolers.announce_listen_dsn()
    try:
        yield _poolers.dsn_for(dsn)
    finally:
        _poolers.listen_dsns.remove(dsn)
        _poolers.announce_listen_dsn()


def is_pooled(dsn):
    return bool(_poolers) and conninfo_to_dict(dsn).get("host", "").startswith(str(_poolers.folder))


def direct(dsn):
    """The same database, without the pooler."""
    if not is_pooled(dsn):
        return dsn
    return with_options(dsn, host=_poolers.server["host"], port=_poolers.server["port"])


def with_setting(dsn, name, value):
    """A DSN whose sessions all have this setting."""
    if is_pooled(dsn):
        return _poolers.dsn_for(dsn, f"set {name} = {value}")
    return with_options(dsn, options=f"-c {name}={value}")


def connect(dsn, **options):
    """A test's own connection. PgBouncer before 1.21 cannot carry what psycopg would prepare."""
    if is_pooled(dsn):
        options.setdefault("prepare_threshold", None)
    return psycopg.connect(dsn, **options)
