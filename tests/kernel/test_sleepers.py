"""Lanes that cannot run cost a hand-off nothing, and start in order once they can."""

from typing import NamedTuple

import pytest

from tests.kernel.calls import ids
from tests.kernel.test_costs import hand_off_cost
from tests.residency.fleet import Host

JOB = "coordinator.enqueue('work', resource => 'gpu', priority => n, {})".format
TICKET = "coordinator.acquire('gpu', priority => n, {})".format


class Cause(NamedTuple):
    gate: str
    request: str  # the call that makes lane n
    block: object
    free: object


def finish(kernel, lease):
    kernel.finish(lease.id)


def limit_tenant(kernel):
    kernel.set_tenant("gpu", "hog", 1)
    return kernel.acquire("gpu", tenant="hog")


def use_up_rate(kernel):
    kernel.set_rate("gpu", "1/min", tenant="hog")
    kernel.finish(kernel.acquire("gpu", tenant="hog").id)


def fill_host(kernel):
    kernel.register_resource("gpu", per_host=1)
    return kernel.acquire("gpu", host="full")


def fill_model(kernel):
    host = Host(kernel.conn, "box", 100, {"small": 10})
    ticket = kernel.acquire("gpu", options={"model": "small"})
    host.settle()
    return ticket


def best(kernel):
    return kernel.value("select id from coordinator.waiting where priority = 1000")


CAUSES = {
    "limit": Cause("tenant_limit", JOB("tenant => 'hog'"), limit_tenant, finish),
    "rate": Cause("tenant_rate", JOB("tenant => 'hog'"), use_up_rate, lambda k, _: k.advance(60)),
    "budget": Cause(
        "budget",
        JOB("""tenant => 't' || n, options => '{"budget": "b", "cost": {"usd": 1}}'""")
        + """, coordinator.reserve('b', 'all', '{"usd": 1}', tenant => 't' || n)""",
        lambda kernel: kernel.set_budget("b", {"usd": 1}, per_tenant=True),
        lambda kernel, _: kernel.set_budget("b", {"usd": 2}),
    ),
    "worker": Cause(
        "no_worker",
        "coordinator.enqueue('other', resource => 'gpu', priority => n, tenant => 't' || n)",
        lambda kernel: None,
        lambda kernel, _: kernel.worker("able", tasks=["other"], host="h2").exchange(want=1),
    ),
    "host": Cause("host_slots", TICKET("host => 'full'"), fill_host, finish),
    "owner": Cause(
        "owner",
        TICKET("owner => 'gone ' || n, attached => true"),
        lambda kernel: None,
        lambda kernel, _: kernel.admission_status(best(kernel)),
    ),
    "model": Cause("model_busy", JOB("""options => '{"model": "small"}'"""), fill_model, finish),
}


@pytest.fixture
def kernel(private):
    return private.empty()


def add_lanes(kernel, cause, first, last):
    kernel.pause("gpu")  # or an owner would be admitted by its own call
    options = "options => '{\"brief\": true}', " if "acquire" in cause.request else ""
    request = cause.request.replace("priority => n, ", f"priority => n, {options}")
    kernel.run(f"select {request} from generate_series({first}, {last}) n")
    kernel.resume("gpu")


@pytest.mark.parametrize("fair_share", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CAUSES)
def test_sleepers_cost_nothing_and_the_best_wakes_first(kernel, name, fair_share):
    cause = CAUSES[name]
    kernel.register_resource("gpu", capacity=3, strict_priority=True, fair_share=fair_share)
    held = cause.block(kernel)
    kernel.enqueue_copies(30, tenant="free")
    add_lanes(kernel, cause, 1, 10)
    worker = kernel.worker(host="h1")
    few, job = hand_off_cost(worker, *worker.exchange(want=1))

    add_lanes(kernel, cause, 11, 1000)
    many, job = hand_off_cost(worker, job)

    assert many < 1.5 * few
    first = best(kernel)
    assert kernel.why(first).gate == cause.gate
    assert kernel.recover().actions == []
    if not fair_share:
        worker.exchange([job])
        cause.free(kernel, held)
        worker.exchange(want=1)
        assert first in kernel.running()
        assert kernel.resource().missed_wakeups == 0


