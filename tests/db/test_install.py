"""Installing and removing the real schema."""

import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest
import sqlalchemy
from alembic.migration import MigrationContext
from psycopg.sql import SQL, Identifier

from coordinator.db.schema import migration
from coordinator.db.schema.sources import BUNDLED
from coordinator.errors import SchemaError
from tests.support import wait_until
from tests.support.schema import check_schema
from tests.support.server import database, with_options

ODD_NAME = """My "odd" 100%s :x $$ 'é\\ a.b,"""


def acquire_a_slot(conn, schema="coordinator"):
    name = Identifier(schema)
    conn.execute(SQL("select {}.register_resource('gpu', capacity => 1)").format(name))
    return conn.execute(SQL("select slot from {}.acquire('gpu')").format(name)).fetchone().slot


def force_reinstall(conn):
    conn.execute("comment on table coordinator._revision is 'another sql/'")


@pytest.mark.large
def test_the_script_gives_what_alembic_gives(dsn, empty_dsn, psql, dump):
    result = psql(empty_dsn, migration.script())
    assert (result.returncode, result.stderr) == (0, "")
    assert dump(empty_dsn) == dump(dsn)
    assert not migration.upgrade(empty_dsn).changed


@pytest.mark.slow
def test_reinstalling_the_functions_changes_nothing(dsn, sql, install, dump):
    functions = "select oid from pg_proc where pronamespace = 'coordinator'::regnamespace"
    before = dump(dsn), set(sql.execute(functions))
    force_reinstall(sql)
    install(dsn, from_version=BUNDLED.version)
    assert (dump(dsn), set(sql.execute(functions))) == before
    assert acquire_a_slot(sql) is not None


@pytest.mark.slow
def test_any_schema_name_works_from_install_to_uninstall(empty_dsn, install, connect, dump):
    before = dump(empty_dsn)
    conn = connect(empty_dsn)
    install(empty_dsn, schema=ODD_NAME)
    conn.execute(SQL("comment on table {} is null").format(Identifier(ODD_NAME, "_revision")))
    install(empty_dsn, schema=ODD_NAME, from_version=BUNDLED.version)
    check_schema(empty_dsn, ODD_NAME)
    assert acquire_a_slot(conn, ODD_NAME) is not None
    assert migration.uninstall(empty_dsn, ODD_NAME)
    assert dump(empty_dsn) == before


@pytest.mark.large
def test_two_schemas_in_one_database_are_independent(dsn, sql):
    migration.upgrade(dsn, "second")
    assert acquire_a_slot(sql) is not None
    assert acquire_a_slot(sql, "second") is not None
    migration.uninstall(dsn, "second")
    assert len(sql.execute("table coordinator.leases").fetchall()) == 1


@pytest.mark.parametrize(
    "right",
    ["grant create on database {db} to {role}", "create schema coordinator authorization {role}"],
)
@pytest.mark.slow
def test_an_ordinary_role_can_install(empty_dsn, install, new_role, connect, right):
    role, role_dsn = new_role()
    admin = connect(empty_dsn)
    admin.execute(f"revoke temporary on database {admin.info.dbname} from public")
    admin.execute(right.format(db=admin.info.dbname, role=role))
    install(role_dsn)
    force_reinstall(admin)
    install(role_dsn, from_version=BUNDLED.version)
    assert acquire_a_slot(connect(role_dsn)) is not None
    assert migration.uninstall(role_dsn)


@pytest.mark.parametrize(
    ("setup", "lacking"), [("select", "database"), ("create schema coordinator", "schema")]
)
def test_a_role_without_rights_is_told_which(empty_dsn, connect, new_role, setup, lacking):
    connect(empty_dsn).execute(setup)
    with pytest.raises(SchemaError, match=f"permission denied for {lacking}"):
        migration.upgrade(new_role()[1])


def test_functions_are_closed_to_public_and_pin_their_search_path(sql):
    functions = sql.execute("""
        select proname, prosecdef, proconfig, has_function_privilege('public', oid, 'execute') open
        from pg_proc where pronamespace = 'coordinator'::regnamespace
    """).fetchall()
    assert len(functions) > 1
    assert [f.proname for f in functions if f.open] == []
    pinned = "search_path=coordinator, pg_temp"
    assert [f.proname for f in functions if f.prosecdef and pinned not in f.proconfig] == []


@pytest.mark.large
def test_an_applications_alembic_history_is_untouched(empty_dsn, install, connect):
    connect(empty_dsn).execute("create table alembic_version as select 'abc123' as version_num")
    install(empty_dsn)
    with psycopg.connect(empty_dsn) as conn:
        engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: conn)
        with engine.connect() as connection:
            assert MigrationContext.configure(connection).get_current_heads() == ("abc123",)
            assert sqlalchemy.inspect(connection).get_table_names() == ["alembic_version"]


