"""Races, staged one statement at a time on real connections."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from tests.kernel.calls import ids, refused, seconds

ISOLATION_LEVELS = ["read committed", "repeatable read", "serializable"]


@pytest.fixture
def holder(kernel):
    """The one slot of gpu, held for 30 seconds."""
    kernel.register_resource("gpu", capacity=1, lease_ttl=seconds(30))
    return kernel.acquire("gpu")


def outcome(future):
    try:
        return future.result()
    except psycopg.errors.SerializationFailure:
        return None


@pytest.mark.parametrize("isolation", ISOLATION_LEVELS)
def test_two_uncommitted_claims_on_one_slot_admit_one(kernel, another, isolation):
    kernel.register_resource("gpu", capacity=1)
    jobs = kernel.enqueue_copies(2)
    a, b = another().worker("a"), another().worker("b")

    a.kernel.begin(isolation)
    assert ids(a.exchange(want=1)) == jobs[:1]
    with b.kernel.begin(isolation).blocked(lambda: b.exchange(want=1), by=a.kernel) as claim:
        a.kernel.commit()
    assert not outcome(claim)
    b.kernel.commit()

    assert kernel.running() == jobs[:1]
    assert kernel.waiting() == jobs[1:]


@pytest.mark.parametrize("isolation", ISOLATION_LEVELS[1:])
def test_a_snapshot_from_before_an_admission_cannot_admit_again(kernel, another, isolation):
    kernel.register_resource("gpu", capacity=1)
    late = another().begin(isolation)
    assert late.resource().idle == 1
    first = kernel.acquire("gpu")
    with refused("40001"):
        late.acquire("gpu")
    assert kernel.running() == [first.id]


def test_a_claim_that_rolls_back_leaves_the_slot_to_the_one_behind_it(kernel, another):
    kernel.register_resource("gpu", capacity=1)
    a, b = another().begin(), another()
    assert a.acquire("gpu").status == "admitted"
    with b.blocked(lambda: b.acquire("gpu"), by=a) as second:
        pass
    assert kernel.running() == [second.result().id]


def test_recovery_and_workers_starting_together_make_one_holder(kernel, another):
    kernel.register_resource("gpu", capacity=1, lease_ttl=seconds(30))
    (job,) = kernel.enqueue_copies(1)
    (first,) = kernel.worker("dead").exchange(want=1)
    a, b = another().worker("a"), another().worker("b")
    kernel.advance(31)

    recovery = another().begin()
    assert recovery.recover().requests_reconciled == 1
    assert (kernel.running(), kernel.waiting(), kernel.resource().busy) == ([job], [], 1)
    with (
        a.kernel.blocked(lambda: a.exchange(want=1), by=recovery) as for_a,
        ThreadPoolExecutor(1) as pool,
    ):
        for_b = pool.submit(b.exchange, want=1)
        recovery.commit()

    (second,) = for_a.result() + for_b.result()
    assert (second["id"], second["attempt"]) == (job, 2)
    assert second["token"] > first["token"]
    assert kernel.attempts(job) == [("interrupted", "lease_expired")]
    assert (kernel.running(), kernel.waiting(), kernel.resource().busy) == ([job], [], 1)


def test_a_lapsed_waiter_gets_no_grant(kernel, holder):
    frozen, alive = kernel.acquire("gpu", priority=50), kernel.acquire("gpu")
    kernel.advance(20)
    kernel.renew(holder.id, holder.token)
    kernel.admission_status(alive.id)
    kernel.advance(10)

    kernel.release(holder.id, holder.token)

    assert kernel.running() == [alive.id]
    thawed = kernel.admission_status(frozen.id)
    assert (thawed.status, thawed.token) == ("terminal", None)
    assert thawed.details["cause"] == "waiter_lapsed"


def test_a_thawed_holder_is_refused_everywhere(kernel, another):
    kernel.register_resource("gpu", capacity=1, lease_ttl=seconds(30))
    (job,) = kernel.enqueue_copies(1)
    frozen = kernel.worker("frozen")
    (old,) = frozen.exchange(want=1)
    old_snapshot = another().begin("repeatable read")
    assert old_snapshot.running() == [job]
    kernel.advance(30)
    (new,) = kernel.worker("successor").exchange(want=1)

    assert kernel.renew(job, old["token"]).status == "lease_lost"
    assert kernel.renew_many([job], [old["token"]]).status == "lease_lost"
    assert kernel.release(job, old["token"]).status == "lease_lost"
    frozen.exchange([old], result="stale")
    assert frozen.reply.refused == [{"id": job, "token": old["token"], "status": "lease_lost"}]
    with refused("CO002"):
        kernel.assert_fence(job, old["token"])
    with refused("40001"):
        old_snapshot.assert_fence(job, old["token"])

    kernel.assert_fence(job, new["token"])
    assert kernel.attempts(job) == [("interrupted", "lease_expired")]


@pytest.mark.parametrize(
    ("call", "answer", "attempts"),
    [("release", "released", [("completed", None)]), ("renew", "renewed", [])],
)
def test_a_holder_that_comes_before_recovery_wins(kernel, another, holder, call, answer, attempts):
    kernel.advance(31)
    late = another().begin()
    assert getattr(late, call)(holder.id, holder.token).status == answer
    assert kernel.recover().requests_reconciled == 0
    late.commit()

    assert kernel.recover().requests_reconciled == 0
    assert kernel.attempts(holder.id) == attempts


@pytest.mark.parametrize("call", ["release", "renew"])
def test_a_holder_that_comes_during_recovery_loses(kernel, another, holder, call):
    kernel.advance(31)
    recovery, late = another().begin(), another()
    assert recovery.recover().requests_reconciled == 1
    with late.blocked(lambda: getattr(late, call)(holder.id, holder.token), by=recovery) as answer:
        recovery.commit()

    assert answer.result().status == "lease_lost"
    assert kernel.attempts(holder.id) == [("interrupted", "lease_expired")]
    assert kernel.resource().busy == 0


def test_a_release_that_waits_for_the_resource_is_not_recovered_meanwhile(kernel, another, holder):
    recovery, late = another().begin(), another()
    recovery.acquire("gpu", lease_ttl=seconds(60))
    kernel.advance(31)
    with late.blocked(lambda: late.release(holder.id, holder.token), by=recovery) as answer:
        assert recovery.recover().requests_reconciled == 0
        recovery.commit()

    assert answer.result().status == "released"
    assert kernel.attempts(holder.id) == [("completed", None)]


def test_a_release_waits_for_a_renewal_and_is_not_called_busy(kernel, another, holder):
    renewer, releaser = another().begin(), another()
    renewer.renew(holder.id, holder.token)
    assert kernel.renew_many([holder.id], [holder.token]).status == "busy"
    with releaser.blocked(lambda: releaser.release(holder.id, holder.token), by=renewer) as answer:
        renewer.commit()
    assert answer.result().status == "released"


def test_a_cancel_that_loses_to_the_grant_finds_it_running(kernel, another, holder):
    waiter = kernel.acquire("gpu")
    releaser, canceller = another().begin(), another()
    releaser.release(holder.id, holder.token)
    with canceller.blocked(lambda: canceller.cancel(waiter.id), by=releaser) as answer:
        releaser.commit()

    assert answer.result().status == "running"
    assert kernel.release(waiter.id, answer.result().details["token"]).status == "released"
    assert kernel.resource().busy == 0


def test_a_fenced_transaction_keeps_its_slot_and_holds_up_nobody_else(kernel, another):
    kernel.register_resource("gpu", capacity=2, lease_ttl=seconds(30))
    fenced, other, first, second = (kernel.acquire("gpu") for _ in range(4))
    writer = another().begin()
    writer.assert_fence(fenced.id, fenced.token)

    assert kernel.release(other.id, other.token).status == "released"
    assert kernel.running() == [fenced.id, first.id]
    assert kernel.renew(fenced.id, fenced.token).status == "renewed"
    assert kernel.release(fenced.id, fenced.token).status == "busy"
    kernel.advance(29)
    kernel.admission_status(second.id)
    kernel.advance(2)
    assert [action["id"] for action in kernel.recover().actions] == [first.id]
    assert kernel.running() == [fenced.id, second.id]

    writer.commit()
    assert kernel.release(fenced.id, fenced.token).status == "released"


def test_one_fenced_job_does_not_spoil_a_batch(kernel, another):
    kernel.register_resource("gpu", capacity=2)
    kernel.enqueue_copies(2)
    worker = kernel.worker()
    fenced, free = worker.exchange(want=2)
    another().begin().assert_fence(fenced["id"], fenced["token"])

    worker.exchange([fenced, free])

    assert worker.reply.refused == [
        {"id": fenced["id"], "token": fenced["token"], "status": "busy"}
    ]
    assert kernel.running() == [fenced["id"]]


@pytest.mark.parametrize("commits", [True, False])
def test_two_enqueues_with_one_key_make_one_job(kernel, another, holder, commits):
    a, b = another().begin(), another()
    first = a.enqueue("work", resource="gpu", idempotency_key="k")
    with b.blocked(lambda: b.enqueue("work", resource="gpu", idempotency_key="k"), by=a) as second:
        assert kernel.release(holder.id, holder.token).status == "released"
        if commits:
            a.commit()
    assert (second.result() == first) == commits
    assert kernel.waiting() == [second.result()]


def test_a_job_that_commits_late_keeps_its_place(kernel, another):
    kernel.register_resource("gpu", capacity=1)
    slow = another().begin()
    early = slow.enqueue("work", resource="gpu")
    kernel.advance(1)
    later = kernel.enqueue_copies(3)
    worker = kernel.worker()
    jobs = worker.exchange(worker.exchange(want=1), want=1)
    assert ids(jobs) == [later[1]]

    slow.commit()

    assert ids(worker.exchange(jobs, want=1)) == [early]
    assert kernel.resource().queued == 1


def test_a_late_result_is_accepted_even_if_a_neighbour_could_recover_its_lease(kernel):
    kernel.register_resource("gpu", capacity=1, lease_ttl=seconds(60))
    kernel.register_resource("licence", capacity=2, lease_ttl=seconds(30))
    both = kernel.enqueue("work", resource="gpu", options={"also": {"licence": 1}})
    expired = kernel.enqueue("work", resource="licence")
    worker = kernel.worker(resources=["gpu", "licence"])
    jobs = worker.exchange(want=2)
    kernel.advance(31)

    worker.exchange(jobs)

    assert kernel.attempts(both) == kernel.attempts(expired) == [("completed", None)]
    assert (kernel.resource("gpu").busy, kernel.resource("licence").busy) == (0, 0)


@pytest.mark.slow
@pytest.mark.direct
def test_a_resource_left_locked_is_an_error_that_names_the_backend(kernel, another, holder):
    forgetful = another().begin()
    forgetful.acquire("gpu")
    assert kernel.renew(holder.id, holder.token).status == "renewed"
    assert kernel.enqueue("work", resource="gpu")
    with refused("CO005", f'"gpu" .* backend {forgetful.pid}'):
        kernel.acquire("gpu")


def test_requests_in_opposite_orders_wait_for_no_second_resource(kernel, another):
    for name in ("gpu", "licence"):
        kernel.register_resource(name, capacity=1)
    a, b = another().begin(), another().begin()
    a.recover("gpu")
    b.recover("licence")

    first = a.acquire("gpu", options={"also": {"licence": 1}})
    second = b.acquire("licence", options={"also": {"gpu": 1}})
    a.commit()
    b.commit()

    assert (first.status, second.status) == ("queued", "queued")
    assert first.details["wake_in"] < 1
    kernel.admission_status(second.id)  # each owner calls in when told to, the younger one first
    kernel.admission_status(first.id)
    assert kernel.running() == [first.id]
    kernel.finish(first.id)
    assert kernel.running() == [second.id]


class Crowd:
    """Every kind of caller at once. Any error, such as a deadlock, fails its thread."""

    NAMES = ("gpu", "licence", "disk")

    def __init__(self, rounds):
        self.rounds, self.submitted, self.done = rounds, [], threading.Event()
        self.faults = []

    def needs(self, dice):
        name, *others = dice.sample(self.NAMES, dice.randint(1, 3))
        return name, {"also": dict.fromkeys(others, 1), "tenant": dice.choice("ab")}

    def ask(self, kernel, dice):
        tickets = []
        for _ in range(self.rounds):
            name, options = self.needs(dice)
            tickets.append(kernel.acquire(name, options=options).id)
            self.submitted.append(tickets[-1])
            answers = kernel.rows("select * from coordinator.poll_tickets(%s)", tickets[-4:])
            for answer in answers:
                if answer.status == "admitted":
                    kernel.release(answer.id, answer.token)
            kernel.cancel(dice.choice(self.submitted[-20:]))

    def work(self, kernel, dice):
        worker, jobs = kernel.worker(f"worker {kernel.pid}", self.NAMES), []
        for _ in range(self.rounds):
            name, options = self.needs(dice)
            self.submitted.extend(kernel.enqueue_copies(2, name, backoff=0, **options))
            jobs = worker.exchange(jobs, want=3, state=dice.choice(["completed", "failed"]))
        kernel.unregister_worker(worker.owner)

    def maintain(self, kernel, dice):
        while not self.done.wait(0.02):
            kernel.maintain()
            if dice.random() < 0.3:
                kernel.advance(5)
                self.faults.extend(kernel.recover().inconsistent)


@pytest.mark.parametrize(
    "rounds", [pytest.param(20, marks=pytest.mark.large), pytest.param(100, marks=pytest.mark.slow)]
)
def test_maintenance_completions_cancels_and_linked_requests_never_deadlock(
    kernel, another, rounds
):
    crowd = Crowd(rounds)
    for name, limit in zip(crowd.NAMES, (None, 2, 3), strict=True):
        kernel.register_resource(name, capacity=3, tenant_limit=limit, lease_ttl=seconds(10))
    with ThreadPoolExecutor(8) as pool:
        parts = [crowd.ask, crowd.ask, crowd.work, crowd.work, *[crowd.maintain] * 4]
        threads = [pool.submit(part, another(), random.Random(n)) for n, part in enumerate(parts)]
        try:
            for thread in threads[:4]:
                thread.result()
        finally:
            crowd.done.set()
    for thread in threads[4:]:
        thread.result()

    kernel.advance(10)
    assert crowd.faults + kernel.recover().inconsistent == []
    worker, jobs = kernel.worker("last", crowd.NAMES), []
    while jobs := worker.exchange(jobs, want=9):
        pass
    assert kernel.rows("select busy, queued, delayed from coordinator.totals") == [(0, 0, 0)]
    ended = kernel.column("select id from coordinator.history where final order by id")
    assert ended == sorted(crowd.submitted)
