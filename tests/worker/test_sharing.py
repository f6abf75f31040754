"""Jobs under per-host slots, weights, further resources and tenant limits."""

import asyncio
import contextlib

import pytest

from coordinator import Backpressure, JobCancelled, JobFailed, current_job
from tests.support import wait_until


def test_a_heavy_job_goes_to_any_host_with_room(co, working):
    co.register_resource("gpu", per_host=4)
    co.register_resource("licence", capacity=5)
    co.set_host("gpu", "c", 3)
    seen = {}

    @co.task(resource="gpu", weight=2, also={"licence": 1})
    def train():
        job = current_job()
        seen[job.id] = job.slots, job.also["licence"]
        job.sleep(600)

    jobs = train.enqueue_many([{}] * 6)
    with contextlib.ExitStack() as workers:
        for host in "abc":
            workers.enter_context(working(host=host))
        wait_until(lambda: len(seen) == 5)
        places = sorted((lease.host, seen[lease.id][0]) for lease in co.leases("gpu"))
        assert places == [("a", (0, 1)), ("a", (2, 3)), ("b", (0, 1)), ("b", (2, 3)), ("c", (0, 1))]
        assert sorted(licence for _, licence in seen.values()) == [(n,) for n in range(5)]
        assert jobs[5].status().status == "queued"


def test_a_tenant_at_its_limit_is_passed_over(co, working):
    co.register_resource("render", capacity=3, tenant_limit=1)
    block = co.task(name="block", resource="render")(lambda: current_job().sleep(600))
    quick = co.task(name="quick", resource="render")(lambda: current_job().tenant)
    backlog = block.options(tenant="acme").enqueue_many([{}] * 50)
    with working():
        assert quick.options(tenant="zenith").enqueue().result(30) == "zenith"
        assert [lease.id for lease in co.leases("render")] == [backlog[0].id]
        assert backlog[1].why().gate == "tenant_limit"


def test_backpressure_costs_a_job_no_attempt(co, working):
    co.register_resource("api", adaptive=True)
    co.set_rate("api", adaptive=True, initial_rate=80)

    @co.task(resource="api", max_attempts=1)
    async def call():
        job = current_job()
        if job.attempt == 1:
            raise Backpressure("0.01")
        await job.areport_backpressure(permitted_at=await job.atake_permit())
        return await job.amap(lambda n: asyncio.sleep(0, n + 1), range(3))

    with working():
        assert call.enqueue().result(60) == [1, 2, 3]
    assert sorted(row.cause or "" for row in co.history()) == ["", "backpressure"]
    [rate] = co.rates()
    assert (rate.amount, rate.backpressures, rate.successes) == (20, 2, 3)


def test_a_job_that_waits_for_a_permit_can_be_cancelled(co, working, sql):
    co.register_resource("api", rate="1/day")
    wait = co.task(name="wait", resource="api")(lambda: current_job().map(str, range(5)))
    with working():
        job = wait.enqueue()
        wait_until(lambda: sql.execute("select from coordinator._permit_wait").rowcount)
        job.cancel()
        with pytest.raises(JobCancelled):
            job.result(60)


def test_an_exhausted_budget_is_not_retried(co, working):
    co.set_budget("llm", {"usd": 1})
    spend = co.task(name="spend")(lambda: co.reserve("llm", "big", {"usd": 2}))
    with working(), pytest.raises(JobFailed, match="too little usd") as failure:
        spend.enqueue().result(60)
    assert (failure.value.cause, len(list(co.history()))) == ("budget", 1)
