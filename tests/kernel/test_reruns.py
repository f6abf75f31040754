"""Attempts that are not counted, what bounds them, and what bounds a worker's reply."""

import pytest

from tests.kernel.calls import ids, refused, seconds

LOST = ("interrupted", "lease_expired")
HOUR = 3600


class Crew:
    """Workers that are started again whenever they die."""

    def __init__(self, kernel, resources=("gpu",)):
        self.kernel, self.resources, self.deaths = kernel, resources, 0

    def start(self):
        return self.kernel.worker(f"w{self.deaths}", self.resources, lease_ttl=seconds(10))

    def die(self):
        self.deaths += 1
        self.kernel.advance(11)
        self.kernel.recover()

    def work(self, poison, width):
        """Each worker dies as soon as it holds a job of `poison`."""
        worker, jobs = self.start(), []
        while self.kernel.unfinished(worker.owner):
            jobs = worker.exchange(jobs, want=width)
            if not jobs:
                self.kernel.advance(3600)  # past any backoff
            elif poison & set(ids(jobs)):
                self.die()
                worker, jobs = self.start(), []


def final_states(kernel):
    return dict(kernel.rows("select id, state from coordinator.history where final"))


@pytest.mark.parametrize(("max_attempts", "deaths"), [(2, 3), (3, 3), (5, 5), (25, 25)])
def test_a_job_that_kills_its_worker_uses_only_its_own_attempts(kernel, max_attempts, deaths):
    kernel.register_resource("gpu", capacity=8)
    poison, *others = kernel.enqueue_copies(8, max_attempts=max_attempts)
    crew = Crew(kernel)
    crew.work({poison}, 8)
    assert final_states(kernel) == {poison: "interrupted"} | dict.fromkeys(others, "completed")
    assert crew.deaths == deaths
    assert max(len(kernel.attempts(id)) for id in others) <= 6


def test_many_such_jobs_on_several_resources(kernel):
    everything = []
    for name in ("gpu", "cpu"):
        kernel.register_resource(name, capacity=4)
        everything += kernel.enqueue_copies(20, name)
    poison = set(everything[::5])
    Crew(kernel, ("gpu", "cpu")).work(poison, 8)
    assert final_states(kernel) == {
        id: "interrupted" if id in poison else "completed" for id in everything
    }


def test_a_neighbours_crash_does_not_take_a_last_attempt(kernel):
    kernel.register_resource("gpu", capacity=8)
    flaky = kernel.enqueue("work", resource="gpu", max_attempts=2)
    crew = Crew(kernel)
    worker = crew.start()
    worker.exchange(worker.exchange(want=1), state="failed", delay=0)
    once = kernel.enqueue("work", resource="gpu", max_attempts=1)
    assert ids(worker.exchange(want=2)) == [flaky, once]
    crew.die()
    assert kernel.waiting() == [flaky]
    assert kernel.attempts(once) == [LOST]  # it asked never to start twice


@pytest.fixture
def suspects(kernel):
    """Two jobs that are to run alone."""
    kernel.register_resource("gpu", capacity=8)
    suspects, crew = kernel.enqueue_copies(2), Crew(kernel)
    for _ in range(2):
        crew.start().exchange(want=2)
        crew.die()
    return suspects


def test_a_suspect_waits_for_its_worker_to_empty_and_keeps_it(kernel, suspects):
    older, later = (kernel.enqueue("work", resource="gpu", priority=p) for p in (1000, 0))
    worker = kernel.worker(lease_ttl=seconds(9))
    first = worker.exchange(want=8)
    assert ids(first) == [older]
    assert worker.reply.wake_in <= 3  # asking keeps its lease alive
    assert worker.exchange(want=7) == []
    alone = worker.exchange(first, want=8)
    assert ids(alone) == suspects[:1]
    assert worker.exchange(want=7) == []
    assert "alone" in kernel.why(suspects[1]).reason
    alone = worker.exchange(alone, want=8)
    assert ids(alone) == suspects[1:]
    assert ids(worker.exchange(alone, want=8)) == [later]


def test_a_suspect_does_not_wait_for_ever_and_prefers_an_empty_worker(kernel, suspects):
    kernel.enqueue("work", resource="gpu", priority=1000)
    busy, empty = kernel.worker("busy"), kernel.worker("empty")
    busy.exchange(want=1)
    kernel.pause("gpu")
    for worker in (busy, empty):
        worker.exchange(want=4)
    kernel.resume("gpu")
    assert (ids(empty.exchange(want=4)), busy.exchange(want=4)) == (suspects[:1], [])
    kernel.advance(300)
    assert ids(busy.exchange(want=4)) == suspects[1:]


def test_a_job_cancelled_before_it_is_fetched_never_starts(kernel):
    kernel.register_resource("gpu", capacity=1)
    worker = kernel.worker()
    worker.exchange(want=1)
    job = kernel.enqueue("work", resource="gpu")
    kernel.recover()
    assert kernel.cancel(job).status == "running"
    assert worker.exchange(want=1) == []
    assert kernel.attempts(job) == [("cancelled", "cancelled")]


def test_no_caller_can_ask_for_a_worker_of_its_own(kernel):
    for name in ("alone", "losses", "refused_since"):
        with refused("22023", "unknown option"):
            kernel.enqueue("work", options={name: True})


def test_a_reply_is_bounded_in_bytes_and_the_rest_follows(kernel):
    kernel.register_resource("gpu", unlimited=True)
    queued = kernel.column("""select coordinator.enqueue('work', jsonb_build_object('text', repeat('x', 1040000)), 'gpu')
        from generate_series(1, 20)""")  # noqa: E501
    worker = kernel.worker(lease_ttl=seconds(10))
    first = worker.exchange(want=100)
    assert (ids(first), worker.reply.wake_in) == (queued[:9], 0)
    assert ids(worker.exchange(first, want=100)) == queued[9:18]
    kernel.advance(11)
    kernel.recover()  # the two that it never got were not tried
    spent = "select spent, options ? 'losses' from coordinator._waiting order by id"
    assert [tuple(row) for row in kernel.rows(spent)] == [(0, True)] * 9 + [(0, False)] * 2


def refuse_after(kernel, worker, hours, step=None):
    """Let time pass, run the job, and end that attempt in backpressure."""
    kernel.advance(hours * HOUR)
    jobs = worker.exchange(want=1)
    if step:
        kernel.record_step(jobs[0]["id"], jobs[0]["token"], step)
    worker.exchange(jobs, state="interrupted", cause="backpressure", delay=1)
    return kernel.inspect(jobs[0]["id"]).status


def test_backpressure_that_never_stops_ends_the_job_after_a_day(kernel):
    kernel.register_resource("gpu", capacity=1)
    job, worker = kernel.enqueue("work", resource="gpu"), kernel.worker()
    # The day starts at the first refusal, and again whenever the job gets something done.
    assert refuse_after(kernel, worker, 100) == "queued"
    assert refuse_after(kernel, worker, 30, step="page-1") == "queued"
    assert refuse_after(kernel, worker, 23) == "queued"
    assert refuse_after(kernel, worker, 1) == "terminal"
    assert kernel.attempts(job)[-1] == ("interrupted", "backpressure")
    assert kernel.retry(job).status == "queued"
    assert refuse_after(kernel, worker, 30) == "queued"
