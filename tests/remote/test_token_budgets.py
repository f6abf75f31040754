"""A token's budget binds whatever is asked with it, by any road."""

import json
import uuid
from types import SimpleNamespace

import psycopg
import pytest

from coordinator import Coordinator, NotAuthorized, PermanentFailure, current_job
from tests.remote.answers import ok
from tests.support.command import run_inline


@pytest.fixture
def db(site, connect):
    return connect(site.dsn)


@pytest.fixture
def spend(direct):
    """A budget that no workspace has been given."""
    direct.set_budget(name := f"spend-{uuid.uuid4().hex[:8]}", {"requests": 100})
    return name


@pytest.fixture
def token(site, stack, db):
    def token(kind, workspace, **settings):
        secret = site.token(kind, workspace, **settings)
        [[id]] = db.execute("select id from coordinator.tokens where prefix = %s", [secret[:12]])
        co = stack.enter_context(Coordinator(site.url, token=secret))
        return SimpleNamespace(id=str(id), secret=secret, http=site.client(secret), co=co)

    return token


@pytest.fixture
def bound(token, ours, spend):
    return token("client", ours.name, budget=spend)


@pytest.fixture
def charged(db):
    """The budgets of each live request on a resource."""

    def charged(resource):
        query = """select options -> 'budget' from coordinator._live where resource_id =
            (select id from coordinator._resource where name = %s) order by id"""
        return [row[0] for row in db.execute(query, [resource])]

    return charged


@pytest.fixture
def elsewhere(direct, gpu):
    direct.register_resource(name := f"{gpu}-2", capacity=9)
    return name


def take(db, resource):
    """Plays a worker on the database itself."""
    db.execute(
        """select coordinator.register_worker(%s, %s, '{"t": {}}')""", [resource, [resource]]
    )
    [[[job]]] = db.execute("select jobs from coordinator.exchange(%s, '[]', 1)", [resource])
    return {"id": job["id"], "token": job["token"]}


def function(http, name, **arguments):
    return http.post(f"/v1/sql/functions/{name}", json={"arguments": arguments})


def test_every_kind_of_request_is_charged_whatever_it_says(bound, spend, gpu, charged, db):
    lies = {"by_token": None, "budget": []}
    job = {"task": "t", "resource": gpu, "options": lies}
    shared = {"function": "acquire", "arguments": {"resource": gpu, "options": json.dumps(lies)}}
    ok(bound.http.post("/v1/jobs", json=job))
    ok(bound.http.post("/v1/jobs/batch", json=job | {"args": [{}, {}]}))
    ok(bound.http.post("/v1/commands", json={"resource": gpu, "command": ["true"]}))
    ok(bound.http.post("/v1/tickets", json={"resource": gpu, "options": lies}))
    ok(function(bound.http, "enqueue", task="t", resource=gpu))
    ok(function(bound.http, "exchange_tickets", calls=json.dumps([shared] * 2)))
    assert charged(gpu) == [[spend]] * 8
    lock = ok(bound.http.post("/v1/locks", json={"name": gpu}))["id"]
    [[budget]] = db.execute("select budget from coordinator.charges where request_id = %s", [lock])
    assert budget == spend


def test_it_holds_requests_back_beside_those_that_they_name(bound, ours, spend, direct, elsewhere):
    direct.set_budget(spend, {"requests": 1})
    direct.set_budget(own := f"{spend}-own", {"requests": 9}, per_tenant=True)
    asked = {"resource": elsewhere, "options": {"budget": own}}
    first, second = (ok(bound.http.post("/v1/tickets", json=asked)) for _ in range(2))
    assert (first["status"], second["status"]) == ("admitted", "queued")
    assert spend in direct.why(second["id"]).reason
    assert [row.used for row in ours.co.budgets(own)] == [1]


