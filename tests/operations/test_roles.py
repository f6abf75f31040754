import re
from pathlib import Path

import psycopg
import pytest
from psycopg.errors import InsufficientPrivilege

from coordinator import Coordinator, PermissionDenied
from coordinator.db.schema import migration
from coordinator.db.schema.views import view_columns
from tests.residency.agents import run_agent, toys
from tests.support import pooling
from tests.support.command import run_inline

SECRET = "a-private-payload"
RELATIONS = """
    select relname from pg_class where relnamespace = 'coordinator'::regnamespace
        and relkind in ('r', 'p', 'v', 'S') and has_table_privilege(%s, oid, %s)
"""
CALLABLE = """
    select proname from pg_proc where pronamespace = 'coordinator'::regnamespace and prosecdef
        and has_function_privilege(%s, oid, 'execute')
"""
WRITING = "insert, update, delete, truncate, references, trigger"


def names(sql, query, *parameters):
    return {row[0] for row in sql.execute(query, parameters)}


def test_nothing_is_open_to_public_and_no_role_reaches_a_table(sql):
    assert names(sql, RELATIONS, "public", f"select, {WRITING}") == set()
    assert names(sql, CALLABLE.replace("and prosecdef", ""), "public") == set()
    views = set(view_columns())
    for level, expected in {
        "reader": views - {"tokens", "payloads"},
        "payloads": {"payloads"},
        "worker": views - {"tokens"},
        "admin": views,
    }.items():
        assert names(sql, RELATIONS, f"coordinator_{level}", "select") == expected
        assert names(sql, RELATIONS, f"coordinator_{level}", WRITING) == set()
        assert not [f for f in names(sql, CALLABLE, f"coordinator_{level}") if f.startswith("_")]
    assert names(sql, CALLABLE, "coordinator_reader") == {
        *("schema_version", "why", "attempt_times", "runner_waits", "usage", "feed"),
        *("replay_demand", "replay_settings"),
        *("logs", "poll_logs"),  # which refuse a caller that may not read payloads
    }
    listed = sql.execute("select coordinator._worker_functions()").fetchone()[0]
    assert set(listed) - names(sql, CALLABLE, "coordinator_worker") <= {
        "run_maintenance",
        "plan_residency",
        "cron_times",
    }


@pytest.mark.direct
def test_a_reader_sees_payloads_only_by_a_separate_grant(sql, dsn, connect, new_role):
    with Coordinator(dsn) as co:

        @co.task
        def echo(text: str):
            from coordinator import current_job

            return current_job().step("once", lambda: text, key=text)

        echo.enqueue(text=SECRET)
        co.work(until_empty=True)
        co.set_schedule("nightly", "0 3 * * *", "echo", {"text": SECRET})
        waiting = co.enqueue("other", {"text": SECRET}).id
    role, _ = new_role()
    sql.execute(f"grant coordinator_reader to {role}")
    reader = connect()
    reader.execute(f"set role {role}; set default_transaction_read_only = on")

    def telling():
        rows = {
            view: reader.execute(f"select * from coordinator.{view}").fetchall()
            for view in view_columns().keys() - {"tokens", "payloads"}
        }
        rows["why"] = reader.execute("select * from coordinator.why(%s)", [waiting]).fetchall()
        return {view for view in rows if SECRET in str(rows[view])}

    assert telling() == set()
    probe = f"select from coordinator.history where args ->> 'text' = '{SECRET}'"
    assert reader.execute(probe).rowcount == 0
    sql.execute(f"grant coordinator_payloads to {role}")
    assert telling() == {"history", "queue", "waiting", "steps", "receipts", "schedules", "changes"}


def test_a_worker_changes_no_setting_and_a_reader_does_no_work(dsn_as, connect):
    with Coordinator(dsn_as("worker")) as worker, Coordinator(dsn_as("reader")) as reader:
        with worker.acquire("default"):
            assert len(reader.leases()) == 1
        for forbidden in [
            lambda: worker.register_resource("default", capacity=1),
            lambda: worker.pause("default"),
            lambda: worker.set_budget("b", {"usd": 1}),
            lambda: worker.apply({}),
            lambda: reader.enqueue("t"),
            lambda: reader.acquire("default"),
            lambda: reader.cancel(1),
        ]:
            with pytest.raises(PermissionDenied):
                forbidden()
    conn = connect(dsn_as("worker"))
    for statement in [
        "select coordinator.create_token('operator')",
        "select coordinator.grant_access('coordinator_worker', 'admin')",
        "select coordinator.set_retention('1 day')",
        "select coordinator.set_token(gen_random_uuid(), '{}')",
        "select coordinator.register_model_host('h', 'me', '1GB')",
        "select coordinator.sync_model_host('h', 1)",
        "select coordinator.report_inference_backpressure(1, 1)",
        "select coordinator._now()::text, coordinator._take_turn(1)",
        "create table coordinator.mine ()",
    ]:
        with pytest.raises(InsufficientPrivilege):
            conn.execute(statement)


