"""One workspace's token sees and changes nothing of another's."""

import pytest

from coordinator import (
    CapacityMismatch,
    Coordinator,
    NotAuthorized,
    UnknownRequest,
    UnknownReservation,
    current_job,
)
from coordinator.db.schema.sources import BUNDLED
from coordinator.service.v1.rules import FUNCTIONS, VIEWS
from tests.remote.answers import ok, refusal

NOBODYS = 987654321


def test_anothers_request_answers_like_one_that_does_not_exist(ours, theirs, direct, gpu):
    with theirs.co.acquire(gpu) as lease:
        job = theirs.co.enqueue("t", resource=gpu)
        fence = {"token": lease.token}
        for method, path, body in [
            ("GET", "tickets/{}", None),
            ("GET", "jobs/{}", None),
            ("GET", "jobs/{}?wait_seconds=0.01", None),
            ("GET", "jobs/{}/why", None),
            ("GET", "jobs/{}/steps", None),
            ("POST", "tickets/{}/renew", fence),
            ("POST", "tickets/{}/release", fence),
            ("POST", "tickets/{}/cancel", None),
            ("POST", "jobs/{}/cancel", None),
            ("POST", "jobs/{}/retry", None),
        ]:
            answers = set()
            for id in (lease.id, job.id, NOBODYS):
                answer = ours.http.request(method, f"/v1/{path.format(id)}", json=body)
                answers.add((answer.status_code, answer.text.replace(str(id), "ID")))
            assert len(answers) == 1, (path, answers)
        with pytest.raises(UnknownRequest):
            ours.co.enqueue("t", resource=gpu, depends_on=[job.id])
        assert ours.co.cancel_where(resource=gpu) == 0
        assert [(held.id, held.cancel_requested) for held in direct.leases(gpu)] == [
            (lease.id, False)
        ]
        assert [waiting.id for waiting in direct.queue(gpu)] == [job.id]


def test_every_offered_function_that_names_a_request_checks_it(site, connect):
    query = """
        select proname, proargnames[:pronargs] || proargnames[1:2] from pg_proc
        where pronamespace = 'coordinator'::regnamespace and proname = any(%s)"""
    found = dict(connect(site.dsn).execute(query, [list(FUNCTIONS)]).fetchall())
    assert found.keys() == FUNCTIONS.keys()
    for name, rule in FUNCTIONS.items():
        arguments = set(found[name] or ())
        if rule.erases:  # it checks them itself, against this
            assert "within" in arguments, name
        elif rule.who != "operator":
            assert (
                rule.ids
                or not arguments & {"id", "ids"}
                or name in ("attempt_authority", "set_token")
            ), name
            assert rule.tenant_in or not arguments & {"tenant", "options", "filter"}, name


def test_the_durations_that_are_checked_are_the_catalogs_intervals(site, connect):
    query = """
        select proname, array(
            select name from unnest(proargnames, coalesce(proallargtypes, proargtypes::oid[]),
                proargmodes) as argument (name, type, mode)
            where type = 'interval'::regtype and mode is distinct from 't')
        from pg_proc where pronamespace = 'coordinator'::regnamespace and proname = any(%s)"""
    found = dict(connect(site.dsn).execute(query, [list(FUNCTIONS)]).fetchall())
    assert {name: BUNDLED.interval_arguments[name] for name in FUNCTIONS} == found


def test_no_view_shows_another_workspace(site, ours, theirs, direct, gpu):
    @theirs.co.task(resource=gpu)
    def confidential():
        current_job().step("confidential", lambda: 1)
        current_job().step("confidential-share", lambda: 1, key="k")
        current_job().progress(1, 2)

    done = confidential.enqueue()
    theirs.co.work(until_empty=True)
    direct.set_budget(gpu, {"usd": 9}, per_tenant=True)
    direct.set_rate(gpu, "1000/s", tenant=theirs.name)
    theirs.co.reserve(gpu, "confidential", {"usd": 1})
    operator = site.client(site.token("operator"))

    def everything(http):
        steps = {"where": [{"column": "id", "value": done.id}]}
        return {
            view: str(ok(http.post(f"/v1/sql/views/{view}", json=steps if view == "steps" else {})))
            for view in VIEWS
        }

    def telling(views):
        return {view for view, text in views.items() if theirs.name in text or "confiden" in text}

    with theirs.co.acquire(gpu):
        confidential.enqueue()
        own = {"queue", "leases", "history", "steps", "receipts", "rates", "budgets", "charges"}
        assert own <= telling(everything(theirs.http)) <= telling(everything(operator))
        assert telling(everything(ours.http)) == set()
        assert ok(ours.http.get(f"/v1/queue?tenant={theirs.name}")) == []