@pytest.mark.parametrize("kind", ["client", "operator"])
def test_nobody_spends_in_another_tokens_name(kind, token, ours, bound, gpu, charged, db):
    other = token(kind, ours.name if kind == "client" else None)
    forged = json.dumps({"by_token": bound.id, "with_tokens": [bound.id]})
    for options in (forged, forged.replace("_token", "_\\u0074oken")):
        ok(function(other.http, "enqueue", task="t", resource=gpu, options=options))
    assert charged(gpu) == [None, None]


def test_descendants_and_handlers_are_charged_on_any_connection(bound, spend, direct, elsewhere):
    @direct.task(resource=elsewhere)
    def told(failure: dict):
        pass

    @direct.task(resource=elsewhere)
    def leaf():
        pass

    @direct.task(resource=elsewhere, on_failure=told)
    def branch():
        current_job().spawn("leaf", leaf)
        raise PermanentFailure("no")

    @direct.task(resource=elsewhere)
    def root():
        current_job().spawn("branch", branch)

    bound.co.enqueue("root", resource=elsewhere)
    direct.work(until_empty=True)
    ran = {row.task for row in direct.history(resource=elsewhere) if row.admitted_at}
    assert ran >= {"root", "branch", "told"}
    assert [row.used for row in direct.budgets(spend)] == [len(ran)]


def test_a_child_cannot_shed_it(bound, spend, gpu, elsewhere, db, charged):
    bound.co.enqueue("t", resource=gpu)
    shed = json.dumps({"by_token": str(uuid.uuid4()), "budget": []})
    spawn = "select coordinator.spawn(%s, %s, 'k', 'u', resource => %s, options => %s)"
    db.execute(spawn, [*take(db, gpu).values(), elsewhere, shed])
    assert charged(elsewhere) == [[spend]]


def ask_in_every_way(site, secret, resource):
    http, job = site.client(secret), {"task": "u", "resource": resource}
    ok(http.post("/v1/jobs", json=job))
    ok(http.post("/v1/children", json=job | {"key": "k"}))
    again = site.client(ok(http.post("/v1/attempt-tokens", json={}))["secret"])
    ok(again.post("/v1/tickets", json={"resource": resource}))


def test_its_jobs_attempt_tokens_carry_it(site, token, bound, spend, gpu, elsewhere, db, charged):
    bound.co.enqueue("t", resource=gpu)
    made = ok(token("operator", None).http.post("/v1/attempt-tokens", json=take(db, gpu)))
    ask_in_every_way(site, made["secret"], elsewhere)
    assert charged(elsewhere) == [[spend]] * 3


def test_as_a_worker_it_cannot_hide_behind_anothers_job(
    site, token, ours, bound, spend, direct, gpu, elsewhere, charged
):
    direct.set_budget(other := f"{spend}-2", {"requests": 100})
    token("client", ours.name, budget=other).co.enqueue("t", resource=gpu, max_attempts=1)
    tasks = json.dumps({"t": {"on_failure": {"task": "told", "resource": elsewhere}}})
    ok(function(bound.http, "register_worker", owner="w", resources=[gpu], tasks=tasks))
    [row] = ok(function(bound.http, "exchange", owner="w", finished="[]", want=1))["rows"]
    lease = {key: row["jobs"][0][key] for key in ("id", "token")}
    child = {"key": "own", "task": "u", "resource": elsewhere}
    ok(bound.http.post("/v1/children", json=lease | child))
    made = ok(bound.http.post("/v1/attempt-tokens", json=lease))
    ask_in_every_way(site, made["secret"], elsewhere)
    assert charged(elsewhere) == [[spend, other]] * 4
    ok(function(bound.http, "release", **lease, state="failed"))
    assert charged(elsewhere)[-1] == [spend, other]
    assert "told" in [row.task for row in direct.queue(elsewhere)]