@pytest.mark.slow
@pytest.mark.direct
def test_an_agent_needs_the_level_host_and_no_other(dsn, dsn_as, sql, new_role, tmp_path):
    runtimes = {"toys": toys(m={})}
    with run_agent(dsn_as("worker"), tmp_path, until="'host')", runtimes=runtimes) as refused:
        assert refused.process.wait(60) != 0
    role, _ = new_role()
    sql.execute("select coordinator.grant_access(%s, 'host')", [role])
    try:
        assert names(sql, RELATIONS, role, "select") == set()
        assert names(sql, CALLABLE, role) <= {
            *("register_model_host", "sync_model_host", "schema_version"),
            *("listen", "ping", "attach"),
        }
        own_dsn = pooling.with_setting(dsn, "role", role)
        with (
            run_agent(own_dsn, tmp_path, runtimes=runtimes) as agent,
            Coordinator(dsn_as("worker")) as worker,
        ):
            worker.acquire("inference", model="m", timeout=60).release()
            assert agent.stop() == 0
        assert "denied" not in agent.output and "polling" not in agent.output
    finally:
        sql.execute("select coordinator.revoke_access(%s)", [role])


def test_an_admin_sets_things_up_but_cannot_rewrite_the_record(dsn_as, connect):
    admin = connect(dsn_as("admin"))
    admin.execute("select coordinator.register_resource('gpu', 2)")
    changed = admin.execute("select distinct role from coordinator.changes where name = 'gpu'")
    assert changed.fetchall() == [("coordinator_admin",)]
    for relation in ("_change", "_history", "_lease"):
        with pytest.raises(InsufficientPrivilege):
            admin.execute(f"delete from coordinator.{relation}")


@pytest.mark.large
@pytest.mark.direct
def test_an_installer_that_may_not_create_roles_prints_what_a_dba_should_run(
    empty_dsn, connect, new_role, tmp_path
):
    owner, owner_dsn = new_role()
    dba, schema = connect(empty_dsn), f"jobs_{owner[-8:]}"
    dba.execute(f"create schema {schema} authorization {owner}")
    env = {"COORDINATOR_DSN": owner_dsn, "COORDINATOR_SCHEMA": schema}
    printed = run_inline(["db", "upgrade"], 0, env, tmp_path).stdout
    dba.execute(printed.partition("to run:\n")[2])

    assert "are set up" in run_inline(["db", "roles"], 0, env, tmp_path).stdout
    dba.execute(f"set role coordinator_{schema}_worker")
    assert dba.execute(f"select {schema}.enqueue('t')").fetchone() == (1,)


@pytest.mark.slow
def test_access_is_given_again_by_an_upgrade_until_it_is_revoked(dsn, sql, new_role):
    role, _ = new_role()
    with pytest.raises(psycopg.Error, match="level must be"):
        sql.execute("select coordinator.grant_access(%s, 'root')", [role])
    sql.execute("select coordinator.grant_access(%s, 'reader')", [role])
    for revoked in (False, True):
        sql.execute("drop view coordinator.daily_use")  # as if the upgrade added it
        sql.execute("comment on table coordinator._revision is 'older'")
        migration.upgrade(dsn)
        assert ("daily_use" in names(sql, RELATIONS, role, "select")) is not revoked
        sql.execute("select coordinator.revoke_access(%s)", [role])


def test_the_manuals_table_of_roles_is_what_is_granted(sql):
    page = (Path(__file__).parents[2] / "docs/history.md").read_text()
    rows = re.findall(r"^\| `(coordinator_\w+)` \|(.*)\|(.*)\|(.*)\|$", page, re.MULTILINE)
    assert [row[0] for row in rows] == [
        role for (role,) in sql.execute("select role from coordinator.standard_roles()")
    ]
    public = CALLABLE.replace("and prosecdef", "and proname !~ '^_'")
    views = names(sql, RELATIONS + " and relname !~ '^_'", sql.info.user, "select")
    functions = names(sql, public, sql.info.user)
    for role, *cells in rows:
        reads, calls, barred = (set(re.findall(r"`(\w+)`", cell)) for cell in cells)
        readable = reads if cells[0].startswith(" Only") else views - reads
        assert names(sql, RELATIONS, role, "select") == readable, role
        granted = names(sql, public, role)
        if cells[1].startswith((" Only", " Nothing")):
            assert granted == calls, role
        elif cells[1].startswith(" Every"):
            assert granted == functions, role
        assert calls <= granted and barred <= functions - granted, role
