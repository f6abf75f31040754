"""A job's capabilities, and the tokens of its attempts."""

import pytest

from coordinator import (
    Coordinator,
    InvalidArgument,
    JobFailed,
    NotAuthorized,
    Unauthenticated,
    UnknownRequest,
    current_job,
)
from tests.remote.answers import ok, refusal


def test_a_host_application_checks_a_token_for_as_long_as_the_attempt_runs(site, direct, gpu):
    host = Coordinator(site.url, token=site.token("client"))

    @direct.task(resource=gpu)
    def use_tool():
        secret = current_job().attempt_token()
        for seen in (current_job().authority(), direct.authority(secret), host.authority(secret)):
            assert seen.id == current_job().id
            assert seen.capabilities == ["my.tool", "secret.resolve"]
            seen.require("my.tool")
            seen.require_secret("stripe")
            for lacking in ("my", "my.*", "My.Tool", "run.child"):
                with pytest.raises(NotAuthorized, match="lacks"):
                    seen.require(lacking)
            with pytest.raises(NotAuthorized, match="does not list"):
                seen.require_secret("aws")
        return secret

    listed = ["secret.resolve", "my.tool", "my.tool"]
    job = use_tool.options(capabilities=listed, secrets=["stripe"]).enqueue()
    with host:
        direct.work(until_empty=True)
        secret = job.result(0)
        with pytest.raises(Unauthenticated, match="lease has ended"):
            host.authority(secret)
    assert refusal(site.client(secret).get("/v1/authority")) == (401, "unauthorized")


def test_the_default_is_everything_and_a_secret_needs_both_lists(attempt, direct):
    assert len(ok(attempt().get("/v1/authority"))["capabilities"]) == 17
    assert ok(attempt(capabilities=["x"], secrets=["s"]).get("/v1/authority"))["secrets"] == []
    for wrong in ([], "run.child", [1], ["two words"]):
        with pytest.raises(InvalidArgument, match="capabilities"):
            direct.enqueue("t", capabilities=wrong)


def test_a_token_dies_when_its_lease_expires_and_only_its_hash_is_kept(sql, clock, dsn):
    with Coordinator(dsn) as co:
        co.enqueue("t", max_attempts=2, backoff=0, lease_ttl=10)
        sql.execute("""select coordinator.register_worker('w', '{default}', '{"t": {}}')""")
        [job] = sql.execute("select jobs from coordinator.exchange('w', '[]', 1)").fetchone()[0]
        issue = "select coordinator.issue_attempt_token(%s, %s, sha256('co_at_secret'))"
        sql.execute(issue, [job["id"], job["token"]])
        assert co.authority("co_at_secret").attempt == 1
        clock.advance(400)
        with pytest.raises(Unauthenticated):
            co.authority("co_at_secret")
        co.recover()
        sql.execute("select coordinator.exchange('w', '[]', 1, 1)")
        assert [lease.attempt for lease in co.leases()] == [2]
        with pytest.raises(Unauthenticated):
            co.authority("co_at_secret")
    sql.execute("select coordinator.maintain()")
    assert sql.execute("select * from coordinator._attempt_token").fetchall() == []


def test_each_operation_needs_its_capability(ours, attempt, direct, gpu):
    direct.set_budget(gpu, {"usd": 9}, per_tenant=True)
    charge = {"budget": gpu, "reservation": "r", "charges": {"usd": 1}}
    needs = [
        ("receipt.write", "steps", {"name": "a"}),
        ("receipt.read", "steps/recorded", {}),
        ("receipt.read", "receipts/claim", {"operation": "a", "key": 1}),
        ("receipt.write", "receipts/claim", {"operation": "b", "key": 1}),
        ("run.progress", "progress", {"done": 1}),
        ("run.child", "children", {"key": "a", "task": "part"}),
        ("run.child", "jobs", {"task": "part"}),
        ("rate.acquire", "rates/permit", {}),
        ("rate.acquire", "tickets", {"resource": gpu}),
        ("budget.charge", "jobs", {"task": "part", "options": {"budget": gpu}}),
        ("budget.charge", "budgets/reserve", charge),
    ]
    everything = {capability for capability, *_ in needs}
    able = attempt(tenant=ours.name, capabilities=sorted(everything))
    for capability, path, body in needs:
        unable = attempt(tenant=ours.name, capabilities=sorted(everything - {capability}))
        answer = unable.post(f"/v1/{path}", json=body)
        assert answer.is_client_error, path
        assert capability in answer.json()["message"], path
        ok(able.post(f"/v1/{path}", json=body))


def test_a_child_never_has_more_than_its_parent(ours, attempt, direct, gpu):
    parent = attempt(tenant=ours.name, capabilities=["run.child", "a"], secrets=["s"])
    for path, body in (("children", {"key": "k"}), ("jobs", {})):
        body |= {"task": "part", "resource": gpu}
        for more in ({"capabilities": ["a", "b"]}, {"secrets": ["t"]}, {"tenant": "another"}):
            answer = parent.post(f"/v1/{path}", json=body | {"options": more})
            assert refusal(answer) == (403, "not-authorized")
        ok(parent.post(f"/v1/{path}", json=body))

    @direct.task(resource=gpu)
    def part():
        return [current_job().authority().capabilities, current_job().tenant]

    direct.work(until_empty=True)
    results = [ended.result for ended in direct.history(resource=gpu)]
    assert results == [[["a", "run.child"], ours.name]] * 2


def test_a_worker_on_the_database_is_held_to_the_jobs_list_too(direct, gpu):
    @direct.task(resource=gpu, max_attempts=1)
    def branch():
        current_job().spawn("k", "leaf")

    job = branch.options(capabilities=["receipt.read"]).enqueue()
    direct.work(until_empty=True)
    with pytest.raises(JobFailed, match=r"run\.child"):
        job.result(0)


def test_an_attempt_reaches_only_itself_and_what_it_made(site, ours, attempt, gpu):
    job, sibling = attempt(tenant=ours.name), attempt(tenant=ours.name)
    with Coordinator(site.url, token=job.secret) as co:
        made = co.enqueue("t", resource=gpu)
        assert co.inspect(made.id).status == "queued"
        with pytest.raises(UnknownRequest):
            co.why(sibling.lease["id"])
        with pytest.raises(NotAuthorized):
            co.queue(gpu)
    assert refusal(job.post("/v1/steps", json=sibling.lease | {"name": "a"})) == (409, "lease-lost")
    own = f"/v1/tickets/{job.lease['id']}"
    for action in ("renew", "release"):  # or the token could keep itself alive
        answer = job.post(f"{own}/{action}", json={"token": job.lease["token"]})
        assert ok(answer)["status"] == "lease_lost"
