"""What a workspace may ask for, and what an operator can do about it."""

import json
import logging
import uuid
from datetime import timedelta

import psycopg
import pytest

from coordinator import AsyncCoordinator, Coordinator, InvalidArgument, NotAuthorized
from tests.remote.answers import ok, refusal
from tests.support.command import run_inline


def test_priority_has_a_ceiling_that_bonuses_do_not_lift(ours, direct, gpu):
    with pytest.raises(NotAuthorized, match="max_priority"):
        ours.co.enqueue("t", resource=gpu, priority=101)
    named = {"arguments": {"resource": gpu, "priority": 101, "options": '{"by_workspace": false}'}}
    assert ours.http.post("/v1/sql/functions/acquire", json=named).status_code == 403
    options = {"unblocks": 99, "verification": True, "priority_ceiling": 10**6}
    body = {"task": "t", "resource": gpu, "priority": 100, "interactive": True, "options": options}
    pushy = ours.http.post("/v1/jobs", json=body).json()["id"]
    urgent = direct.enqueue("t", resource=gpu, tenant=ours.name, priority=500)
    assert [(row.id, row.static_priority) for row in direct.queue(gpu)] == [
        (urgent.id, 500),
        (pushy, 100),
    ]
    assert direct.why(pushy).priority["ceiling"] == -800

    direct.set_workspace(ours.name, max_priority=1000)
    assert ours.co.enqueue("t", resource=gpu, priority=1000).id == direct.queue(gpu)[0].id


def test_an_attempt_and_its_children_are_held_to_the_same(ours, attempt, direct, gpu):
    http = attempt(tenant=ours.name, priority=500)
    body = {"task": "u", "resource": gpu}
    assert http.post("/v1/jobs", json=body | {"priority": 101}).status_code == 403
    pushy = body | {"key": "a", "options": {"priority": 101}}
    assert http.post("/v1/children", json=pushy).status_code == 403
    assert http.post("/v1/tickets", json={"resource": gpu, "lease_ttl": 3601}).status_code == 403
    assert http.post("/v1/children", json=body | {"key": "a"}).status_code == 201
    assert [row.static_priority for row in direct.queue(gpu)] == [100]


def test_an_event_cannot_buy_priority_by_its_age(site, ours, direct, gpu):
    http = site.client(site.token("operator", ours.name))

    def send(**fields):
        ids = ("workflowRunId", "workflowRunAttemptId", "jobId", "jobExecutionId", "projectId")
        event = {name: str(uuid.uuid4()) for name in ids} | {"workspaceId": ours.name}
        event |= {"requiredLabels": ["x"], "queuedAt": "2001-01-01T00:00:00Z", "resource": gpu}
        return http.post("/events/job-queued", json=event | fields)

    assert send(priority=101).status_code == 403
    ok(send())
    assert direct.queue(gpu)[0].effective_priority < 120
    direct.set_workspace(ours.name, state="suspended")
    assert refusal(send()) == (409, "workspace-suspended")


def test_lease_time_has_a_ceiling(site, ours, direct, gpu):
    worker = {"owner": "w", "resources": [gpu], "tasks": "{}", "lease_ttl": "61 minutes"}

    def register():
        return ours.http.post("/v1/sql/functions/register_worker", json={"arguments": worker})

    assert register().status_code == 403
    with Coordinator(site.url, token=ours.secret, lease_ttl=3601) as patient:
        for ask in (
            lambda: ours.co.acquire(gpu, lease_ttl=3601),
            lambda: ours.co.enqueue("t", resource=gpu, lease_ttl=3601),
            lambda: patient.acquire(gpu),
        ):
            with pytest.raises(NotAuthorized, match="max_lease_ttl"):
                ask()
        ours.co.acquire(gpu, lease_ttl=3600).release()
        direct.set_workspace(ours.name, max_lease_ttl=timedelta(hours=2))
        patient.acquire(gpu).release()
    ok(register())


def test_it_uses_its_own_account_or_a_budget_that_it_was_given(ours, theirs, direct, gpu):
    direct.set_budget(gpu, {"usd": 9})
    direct.set_budget(f"{gpu}-each", {"usd": 9}, per_tenant=True)
    direct.set_workspace(theirs.name, budgets=[gpu])
    uses = [
        lambda co, budget: co.reserve(budget, "r", {"usd": 1}),
        lambda co, budget: co.acquire(gpu, budget=[budget], cost={"usd": 1}).release(),
        lambda co, budget: co.enqueue("t", resource=gpu, budget=budget),
    ]
    for use in uses:
        with pytest.raises(NotAuthorized, match="not been given"):
            use(ours.co, gpu)
        use(ours.co, f"{gpu}-each")
        use(theirs.co, gpu)
    assert direct.budgets(gpu)[0].used == 2


