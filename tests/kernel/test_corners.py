"""Corners of admission that the reference model and the tests of overtaking led to."""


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