def test_a_workspace_acts_only_as_itself(ours, theirs, direct, gpu):
    direct.set_budget(gpu, {"usd": 9})
    for each in (ours, theirs):
        direct.set_workspace(each.name, budgets=[gpu])
    for forbidden in [
        lambda: ours.co.enqueue("t", resource=gpu, tenant=theirs.name),
        lambda: ours.co.acquire(gpu, tenant=theirs.name),
        lambda: ours.co.reserve(gpu, "r", {"usd": 1}, tenant=theirs.name),
        lambda: ours.co.register_resource(gpu, capacity=9),
        lambda: ours.co.register_resource("new", capacity=1, create_only=True),
        lambda: ours.co.set_budget(gpu, {"usd": 99}),
        lambda: ours.co.pause(gpu),
        lambda: ours.co.set_workspace(ours.name, max_priority=9999),
        lambda: ours.co.set_workspace(ours.name, max_machines=9999),
        lambda: ours.co.set_workspace(ours.name, reset=["max_machines"]),
        lambda: ours.co.clear_hold(gpu, tenant=ours.name),
        lambda: ours.co.clear_debt(gpu, tenant=ours.name),
    ]:
        with pytest.raises(NotAuthorized):
            forbidden()
    ours.co.register_resource(gpu, capacity=1, create_only=True)
    with pytest.raises(CapacityMismatch):
        ours.co.register_resource(gpu, capacity=2, create_only=True)

    keyed = [each.co.enqueue("t", resource=gpu, idempotency_key="k") for each in (ours, theirs)]
    assert keyed[0].id != keyed[1].id
    theirs.co.reserve(gpu, "r", {"usd": 2})
    with pytest.raises(UnknownReservation):
        ours.co.settle(gpu, "r", {"usd": 0})
    ours.co.reserve(gpu, "r", {"usd": 3})
    assert direct.budgets(gpu)[0].used == 5


@pytest.mark.slow
def test_a_workspaces_worker_gets_only_its_own_jobs(ours, theirs, direct, gpu):
    @ours.co.task(resource=gpu)
    def whose():
        return current_job().tenant

    others = [co.enqueue("whose", resource=gpu).id for co in (theirs.co, direct)]
    job = whose.enqueue()
    ours.co.work(until_empty=True)
    assert job.result(0) == ours.name
    assert [waiting.id for waiting in direct.queue(gpu)] == others


def test_a_workspace_cannot_end_a_lease_that_someone_else_holds_for_it(ours, start_job):
    lease = start_job(tenant=ours.name)
    answer = ours.http.post(f"/v1/tickets/{lease['id']}/release", json={"token": lease["token"]})
    assert ok(answer)["status"] == "lease_lost"
    assert refusal(ours.http.post("/v1/attempt-tokens", json=lease)) == (409, "lease-lost")
    assert ours.co.inspect(lease["id"]).status == "admitted"


def test_a_new_token_takes_over_from_the_old(site, ours, gpu):
    ticket = ok(ours.http.post("/v1/tickets", json={"resource": gpu}))
    successor = site.client(site.token("client", ours.name))
    answer = successor.post(f"/v1/tickets/{ticket['id']}/release", json={"token": ticket["token"]})
    assert ok(answer)["status"] == "released"


def test_an_observer_only_reads(site, gpu):
    with Coordinator(site.url, token=site.token("operator", role="admin-observer")) as co:
        assert co.resource(gpu).capacity == 1
        with pytest.raises(NotAuthorized, match="observer"):
            co.enqueue("t", resource=gpu)
