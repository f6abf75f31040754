"""Installing, upgrading and removing the schema, directly or as a script for a DBA.

Both ways take the same steps in one transaction: prepare the schema, note what in it is not ours,
run the due revisions, install `sql/`, set privileges. The steps' own SQL is in `installer/`.
Before an upgrade, a short transaction of its own arranges for running clients to wait it out.
"""

import io
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psycopg
import sqlalchemy
from alembic import command
from alembic.config import Config
from psycopg import errors, sql
from psycopg.conninfo import conninfo_to_dict

from coordinator.db.revision import revision_id
from coordinator.db.schema.sources import BUNDLED, DEFAULT_SCHEMA, Sources
from coordinator.db.schema.version import read_installed
from coordinator.errors import ConfigurationError, CoordinatorError, SchemaError

# Clients queue behind a statement that waits for a lock, so wait briefly and try again later.
LOCK_TIMEOUT = "500ms"
_RETRY_FOR = 60.0

_INSTALLER = Path(__file__).with_name("installer")
_T = TypeVar("_T")
_Connection = psycopg.Connection[Any]
_Run = Callable[[str, str], None]  # takes a step's name and its SQL
_alembic_in_use = threading.Lock()  # Alembic keeps its context in module globals

_OLDEST_LOCK_HOLDER = """
    select a.pid, a.usename, a.application_name
    from pg_locks l
    join pg_class c on c.oid = l.relation
    join pg_namespace n on n.oid = c.relnamespace
    join pg_stat_activity a on a.pid = l.pid
    where n.nspname = %s and a.datname = current_database() and l.granted
    order by a.xact_start
    limit 1
"""


class Upgrade(NamedTuple):
    """The schema's versions around an upgrade, 0 being none, and whether anything was written."""

    before: int
    after: int
    changed: bool


def upgrade(
    dsn: str,
    schema: str = DEFAULT_SCHEMA,
    *,
    sources: Sources = BUNDLED,
    retry_for: float = _RETRY_FOR,
) -> Upgrade:
    """Install the schema or bring it up to date. A current or newer one is left alone."""

    def work(conn: _Connection, connection: sqlalchemy.Connection, held: bool) -> Upgrade | None:
        run = partial(_execute, conn)
        _prepare(run, schema)
        found = read_installed(conn, schema)
        if not found.is_behind(sources):
            return Upgrade(found.version, found.version, changed=False)
        if found.version > 0 and not held:
            _run_step(run, "hold_calls")
            return None  # that must commit first, and then another installer may get in
        config = Config(attributes={"run": run, "connection": connection})
        _migrate(config, sources, found.version)
        return Upgrade(found.version, sources.version, changed=True)

    def free_calls(conn: _Connection, _: sqlalchemy.Connection) -> None:
        run = partial(_execute, conn)
        _prepare(run, schema)
        found = read_installed(conn, schema)
        if found.version > 0 and found.is_behind(sources):
            _run_step(run, "free_calls")
        else:
            conn.rollback()  # preparing may have made the schema

    action, held = "install or upgrade", False
    try:
        while not (done := _transact(dsn, schema, action, partial(work, held=held), retry_for)):
            held = True
    except BaseException:
        if held:
            with suppress(CoordinatorError):  # the first error says more, and held calls still work
                _transact(dsn, schema, action, free_calls, 0)
        raise
    return done


def uninstall(dsn: str, schema: str = DEFAULT_SCHEMA, *, retry_for: float = _RETRY_FOR) -> bool:
    """Drop the schema with all its data, and say whether it was installed."""

    def work(conn: _Connection, _: sqlalchemy.Connection) -> bool:
        if (version := read_installed(conn, schema).version) == 0:
            return False
        run = partial(_execute, conn)
        _prepare(run, schema)
        _take_inventory(run, version)
        _run_step(run, "uninstall")
        return True

    # A long history goes in several transactions, so a later failure must not read as a refusal.
    installed = _transact(dsn, schema, "uninstall", work, retry_for)
    while installed and _transact(dsn, schema, "finish uninstalling", work, retry_for):
        pass
    return installed


def script(
    schema: str = DEFAULT_SCHEMA, *, from_version: int = 0, sources: Sources = BUNDLED
) -> str:
    """Return plain SQL that does what `upgrade` would to a schema at `from_version`."""
    if not 0 <= from_version <= sources.version:
        raise ConfigurationError(
            f"there is no version {from_version} to start from: the latest is {sources.version}"
        )
    output = io.StringIO()

    def run(name: str, text: str) -> None:
        output.write(f"-- ==== {name}\n\n{text.strip()}\n\n")

    def begin() -> None:
        output.write("begin isolation level read committed;\n")
        output.write("set local client_encoding = 'UTF8';\n\n")
        _prepare(run, schema)
        _run_step(run, "expect_version", from_version=str(from_version))

    action = f"Upgrades from version {from_version} to" if from_version else "Installs"
    output.write(
        f"-- coordinator: {action} version {sources.version} of the schema, wholly or not at all.\n"
        "-- Run it with: psql -v ON_ERROR_STOP=1 -f FILE. After a lock timeout, run it again.\n\n"
    )
    if from_version > 0:
        begin()
        _run_step(run, "hold_calls")
        output.write("commit;\n\n")
    begin()
    _migrate(Config(attributes={"run": run}, output_buffer=output), sources, from_version)
    output.write("commit;\n")
    return output.getvalue()


