"""The job that the database enqueues when another fails for good."""

import pytest

from tests.trees.kernel import refused


def test_only_the_last_failure_is_reported_with_the_tenant_and_no_more_authority(kernel):
    handler = {"task": "alert", "resource": "other", "options": {"priority": 7}}
    options = {"max_attempts": 2, "backoff": 0, "tenant": "t", "capabilities": ["run.progress"]}
    id = kernel.call("enqueue", task="a", args={"n": 1}, options=options | {"on_failure": handler})[
        0
    ]
    for _ in range(2):
        assert kernel.take("alert") == []
        kernel.end(kernel.run("a"), "failed", error="boom")
    alert = kernel.run("alert", want=2)
    assert alert.args["failure"] == {
        "id": id,
        "task": "a",
        "resource": "default",
        "tenant": "t",
        "attempt": 2,
        "state": "failed",
        "cause": "error",
        "error": "boom",
        "args": {"n": 1},
    }
    assert kernel.as_job(alert, "job_authority").capabilities == ["run.progress"]
    query = "select resource, tenant, priority, failure_of from coordinator.leases"
    assert kernel.conn.execute(query).fetchall() == [("other", "t", 7, id)]


@pytest.mark.parametrize("cause", ["lease_expired", "deadline"])
def test_it_fires_with_no_worker_there_to_do_it(kernel, clock, cause):
    if cause == "deadline":
        kernel.enqueue("a", "one", queue_timeout=5, on_failure="alert")
    else:  # and by the worker's declaration, since the job was enqueued by name
        kernel.enqueue("a", "one")
        declared = {"a": {"on_failure": "alert", "max_attempts": 1}}
        kernel.call("register_worker", owner="w", resources=["one"], tasks=declared)
        kernel.call("exchange", owner="w", want=1)
    clock.advance(601)
    kernel.call("recover")
    assert kernel.run("alert").args["failure"]["cause"] == cause


def test_a_cancellation_is_no_failure(kernel):
    kernel.call("cancel", id=kernel.enqueue("a", on_failure="alert"))
    running = kernel.start("a", on_failure="alert")
    kernel.call("cancel", id=running.id)
    kernel.end(running, "failed")
    assert kernel.left_over() == {}


@pytest.mark.parametrize("change", ["drain", "drop_resource", "too heavy"])
def test_the_handler_is_enqueued_whatever_has_changed_since(kernel, co, change):
    handler = {"task": "alert", "resource": "other", "options": {"weight": 2}}
    job = kernel.start("a", max_attempts=1, on_failure=handler)
    co.register_resource("other", 1) if change == "too heavy" else getattr(co, change)("other")
    kernel.end(job, "failed")
    assert kernel.conn.execute("select task from coordinator.queue").fetchall() == [("alert",)]


@pytest.mark.parametrize("refusal", ["priority", "suspended", "weight"])
def test_a_handler_that_is_refused_something_keeps_its_key_and_its_attempts(kernel, co, refusal):
    co.set_workspace("acme")
    asked = {"priority": {"priority": 500}, "suspended": {}, "weight": {"weight": 2}}[refusal]
    options = {"serial_key": "k", "max_attempts": 1, **asked}
    handler = {"task": "alert", "resource": "one", "options": options}
    job = kernel.start("a", tenant="acme", max_attempts=1, on_failure=handler)
    if refusal == "suspended":
        co.set_workspace("acme", state="suspended")
    kernel.end(job, "failed")
    kernel.end(kernel.run("alert"), "failed")
    query = "select serial_key, priority, retry_at from coordinator.history where task = 'alert'"
    assert kernel.conn.execute(query).fetchall() == [("k", 0, None)]


def test_a_handler_is_enqueued_though_its_own_handler_has_lost_its_resource(kernel, co):
    co.register_resource("gone", 1)
    handler = {"task": "alert", "options": {"on_failure": {"task": "page", "resource": "gone"}}}
    job = kernel.start("a", max_attempts=1, on_failure=handler)
    co.drop_resource("gone")
    kernel.end(job, "failed")
    assert kernel.run("alert").args["failure"]["task"] == "a"


def test_handlers_that_fail_do_not_go_round_in_a_circle(kernel):
    declared = {"a": {"on_failure": "a", "max_attempts": 1}}
    kernel.call("register_worker", owner="w", resources=["default"], tasks=declared)
    kernel.enqueue("a")
    reply = kernel.call("exchange", owner="w", want=1)
    for _ in range(2):
        [job] = reply.jobs
        kernel.call("release", id=job["id"], token=job["token"], state="failed")
        reply = kernel.call("exchange", owner="w", want=1, seen=reply.seen)
    assert reply.jobs == []


def test_a_handler_with_a_unique_key_is_merged_and_large_arguments_are_left_out(kernel):
    options = {"max_attempts": 1, "on_failure": {"task": "alert", "options": {"unique_key": "k"}}}
    for _ in range(2):
        kernel.call("enqueue", task="a", args={"s": "x" * (2**20 - 20)}, options=options)
        kernel.end(kernel.run("a"), "failed")
    assert kernel.run("alert", want=2).args["failure"]["args"] is None


@pytest.mark.parametrize(
    ("handler", "code", "message"),
    [
        (5, "22023", "on_failure must be a task's name"),
        ({"name": "alert"}, "22023", "on_failure must be a task's name"),
        ({"task": "alert", "resource": "none"}, "CO001", "unknown resource"),
        ({"task": "alert", "options": {"colour": 1}}, "22023", "unknown option"),
        ({"task": "alert", "options": {"debounce": 1}}, "22023", "debounce needs a unique_key"),
        ({"task": "alert", "options": {"tenant": "x"}}, "22023", "without the option tenant"),
    ],
)
def test_a_bad_handler_is_refused_at_the_enqueue(kernel, handler, code, message):
    with refused(code, message):
        kernel.enqueue("a", on_failure=handler)


def test_a_handler_outlasts_the_queue_timeout_that_failed_its_job(kernel, co, clock):
    co.register_resource("default", queue_timeout=5)
    kernel.enqueue("a", on_failure="alert")
    for _ in range(2):
        clock.advance(6)
        kernel.call("recover")
    assert kernel.run("alert").args["failure"]["cause"] == "deadline"
