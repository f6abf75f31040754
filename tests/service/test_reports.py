"""Reports have connections of their own, which come and go."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator.db.operations import Call
from coordinator.service import report_pool
from tests.support import wait_until
from tests.support.proxy import Proxy
from tests.support.service import run_service

BLOCKED = """select count(*) from pg_stat_activity
    where datname = current_database() and wait_event = 'relation'"""


def test_blocked_reports_hold_up_no_heartbeat_claim_or_health_check(service, sql, dsn, connect):
    operator = service.client(service.token("operator"))
    runner = service.client(service.token("runner"))
    session = runner.post("/runners/register", json={"labels": ["a"]}).json()["session_token"]
    sql.execute("""
        select coordinator.enqueue('build', options => '{"labels": ["a"]}');
        alter function coordinator.tree_totals rename to hidden;
        create function coordinator.tree_totals(id bigint) returns bigint
        language sql as 'select count(*) from coordinator.resources'""")
    reports = 8 * [  # of each kind, enough to fill every connection
        lambda: operator.get("/metrics"),
        lambda: operator.get("/dashboard/pages/overview"),
        lambda: operator.get("/v1/resources"),
        lambda: operator.post("/v1/sql/functions/tree_totals", json={"arguments": {"id": 1}}),
    ]
    room = service.backend.report_pool._room
    blocker = connect(dsn, autocommit=False)
    blocker.execute("alter view coordinator.resources set (security_barrier)")
    with ThreadPoolExecutor(len(reports)) as pool:
        try:
            answers = [pool.submit(report) for report in reports]
            wait_until(lambda: len(room._waiters or ()) >= len(reports) - 3)
            wait_until(lambda: sql.execute(BLOCKED).fetchone()[0] >= 3)

            job = service.client(session).post("/runners/jobs/request", timeout=10).json()
            holder = service.client(job["lease_token"])
            assert holder.post(f"/runners/jobs/{job['job_id']}/heartbeat", timeout=10).is_success
            assert operator.get("/healthz", timeout=10).is_success
            lookup = {"where": [{"column": "name", "value": "nightly"}]}
            assert operator.post("/v1/sql/views/schedules", json=lookup, timeout=10).is_success
            assert sql.execute(BLOCKED).fetchone()[0] == 3
            assert not any(answer.done() for answer in answers)
        finally:
            blocker.rollback()
        assert {answer.result().status_code for answer in answers} == {200}


def test_a_report_outlives_a_dead_connection(dsn):
    with Proxy(dsn) as proxy, run_service(proxy.dsn) as service:
        operator = service.client(service.token("operator"))
        for _ in range(2):
            assert operator.get("/v1/resources").is_success
            proxy.cut()
        proxy.drop_reply("vitals")  # a caller's own call is otherwise never sent twice
        assert operator.post("/v1/sql/functions/vitals", json={}).is_success


@pytest.mark.direct
def test_reports_use_the_open_connections_while_no_new_one_is_granted(
    service, sql, server_dsn, connect
):
    operator = service.client(service.token("operator"))
    wait_until(lambda: service.backend.listener.listening)
    service.backend.pool.run(Call("schema_version"))  # calls keep this connection
    connect(server_dsn).execute(f'alter database "{sql.info.dbname}" allow_connections false')
    assert operator.get("/v1/resources").is_success
    assert service.backend.report_pool.connections.get_stats()["connections_errors"]


def test_idle_connections_close_and_so_do_all_at_the_end(dsn, monkeypatch):
    monkeypatch.setattr(report_pool, "_IDLE_SECONDS", 0.1)
    with run_service(dsn) as service:
        operator = service.client(service.token("operator"))
        assert operator.get("/metrics").is_success
        wait_until(lambda: service.backend.report_pool.connections.get_stats()["pool_size"] == 0)
        assert operator.get("/metrics").is_success
    wait_until(lambda: service.backend.database.connections == 0)