def test_it_retries_only_what_is_charged_to_it(bound, ours, spend, gpu, charged):
    free, own = (each.co.enqueue("t", resource=gpu) for each in (ours, bound))
    for _ in range(2):
        ours.co.cancel(free.id), ours.co.cancel(own.id)
        with pytest.raises(NotAuthorized, match=f"not charged to this token's budget .{spend}"):
            bound.co.retry(free.id)
        bound.co.retry(own.id)
        assert charged(gpu) == [[spend]]
    ours.co.cancel(own.id)
    which = json.dumps({"resource": gpu, "state": "cancelled", "by_token": None})
    ok(function(bound.http, "retry_where", filter=which))
    assert charged(gpu) == [[spend]]
    ok(function(ours.http, "retry_where", filter=which))
    assert charged(gpu) == [None, [spend]]


def test_it_gives_no_arguments_to_a_job_that_is_not_charged(bound, ours, gpu):
    free = ours.co.enqueue("t", resource=gpu, unique_key="a")
    assert bound.co.enqueue("t", resource=gpu, unique_key="a").id == free.id
    with pytest.raises(NotAuthorized, match="cannot replace the arguments"):
        bound.co.enqueue("t", {"n": 1}, resource=gpu, unique_key="a", debounce=60)
    assert (
        len({bound.co.enqueue("t", resource=gpu, unique_key="b", debounce=60).id for _ in "12"})
        == 1
    )


def test_an_operators_schedules_are_charged_and_it_lifts_no_limit(
    token, spend, direct, gpu, charged
):
    operator, own = token("operator", None, budget=spend), f"{gpu}-own"
    operator.co.set_schedule(own, "0 3 1 1 *", "t", resource=gpu)
    direct.set_schedule(gpu, "0 3 1 1 *", "t", resource=gpu)
    direct.run_schedule(own), operator.co.run_schedule(own)
    assert charged(gpu) == [[spend]] * 2
    for refused in [
        lambda: operator.co.run_schedule(gpu),
        lambda: operator.co.resume_schedule(gpu),
        lambda: operator.co.set_budget(spend, {"requests": 999}),
        lambda: operator.co.drop_budget(spend),
        lambda: operator.co.clear_debt(spend),
        lambda: operator.co.apply({}),
    ]:
        with pytest.raises(NotAuthorized, match="budget"):
            refused()
    assert function(operator.http, "change_batch", batch="b", action="retry").status_code == 403
    assert operator.http.post(f"/v1/tokens/{operator.id}", json={"budget": []}).status_code == 403
    direct.cancel(free := direct.enqueue("t", resource=gpu).id)
    for action, body in [("retry", {"id": free}), ("clear", {"budget": spend})]:
        assert operator.http.post(f"/dashboard/actions/{action}", json=body).status_code == 403
    direct.drop_schedule(own), direct.drop_schedule(gpu)


def test_events_and_runners_of_an_operator_are_charged(
    site, token, ours, spend, direct, gpu, elsewhere, charged
):
    operator = token("operator", ours.name, budget=spend)
    ids = ("workflowRunId", "workflowRunAttemptId", "jobId", "jobExecutionId", "projectId")
    event = {name: str(uuid.uuid4()) for name in ids} | {"workspaceId": ours.name}
    event |= {"requiredLabels": ["x"], "queuedAt": "2001-01-01T00:00:00Z", "resource": gpu}
    ok(operator.http.post("/events/job-queued", json=event))
    assert charged(gpu) == [[spend]]

    ours.co.enqueue("t", resource=gpu, labels=["y"])
    path = f"/workspaces/{direct.set_workspace(ours.name)}/runners/manual-registration-tokens"
    runner = site.client(ok(operator.http.post(path, json={}))["raw_token"])
    session = ok(runner.post("/runners/register", json={"labels": ["y"]}))["session_token"]
    lease_token = ok(site.client(session).post("/runners/jobs/request"))["lease_token"]
    made = ok(site.client(lease_token).post("/v1/attempt-tokens", json={}))
    ask_in_every_way(site, made["secret"], elsewhere)
    assert charged(elsewhere) == [[spend]] * 3
    free = token("runner", ours.name)
    assert operator.http.post(f"{path}/{free.id}/rotate", json={}).status_code == 403


