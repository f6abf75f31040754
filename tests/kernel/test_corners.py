"""Corners of admission that the reference model and the fault run led to."""

import pytest


def test_a_starved_request_holds_nothing_behind_an_earlier_one_that_sleeps(kernel):
    kernel.register_resource("gpu", capacity=1, tenant_rate="1/10s")
    worker = kernel.worker()
    kernel.finish(kernel.acquire("gpu", tenant="a").id)
    kernel.enqueue("work", resource="gpu", tenant="a")
    worker.exchange(want=1)  # refused by the rate
    worker.exchange(want=0)
    kernel.advance(10)
    kernel.finish(kernel.acquire("gpu", tenant="a").id)  # the job has no worker
    worker.exchange(want=1)  # and is refused by the rate again
    other = kernel.acquire("gpu", tenant="b", priority=-50)
    assert other.status == "queued"

    kernel.acquire("gpu", tenant="a", priority=50)
    assert kernel.running() == [other.id]


def test_a_share_counts_against_a_tenant_that_sends_one_job_at_a_time(kernel):
    kernel.register_resource("gpu", capacity=1, fair_share=True)
    kernel.set_tenant("gpu", "large", share=10)
    kernel.enqueue_copies(40, tenant="large")
    kernel.enqueue_copies(1, tenant="small")
    worker, jobs, served = kernel.worker(), [], []
    for _ in range(33):
        kernel.advance(1)
        jobs = worker.exchange(jobs, want=1)
        if served[-1:] == ["small"]:
            kernel.enqueue_copies(1, tenant="small")
        served.append(jobs[0]["tenant"])
    assert served.count("small") == 3


@pytest.mark.direct
def test_a_refund_may_commit_between_the_check_of_a_budget_and_its_charge(kernel, another):
    kernel.set_budget("spend", {"usd": 10})
    for name in ("gpu", "cpu"):
        kernel.register_resource(name, capacity=1)
    paid = {"budget": "spend", "cost": {"usd": 4}}
    first = kernel.acquire("cpu", options=paid)
    other = another().begin()
    other.run("lock table coordinator._running_charge in share mode")  # stops the turn just there
    with kernel.blocked(lambda: kernel.acquire("gpu", options=paid), by=other) as second:
        other.release(first.id, first.token, usage={"usd": 1})
        other.commit()
    assert second.result().status == "admitted"
    assert kernel.value("select used from coordinator.budgets") == 5


def test_a_request_that_has_not_got_past_its_budget_is_not_starved(kernel):
    kernel.register_resource("gpu", capacity=2, tenant_limit=1)
    kernel.set_budget("spend", {"usd": 10})
    first = kernel.acquire("gpu", tenant="a")
    kernel.acquire("gpu", tenant="a", priority=50, options={"budget": "spend", "cost": {"usd": 8}})
    kernel.reserve("spend", "most of it", {"usd": 5})
    kernel.finish(first.id)  # the tenant's limit has refused it, and now the budget does
    assert kernel.acquire("gpu", tenant="a").status == "admitted"
    kernel.set_budget("spend", {"usd": 11})  # wakes it, to meet the tenant's limit first
    assert kernel.acquire("gpu", tenant="b").status == "admitted"


def test_a_request_that_waits_for_another_resource_does_not_sleep_on_its_old_condition(kernel):
    kernel.register_resource("gpu", capacity=4, tenant_rate="4 tokens/4s")
    kernel.register_resource("licence", capacity=1)
    holder = kernel.acquire("licence")
    kernel.acquire("gpu", tenant="a", options={"cost": {"tokens": 4}})
    both = kernel.acquire(
        "gpu", tenant="a", options={"cost": {"tokens": 2}, "also": {"licence": 1}}
    )
    kernel.advance(2)
    kernel.acquire("gpu", tenant="a", options={"cost": {"tokens": 4}})  # sleeps on the rate
    kernel.finish(holder.id)
    assert both.id in kernel.running()


def test_a_worker_gets_its_job_though_a_ticket_takes_the_first_slot_that_it_frees(kernel):
    kernel.register_resource("gpu", capacity=2)
    worker = kernel.worker()
    kernel.enqueue_copies(2)
    running = worker.exchange(want=2)
    ticket = kernel.acquire("gpu")
    (job,) = kernel.enqueue_copies(1)
    assert len(worker.exchange(running, want=1)) == 1
    assert kernel.running() == [ticket.id, job]
