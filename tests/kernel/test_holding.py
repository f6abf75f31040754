"""What is held back for a request is held no longer than it helps."""

import pytest

from tests.kernel.calls import ids


def test_a_turn_ends_though_all_the_idle_workers_that_it_reads_are_on_a_held_host(kernel):
    kernel.register_resource("gpu", per_host=4)
    kernel.run(
        """select coordinator.register_worker('w' || n, '{gpu}', '{"work": {}}', 'h'),
            coordinator.exchange('w' || n, want => 1) from generate_series(1, 210) n"""
    )
    kernel.acquire("gpu", host="h")
    kernel.enqueue("work", resource="gpu", weight=4)
    for tenant in range(20):
        kernel.enqueue("work", resource="gpu", tenant=str(tenant))
    kernel.run("set statement_timeout = '20s'")
    assert kernel.acquire("gpu", host="other").status == "admitted"


def passed_over(kernel, **options):
    """A worker whose one place is in use while a ticket goes ahead of its job on gpu."""
    for name in ("gpu", "licence"):
        kernel.register_resource(name, capacity=1)
    worker = kernel.worker(resources=["gpu", "default"])
    kernel.enqueue("work")
    running = worker.exchange(want=1)
    job = kernel.enqueue("work", resource="gpu", options=options)
    return worker, running, job, kernel.acquire("gpu")


def test_a_worker_gives_up_the_place_that_it_keeps_if_the_holder_may_be_waiting_for_it(kernel):
    worker, running, job, holder = passed_over(kernel)
    awaited = kernel.enqueue("work")
    assert worker.exchange(running, want=1) == []
    assert worker.reply.wake_in <= 1
    assert f"keeps a place for job {job}" in kernel.why(awaited).reason

    kernel.advance(5)
    running = worker.exchange(want=1)
    assert ids(running) == [awaited]

    # Once it has been overtaken for long, the place is kept for as long as a holder takes.
    kernel.advance(100)
    following = kernel.acquire("gpu")
    kernel.finish(holder.id)
    kernel.enqueue("work")
    assert worker.exchange(running, want=1) == []
    kernel.advance(150)
    assert worker.exchange(want=1) == []
    kernel.finish(following.id)
    assert ids(worker.exchange(want=1)) == [job]


def test_no_place_is_kept_for_a_job_whose_other_resource_is_paused(kernel):
    worker, running, _, holder = passed_over(kernel, also={"licence": 1})
    kernel.pause("licence")
    kernel.finish(holder.id)
    other = kernel.enqueue("work")
    assert ids(worker.exchange(running, want=1) + worker.exchange(want=1)) == [other]


def test_a_refund_while_its_worker_is_busy_does_not_make_a_request_starved(kernel):
    kernel.register_resource("gpu", capacity=1, tenant_rate="100 tokens/8s")
    kernel.worker("other", tasks=["other"]).exchange(want=1)
    worker = kernel.worker()
    kernel.enqueue_copies(2, tenant="a", cost={"tokens": 100})
    kernel.register_resource("gpu", capacity=2)
    running = worker.exchange(want=2)
    worker.exchange(running, usage={"tokens": 99})
    assert worker.exchange(want=1) == []
    assert [kernel.acquire("gpu").status for _ in range(2)] == ["admitted"] * 2


def test_a_request_starved_by_a_slow_rate_holds_a_slot_only_towards_the_end(kernel):
    kernel.register_resource("gpu", capacity=1, tenant_rate="1/200s")
    kernel.finish(kernel.acquire("gpu", tenant="a").id)
    worker, job = kernel.worker(), kernel.enqueue("work", resource="gpu", tenant="a")
    worker.exchange(want=1)
    worker.exchange(want=0)
    kernel.advance(200)
    kernel.finish(kernel.acquire("gpu", tenant="a").id)  # it takes the permit
    worker.exchange(want=1)

    kernel.finish(kernel.acquire("gpu", tenant="b").id)
    assert worker.reply.wake_in == 190
    kernel.advance(190)
    assert kernel.acquire("gpu", tenant="c").status == "queued"
    kernel.advance(10)
    assert ids(worker.exchange(want=1)) == [job]


def test_a_worker_that_goes_idle_while_a_full_resource_is_released_looks_again(kernel, another):
    kernel.register_resource("gpu", capacity=1)
    holder, worker = kernel.acquire("gpu"), kernel.worker(resources=["gpu", "default"])
    kernel.enqueue("work")
    running, job = worker.exchange(want=1), kernel.enqueue("work", resource="gpu")
    kernel.maintain()
    releasing = another().begin()
    releasing.release(holder.id, holder.token)

    assert worker.exchange(running, want=1) == []
    releasing.commit()

    assert worker.reply.wake_in < 0.01
    assert ids(worker.exchange(want=1)) == [job]


@pytest.mark.direct
def test_an_owner_that_attaches_as_it_is_filed_as_gone_is_woken_by_its_next_call(kernel, another):
    kernel.register_resource("gpu", capacity=1)
    holder, ticket = kernel.acquire("gpu"), kernel.acquire("gpu", owner="back", attached=True)
    second, _ = kernel.acquire("gpu"), kernel.acquire("gpu")
    releasing = another().begin()
    releasing.release(holder.id, holder.token)
    another().attach("back")
    releasing.commit()

    kernel.poll_tickets([ticket.id])
    kernel.finish(second.id)
    assert kernel.running() == [ticket.id]


@pytest.mark.parametrize("first_use", [True, False])
def test_a_refund_reaches_a_request_that_another_resource_is_refusing(kernel, another, first_use):
    kernel.register_resource("gpu", capacity=1)
    kernel.set_budget("b", {"tokens": 10})
    if not first_use:
        kernel.finish(kernel.acquire("gpu", options={"budget": "b"}).id)
    holder = kernel.acquire("default", options={"budget": "b", "cost": {"tokens": 10}})
    refusing = another().begin()
    ticket = refusing.acquire("gpu", options={"budget": "b", "cost": {"tokens": 5}})
    kernel.finish(holder.id, usage={"tokens": 0})
    refusing.commit()
    assert kernel.admission_status(ticket.id).status == "admitted"


@pytest.mark.parametrize(("declared", "task"), [("*", "plain"), ("family:*", "family:one")])
def test_a_worker_of_a_family_of_tasks_wakes_them(kernel, declared, task):
    job = kernel.enqueue(task)
    kernel.acquire("default")
    assert ids(kernel.worker(resources=["default"], tasks=[declared]).exchange(want=1)) == [job]