def test_a_condition_that_comes_and_goes_does_not_refile_its_lanes(kernel):
    kernel.register_resource("gpu", capacity=4, tenant_limit=1, strict_priority=True)
    worker = kernel.worker()

    def cost(first, last):
        add_lanes(kernel, CAUSES["limit"], first, last)
        jobs, costs = worker.exchange(want=4), []
        for _ in range(5):
            costs.append(kernel.buffers("exchange", *worker._arguments(jobs, 4, {})))
            jobs = worker.exchange(want=4)
        worker.exchange(jobs)
        return sorted(costs)[2], jobs

    few, _ = cost(1, 20)
    many, jobs = cost(21, 1000)
    assert many < 1.5 * few
    assert kernel.value("select priority from coordinator.history where id = %s", *ids(jobs)) == 995


@pytest.mark.parametrize("net", ["recover", "maintain"])
def test_a_sleeper_whose_wake_up_was_lost_is_found_and_counted(kernel, net):
    kernel.register_resource("gpu", capacity=2)
    limit_tenant(kernel)
    ticket = kernel.acquire("gpu", tenant="hog")
    kernel.run("update coordinator._tenant set slot_limit = 2")  # behind the kernel's back
    kernel.advance(20)
    assert kernel.admission_status(ticket.id).status == "queued"

    report = getattr(kernel, net)()

    assert ticket.id in kernel.running()
    assert kernel.resource().missed_wakeups == 1
    assert net == "maintain" or [action["action"] for action in report.actions] == ["woken"]


def many(kernel, first, last, task, options):
    kernel.run(
        f"""select coordinator.enqueue({task}, resource => 'gpu', options => {options})
        from generate_series({first}, {last}) n"""
    )


def heavy_tenants(kernel, first, last):
    """Each holds two of its three slots, and waits for two more."""
    for _ in range(2):
        many(kernel, first, last, "'heavy'", "jsonb_build_object('tenant', 't' || n, 'weight', 2)")
    kernel.worker(f"heavy {first}", tasks=["heavy"]).exchange(want=last + 1)


def unserved_tasks(kernel, first, last):
    many(kernel, first, last, "'task ' || n", "'{}'")


def other_tenants(kernel, first, last):
    many(kernel, first, last, "'work'", "jsonb_build_object('tenant', 't' || n)")


def dear_requests(kernel, first, last):
    cost = "'cost', jsonb_build_object('tokens', 2000 + n)"
    many(kernel, first, last, "'work'", f"jsonb_build_object('priority', n, 'budget', 'b', {cost})")


@pytest.mark.parametrize(
    ("add", "worker_options"),
    [
        (heavy_tenants, {}),
        (unserved_tasks, {"resources": ["gpu", "default"]}),
        (other_tenants, {"options": {"tenant": "me"}}),
        (dear_requests, {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_condition_for_each_lane_costs_nothing_either(kernel, add, worker_options):
    kernel.register_resource("gpu", capacity=5000, tenant_limit=3)
    kernel.set_budget("b", {"tokens": 10_000})
    kernel.reserve("b", "most", {"tokens": 9000})
    worker = kernel.worker(**worker_options)

    def cost(first, last):
        add(kernel, first, last)
        kernel.enqueue_copies(6, tenant="me", priority=-1000, budget="b", cost={"tokens": 10})
        jobs, costs = worker.exchange(want=1), []
        for _ in range(5):
            arguments = worker._arguments(jobs, 1, {"usage": {"tokens": 5}})
            costs.append(kernel.buffers("exchange", *arguments))
            jobs = worker.exchange()
        worker.exchange(jobs)
        kernel.run("analyze")
        return min(costs)

    few = cost(1, 5)
    assert cost(6, 800) < 1.5 * few


def test_a_rate_with_room_under_one_of_its_rules_lets_many_lanes_sleep(kernel):
    kernel.register_resource("gpu", capacity=9, tenant_rate="100/s, 100 tokens/day")
    kernel.finish(kernel.acquire("gpu", tenant="a", options={"cost": {"tokens": 100}}).id)
    cost = "'cost', jsonb_build_object('tokens', 50)"
    many(kernel, 1, 2100, "'work'", f"jsonb_build_object('tenant', 'a', 'priority', n, {cost})")
    worker = kernel.worker()
    assert worker.exchange(want=1) == []
    assert worker.reply.wake_in > 60


def test_waking_many_conditions_takes_linear_time_whatever_the_statistics(kernel):
    kernel.register_resource("gpu", capacity=3)
    CAUSES["budget"].block(kernel)
    add_lanes(kernel, CAUSES["budget"], 1, 1500)
    kernel.run("analyze")  # all lanes are awake
    worker = kernel.worker()
    worker.exchange(want=1)
    worker.exchange(want=1)
    assert kernel.buffers("set_budget", "b", {"usd": 2}) < 40 * 1500
    assert len(kernel.running()) == 1