def test_a_suspended_workspace_queues_nothing(site, ours, attempt, direct, gpu, connect):
    job = ours.co.enqueue("t", resource=gpu)
    job.cancel()
    lease = ours.co.acquire(gpu)
    running = attempt(tenant=ours.name)
    direct.set_schedule(gpu, "0 0 1 1 *", "t", resource=gpu, tenant=ours.name)
    direct.set_workspace(ours.name, state="suspended")
    for ask in (
        lambda: ours.co.enqueue("t", resource=gpu),
        lambda: ours.co.enqueue_many("t", [{}], resource=gpu),
        lambda: ours.co.request(gpu),
        lambda: ours.co.retry(job.id),
        lambda: ours.co.retry_where(resource=gpu, state="cancelled"),
        lambda: direct.run_schedule(gpu),
    ):
        with pytest.raises(NotAuthorized, match="suspended"):
            ask()
    for route, body in (("jobs", {}), ("children", {"key": "k"})):
        assert "suspended" in running.post(f"/v1/{route}", json={"task": "u"} | body).text
    assert "suspended" in ours.http.post("/inference/v1/completions", json={"model": "m"}).text
    query = "select coordinator.spawn(%(id)s, %(token)s, 'k', 'u')"
    with pytest.raises(psycopg.Error, match="suspended"):
        connect(site.dsn).execute(query, running.lease)
    lease.release()
    assert direct.queue(gpu) == []

    direct.set_workspace(ours.name, state="active")
    assert ours.co.retry(job.id).status == "queued"


async def test_an_operator_sees_and_clears_holds_from_every_front(site, ours, theirs, direct, gpu):
    direct.set_rate(gpu, "100/s")
    direct.set_budget(gpu, {"usd": 9}, per_tenant=True)
    secret = site.token("operator")
    operator = site.client(secret)

    def overreach():
        with ours.co.acquire(gpu, budget=gpu, timeout=30) as lease:
            lease.report_backpressure("1h")
            lease.record_usage(usd=10)
        assert [row.kind for row in ours.co.holds()] == ["backpressure", "debt"]

    overreach()
    assert theirs.co.holds() == []
    assert ours.name in operator.get("/dashboard/pages/tenants").text.partition("Holds and")[2]
    assert len(ok(operator.get(f"/v1/holds?tenant={ours.name}"))) == 2
    assert ok(operator.post("/v1/rates/clear", json={"resource": gpu})) == {"cleared": 2}
    body = {"budget": gpu, "tenant": ours.name, "used": {"usd": 0}}
    assert ok(operator.post("/v1/budgets/clear", json=body)) == {"cleared": 1}

    overreach()
    async with AsyncCoordinator(site.url, token=secret) as co:
        assert await co.clear_hold(gpu) == 2
        assert await co.clear_debt(gpu, tenant=ours.name, used={"usd": 0}) == 1

    overreach()
    for target in ({"resource": gpu, "budget": ""}, {"resource": "", "budget": gpu}):
        ok(operator.post("/dashboard/actions/clear", json=target | {"tenant": ours.name}))
    assert ours.co.holds() == []


def test_the_command_line_sets_and_clears(site, ours, direct, gpu):
    def cli(*words):
        return run_inline(words, env={"COORDINATOR_DSN": site.dsn}).stdout

    direct.set_rate(gpu, "100/s")
    direct.set_budget(gpu, {"usd": 9})
    cli("workspace", "set", ours.name, "--budgets", gpu, "--max-lease-ttl", "2h")
    with ours.co.acquire(gpu, budget=gpu, lease_ttl=7200) as lease:
        lease.report_backpressure(3600)
        lease.record_usage(usd=10)
    assert len(json.loads(cli("workspace", "holds", ours.name, "--json"))) == 2
    assert ours.name in cli("rate", "list", gpu)
    assert cli("rate", "clear", gpu, "--tenant", ours.name) == "Cleared 1 hold.\n"
    cli("budget", "clear", gpu)
    assert ours.co.holds() == []


def test_unknown_settings_are_refused(site, ours, direct):
    for kind, settings, cause in [
        ("operator", {"rol": "admin-observer"}, 'no setting "rol"'),
        ("operator", {"role": None}, "role must be"),
        ("operator", {"payloads": False}, "only for the role"),
        ("client", {"max_priority": None}, "max_priority must be"),
        ("runner", {"priority": 3}, "only for a client"),
    ]:
        with pytest.raises(psycopg.errors.InvalidParameterValue, match=cause):
            site.token(kind, **settings)
    operator = site.client(site.token("operator"))
    id = ok(operator.post("/v1/workspaces", json={"name": ours.name, "max_priority": 7}))["id"]
    for path, body in [
        ("/v1/workspaces", {"name": ours.name, "max_prio": 1}),
        ("/v1/workspaces", {"name": ours.name, "max_priority": -1}),
        (f"/workspaces/{id}/provisioners/tokens", {"ttl": 60}),
    ]:
        assert operator.post(path, json=body).status_code == 400
    with pytest.raises(InvalidArgument, match="max_prio"):
        direct.apply({"workspaces": {ours.name: {"max_prio": 1}}})
    assert [(row.name, row.max_priority) for row in ours.co.workspaces()] == [(ours.name, 7)]


