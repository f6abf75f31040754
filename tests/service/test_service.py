"""The server itself: health, its own timekeeping, stopping, and the commands around it."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.protocol.world import template
from tests.support import wait_until
from tests.support.command import run_inline
from tests.support.proxy import Proxy
from tests.support.service import run_service

POLL = {"max_reservations": 5, "templates": [template()]}
QUEUED = {
    **dict.fromkeys(("workflowRunId", "workflowRunAttemptId", "jobId", "jobExecutionId"), "one"),
    "workspaceId": "acme",
    "projectId": "site",
    "requiredLabels": ["linux"],
    "queuedAt": "2030-01-01T00:00Z",
}


def test_health_needs_no_token_and_the_description_does(service):
    anyone = service.client()
    wait_until(
        lambda: anyone.get("/healthz").json().items() >= {("status", "ok"), ("listening", True)}
    )
    assert anyone.get("/openapi.json").json() == {"code": "unauthorized"}
    assert anyone.post("/healthz").json() == anyone.get("/nowhere").json() == {"code": "not-found"}
    described = service.client(service.token("client")).get("/openapi.json").json()
    assert "/healthz" in described["paths"]


def test_a_server_expires_leases_and_ends_delays_by_itself(service, sql):
    runner = service.client(service.token("runner"))
    session = runner.post("/runners/register", json={"labels": ["a"]}).json()["session_token"]
    options = '{"labels": ["a"], "delay": 0.2, "lease_ttl": 0.2}'
    sql.execute("select coordinator.enqueue('build', options => %s)", [options])
    sql.execute("update coordinator._housekeeping set next_at = now() + interval '59 seconds'")
    for _ in range(2):  # the first after the delay, and the second after the first has expired
        claim = service.client(session).post("/runners/jobs/request?wait_seconds=30")
        assert claim.status_code == 200
    expired = "select count(*) = 2 from coordinator.history where cause = 'lease_expired'"
    wait_until(lambda: sql.execute(expired).fetchone()[0])


@pytest.mark.parametrize("declared", ["before", pytest.param("after", marks=pytest.mark.direct)])
def test_a_server_alone_fires_a_schedule_on_time(dsn, sql, declared):
    """Maintenance is due again only after ten seconds, which is longer than this waits."""
    declare = "select coordinator.set_schedule('tick', '* * * * * *', 'tick', overlap => 'allow')"
    fired = "select from coordinator.queue"
    if declared == "before":
        sql.execute(declare)
    with run_service(dsn) as service:
        if declared == "after":
            wait_until(lambda: service.backend.listener.listening)
            time.sleep(0.3)  # for the round of maintenance that follows
            sql.execute(declare)
        wait_until(lambda: sql.execute(fired).rowcount >= 2, timeout=8)


def test_a_runner_jobs_delay_is_timed_though_another_caller_saw_it_first(sql):
    options = '{"labels": ["a"], "delay": 3600}'
    sql.execute("select coordinator.enqueue('build', options => %s)", [options])
    sql.execute("select coordinator.acquire('default', lease_ttl => '1 day')")
    [(wake_in,)] = sql.execute("select wake_in from coordinator.advance_runner_jobs()")
    assert wake_in == pytest.approx(3600, abs=300)


@pytest.mark.slow
def test_servers_share_a_database_and_one_that_stops_answers_its_polls(service, dsn):
    command = [sys.executable, "-m", "coordinator", "serve", "--port", "0", "--dsn", dsn]
    operator = service.client(service.token("operator"))
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as other,
        ThreadPoolExecutor() as pool,
    ):
        try:
            url = other.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")

            def waiting_poll():
                provisioner = service.client(service.token("provisioner", "acme"))
                id = provisioner.get("/provisioners/me").json()["id"]
                poll = pool.submit(provisioner.post, f"{url}/provisioners/demand/poll", json=POLL)
                looked = "select from coordinator._advertisement where provisioner_id = %s"
                wait_until(lambda: service._sql.execute(looked, [id]).rowcount)
                return poll

            poll = waiting_poll()
            assert operator.post("/events/job-queued", json=QUEUED).json()["applied"]
            assert poll.result(timeout=9).json()["newly_reserved_count"] == 1
            poll = waiting_poll()
        finally:
            other.terminate()
        assert poll.result(timeout=9).json()["reservations"] == []


def test_tokens_workspaces_and_demand_on_the_command_line(service, dsn):
    def run(*arguments, status=0):
        return run_inline([*arguments, "--dsn", dsn], status).stdout.strip()

    id = "0a0a0a0a-0000-4000-8000-000000000000"
    assert run("workspace", "set", "acme", "--id", id) == id
    secret = run("token", "create", "--kind", "provisioner", "--workspace", "acme")
    provisioner = service.client(secret)
    assert provisioner.get("/provisioners/me").json()["workspace_id"] == id
    assert secret[:12] in run("token", "list") and secret not in run("token", "list", "--json")
    assert id in run("workspace", "list")
    run("enqueue", "build", "--tenant", "acme", "--label", "Linux")
    provisioner.post("/provisioners/demand/poll", json=POLL)
    [demand] = json.loads(run("demand", "--json"))
    assert (demand["labels"], demand["queued"], demand["reserved"]) == (["linux"], 1, 1)
    assert "acme" in run("workspace", "policy", "--serve", "acme, globex", "--reserved-labels", "X")
    policy = json.loads(run("workspace", "policy", "--serve", "", "--json"))
    assert policy == {"installation_workspaces": [], "reserved_labels": ["x"]}
    run("token", "revoke", secret)
    assert provisioner.get("/provisioners/me").json() == {"code": "provisioner-token-revoked"}
    run("token", "revoke", "unknown", status=1)


@pytest.mark.direct
def test_a_long_poll_outlives_a_silent_or_terminated_listener(dsn, sql, monkeypatch):
    monkeypatch.setattr("coordinator.service.long_polls._RECHECK_NOTIFIED", 600)
    with Proxy(dsn) as proxy, run_service(proxy.dsn) as service, ThreadPoolExecutor(1) as pool:
        service.backend.listener.ping_interval = 0.5
        http = service.client(service.token("operator"))

        def healthy_after(gaps):
            health = http.get("/healthz").json()
            return health["listening"] and health["listener_gaps"] >= gaps and health

        faults = [
            lambda: sql.execute("""select pg_terminate_backend(pid) from pg_stat_activity
                where datname = current_database() and query like '%"attach"%'
                    and pid <> pg_backend_pid()"""),
            lambda: next(link for link in reversed(proxy.links) if link.listens).blackhole(),
        ]
        for gaps, fault in enumerate(faults):
            wait_until(lambda gaps=gaps: healthy_after(gaps))
            job = http.post("/v1/jobs", json={"task": "work"}).json()["id"]
            asked = len(proxy.statements)
            waiting = pool.submit(http.get, f"/v1/jobs/{job}", params={"wait_seconds": 60})
            wait_until(lambda asked=asked: "watch" in str(proxy.statements[asked:]))
            fault()
            sql.execute("select coordinator.cancel(%s)", [job])
            assert waiting.result(30).json()["status"] == "terminal"
        assert wait_until(lambda: healthy_after(2))["listener_gap_seconds"] > 0
