"""Usage and the feed over HTTP, and what a workspace's token sees of them."""

import pytest

from coordinator import Coordinator, NotAuthorized
from tests.remote.answers import ok, refusal


def test_a_workspace_sees_only_its_own_usage(site, ours, theirs, direct, gpu, attempt):
    for workspace, usd in ((ours, 0.25), (theirs, 7)):
        with workspace.co.acquire(gpu) as lease:
            lease.record_usage(usd=usd)

    def seen(http, **query):
        rows = ok(http.get("/v1/usage", params={"resource": gpu, **query}))
        return {row["tenant"]: row["cost"] for row in rows}

    assert seen(ours.http) == {ours.name: {"usd": 0.25}}
    assert seen(ours.http, by=["resource", "user"], per="day") == {None: {"usd": 0.25}}
    assert seen(ours.http, tenant=theirs.name) == {}
    assert seen(site.client(site.token("operator"))).keys() == {ours.name, theirs.name}
    [remote], [local] = ours.co.usage(), direct.usage(tenant=ours.name)
    assert (remote.tenant, remote.slot_time) == (ours.name, local.slot_time)
    view = ok(ours.http.post("/v1/sql/views/usage", json={}))["rows"]
    assert {row["tenant"] for row in view} == {ours.name}

    as_text = {"arguments": {"tenants": f"{{{theirs.name}}}"}}
    assert refusal(ours.http.post("/v1/sql/functions/usage", json=as_text))[0] == 400
    assert ours.http.get("/v1/usage", params={"by": "host"}).is_client_error
    job = attempt(tenant=ours.name)
    with Coordinator(site.url, token=job.secret) as co, pytest.raises(NotAuthorized):
        co.usage()


def test_a_workspace_is_fed_only_its_own_attempts(site, ours, theirs, direct, gpu):
    jobs = [each.co.enqueue("t", {"secret": 1}, resource=gpu) for each in (ours, theirs, ours)]
    for job in jobs:
        direct.cancel(job.id)
    own = [jobs[0].id, jobs[2].id]
    first = ok(ours.http.get("/v1/feed", params={"limit": 1}))
    assert [(row["id"], row["args"]) for row in first["attempts"]] == [(own[0], {"secret": 1})]
    assert first["more"]
    assert [row.id for page in ours.co.feed(first["cursor"]) for row in page.attempts] == own[1:]
    assert ok(ours.http.get("/v1/feed", params={"tenant": theirs.name}))["attempts"] == []
    assert refusal(ours.http.get("/v1/feed", params={"cursor": "x"})) == (400, "invalid-argument")

    observer = site.client(site.token("operator", role="admin-observer"))
    seen = ok(observer.get("/v1/feed", params={"resource": gpu}))["attempts"]
    assert [row["args"] for row in seen] == [None] * 3