def test_a_retry_after_that_cannot_be_read_is_logged_by_the_service(ours, gpu, caplog):
    with ours.co.acquire(gpu) as lease, caplog.at_level(logging.WARNING):
        fence = {"id": lease.id, "token": lease.token}
        answers = [
            ok(ours.http.post("/v1/rates/backpressure", json=fence | {"retry_after": value}))
            for value in (3, "1m30s", "anon")
        ]
    assert [answer["details"].get("wait") for answer in answers] == [3, 90, None]
    assert '"anon"' in caplog.text


def test_a_key_of_another_task_and_an_option_given_twice_are_refused(ours, gpu):
    body = {"task": "t", "resource": gpu, "idempotency_key": "k"}
    ours.http.post("/v1/jobs", json=body)
    assert refusal(ours.http.post("/v1/jobs", json=body | {"task": "u"})) == (409, "key-conflict")
    twice = body | {"priority": 1, "options": {"priority": 2}}
    assert "given twice" in ours.http.post("/v1/jobs", json=twice).text


def test_an_update_stays_within_the_workspace_and_its_ceiling(
    site, ours, theirs, attempt, direct, gpu
):
    def priority(id):
        return direct.why(id).details["priority"]["static"]

    job, other = (each.co.enqueue("t", resource=gpu, interactive=True) for each in (ours, theirs))
    route = f"/v1/jobs/{job.id}/update"
    assert ours.http.post(route, json={"priority": -50}).json()["status"] == "updated"
    assert priority(job.id) == 50
    assert ours.co.update_where(resource=gpu, priority=100) == 1
    assert priority(job.id) == 100
    assert ours.co.update(other.id, priority=-1).status == "not_found"
    assert ours.http.post(route, json={"priority": 101}).status_code == 403
    with pytest.raises(NotAuthorized, match="max_priority"):
        ours.co.update_where(resource=gpu, priority=101)
    arguments = {"id": job.id, "priority": 101, "by_workspace": False}
    sent = ours.http.post("/v1/sql/functions/update", json={"arguments": arguments})
    assert sent.status_code == 403
    assert attempt(tenant=ours.name).post(route, json={"priority": 1}).status_code == 401

    unbound = direct.enqueue("t", resource=gpu, tenant=ours.name, interactive=True)
    ours.co.update(unbound.id, priority=100)
    direct.update(job.id, priority=500)
    job.update(time_limit=60)
    assert [priority(each.id) for each in (unbound, job, other)] == [100, 500, 100]

    direct.pause(gpu)
    with ours.co.request(gpu) as ticket:
        ticket.update(priority=7)
        ours.http.post(f"/v1/tickets/{ticket.id}/update", json={"time_limit": 5}).raise_for_status()
        assert priority(ticket.id) == 7
    direct.set_workspace(ours.name, state="suspended")
    with pytest.raises(NotAuthorized, match="suspended"):
        job.update(delay=0)


def test_the_cap_on_machines_is_set_and_removed_from_every_front(site, ours, direct):
    def cap():
        [row] = ours.co.workspaces()
        return row.max_machines

    def command(*arguments):
        return run_inline(["workspace", *arguments, "--dsn", site.dsn]).stdout

    http = site.client(site.token("operator"))
    assert cap() is None
    direct.set_workspace(ours.name, max_machines=0)
    direct.set_workspace(ours.name, max_priority=5)
    assert cap() == 0
    command("set", ours.name, "--reset", "max-machines")
    assert cap() is None
    command("set", ours.name, "--max-machines", 7)
    assert cap() == 7 and "MAX MACHINES" in command("list")
    own = site.client(site.token("operator", ours.name))
    for change, expected in [({"max_machines": 8}, 8), ({"reset": ["max_machines"]}, None)]:
        assert own.post("/v1/workspaces", json={"name": ours.name} | change).status_code == 403
        ok(http.post("/v1/workspaces", json={"name": ours.name} | change))
        assert cap() == expected
    for settings, expected in [({"max_machines": 3}, 3), ({}, None)]:
        changes = direct.apply({"workspaces": {ours.name: settings}})
        assert [row.new for row in changes if row.setting == "max_machines"] == [expected]
        assert cap() == expected
    for bad, message in [
        ({"max_machines": -1}, "at least 0"),
        ({"max_machines": 1, "reset": ["max_machines"]}, "both given and reset"),
        ({"reset": ["state"]}, "reset takes only"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            direct.set_workspace(ours.name, **bad)
