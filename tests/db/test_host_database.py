"""The application's database may publish every table, and have settings of its own."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from coordinator import Coordinator, current_job
from coordinator.db.schema import migration
from coordinator.testing import Sandbox
from tests.promises import sample

pytestmark = pytest.mark.direct

WITHOUT_IDENTITY = """
    select relname from pg_class c
    where relnamespace = %s::regnamespace and relkind = 'r' and relpersistence = 'p' and not (
        relreplident = 'f' or exists (
            select from pg_index where indrelid = c.oid and indimmediate
                and case relreplident when 'd' then indisprimary when 'i' then indisreplident end))
"""
ODD_SETTINGS = [
    """datestyle = 'SQL, DMY'; intervalstyle = sql_standard; timezone = 'Australia/Lord_Howe';
    client_encoding = latin1; search_path = nowhere; standard_conforming_strings = off""",
    """datestyle = German; intervalstyle = iso_8601; timezone = 'Europe/Berlin';
    quote_all_identifiers = on; extra_float_digits = 0; bytea_output = escape;
    default_transaction_isolation = 'repeatable read'""",
]


def test_every_table_and_new_partition_can_be_published(sql):
    sql.execute("set search_path = coordinator; select _ensure_partition(current_date + 100)")
    assert sql.execute(WITHOUT_IDENTITY, ["coordinator"]).fetchall() == []
    sql.execute("create table bare ()")
    assert sql.execute(WITHOUT_IDENTITY, ["coordinator"]).fetchall() == [("bare",)]


@pytest.mark.slow
def test_each_feature_works_under_a_publication_made_before_the_install(empty_dsn, connect):
    connect(empty_dsn).execute("create publication everything for all tables")
    migration.upgrade(empty_dsn)
    sample.fill(empty_dsn)
    assert migration.uninstall(empty_dsn)


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["all tables", "tables in schema coordinator"])
def test_a_published_database_of_format_1_upgrades_and_works(format_1, connect, scope):
    conn = connect(format_1)
    conn.execute(f"create publication everything for {scope}")
    migration.upgrade(format_1)
    assert conn.execute(WITHOUT_IDENTITY, ["coordinator"]).fetchall() == []
    with Coordinator(format_1) as co:
        co.register_resource("fresh", 1)
        double = co.task(name="double", resource="fresh")(lambda n: 2 * n)
        job = double.enqueue(4)
        co.work(until_empty=True)
        assert job.result() == 8
    conn.execute("call coordinator.run_maintenance()")
    assert migration.uninstall(format_1)


@pytest.mark.parametrize(
    "settings", [ODD_SETTINGS[0], pytest.param(ODD_SETTINGS[1], marks=pytest.mark.slow)]
)
@pytest.mark.large
def test_a_sandbox_and_the_library_work_whatever_the_settings(empty_dsn, connect, settings):
    conn = connect(empty_dsn)
    conn.execute("create publication everything for all tables")
    for setting in settings.split(";"):
        conn.execute(f"alter database {conn.info.dbname} set {setting}")
    start = datetime(2031, 3, 4, 5, 6, tzinfo=UTC)  # a month before both zones change their clocks
    with Sandbox(empty_dsn) as sandbox:
        co = sandbox.use(Coordinator(empty_dsn))

        @co.task(resource="api ☃")
        def nap() -> float:
            current_job().suspend("long", timedelta(days=40))
            return current_job().step("third", lambda: 1 / 3)

        sandbox.clock.set(start)
        declared = {
            "resources": {"api ☃": {"rate": "1,000 requests/min", "queue_timeout": "50 days 1.5h"}}
        }
        co.apply(declared)
        assert co.apply(declared) == []
        assert co.resource("api ☃").queue_timeout == timedelta(days=50, hours=1.5)
        assert co.rates()[0].unit == "requests"
        job = nap.options(run_at=start + timedelta(days=1)).enqueue()
        sandbox.run_until_empty()
        assert job.result() == 1 / 3
        assert timedelta(days=41) <= sandbox.clock.now - start < timedelta(days=41, minutes=10)
        [ended] = co.history(since=start + timedelta(days=40))
        assert ended.finished_at.astimezone(UTC).date() == (start + timedelta(days=41)).date()
        conn.execute(f"create table {sandbox.schema}.scratch ()")
    for left in ("pg_roles where rolname ~ %s", "pg_namespace where nspname = %s"):
        assert conn.execute(f"select from {left}", [sandbox.schema]).rowcount == 0


@pytest.mark.large
def test_the_sandbox_imports_without_pytest():
    program = "import sys; sys.modules['pytest'] = None; from coordinator.testing import Sandbox"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
