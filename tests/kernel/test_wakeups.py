"""Whoever can go on is told so, and nobody else: no test here relies on a poll."""

import pytest

from tests.kernel.calls import ids, seconds

pytestmark = pytest.mark.direct

WORK = {"work": True}


@pytest.fixture
def listener(another):
    def listener(owner):
        connection = another()
        connection.listen(owner)
        return lambda: connection.hints(owner)

    return listener


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
def test_a_job_enqueued_before_the_worker_went_idle_wakes_it_on_commit(
    kernel, another, listener, isolation
):
    kernel.register_resource("gpu", capacity=1)
    kernel.enqueue_copies(1)
    worker, heard = kernel.worker(), listener("worker")
    first = worker.exchange(want=1)
    producer = another().begin(isolation)
    second = producer.enqueue("work", resource="gpu")
    assert worker.exchange(first, want=1) == []
    assert heard() == []

    producer.commit()

    assert heard() == [WORK]
    assert ids(worker.exchange(want=1)) == [second]


def test_a_worker_that_goes_idle_in_the_middle_of_a_commit_looks_again(kernel, another):
    kernel.register_resource("gpu", capacity=2)
    worker, producer = kernel.worker(), another().begin()
    job = producer.enqueue("work", resource="gpu")
    producer.run("set constraints all immediate")  # the first half of a commit: nobody is idle

    for _ in range(2):
        assert worker.exchange(want=1) == []
        assert worker.reply.wake_in < 0.01
    producer.commit()

    assert ids(worker.exchange(want=1)) == [job]


def test_a_commit_in_the_middle_of_a_worker_going_idle_tells_it(kernel, another, listener):
    kernel.register_resource("gpu", capacity=2)
    worker, heard = another().worker(), listener("worker")
    worker.kernel.begin()
    assert worker.exchange(want=1) == []
    kernel.enqueue("work", resource="gpu")
    assert heard() == [WORK]


def test_a_slot_freed_in_the_middle_of_a_commit_is_not_left_idle(kernel, another, listener):
    kernel.register_resource("gpu", capacity=1)
    holder = kernel.acquire("gpu")
    kernel.worker().exchange(want=1)
    heard, producer = listener("worker"), another().begin()
    producer.enqueue("work", resource="gpu")
    producer.run("set constraints all immediate")  # it finds the resource full, and tells nobody

    kernel.release(holder.id, holder.token)
    producer.commit()

    assert [hint["wake_in"] < 0.01 for hint in heard()] == [True]


def test_five_slots_freed_at_once_are_all_refilled(kernel, listener):
    kernel.register_resource("gpu", capacity=5)
    kernel.enqueue_copies(5)
    worker = kernel.worker()
    jobs = worker.exchange(want=5)
    tickets = [kernel.acquire("gpu", owner=f"process {n % 2}").id for n in range(15)]
    listeners = [listener("process 0"), listener("process 1")]

    worker.exchange(jobs)

    grants = [hint for heard in listeners for hint in heard()]
    assert sorted((grant["granted"], grant["slots"]) for grant in grants) == [
        (id, [slot]) for slot, id in enumerate(tickets[:5])
    ]
    assert kernel.running() == tickets[:5]


def test_enqueues_notify_nobody_and_do_not_queue_up_while_workers_are_busy(
    kernel, another, listener
):
    kernel.register_resource("gpu", capacity=4)
    kernel.enqueue_copies(1)
    worker = kernel.worker()
    worker.exchange(want=1)
    heard, producers = listener("worker"), [another().begin() for _ in range(4)]
    for producer in producers:
        producer.run("set local lock_timeout = '1s'")
        producer.enqueue("work", resource="gpu")
        producer.run("set constraints all immediate")
    for producer in producers:
        producer.commit()
    assert heard() == []

    assert len(worker.exchange(want=10)) == 3
    kernel.enqueue("work", resource="gpu")  # the worker has room now, but the resource has none
    assert heard() == []


def test_one_idle_worker_hears_of_a_job_that_it_can_run_unless_told_not_to(kernel, listener):
    kernel.register_resource("gpu", capacity=4)
    for owner, task in {"a": "work", "b": "work", "other": "other"}.items():
        kernel.worker(owner, tasks=[task]).exchange(want=1)
    a, b, other = map(listener, ["a", "b", "other"])

    kernel.enqueue_copies(1, notify=False)
    assert a() + b() == []
    kernel.enqueue_copies(100)
    assert (a() + b(), other()) == ([WORK], [])