@pytest.mark.parametrize(
    ("schema", "reason"), [("app", "holds table orders"), ("public", "shared")]
)
def test_a_schema_that_others_use_is_refused(empty_dsn, connect, dump, schema, reason):
    connect(empty_dsn).execute("create schema app; create table app.orders ()")
    before = dump(empty_dsn)
    with pytest.raises(SchemaError, match=f"needs a schema of its own.*{reason}"):
        migration.upgrade(empty_dsn, schema)
    assert not migration.uninstall(empty_dsn, schema)
    assert dump(empty_dsn) == before


@pytest.mark.slow
def test_migrators_that_start_together_install_once(empty_dsn, connect):
    conn = connect(empty_dsn)
    conn.execute(
        f"alter database {conn.info.dbname} set default_transaction_isolation = serializable"
    )
    program = (
        "import sys, coordinator.db.schema.migration as m; print(m.upgrade(sys.argv[1]).changed)"
    )
    waiting = """
        select count(*) = 3 from pg_stat_activity
        where datname = current_database() and wait_event_type = 'Lock'
    """
    gate = connect(empty_dsn, autocommit=False)
    gate.execute("create schema coordinator")  # holds them all at the start
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(migration.upgrade, empty_dsn) for _ in range(2)]
        command = [sys.executable, "-c", program, empty_dsn]
        process = pool.submit(subprocess.check_output, command, text=True)
        try:
            wait_until(lambda: conn.execute(waiting).fetchone()[0], 60)
        finally:
            gate.rollback()
    changed = [run.result().changed for run in runs] + [process.result() == "True\n"]
    assert sorted(changed) == [False, False, True]
    check_schema(empty_dsn)


@pytest.mark.large
def test_clients_keep_working_through_a_reinstall(dsn, sql, connect):
    sql.execute("select coordinator.register_resource('gpu', capacity => 1)")
    done = threading.Event()
    rounds = []

    def call(conn, query, *arguments):
        while True:
            # As documented, a call gives up after 5 s, and a busy machine may need longer.
            with suppress(psycopg.errors.LockNotAvailable):
                return conn.execute(query, arguments).fetchone()

    def take_turns(conn):
        while not done.is_set():
            lease = call(conn, "select * from coordinator.acquire('gpu')")
            call(conn, "select coordinator.release(%s, %s)", lease.id, lease.token)
            rounds.append(conn.execute("select busy from coordinator.resources").fetchone().busy)

    with ThreadPoolExecutor() as pool:
        client = pool.submit(take_turns, connect())
        try:
            wait_until(lambda: rounds)
            force_reinstall(sql)
            assert migration.upgrade(dsn).changed
            so_far = len(rounds)
            wait_until(lambda: len(rounds) > so_far + 1 or client.done())
        finally:
            done.set()
    client.result()
    assert set(rounds) == {0}


@pytest.mark.slow
def test_install_and_upgrade_work_through_pgbouncer(pgbouncer, sql):
    force_reinstall(sql)
    assert migration.upgrade(pgbouncer.dsn).changed
    assert migration.upgrade(pgbouncer.dsn, "second").changed
    assert acquire_a_slot(sql, "second") is not None


@pytest.mark.slow
def test_a_restored_dump_is_up_to_date(dsn, server_dsn, postgres_bin, psql, connect):
    backup = subprocess.check_output([postgres_bin / "pg_dump", dsn], text=True)
    with database(server_dsn) as restored:
        assert psql(restored, backup).returncode == 0
        assert not migration.upgrade(restored).changed
        assert acquire_a_slot(connect(restored)) is not None


@pytest.mark.parametrize(
    "dependent",
    [
        "create view public.mine as select id from coordinator.history",
        "create table public.mine (v integer default coordinator.schema_version())",
        "create table public.mine (v integer check (v <= coordinator.schema_version()))",
        "create table public.mine (lease coordinator.leases)",
        "create table public.mine (v varchar references coordinator._revision)",
        "create function public.mine() returns integer return coordinator.schema_version()",
        "create table public.mine (); create policy p on mine using (coordinator._now() > now())",
    ],
)
def test_uninstall_never_takes_a_users_object_along(dsn, sql, dependent):
    sql.execute(dependent)
    with pytest.raises(SchemaError, match=r"outside the schema depend on it; .*public\.mine"):
        migration.uninstall(dsn)
    check_schema(dsn)


def test_uninstall_is_not_held_up_by_privileges(dsn, sql):
    sql.execute("alter default privileges in schema coordinator grant select on tables to public")
    assert migration.uninstall(dsn)
    assert not migration.uninstall(dsn)
    assert migration.upgrade(dsn) == (0, BUNDLED.version, True)


def test_an_encoding_that_cannot_hold_all_text_is_named(server_dsn, connect):
    admin, name = connect(server_dsn), f"coordinator_test_{uuid.uuid4().hex}"
    admin.execute(f"create database {name} template template0 encoding latin1 locale 'C'")
    try:
        with pytest.raises(SchemaError, match=r"encoding LATIN1.*create database"):
            migration.upgrade(with_options(server_dsn, dbname=name))
    finally:
        admin.execute(f"drop database {name} with (force)")