def _prepare(run: _Run, schema: str) -> None:
    # The wait for another installer holds nobody up, so it has no limit.
    run(
        "settings",
        "set local client_min_messages = warning;\n"
        "set local quote_all_identifiers = off;\n"
        "set local standard_conforming_strings = on;\n"
        "set local statement_timeout = 0;\n"
        "set local lock_timeout = 0;",
    )
    _run_step(run, "prepare", schema=schema)
    run("settings", f"set local lock_timeout = '{LOCK_TIMEOUT}';")


def _take_inventory(run: _Run, version: int) -> None:
    # Version 1 of the schema kept no list of what it made.
    made = (_INSTALLER / "format_1.txt").read_text(encoding="utf-8") if version == 1 else ""
    _run_step(run, "inventory", format_1=made.strip())


def _migrate(config: Config, sources: Sources, version: int) -> None:
    """Bring a prepared schema from `version` to that of `sources`."""
    run, offline = config.attributes["run"], "connection" not in config.attributes
    if version > 0:
        _run_step(run, "lock")
        _run_step(run, "free_calls")
    _take_inventory(run, version)

    config.set_main_option("script_location", str(sources.alembic).replace("%", "%%"))
    target = f"{revision_id(version)}:head" if offline and version else "head"
    with _alembic_in_use:
        command.upgrade(config, target, sql=offline)

    if version > 0:
        code = "".join(f"\n-- ==== {name}\n\n{text}" for name, text in sources.code.items())
        _run_step(run, "replace_code", code=code)
    else:
        for name, text in sources.code.items():
            run(name, text)
    _run_step(run, "close")
    run("digest of sql/", f"comment on table _revision is '{sources.digest}';")


def _run_step(run: _Run, name: str, **arguments: str) -> None:
    """Run a file of `installer/`. A DO block takes no parameters, so they travel as settings."""
    settings = [
        f"set local coordinator.{key} = {_quote(text)};\n" for key, text in arguments.items()
    ]
    run(name, "".join(settings) + (_INSTALLER / f"{name}.sql").read_text(encoding="utf-8"))


def _quote(text: str) -> str:
    """Quote SQL with dollars, which leaves it readable, and anything else the usual way."""
    if "\n" in text and "$code" not in text:
        return f"$code${text}$code$"
    return sql.Literal(text).as_string().strip()


def _execute(conn: _Connection, name: str, text: str) -> None:
    try:
        conn.execute(text.encode())
    except psycopg.Error as error:
        if position := error.diag.statement_position:
            line = text.count("\n", 0, int(position)) + 1
            error.add_note(f"at {name}:{line}")
        elif name.endswith(".sql"):
            error.add_note(f"in {name}")
        raise


def _transact(
    dsn: str,
    schema: str,
    action: str,
    work: Callable[[_Connection, sqlalchemy.Connection], _T],
    retry_for: float,
) -> _T:
    """Run `work` in a transaction, again and again while other sessions' locks are in its way."""
    deadline = time.monotonic() + retry_for
    with _connect(dsn) as conn:
        engine = sqlalchemy.create_engine(
            "postgresql+psycopg://",
            creator=lambda: conn,
            poolclass=sqlalchemy.StaticPool,
            isolation_level="READ COMMITTED",  # to see what the installer before us committed
            use_native_hstore=False,
        )
        while True:
            try:
                with engine.begin() as connection:
                    return work(conn, connection)
            except (psycopg.Error, sqlalchemy.exc.DBAPIError) as error:
                cause = getattr(error, "orig", error)
                if not isinstance(cause, errors.LockNotAvailable | errors.DeadlockDetected):
                    reason = _describe(cause)
                elif time.monotonic() >= deadline:
                    reason = f"{_blocker(conn, schema)} held a lock on it for {retry_for:g} s"
                else:
                    time.sleep(random.uniform(0.5, 1.5))
                    continue
                raise SchemaError(f"cannot {action} schema {schema!r}: {reason}") from error


def _connect(dsn: str) -> _Connection:
    timeout = conninfo_to_dict(dsn).get("connect_timeout", 10)
    try:
        # No prepared statements, which a transaction pooler may not carry.
        return psycopg.connect(
            dsn, connect_timeout=timeout, client_encoding="UTF8", prepare_threshold=None
        )
    except psycopg.Error as error:
        reason = str(error).partition("\n")[0]
        raise ConfigurationError(f"cannot connect to the database: {reason}") from None


def _blocker(conn: _Connection, schema: str) -> str:
    row = conn.execute(_OLDEST_LOCK_HOLDER, [schema]).fetchone()
    return "session {} (role {!r}, application {!r})".format(*row) if row else "another session"


def _describe(error: Any) -> str:
    """Put what the server said on one line."""
    diag = error.diag
    parts = [diag.message_primary or str(error), diag.message_detail, diag.message_hint]
    parts += getattr(error, "__notes__", [])
    return "; ".join(" ".join(part.split()) for part in parts if part)
