"""Upgrades, between two small made-up releases that differ in every awkward way."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from coordinator.db.schema import migration
from coordinator.errors import ConfigurationError, SchemaError
from tests.support import wait_until
from tests.support.server import database

pytestmark = pytest.mark.direct


def function(header, body="select 1"):
    return (
        f"create or replace function {header} language sql security definer "
        f"set search_path from current as $code$ {body} $code$;\n"
    )


REVISIONS = [
    "create table _item (id integer, note text default '100% :plain\tand tabbed');",
    "alter table _item add column size integer default 3;",
]
OLD_CODE = (
    function("steady(a integer) returns integer", "select 1")
    + function("new_default(a integer default 1) returns integer", "select a")
    + function("grows(a integer) returns integer")
    + function("new_result() returns integer")
    + function("new_column() returns table (a integer)")
    + function("new_name(a integer) returns integer")
    + function("loses_default(a integer default 1) returns integer")
    + function("goes() returns integer")
    + "create or replace view items as select id, grows(id) from _item;"
)
NEW_CODE = (
    function("steady(a int4) returns int", "select 2")
    + function("new_default(a integer default 2) returns integer", "select a")
    + function("grows(a integer, b integer default 5) returns integer", "select b")
    + function("new_result() returns bigint")
    + function("new_column() returns table (a integer, b integer)", "select 1, 2")
    + function("new_name(b integer) returns integer")
    + function("loses_default(a integer) returns integer")
    + function("comes() returns text", r"select '50% :x \ é'")
    + "create or replace view items as select id, grows(id), size from _item;"
)


@pytest.fixture
def old(release):
    return release(REVISIONS[:1], OLD_CODE)


@pytest.fixture
def new(release):
    return release(REVISIONS, NEW_CODE)


@pytest.fixture
def conn(empty_dsn, old, connect):
    """A connection to a database that has the old release, and one row."""
    migration.upgrade(empty_dsn, sources=old)
    conn = connect(empty_dsn, options="-c search_path=coordinator")
    conn.execute("insert into _item (id) values (7)")
    return conn


def version(conn):
    return conn.execute("select schema_version()").fetchone()[0]


def test_an_upgrade_equals_a_fresh_install(conn, empty_dsn, server_dsn, new, install, dump):
    install(empty_dsn, new, from_version=1)
    with database(server_dsn) as fresh:
        migration.upgrade(fresh, sources=new)
        assert dump(empty_dsn) == dump(fresh)
    assert version(conn) == 2
    assert conn.execute("table items").fetchall() == [(7, 5, 3)]
    assert conn.execute("select comes(), note from _item").fetchall() == [
        (r"50% :x \ é", "100% :plain\tand tabbed")
    ]


def test_users_objects_on_unchanged_signatures_survive(conn, empty_dsn, new, install):
    conn.execute("create view public.mine as select id, steady(id), new_default() from items")
    install(empty_dsn, new, from_version=1)
    assert conn.execute("table public.mine").fetchall() == [(7, 2, 2)]


def test_a_users_object_on_a_changed_signature_stops_the_upgrade(conn, empty_dsn, new, dump):
    conn.execute("create view public.mine as select grows(1)")
    before = dump(empty_dsn)
    with pytest.raises(SchemaError, match=r"view public.mine depends on function grows\(integer\)"):
        migration.upgrade(empty_dsn, sources=new)
    assert dump(empty_dsn) == before


def test_grants_are_kept_and_not_widened(conn, empty_dsn, new, install, new_role, connect):
    role, role_dsn = new_role()
    conn.execute(f"""
        grant usage on schema coordinator to {role};
        grant select on items to {role};
        grant execute on function steady, grows to {role};
        grant execute on function new_result to {role} with grant option;
    """)
    install(empty_dsn, new, from_version=1)
    allowed = """
        select proname from pg_proc
        where pronamespace = 'coordinator'::regnamespace and has_function_privilege(%s, oid, %s)
        order by 1
    """
    assert conn.execute(allowed, [role, "execute"]).fetchall() == [
        ("grows",),
        ("new_result",),
        ("steady",),
    ]
    assert conn.execute(allowed, [role, "execute with grant option"]).fetchall() == [
        ("new_result",)
    ]
    assert connect(role_dsn).execute("table coordinator.items").fetchall() == [(7, 5, 3)]


def test_a_superusers_upgrade_keeps_the_owner(empty_dsn, old, new, install, new_role, connect):
    role, role_dsn = new_role()
    admin = connect(empty_dsn)
    admin.execute(f"create schema coordinator authorization {role}")
    migration.upgrade(role_dsn, sources=old)
    install(empty_dsn, new, from_version=1)
    owners = admin.execute("""
        select distinct pg_get_userbyid(proowner) from pg_proc
        where pronamespace = 'coordinator'::regnamespace
    """)
    assert owners.fetchall() == [(role,)]


def test_an_older_client_never_reinstalls_older_functions(conn, empty_dsn, old, new, psql, dump):
    assert migration.upgrade(empty_dsn, sources=new) == (1, 2, True)
    before = dump(empty_dsn)
    assert migration.upgrade(empty_dsn, sources=old) == (2, 2, False)
    for start in (0, 1):
        script = migration.script(from_version=start, sources=old)
        result = psql(empty_dsn, script, stop_on_error=False)
        assert f"starts from version {start}, and the schema is at version 2" in result.stderr
    assert dump(empty_dsn) == before


def test_changed_code_under_the_same_version_is_reinstalled(conn, empty_dsn, old, release):
    assert migration.upgrade(empty_dsn, sources=old) == (1, 1, False)
    edited = release(REVISIONS[:1], OLD_CODE.replace("select 1", "select 9"))
    assert migration.upgrade(empty_dsn, sources=edited) == (1, 1, True)
    assert conn.execute("select steady(0)").fetchone() == (9,)


def test_a_failure_leaves_the_old_release_whole(conn, empty_dsn, release, dump):
    before = dump(empty_dsn)
    with pytest.raises(SchemaError, match='"nowhere" does not exist'):
        migration.upgrade(empty_dsn, sources=release(REVISIONS, NEW_CODE + "table nowhere;"))
    assert dump(empty_dsn) == before
    assert version(conn) == 1


def test_a_mistake_in_the_sql_is_located(empty_dsn, release):
    with pytest.raises(SchemaError, match=r"syntax error.*; at sql/code\.sql:3$"):
        migration.upgrade(empty_dsn, sources=release(REVISIONS, "-- é\nselect 1;\nselec 2;"))


def test_an_upgrade_waits_out_a_reader_without_stalling_others(conn, empty_dsn, new, connect):
    reader = connect(empty_dsn, autocommit=False)
    reader.execute("table coordinator.items")
    blocked = "select from pg_locks where relation = 'items'::regclass and not granted"
    with ThreadPoolExecutor() as pool:
        upgrade = pool.submit(migration.upgrade, empty_dsn, sources=new)
        try:
            wait_until(lambda: conn.execute(blocked).rowcount)
            conn.execute("set statement_timeout = '30s'")
            conn.execute("table items")  # queues behind the upgrade
            assert not upgrade.done()
        finally:
            reader.rollback()
    assert upgrade.result() == (1, 2, True)


SHAPES = {
    "(a integer) returns integer": "return {};",
    "(a integer) returns table (b integer)": "return query select {};",
    "(a integer) returns setof integer": "return next {};",
    "(out b integer, a integer)": "b := {};",
    "(out b integer, inout a integer)": "b := {};",
}


def calling(helper, adds):
    """Public functions of each shape, which read a table and only then call their helper."""
    return function(f"{helper}(a integer) returns integer", f"select a + {adds}") + "".join(
        f"""create or replace function call_{n}{shape} language plpgsql security definer
        set search_path from current as $code$
        #variable_conflict use_variable
        declare v integer := (select min(id) from _item);
        begin {end.format(f"{helper}(a + v)")} end $code$;\n"""
        for n, (shape, end) in enumerate(SHAPES.items())
    )


@pytest.mark.parametrize("by_script", [False, True])
def test_calls_that_come_during_an_upgrade_run_the_new_code(
    empty_dsn, release, connect, psql, by_script
):
    migration.upgrade(empty_dsn, sources=release(REVISIONS[:1], calling("_before", 100)))
    conn = connect(empty_dsn, options="-c search_path=coordinator")
    conn.execute("insert into _item (id) values (7); select pg_advisory_lock(1)")
    pause = "set local lock_timeout = 0; select pg_advisory_xact_lock(1);"
    new = release([REVISIONS[0], REVISIONS[1] + pause], calling("_after", 200))

    def call(n):
        return connect(empty_dsn).execute(f"select * from coordinator.call_{n}(10)").fetchone()[0]

    def wait_for_waiters(count):
        query = """select from pg_locks where not granted
            and database = (select oid from pg_database where datname = current_database())"""
        wait_until(lambda: conn.execute(query).rowcount == count)

    with ThreadPoolExecutor(len(SHAPES) + 1) as pool:
        try:
            if by_script:
                pool.submit(psql, empty_dsn, migration.script(from_version=1, sources=new))
            else:
                pool.submit(migration.upgrade, empty_dsn, sources=new)
            wait_for_waiters(1)
            results = pool.map(call, range(len(SHAPES)))
            wait_for_waiters(1 + len(SHAPES))
        finally:
            conn.execute("select pg_advisory_unlock(1)")
    assert list(results) == [217] * len(SHAPES)


def test_a_failure_takes_back_the_step_that_holds_calls(empty_dsn, release, dump):
    migration.upgrade(empty_dsn, sources=release(REVISIONS[:1], calling("_before", 100)))
    before = dump(empty_dsn)
    with pytest.raises(SchemaError, match='"nowhere" does not exist'):
        migration.upgrade(empty_dsn, sources=release(REVISIONS, "table nowhere;"))
    assert dump(empty_dsn) == before


def test_an_upgrade_that_gives_up_names_the_blocker(conn, empty_dsn, new):
    with psycopg.connect(empty_dsn, application_name="report") as reader:
        reader.execute("table coordinator.items")
        with pytest.raises(SchemaError, match=f"session {reader.info.backend_pid} .*'report'"):
            migration.upgrade(empty_dsn, sources=new, retry_for=0)
    assert version(conn) == 1


@pytest.mark.parametrize("start", [-1, 3])
def test_a_script_from_an_unknown_version_is_refused(new, start):
    with pytest.raises(ConfigurationError, match=f"no version {start} .* latest is 2"):
        migration.script(from_version=start, sources=new)
