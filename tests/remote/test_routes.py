"""/v1 as a program in any language would use it."""

import json
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from tests.remote.answers import ok, refusal
from tests.support import wait_until


@pytest.fixture(autouse=True)
def only_notifications_wake(site, monkeypatch):
    wait_until(site.backend.long_polls.listening)
    monkeypatch.setattr("coordinator.service.long_polls._RECHECK_NOTIFIED", 600)


def waiting(site):
    wait_until(lambda: site.backend.long_polls._waiters)


def test_a_ticket_waits_is_granted_renews_and_releases(site, ours, gpu, meanwhile):
    asked = {"resource": gpu, "lease_ttl": 3600}
    first = ok(ours.http.post("/v1/tickets", json=asked))
    assert (first["status"], first["slot"]) == ("admitted", 0)
    second = ok(ours.http.post("/v1/tickets?wait_seconds=0.01", json=asked))
    assert (second["status"], second["position"]) == ("queued", 1)
    assert [row["id"] for row in ok(ours.http.get("/v1/queue"))] == [second["id"]]

    poll = meanwhile(ours.http.get, f"/v1/tickets/{second['id']}?wait_seconds=59")
    waiting(site)
    path, fence = f"/v1/tickets/{first['id']}", {"token": first["token"]}
    assert ok(ours.http.post(f"{path}/renew", json=fence))["status"] == "renewed"
    ending = fence | {"result": "done", "usage": {"input_tokens": 7}}
    assert ok(ours.http.post(f"{path}/release", json=ending))["status"] == "released"
    granted = ok(poll.result(30))
    assert granted["status"] == "admitted"
    assert granted["token"] > first["token"]

    assert ok(ours.http.post(f"{path}/renew", json=fence))["status"] == "lease_lost"
    [ended] = ok(ours.http.get("/v1/history?since=2020-01-01T00:00:00Z"))
    assert ok(ours.http.get("/v1/history?until=2020-01-01T00:00:00%2B02:00")) == []
    for unclear in ("2026", "2026-01-01"):
        assert ours.http.get("/v1/history", params={"since": unclear}).status_code == 400
    assert (ended["tenant"], ended["result"], ended["input_tokens"]) == (ours.name, "done", 7)
    assert ok(ours.http.post(f"/v1/tickets/{second['id']}/cancel"))["status"] == "running"
    assert [row["cancel_requested"] for row in ok(ours.http.get("/v1/leases"))] == [True]


def test_a_caller_who_hangs_up_leaves_no_ticket(site, ours, direct, gpu):
    headers = {"authorization": f"Bearer {ours.secret}", "content-type": "application/json"}
    with direct.acquire(gpu):
        with closing(HTTPConnection(urlsplit(site.url).netloc)) as caller:
            body = json.dumps({"resource": gpu})
            caller.request("POST", "/v1/tickets?wait_seconds=59", body, headers)
            wait_until(lambda: direct.queue(gpu))
        [ended] = wait_until(lambda: list(direct.history(resource=gpu)))
    assert ended.state == "cancelled"


def test_a_repeated_call_has_one_effect(ours, theirs, gpu):
    def enqueue(workspace):
        job = {"task": "t", "resource": gpu}
        return ok(workspace.http.post("/v1/jobs", json=job, headers={"Idempotency-Key": "k"}))

    assert enqueue(ours) == enqueue(ours) != enqueue(theirs)


def test_a_job_is_followed_to_its_result(site, ours, direct, gpu, meanwhile):
    @direct.task(resource=gpu)
    def double(n: int):
        return 2 * n

    job = {"task": "double", "resource": gpu}
    path = f"/v1/jobs/{ok(ours.http.post('/v1/jobs', json=job | {'args': {'n': 21}}))['id']}"
    [spare] = ok(ours.http.post("/v1/jobs/batch", json=job | {"args": [{"n": 1}]}))["ids"]
    assert ok(ours.http.get(f"{path}/why"))["gate"] == "no_worker"
    assert ok(ours.http.post(f"/v1/jobs/{spare}/cancel"))["status"] == "cancelled"
    poll = meanwhile(ours.http.get, f"{path}?wait_seconds=59")
    waiting(site)
    direct.work(until_empty=True)
    assert ok(poll.result(30))["details"]["result"] == 42
    assert ok(ours.http.post(f"/v1/jobs/{spare}/retry"))["status"] == "queued"


def test_steps_progress_and_children_are_recorded_under_the_lease(ours, attempt, direct):
    job = attempt(tenant=ours.name)
    ok(job.post("/v1/steps", json={"name": "count", "result": "12"}))
    assert [step["result"] for step in ok(job.post("/v1/steps/recorded", json={}))] == ["12"]
    assert ok(ours.http.get(f"/v1/jobs/{job.lease['id']}/steps")) == [
        {"name": "count", "result": "12"}
    ]
    assert ok(job.post("/v1/progress", json={"done": 1, "total": 4}))["status"] == "recorded"
    child = ok(job.post("/v1/children", json={"key": "a", "task": "part"}))
    assert ok(job.post("/v1/children", json={"key": "a", "task": "part"})) == child
    [queued] = ok(ours.http.get("/v1/queue"))
    assert (queued["id"], queued["parent"]) == (child["id"], job.lease["id"])