def test_a_grant_for_a_worker_in_mid_call_is_kept_for_it(kernel, another, listener):
    kernel.register_resource("gpu", capacity=1)
    holder, job, ticket = kernel.acquire("gpu"), kernel.enqueue_copies(1), kernel.acquire("gpu")
    worker, heard = another().worker(resources=["gpu", "default"]), listener("worker")
    worker.exchange(want=1)
    worker.kernel.begin()
    worker.exchange(want=1)

    kernel.release(holder.id, holder.token)
    worker.kernel.commit()

    assert (heard(), kernel.running()) == ([WORK], [])
    assert ids(worker.exchange(want=1)) == job
    assert kernel.waiting() == [ticket.id]


@pytest.mark.parametrize("leaves", [True, False])
def test_slots_held_back_for_a_worker_are_given_out_when_it_stops_offering(kernel, leaves):
    kernel.register_resource("gpu", capacity=2)
    holder = kernel.acquire("gpu")
    kernel.enqueue("work", resource="gpu", weight=2)
    worker = kernel.worker()
    worker.exchange(want=1)
    ticket = kernel.acquire("gpu")
    assert ticket.status == "queued"

    if leaves:
        kernel.unregister_worker("worker")
    else:
        worker.exchange(want=0)

    assert kernel.running() == [holder.id, ticket.id]


def test_waiters_are_told_when_time_alone_will_change_something(kernel):
    kernel.register_resource("gpu", capacity=1)
    kernel.acquire("gpu", lease_ttl=seconds(30))
    assert kernel.acquire("gpu", owner="waiter").details["wake_in"] == 30

    worker = kernel.worker(resources=["default"])
    job = kernel.enqueue("work", options={"delay": 7})
    assert (worker.exchange(want=1), worker.reply.wake_in) == ([], 7)
    kernel.advance(7)
    assert ids(worker.exchange(want=1)) == [job]


def test_a_waiter_recovers_a_second_resource_that_nobody_else_uses(kernel):
    for name in ("gpu", "licence"):
        kernel.register_resource(name, capacity=1)
    dead = kernel.acquire("licence", lease_ttl=seconds(30))
    waiter = kernel.acquire("gpu", owner="waiter", options={"also": {"licence": 1}})
    assert waiter.details["wake_in"] == 30

    kernel.advance(30)

    assert kernel.admission_status(waiter.id).status == "admitted"
    assert kernel.attempts(dead.id) == [("interrupted", "lease_expired")]


def test_an_owner_whose_connection_is_gone_is_passed_over_and_keeps_its_place(kernel, another):
    kernel.register_resource("gpu", capacity=1)
    presence = another()
    presence.attach("gone")
    holder = kernel.acquire("gpu", owner="gone", attached=True)
    passed = kernel.acquire("gpu", owner="gone", attached=True)
    second, third = kernel.acquire("gpu"), kernel.acquire("gpu")
    presence.run("select pg_advisory_unlock_all()")
    assert kernel.recover().requests_reconciled == 0  # a holder is never passed over

    kernel.finish(holder.id)
    assert (kernel.running(), kernel.why(passed.id).gate) == ([second.id], "owner")

    presence.attach("gone")
    kernel.finish(second.id)
    assert (kernel.running(), kernel.waiting()) == ([passed.id], [third.id])


def test_watchers_hear_of_the_last_attempt_and_holders_of_a_cancel(kernel, listener):
    job = kernel.enqueue("work", options={"backoff": 0})
    worker, watcher, holder = kernel.worker(resources=["default"]), *map(listener, ["w", "worker"])
    assert kernel.watch("w", [job]) is None

    second = worker.exchange(worker.exchange(want=1), want=1, state="failed")
    kernel.cancel(job)
    assert (watcher(), holder()) == ([], [{"cancel": job}])

    worker.exchange(second, state="cancelled")
    assert watcher() == [{"ended": [job]}]
    assert kernel.watch("w", [job]).details["state"] == "cancelled"
