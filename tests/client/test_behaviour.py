"""One suite for three fronts: plain SQL, sync Python and async Python."""

import pytest

from coordinator import (
    CapacityMismatch,
    InvalidArgument,
    LeaseLost,
    QueueDeadlinePassed,
    QueueFull,
    RequestCancelled,
    RequestEnded,
    ResourceDraining,
    TooLarge,
    UnknownRequest,
    UnknownResource,
)
from tests.support import wait_until


@pytest.fixture(params=["sql", "sync", "async", pytest.param("http", marks=pytest.mark.slow)])
def front(request):
    return request.param


def hold(co, resource="gpu", **options):
    lease = co.request(resource, **options).poll()
    assert lease, "the slot was not free"
    return lease


def order(co, resource="gpu"):
    return [entry.id for entry in co.queue(resource)]


def test_slots_are_distinct_and_stable_and_tokens_rise(co):
    co.register_resource("gpu", capacity=3)
    first, second, third = hold(co), hold(co), hold(co)
    waiting = co.request("gpu")
    assert [first.slot, second.slot, third.slot] == [0, 1, 2]
    assert (waiting.position, waiting.poll()) == (1, None)

    second.release()
    fourth = waiting.poll()
    assert fourth.slots == (1,)
    assert first.token < second.token < third.token < fourth.token
    assert [lease.id for lease in co.leases("gpu")] == [first.id, fourth.id, third.id]


def test_tickets_and_jobs_wait_in_one_order_of_priority(co, clock):
    co.pause("gpu")
    plain = co.request("gpu")
    job = co.enqueue("t", resource="gpu", priority=150)
    interactive = co.request("gpu", interactive=True)
    unblocking = co.request("gpu", unblocks=20)
    both = co.request("gpu", interactive=True, verification=True, priority=201)

    assert order(co) == [both.id, unblocking.id, job.id, interactive.id, plain.id]
    assert [entry.effective_priority for entry in co.queue("gpu")] == [501, 500, 150, 100, 0]
    assert interactive.status().position == 4


@pytest.mark.parametrize(("aging", "old_one_wins"), [(1, True), (60, False), ("off", False)])
def test_aging(client, clock, aging, old_one_wins):
    co = client(lease_ttl=600)
    co.register_resource("gpu", capacity=1, aging=aging, state="paused")
    old = co.request("gpu")
    clock.advance(150)
    new = co.request("gpu", interactive=True)
    assert order(co) == ([old.id, new.id] if old_one_wins else [new.id, old.id])


def test_release_writes_history_and_counts(co):
    lease = hold(co, agent="a1", mission="m1", metadata={"k": "v"})
    assert [(a.agent, a.running) for a in co.status().agents] == [("a1", 1)]
    lease.record_usage(input_tokens=812, output_tokens=64)
    lease.release("failed", error="out of memory")
    lease.release("failed", error="out of memory")

    [row] = co.history(agent="a1")
    assert (row.id, row.token, row.state) == (lease.id, lease.token, "failed")
    assert (row.error, row.mission, row.metadata) == ("out of memory", "m1", {"k": "v"})
    gpu = co.resource("gpu")
    assert (gpu.busy, gpu.failed, gpu.input_tokens, gpu.output_tokens) == (0, 1, 812, 64)
    assert co.status().totals.failed == 1


def test_a_cancelled_waiter_never_takes_the_slot(co):
    holder, gone, stays = hold(co), co.request("gpu"), co.request("gpu")
    assert co.cancel(gone.id).status == "cancelled"
    assert co.cancel(gone.id).status == "not_found"
    holder.release()
    assert stays.poll()
    with pytest.raises(RequestCancelled):
        gone.poll()


def test_a_cancelled_holder_is_told_and_keeps_its_slot(co):
    holder, waiting = hold(co), co.request("gpu")
    assert co.cancel(holder.id).status == "running"
    wait_until(lambda: holder.cancel_requested)
    assert waiting.poll() is None
    holder.release("cancelled")
    assert waiting.poll()


def test_raising_capacity_promotes_and_lowering_it_stops_nobody(co):
    first, waiting = hold(co), co.request("gpu")
    co.register_resource("gpu", capacity=2)
    second = waiting.poll()
    co.register_resource("gpu", capacity=1)
    third = co.request("gpu")
    second.release()
    assert third.poll() is None
    first.release()
    assert third.poll().slot == 0


def test_pause_resume_and_drain(co):
    co.pause("gpu")
    first, second = co.request("gpu"), co.request("gpu")
    assert first.poll() is None
    assert "paused" in co.why(first.id).reason
    co.resume("gpu")
    co.drain("gpu")
    with pytest.raises(ResourceDraining, match="gpu"):
        co.request("gpu")
    first.poll().release()
    assert second.poll()


def test_weights(co):
    co.register_resource("gpu", capacity=3)
    light, heavy = hold(co), hold(co, weight=2)
    assert (light.slots, heavy.slots, heavy.slot) == ((0,), (1, 2), 1)
    with pytest.raises(InvalidArgument, match="weight"):
        co.request("gpu", weight=4)


def test_several_resources_are_granted_together(co):
    co.register_resource("licence", capacity=1)
    licence = hold(co, "licence")
    both = co.request("gpu", also={"licence": 1})
    assert both.poll() is None
    licence.release()
    lease = wait_until(both.poll)
    assert (lease.slots, lease.also) == ((0,), {"licence": (0,)})
    lease.release()
    wait_until(lambda: co.resource("licence").busy == 0)


