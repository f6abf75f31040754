"""Jobs under per-host slots, weights, further resources and tenant limits."""

import contextlib

from coordinator import current_job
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
