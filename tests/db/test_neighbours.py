"""What others have put in the schema is neither dropped, changed nor given away."""

import pytest

from coordinator.db.schema import migration
from coordinator.db.schema.sources import BUNDLED
from coordinator.errors import SchemaError
from tests.db.test_upgrade import OLD_CODE, REVISIONS, function
from tests.support.schema import check_schema

pytestmark = pytest.mark.direct

# As a login named "coordinator" would make them, by what the refusal calls each.
THEIRS = {
    "table payment": "create table payment as select 17 as invoice",
    "view invoices": "create view invoices as select 17 as invoice",
    "materialized view report": "create materialized view report as select 1",
    "sequence numbers": "create sequence numbers",
    "type mood": "create type mood as enum ('calm')",
    "type positive": "create domain positive as integer check (value > 0)",
    "function total(int4[])": "create function total(integer[]) returns integer language sql "
    "set plan_cache_mode = force_generic_plan as 'select 17'",
    "procedure _tidy()": "create procedure _tidy() language sql as ''",
    "index by_owner": "create index by_owner on _history (owner)",
    "trigger _resource.audit": "create trigger audit before update on _resource for each row "
    "execute function suppress_redundant_updates_trigger()",
    "table constraint _resource.small": "alter table _resource add constraint small check (id<99)",
    "policy _change.mine": "create policy mine on _change using (true)",
}
RIGHTS = """
    select (select relacl::text from pg_class where oid = 'invoices'::regclass), proacl, proconfig
    from pg_proc where oid = 'total'::regproc
"""


def move_in(connect, dsn):
    conn = connect(dsn, options="-c search_path=coordinator")
    for statement in THEIRS.values():
        conn.execute(statement)
    return conn


def refusal(dsn):
    with pytest.raises(SchemaError, match="objects that coordinator did not make") as caught:
        migration.uninstall(dsn)
    return set(str(caught.value).split("; ")[1].split(", "))


def test_uninstall_names_them_and_doctor_warns(dsn, connect):
    conn = move_in(connect, dsn)
    assert refusal(dsn) == THEIRS.keys()
    assert conn.execute("table payment").fetchall() == [(17,)]
    warned = conn.execute("select subject from diagnoses where code = 'foreign_object'").fetchall()
    assert ("table payment",) in warned
    check_schema(dsn)


def test_granting_and_revoking_access_passes_them_by(dsn, connect):
    conn = move_in(connect, dsn)
    conn.execute("grant select on invoices to coordinator_worker")
    before = conn.execute(RIGHTS).fetchall()
    conn.execute("select grant_access('coordinator_admin', 'admin')")
    conn.execute("select revoke_access('coordinator_worker')")
    assert conn.execute(RIGHTS).fetchall() == before


@pytest.mark.slow
def test_they_outlast_an_upgrade_from_format_1_and_are_still_theirs(format_1, install, connect):
    conn = move_in(connect, format_1)
    before = conn.execute(RIGHTS).fetchall()
    assert refusal(format_1) == THEIRS.keys()
    install(format_1, from_version=1)
    conn.execute("comment on table _revision is 'an earlier release'")
    install(format_1, from_version=BUNDLED.version)
    assert conn.execute(RIGHTS).fetchall() == before
    assert conn.execute("select total('{}'), invoice from payment").fetchall() == [(17, 17)]
    assert refusal(format_1) == THEIRS.keys()


@pytest.mark.parametrize(
    ("theirs", "revision", "code", "named"),
    [
        (function("comes() returns integer"), "", function("comes() returns integer"), "comes"),
        ("create view v as select 1 a", "", "create or replace view v as select 2 a;", "view v"),
        ("create index noted on _item (note)", "alter table _item drop note;", "", "index noted"),
    ],
)
def test_an_upgrade_that_would_replace_or_drop_one_is_refused(
    empty_dsn, release, connect, psql, dump, theirs, revision, code, named
):
    migration.upgrade(empty_dsn, sources=release(REVISIONS[:1], OLD_CODE))
    connect(empty_dsn, options="-c search_path=coordinator").execute(theirs)
    before, new = dump(empty_dsn), release([REVISIONS[0], revision], OLD_CODE + code)
    with pytest.raises(SchemaError, match=f"did not make; [^;]*{named}"):
        migration.upgrade(empty_dsn, sources=new)
    assert named in psql(empty_dsn, migration.script(from_version=1, sources=new)).stderr
    assert dump(empty_dsn) == before


def test_uninstall_works_as_the_owner_of_a_schema_that_another_role_installed_in(
    empty_dsn, release, connect, new_role
):
    role, role_dsn = new_role()
    connect(empty_dsn).execute(
        f"create schema coordinator; grant all on schema coordinator to {role}"
    )
    migration.upgrade(role_dsn, sources=release(REVISIONS, ""))
    with pytest.raises(SchemaError, match="must be owner of schema"):
        migration.uninstall(role_dsn)
    assert migration.uninstall(empty_dsn)


@pytest.mark.slow
@pytest.mark.parametrize("upgraded", [False, True])
def test_13_months_of_history_go_with_the_default_room_for_locks(format_1, connect, upgraded):
    conn = connect(format_1, options="-c search_path=coordinator")
    for day in range(400):
        conn.execute("select _ensure_partition(date '2020-01-01' + %s)", [day])
    if upgraded:
        migration.upgrade(format_1)
    days = "select count(*) from pg_inherits where inhparent = '_history'::regclass"
    before = conn.execute(days).fetchone()
    with conn.transaction():
        conn.execute("table _resource")
        with pytest.raises(SchemaError, match=r"cannot uninstall .* held a lock"):
            migration.uninstall(format_1, retry_for=0)
    assert conn.execute(days).fetchone() == before

    # The test server has more room than a default one, so count the locks.
    conn.execute("""
        create table public.locks (held bigint);
        create function public.count_locks() returns event_trigger language plpgsql as $$ begin
            insert into public.locks select count(*) from pg_locks where pid = pg_backend_pid();
        end $$;
        create event trigger count_locks on sql_drop execute function public.count_locks()
    """)
    assert migration.uninstall(format_1)
    assert conn.execute("select to_regnamespace('coordinator')").fetchone() == (None,)
    assert 0 < conn.execute("select max(held) from public.locks").fetchone()[0] < 64 * 100 * 0.75
