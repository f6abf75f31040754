import pytest

from tests.trees.kernel import Kernel, refused


def test_a_job_waits_for_all_of_its_dependencies(kernel, clock):
    done = kernel.start("first")
    kernel.end(done)
    near, far = kernel.enqueue("near", "one", backoff=0), kernel.enqueue("far", "other")
    job = kernel.enqueue("last", "one", depends_on=[done.id, near, far, far], queue_timeout=10)
    kernel.end(kernel.run("near"), "failed")  # not for good
    kernel.end(kernel.run("far"))
    clock.advance(60)  # its queue timeout has not begun
    assert kernel.take("last") == []
    assert kernel.call("why", id=job).reason == f"it depends on {near}, which must end first"
    kernel.end(kernel.run("near"))
    kernel.end(kernel.run("last"))
    assert kernel.left_over() == {}


@pytest.mark.parametrize("already", [False, True])
def test_each_failure_policy_and_a_retry_by_hand(kernel, already):
    target = kernel.start("target", "other", max_attempts=1)
    never = kernel.enqueue("never")
    if already:
        kernel.end(target, "failed")
    cancelled = kernel.enqueue("job", "one", depends_on=[target.id, never])
    failed = kernel.enqueue("job", depends_on=[target.id], on_dependency_failure="fail")
    anyway = kernel.enqueue("job", depends_on=[target.id], on_dependency_failure="run")
    second_hand = kernel.enqueue("job", "other", depends_on=[cancelled])
    if not already:
        kernel.end(target, "failed")
    kernel.take("nothing")

    states = [kernel.state(job) for job in (cancelled, failed, anyway, second_hand)]
    assert states == ["cancelled", "failed", "queued", "cancelled"]
    assert kernel.call("inspect", id=failed).details["error"] == (
        f"it depends on {target.id}, which ended as failed"
    )
    kernel.call("retry", id=target.id)
    kernel.call("retry", id=failed)
    assert kernel.state(failed) == "blocked"
    kernel.end(kernel.run("target"))
    assert kernel.state(failed) == "queued"


def test_a_dependency_may_end_while_the_enqueue_is_uncommitted(kernel, connect):
    target = kernel.start("target", "other")
    slow = Kernel(connect(autocommit=False))
    first = slow.enqueue("first", "one", depends_on=[target.id])
    slow.enqueue("second", depends_on=[first])
    kernel.end(target)
    slow.conn.commit()
    kernel.end(kernel.run("first", resources=["one"]))
    kernel.end(kernel.run("second", resources=["default"]))
    assert kernel.left_over() == {}


def test_what_a_job_unblocks_raises_its_priority(kernel, clock):
    plain = kernel.enqueue("job", "one")
    needed = kernel.enqueue("job", "one", unblocks=0)
    dependents = [kernel.enqueue("later", "other", depends_on=[needed]) for _ in range(2)]

    def queue():
        kernel.take("nothing")
        query = "select id, unblocks from coordinator.queue where task = 'job' order by position"
        return [tuple(row) for row in kernel.conn.execute(query)]

    assert queue() == [(needed, 2), (plain, 0)]
    for dependent in dependents:
        kernel.call("cancel", id=dependent)
    assert queue() == [(plain, 0), (needed, 0)]
    kernel.enqueue("later", "other", depends_on=[needed])
    assert kernel.run("job").id == needed


def test_unknown_ids_and_cycles_are_refused_and_the_tree_is_unharmed(kernel):
    left, right = kernel.start("left"), kernel.start("right")
    for sqlstate, match, options in [
        ("CO008", "unknown request 999", {"depends_on": [left.id, 999]}),
        ("CO008", 'tenant "acme" has none', {"depends_on": [left.id], "tenant": "acme"}),
        ("22023", 'must hold ids, not "x"', {"depends_on": ["x"]}),
        ("22023", "must be a JSON array", {"depends_on": 1}),
        ("CO009", "the limit is 3000", {"depends_on": [1] * 3001}),
        ("22023", "cancel, fail or run", {"on_dependency_failure": "skip"}),
    ]:
        with refused(sqlstate, match):
            kernel.enqueue("job", **options)

    after_left = kernel.enqueue("job", depends_on=[left.id])
    kernel.spawn(right, "a", "job", depends_on=[after_left])
    for target in (left.id, after_left, right.id):
        with refused("CO020", f"cycle: the child would wait for {target},"):
            kernel.spawn(left, "a", "job", depends_on=[target])
    sibling = kernel.spawn(left, "a", "job")
    kernel.spawn(left, "b", "job", depends_on=[sibling])

    kernel.end(left)
    kernel.end(right)
    for _ in range(4):
        kernel.end(kernel.run("job"))
    assert kernel.left_over() == {}