def test_tenant_limits(co):
    co.register_resource("gpu", capacity=3, tenant_limit=1)
    leases = [hold(co, tenant="a")]
    blocked = co.request("gpu", tenant="a")
    leases.append(hold(co, tenant="b"))
    assert blocked.poll() is None
    co.set_tenant("gpu", "a", slot_limit=2)
    assert blocked.poll()


def test_per_host_slots(client):
    left, right = client(host="left"), client(host="right")
    left.register_resource("local", per_host=1)
    leases = [hold(left, "local"), hold(right, "local")]
    assert [lease.slot for lease in leases] == [0, 0]
    waiting = left.request("local")
    assert waiting.poll() is None
    left.set_host("local", "left", 2)
    assert waiting.poll().slot == 1


def test_an_idempotency_key_finds_the_first_request(co):
    lease = hold(co, idempotency_key="k")
    assert co.request("gpu", idempotency_key="k").id == lease.id
    lease.release()
    with pytest.raises(RequestEnded, match="completed"):
        co.request("gpu", idempotency_key="k").poll()

    job = co.enqueue("t", idempotency_key="k")
    assert co.enqueue("t", idempotency_key="k", tenant="other").id != job.id
    assert co.enqueue_many("t", [{}, {}], idempotency_keys=["new", "k"]).ids[1] == job.id


def test_an_expired_lease_is_interrupted_and_fenced_out(co, clock, conn):
    old = hold(co, lease_ttl=600)
    old.assert_fence(conn)
    conn.commit()
    # A client renews once when it starts to listen, which saves a lease not yet recovered.
    wait_until(lambda: clock.advance(601) and co.recover() and not co.leases("gpu"))
    new = hold(co)

    with pytest.raises(LeaseLost):
        old.assert_fence(conn)
    with pytest.raises(LeaseLost):
        old.release()
    assert [(row.state, row.cause) for row in co.history(id=old.id)] == [
        ("interrupted", "lease_expired")
    ]
    assert [lease.id for lease in co.leases("gpu")] == [new.id]


def test_queue_deadline_and_depth(co, clock):
    co.register_resource("gpu", max_depth=1, state="paused")
    ticket = co.request("gpu", queue_timeout=5)
    with pytest.raises(QueueFull):
        co.request("gpu")
    clock.advance(6)
    with pytest.raises(QueueDeadlinePassed):
        ticket.poll()


def test_a_job_commits_with_the_callers_transaction(co, conn):
    co.enqueue("t", {"n": 1}, resource="gpu", conn=conn)
    conn.rollback()
    job = co.enqueue("t", {"n": 2}, resource="gpu", conn=conn)
    assert co.inspect(job.id).status == "unknown"
    conn.commit()
    assert [(entry.id, entry.args) for entry in co.queue("gpu")] == [(job.id, {"n": 2})]


def test_a_job_ends_and_is_retried_under_its_id(co, finish):
    job = co.enqueue("t", {"n": 1}, max_attempts=1)
    assert co.retry(job.id).status == "not_ended"
    finish(state="failed", error="boom")
    assert (co.inspect(job.id).state, co.inspect(job.id).error) == ("failed", "boom")

    assert co.retry(job.id).status == "queued"
    assert finish(result=[1, "two"])["args"] == {"n": 1}
    assert co.inspect(job.id).result == [1, "two"]
    assert [row.state for row in co.history(id=job.id)] == ["failed", "completed"]


def test_resources_are_listed_found_and_dropped(co):
    co.register_resource("a100", capacity=2, backend="vllm", model="m", metadata={"ram": 80})
    assert [r.name for r in co.resources()] == ["a100", "default", "gpu"]
    assert (co.resource("a100").idle, co.resource("a100").metadata) == (2, {"ram": 80})
    assert (co.resource_for("vllm", "m"), co.resource_for("vllm", "x")) == ("a100", None)
    co.drop_resource("a100")
    assert [r.name for r in co.resources()] == ["default", "gpu"]


def test_each_refusal_names_its_cause_and_changes_nothing(co):
    for kind, cause, call in [
        (UnknownResource, "nope", lambda: co.request("nope")),
        (UnknownResource, "nope", lambda: co.enqueue("t", resource="nope")),
        (UnknownResource, "nope", lambda: co.pause("nope")),
        (InvalidArgument, "capacity", lambda: co.register_resource("new", capacity=0)),
        (InvalidArgument, "priorty", lambda: co.request("gpu", priorty=1)),
        (InvalidArgument, "max_attempts", lambda: co.enqueue("t", max_attempts=0)),
        (CapacityMismatch, "gpu", lambda: co.register_resource("gpu", 2, create_only=True)),
        (TooLarge, r"1,?048,?576|1 MiB", lambda: co.enqueue("t", {"text": "x" * 2**20})),
        (UnknownRequest, "12345", lambda: co.why(12345)),
    ]:
        with pytest.raises(kind, match=cause) as caught:
            call()
        assert "\n" not in str(caught.value)
    state = [(r.name, r.capacity, r.busy, r.queued) for r in co.resources()]
    assert state == [("default", None, 0, 0), ("gpu", 1, 0, 0)]