def test_a_receipt_is_worked_once_and_its_waiter_is_woken(site, ours, attempt, meanwhile):
    first, second = attempt(tenant=ours.name), attempt(tenant=ours.name)
    work = {"operation": "fetch", "key": {"page": 1}, "lease_ttl": 3600}

    def end(how, claim, **body):
        path = f"/v1/receipts/{claim['receipt']}/{how}"
        return ok(first.post(path, json={"lease": claim["lease"], **body}))["status"]

    assert end("skip", ok(first.post("/v1/receipts/claim", json=work))) == "skipped"
    assert end("fail", ok(first.post("/v1/receipts/claim", json=work)), error="no") == "failed"
    claim = ok(first.post("/v1/receipts/claim", json=work))
    assert end("heartbeat", claim) == "renewed"
    assert ok(second.post("/v1/receipts/claim", json=work))["status"] == "busy"
    poll = meanwhile(second.post, "/v1/receipts/claim?wait_seconds=59", json=work)
    waiting(site)
    assert end("complete", claim, output=[1, 2]) == "completed"
    assert ok(poll.result(30))["output"] == [1, 2]
    assert [row["state"] for row in ok(ours.http.get("/v1/receipts"))] == ["completed"]


def test_rates_are_set_drawn_on_and_told_of_refusals(site, ours):
    operator, name = site.client(site.token("operator")), ours.name
    ok(operator.post("/v1/resources", json={"name": name, "capacity": 2, "lease_ttl": 600}))
    ok(operator.post("/v1/rates", json={"resource": name, "rate": "20/s", "burst": 1}))
    assert ok(ours.http.get(f"/v1/resources?name={name}"))[0]["lease_ttl"] == 600
    ticket = ok(ours.http.post("/v1/tickets", json={"resource": name}))
    lease = {"id": ticket["id"], "token": ticket["token"]}
    for _ in range(3):
        permit = ok(ours.http.post("/v1/rates/permit?wait_seconds=30", json=lease))
        assert permit["status"] == "granted"
    ok(ours.http.post("/v1/rates/success", json=lease | {"latency": 0.25}))
    refused = {"retry_after": "120", "permitted_at": permit["permitted_at"]}
    ok(ours.http.post("/v1/rates/backpressure", json=lease | refused))
    permit = ok(ours.http.post("/v1/rates/permit", json=lease))
    assert permit["status"] == "wait"
    assert permit["wait"] > 60
    [rate] = ok(ours.http.get(f"/v1/rates?resource={name}"))
    assert (rate["amount"], rate["period"], rate["backpressures"]) == (20, 1, 1)


def test_budgets_are_set_charged_and_settled(site, ours):
    operator, name = site.client(site.token("operator")), ours.name
    ok(operator.post("/v1/budgets", json={"name": name, "limits": {"usd": 5}, "per_tenant": True}))

    def charge(action, reservation, **amounts):
        body = {"budget": name, "reservation": reservation, **amounts}
        return ours.http.post(f"/v1/budgets/{action}", json=body)

    assert ok(charge("reserve", "a", charges={"usd": 4}))["granted"] == {"usd": 4}
    assert refusal(charge("reserve", "b", charges={"usd": 2})) == (409, "budget-exhausted")
    ok(charge("settle", "a", used={"usd": 1.5}))
    assert [row["remaining"] for row in ok(ours.http.get("/v1/budgets"))] == [3.5]
    ok(operator.post("/v1/budgets/drop", json={"name": name}))
    assert refusal(charge("reserve", "c", charges={"usd": 1})) == (404, "unknown-budget")


def test_bad_requests_are_told_why(ours, gpu):
    job = {"task": "t", "resource": gpu}
    for path, body, expected, cause in [
        ("tickets", {"resource": "nowhere"}, (404, "unknown-resource"), "nowhere"),
        ("tickets", {"resource": gpu, "priorty": 1}, (400, "validation-error"), "priorty"),
        ("jobs", job | {"options": {"colour": 1}}, (400, "invalid-argument"), "colour"),
        ("jobs", job | {"args": {"a": "\0"}}, (400, "invalid-argument"), "NUL"),
        ("jobs", job | {"args": {"a": "x" * 2**20}}, (413, "too-large"), "1,048,576"),
        ("jobs", job | {"args": {"a": "x" * 2**21}}, (413, "body-too-large"), "limit_bytes"),
        ("steps", {"name": "a"}, (400, "validation-error"), "id and token"),
        ("sql/functions/create_token", {}, (403, "not-authorized"), "not offered"),
        ("sql/functions/cancel", {"arguments": {"id": "1"}}, (400, "invalid-argument"), "whole"),
        ("sql/views/tokens", {}, (403, "not-authorized"), "not offered"),
        ("sql/views/queue", {"order_by": ["colour"]}, (400, "schema-error"), "colour"),
    ]:
        answer = ours.http.post(f"/v1/{path}", json=body)
        assert (refusal(answer), cause in answer.text) == (expected, True), answer.text
    assert ok(ours.http.get("/v1/queue")) == []


def test_the_description_has_every_part(ours):
    paths = ok(ours.http.get("/openapi.json"))["paths"]
    parts = {path.split("/")[2] for path in paths if path.startswith("/v1/")}
    assert {"tickets", "jobs", "receipts", "rates", "budgets", "authority"} <= parts