def test_a_workspace_changes_only_what_is_its_own(token, ours, theirs, bound, spend, direct):
    direct.set_budget(own := f"{spend}-own", {"usd": 1}, per_tenant=True)
    direct.set_budget(closed := f"{spend}-closed", {"usd": 1})
    operator = token("operator", ours.name)

    def change(by, *budget):
        return by.http.post(f"/v1/tokens/{bound.id}", json={"budget": budget})

    assert "has not been given" in change(operator, spend, closed).text
    assert "cannot take it off" in change(operator).text
    assert ok(change(operator, spend, own)) == {"budget": [spend, own]}
    assert "there is no token" in change(token("operator", theirs.name), spend).text
    assert change(token("operator", None, role="admin-observer")).status_code == 403
    for by_token in (None, operator.id):
        asked = {"id": bound.id, "budget": [spend], "by_token": by_token}
        assert function(bound.http, "set_token", **asked).status_code == 403
    assert ok(change(operator, spend)) == {"budget": [spend]}
    assert ok(change(token("operator", None), own)) == {"budget": [own]}
    assert "cannot take it off" in change(operator).text


def test_a_dropped_budget_closes_the_token_and_a_failure_is_still_told(
    bound, spend, direct, gpu, elsewhere, db, charged
):
    handler = {"task": "told", "resource": elsewhere}
    job = {"task": "t", "resource": gpu, "max_attempts": 1, "on_failure": handler}
    ok(bound.http.post("/v1/jobs", json=job))
    lease = [*take(db, gpu).values()]
    direct.drop_budget(spend)
    with pytest.raises(psycopg.Error, match="has been dropped"):
        db.execute("select coordinator.spawn(%s, %s, 'k', 'u')", lease)
    db.execute("select coordinator.release(%s, %s, 'failed')", lease)
    assert charged(elsewhere) == [[spend]]
    for refused in (lambda: bound.co.acquire(gpu), lambda: bound.co.retry(lease[0])):
        with pytest.raises(NotAuthorized, match=f'"{spend}", which has been dropped'):
            refused()
    direct.set_budget(spend, {"requests": 1})
    bound.co.acquire(gpu).release()


def test_the_command_line_sets_shows_and_takes_off(site, spend, gpu, db, charged):
    def token(*words, status=0):
        done = run_inline(["token", *words], status, {"COORDINATOR_DSN": site.dsn})
        return done.stderr if status else done.stdout.strip()

    assert "unknown budget" in token("create", "--kind=client", "--budget=none", status=1)
    assert "only for a client" in token("create", "--kind=runner", "--budget", spend, status=1)
    secret = token(
        "rotate", token("create", "--kind=client", "--workspace", gpu, "--budget", spend)
    )
    assert spend in token("list", "--workspace", gpu)
    http, job = site.client(secret), {"task": "t", "resource": gpu}
    ok(http.post("/v1/jobs", json=job))
    assert "either" in token("set", secret, status=1)
    id = token("set", secret, "--no-budget").split()[0]
    ok(http.post("/v1/jobs", json=job))
    assert charged(gpu) == [[spend], None]
    changes = "select old, new from coordinator.changes where name = %s and setting = 'budget'"
    assert db.execute(f"{changes} order by id", [id]).fetchall() == [
        (None, [spend]),
        ([spend], None),
    ]


def test_a_revoked_token_is_remembered_for_what_it_left_behind(sql, clock):
    sql.execute("""select coordinator.set_budget('b', '{"usd": 1}')""")
    for settings in ('{"budget": "b"}', "{}"):
        sql.execute(
            "select coordinator.create_token('client', ttl => '1s', settings => %s)", [settings]
        )
    clock.advance(90 * 86400)
    sql.execute("select coordinator.maintain()")
    assert sql.execute("select budget from coordinator.tokens").fetchall() == [(["b"],)]
