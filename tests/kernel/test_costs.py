"""What a call costs, in pages touched. A deeper index may add a few; a scan would add hundreds."""

import pytest

from tests.kernel.calls import ids

SIZES = [10_000, pytest.param(100_000, marks=pytest.mark.slow)]


@pytest.fixture
def kernel(private):
    return private.empty()


def hand_off_cost(worker, job):
    """The median of a few hand-offs, and the job that the worker holds after them."""
    costs = []
    for _ in range(5):
        cost, job = worker.hand_off_cost(job)
        costs.append(cost)
    return sorted(costs)[2], job


def ticket_cost(kernel, **named):
    """One ticket that is admitted at once and released."""
    cost = kernel.buffers("acquire", "gpu", **named)
    id, token = kernel.rows("select id, token from coordinator.leases order by token desc")[0]
    return cost + kernel.buffers("release", id, token)


@pytest.mark.parametrize("backlog", SIZES)
@pytest.mark.parametrize("fair_share", [False, True])
def test_a_saturated_tenants_backlog_costs_the_others_nothing(kernel, backlog, fair_share):
    kernel.register_resource("gpu", capacity=4, tenant_limit=1, fair_share=fair_share)
    kernel.enqueue_copies(10, tenant="a", priority=100)
    worker = kernel.worker()
    assert len(worker.exchange(want=4)) == 1

    def cost_of_a_job_for_b():
        worker.exchange(want=0)
        job = kernel.enqueue("work", resource="gpu", tenant="b")
        cost = kernel.buffers("exchange", "worker", want=3, seen=worker.seen)
        started = worker.exchange()
        assert ids(started) == [job]
        worker.exchange(started)
        return cost

    few = min(cost_of_a_job_for_b() for _ in range(3))
    kernel.enqueue_copies(backlog, tenant="a", priority=100)
    assert min(cost_of_a_job_for_b() for _ in range(3)) < 1.5 * few


@pytest.mark.parametrize("backlog", SIZES)
def test_plans_made_for_empty_tables_stay_cheap_when_they_fill(kernel, backlog):
    kernel.register_resource("gpu", capacity=2)
    kernel.run("vacuum analyze")
    kernel.enqueue_copies(20)
    worker, other = kernel.worker(), kernel.worker("other", ["default"])
    (job,) = worker.exchange(want=1)

    def costs(job):
        cost, job = hand_off_cost(worker, job)
        ticket = min(ticket_cost(kernel, priority=1000) for _ in range(3))
        enqueue = min(
            kernel.buffers("enqueue", "work", resource="gpu", idempotency_key=f"{job['id']} {n}")
            for n in range(3)
        )
        renew = min(kernel.buffers("renew", job["id"], job["token"]) for _ in range(3))
        cancel = min(kernel.buffers("cancel", id) for id in kernel.enqueue_copies(3))
        return [cost, ticket, enqueue, renew, cancel], job

    empty, job = costs(job)
    kernel.enqueue_copies(backlog)
    kernel.enqueue_copies(6000, "default")
    other.exchange(other.exchange(want=3000), want=3000)  # history and leases fill up too
    full, job = costs(job)
    assert all(now < 1.6 * before + 10 for before, now in zip(empty, full, strict=True)), empty


@pytest.mark.parametrize("tenants", [1000, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("setting", [{"tenant_limit": 1}, {"fair_share": True}, {}], ids=str)
def test_many_backlogged_tenants_cost_no_more_than_a_few(kernel, tenants, setting):
    kernel.register_resource("gpu", capacity=1, **setting)
    add_tenants = """
        select count(coordinator.enqueue_many(
            'work', '[{}, {}]', 'gpu', options => jsonb_build_object('tenant', 't' || n)))
        from generate_series(%s::int, %s) n
    """
    kernel.run(add_tenants, 1, 20)
    worker = kernel.worker()
    few, job = hand_off_cost(worker, *worker.exchange(want=1))
    kernel.run(add_tenants, 21, tenants)
    assert hand_off_cost(worker, job)[0] < 1.6 * few


def test_an_old_snapshot_leaves_limits_exact_and_the_head_of_the_queue_cheap(kernel, private):
    kernel.register_resource("gpu", capacity=201)
    for priority in (0, 5):
        kernel.enqueue_copies(5000, priority=priority)
    worker, bulk = kernel.worker(), kernel.worker("bulk")
    before, job = hand_off_cost(worker, *worker.exchange(want=1))
    analyst = private.other(0).begin("repeatable read")
    assert analyst.resource().busy == 1

    jobs = []
    for _ in range(40):
        jobs = bulk.exchange(jobs, want=500)
        assert len(jobs) == 200
    bulk.exchange(jobs)
    during, job = hand_off_cost(worker, job)
    assert analyst.resource().busy == 1
    analyst.commit()
    kernel.run("vacuum coordinator._waiting, coordinator._lease")
    after, job = hand_off_cost(worker, job)

    assert during < 2.5 * before
    assert after < 1.5 * before


def test_an_old_snapshot_does_not_lengthen_the_search_for_lanes_or_for_expiry(kernel, private):
    kernel.register_resource("gpu", capacity=1)
    kernel.enqueue_copies(400)
    worker = kernel.worker()
    jobs = worker.exchange(want=1)
    analyst = private.other(0).begin("repeatable read")
    assert analyst.resource().busy == 1
    for _ in range(300):
        kernel.advance(0.01)
        jobs = worker.exchange(jobs, want=1)

    def entries_read(index, action):
        query = "select pg_stat_get_xact_tuples_returned(%s::regclass)"
        before = kernel.begin().value(query, f"coordinator.{index}")
        action()
        after = kernel.value(query, f"coordinator.{index}")
        kernel.commit()
        return after - before

    def turn_that_looks_for_expiry():
        kernel.run("update coordinator._ledger set due_at = turn_at")
        worker.exchange()

    assert 0 < entries_read("_lane_order", lambda: worker.exchange(jobs, want=1)) < 100
    entries_read("_lease_expiry", turn_that_looks_for_expiry)
    assert 0 < entries_read("_lease_expiry", turn_that_looks_for_expiry) < 100


def test_asking_for_a_position_far_back_stops_counting(kernel):
    kernel.register_resource("gpu", capacity=1)
    last = kernel.enqueue_copies(10_050)[-1]
    assert kernel.inspect(last).position == 10_001
    assert kernel.why(last).position == 10_050


@pytest.mark.slow
def test_a_ticket_learns_its_place_behind_a_crowd_without_reading_it(kernel):
    kernel.register_resource("gpu", capacity=1)
    ask = """select count(coordinator.acquire('gpu', owner => 'o' || n %% 3))
        from generate_series(1, %s) n"""

    def cost():
        return min(kernel.buffers("acquire", "gpu", owner="o1") for _ in range(3))

    kernel.run(ask, 10)
    few = cost()
    kernel.run(ask, 1000)
    kernel.enqueue_copies(8000)
    assert cost() < 1.5 * few
    assert kernel.acquire("gpu", owner="o2").position == 9016
