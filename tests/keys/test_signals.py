"""Signals, in SQL."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg.types.json import Jsonb

from tests.support import wait_until
from tests.trees.kernel import Kernel, refused


def send(kernel, id, payload=None, name="go", **more):
    return kernel.call("signal", id=id, name=name, payload=Jsonb(payload), **more).status


def wait(kernel, job, name="go", **more):
    answer = kernel.as_job(job, "wait_for_signal", name=name, **more)
    return answer.details["payload"] if answer.status == "ready" else answer.status


def states(kernel):
    return sorted(row.state for row in kernel.conn.execute("table coordinator.signals"))


@pytest.mark.parametrize("when", ["before it starts", "before it suspends", "while suspended"])
@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_signal_arrives_whenever_it_commits(kernel, connect, when, in_transaction):
    id = kernel.enqueue("a", "one")
    sender = Kernel(connect(autocommit=False))
    if in_transaction:
        send(sender, id, {"by": "finance"})

    def commit_if(now):
        if when == now:
            if not in_transaction:
                send(sender, id, {"by": "finance"})
            sender.conn.commit()
            kernel.call("recover")

    commit_if("before it starts")
    job = kernel.run("a")
    if when != "before it starts":
        assert wait(kernel, job) == "suspend"
        commit_if("before it suspends")
        kernel.end(job, "suspended")
        commit_if("while suspended")
        job = kernel.run("a")
    assert wait(kernel, job) == {"by": "finance"}
    kernel.end(job)
    assert (kernel.left_over(), states(kernel)) == ({}, ["received"])


def test_a_waiting_job_holds_no_slot_and_no_other_signal_wakes_it(kernel, connect):
    job = kernel.start("a", "one")
    wait(kernel, job)
    kernel.end(job, "suspended")
    send(kernel, job.id, name="other")
    rolled_back = Kernel(connect(autocommit=False))
    send(rolled_back, job.id)
    rolled_back.conn.rollback()
    kernel.end(kernel.start("a", "one"))
    assert kernel.take("a") == []
    why = kernel.call("why", id=job.id)
    assert (why.gate, why.reason) == ("signal", 'it is suspended until it gets the signal "go"')
    assert (kernel.state(job.id), states(kernel)) == ("suspended", ["awaited", "kept"])


def test_each_signal_answers_one_wait_and_each_replay_of_that(kernel):
    job = kernel.start("a", backoff=0)
    sent = [send(kernel, job.id, payload) for payload in ({"a": 1, "b": 2}, 2, {"b": 2, "a": 1})]
    sent += [send(kernel, job.id, 2, idempotency_key="again") for _ in range(2)]
    assert sent == ["sent", "sent", "repeated", "sent", "repeated"]
    for _ in range(2):
        assert [wait(kernel, job, key=key) for key in "1234"] == [{"a": 1, "b": 2}, 2, 2, "suspend"]
        kernel.end(job, "failed")
        job = kernel.run("a")
    with refused("CO014", "another payload"):
        send(kernel, job.id, 3, idempotency_key="again")


@pytest.mark.parametrize(("key", "answer"), [("other", 2), ("same", 1)])
def test_waits_at_the_same_moment_share_a_signal_only_if_they_are_one(kernel, connect, key, answer):
    job = kernel.start("a")
    assert wait(kernel, job, key="same") == "suspend"
    for payload in (1, 2):
        send(kernel, job.id, payload)
    first, second = Kernel(connect(autocommit=False)), Kernel(connect())
    assert wait(first, job, key="same") == 1
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(wait, second, job, key=key)
        blocked = "select from pg_locks where pg_backend_pid() = any(pg_blocking_pids(pid))"
        wait_until(lambda: first.conn.execute(blocked).rowcount)
        first.conn.commit()
        assert waiting.result() == answer


def test_a_signal_for_a_runners_job_brings_the_service(kernel):
    job = kernel.enqueue("a", labels=["linux"])
    kernel.call("advance_runner_jobs")
    send(kernel, job)
    kernel.call("advance_runner_jobs")
    assert kernel.count("_mail") == 0


@pytest.mark.parametrize(("after", "answers"), [(59, [1, "suspend"]), (61, ["timeout", 1])])
def test_a_signal_is_in_time_by_when_it_was_sent(kernel, clock, after, answers):
    job = kernel.start("a")
    wait(kernel, job, timeout="1 minute")
    kernel.end(job, "suspended")
    clock.advance(after)
    send(kernel, job.id, 1)
    clock.advance(600)
    job = kernel.run("a")
    assert [wait(kernel, job, timeout="1 minute"), wait(kernel, job, key="next")] == answers


def test_a_timeout_counts_from_the_first_call_and_replays_get_it_too(kernel, clock):
    job = kernel.start("a", backoff=0)
    wait(kernel, job, timeout="1 minute")
    kernel.end(job, "suspended")
    clock.advance(59)
    assert kernel.take("a") == []
    clock.advance(1)
    job = kernel.run("a")
    assert wait(kernel, job, timeout="1 minute") == "timeout"
    send(kernel, job.id, "late")
    kernel.end(job, "failed")
    job = kernel.run("a")
    assert wait(kernel, job, timeout="1 minute") == "timeout"
    assert wait(kernel, job, key="second") == "late"
    assert states(kernel) == ["received", "timed_out"]


def test_a_repeat_is_safe_after_the_end_and_all_goes_with_the_history(kernel, clock, co):
    job = kernel.start("a")
    send(kernel, job.id, 1)
    wait(kernel, job)
    kernel.end(job)
    assert send(kernel, job.id, 1) == "repeated"
    with refused("CO033", f'job {job.id} has ended as completed, and cannot get the signal "go"'):
        send(kernel, job.id, 2)
    for _ in range(3):
        clock.advance(400 * 86400)
        kernel.conn.execute("call coordinator.run_maintenance()")
    assert (kernel.count("_signal"), kernel.count("_signal_wait")) == (0, 0)


def test_bad_signals_and_waits_are_refused(kernel):
    job = kernel.start("a", capabilities=["run.child"])
    with refused("CO008", "unknown request 999"):
        send(kernel, 999)
    with refused("22023", "is a ticket"):
        send(kernel, kernel.call("acquire", resource="one").id)
    with refused("CO009", "the limit is 255"):
        send(kernel, job.id, name="n" * 256)
    with refused("CO009", "the payload is .* the limit is 1048576"):
        send(kernel, job.id, "x" * 2**20)
    with refused("CO051", 'lacks the capability "event.wait"'):
        wait(kernel, job)
    with refused("22023", "from 0 seconds"):
        wait(kernel, kernel.start("a"), timeout="-1 s")
    assert states(kernel) == []
