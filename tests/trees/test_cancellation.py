"""Once cancel has returned no descendant starts, and a retry brings the whole tree back."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wait_until
from tests.trees.kernel import RESOURCES, refused

MANY = 2100  # more than the turns of one call sweep


def totals(kernel, root):
    return {(t.task, t.state): t.jobs for t in kernel.rows("tree_totals", id=root.id)}


def settle(kernel):
    while kernel.count("_mail"):
        kernel.call("recover")


def wide_tree(kernel, resource="default", count=MANY, **options):
    root = kernel.start("root", **options)
    children = kernel.fan_out(root, "many", "leaf", count, resource)
    kernel.suspend(root)
    return root, children


@pytest.mark.large
@pytest.mark.parametrize("resource", ["default", "one"])
def test_no_descendant_starts_while_a_large_tree_is_swept(kernel, resource):
    root, children = wide_tree(kernel, resource, 3100, tenant="acme")
    same_task = kernel.enqueue("leaf", resource, tenant="acme")
    kernel.call("cancel", id=root.id)
    assert "which it descends from" in kernel.call("why", id=children[-1]).reason
    assert kernel.call("why", id=same_task).gate == "cancelling"
    started = []
    while kernel.count("_mail"):
        started += kernel.take("leaf", want=50)
    assert [job.id for job in started] == [same_task]
    assert totals(kernel, root) == {("leaf", "cancelled"): 3100}


@pytest.mark.large
@pytest.mark.parametrize(("task", "tenant"), [("other", "acme"), ("leaf", "zenith")])
def test_a_sweep_holds_back_no_other_task_or_tenant(kernel, task, tenant):
    root, _ = wide_tree(kernel, count=3100, tenant="acme")
    other = kernel.enqueue(task, tenant=tenant)
    kernel.call("register_worker", owner="w", resources=["default"], tasks={task: {}})
    kernel.call("cancel", id=root.id)
    assert [job["id"] for job in kernel.call("exchange", owner="w", want=5).jobs] == [other]
    assert kernel.count("_mail")


def test_a_child_that_its_worker_has_not_fetched_is_taken_back(kernel):
    kernel.call("register_worker", owner="idle", resources=["one"], tasks={"leaf": {}})
    kernel.call("exchange", owner="idle", want=1)
    root, (child,) = wide_tree(kernel, "one", 1)
    kernel.call("recover")
    assert kernel.state(child) == "running"
    kernel.call("cancel", id=root.id)
    assert kernel.call("exchange", owner="idle", want=1).jobs == []
    assert kernel.state(child) == "cancelled"
    assert kernel.left_over() == {}


@pytest.mark.large
def test_running_descendants_are_told_at_once_whatever_is_ahead(kernel):
    large, _ = wide_tree(kernel, count=3100)
    root = kernel.start("root", "one")
    kernel.spawn(root, "a", "part")
    part = kernel.run("part")
    kernel.call("cancel", id=large.id)
    kernel.call("cancel", id=root.id)
    assert kernel.as_job(part, "renew").cancel_requested


@pytest.mark.direct
def test_cancel_waits_for_a_turn_that_could_start_a_descendant(kernel, connect):
    root, (child,) = wide_tree(kernel, "one", 1)
    turn, canceller = connect(autocommit=False), connect()
    turn.execute("select coordinator.recover('one')")
    with ThreadPoolExecutor() as pool:
        cancelling = pool.submit(canceller.execute, "select coordinator.cancel(%s)", [root.id])
        blockers = "select pg_blocking_pids(%s)", [canceller.info.backend_pid]
        wait_until(lambda: kernel.conn.execute(*blockers).fetchone()[0])
        turn.commit()
        cancelling.result()
    assert kernel.state(child) == "cancelled"


def test_a_spawn_that_commits_after_the_cancel_is_undone(kernel, connect):
    root = kernel.start("root")
    kernel.spawn(root, "a", "middle")
    middle, spawner = kernel.run("middle"), connect(autocommit=False)
    spawner.execute("select coordinator.spawn(%s, %s, 'late', 'leaf')", [middle.id, middle.token])
    kernel.call("cancel", id=root.id)
    with refused("CO023", "can spawn no more"):
        spawner.commit()
    assert kernel.take("leaf") == []


@pytest.mark.large
@pytest.mark.parametrize("swept_first", [True, False])
def test_a_retry_brings_a_large_tree_back(kernel, swept_first):
    root, children = wide_tree(kernel, "other")
    kernel.call("cancel", id=root.id)
    if swept_first:
        settle(kernel)
    assert kernel.call("retry", id=root.id).status == "queued"
    replay = kernel.run("root", resources=["default"])
    outcomes = kernel.rows(
        "child_outcomes", id=root.id, token=replay.token, key="many", first_index=MANY - 1
    )
    assert [(o.child, o.state) for o in outcomes] == [(children[-1], None)]
    kernel.suspend(replay)
    settle(kernel)
    assert totals(kernel, root) == {("leaf", "queued"): MANY}
    assert kernel.state(root.id) == "suspended"
    assert [job.id for job in kernel.take("leaf", want=2)] == children[:2]


def test_a_retry_brings_back_what_the_cancellation_ended_and_nothing_else(kernel):
    root = kernel.start("root")
    ids = {name: kernel.spawn(root, name, name) for name in ("done", "failed", "unwanted", "slow")}
    ids["first"] = kernel.spawn(root, "first", "first", resource="one")
    ids["second"] = kernel.spawn(root, "second", "second", depends_on=[ids["first"]])
    ids["late"] = kernel.spawn(root, "late", "late", delay=3600)
    done = kernel.run("done")
    ids["grandchild"] = kernel.spawn(done, "a", "grandchild", resource="other")
    kernel.end(done)
    while failing := kernel.take("failed"):
        kernel.end(failing[0], "interrupted")
    kernel.call("cancel", id=ids["unwanted"])
    slow = kernel.run("slow")
    ids["below"] = kernel.spawn(slow, "a", "below", resource="one")
    kernel.suspend(root)

    kernel.call("cancel", id=root.id)
    kernel.call("retry", id=root.id)
    kernel.end(slow, "cancelled")  # it stops only after the retry
    settle(kernel)
    assert {name: kernel.state(id) for name, id in ids.items()} == {
        "done": "completed",
        "failed": "interrupted",
        "unwanted": "cancelled",
        "slow": "queued",
        "below": "queued",
        "first": "queued",
        "second": "blocked",
        "late": "delayed",
        "grandchild": "queued",
    }


@pytest.mark.large
def test_one_child_can_be_retried_or_cancelled_while_its_tree_is_on_the_move(kernel):
    root, children = wide_tree(kernel, count=3100)
    kernel.call("cancel", id=root.id)
    assert kernel.call("retry", id=children[0]).status == "queued"
    assert kernel.count("_mail")
    settle(kernel)
    assert kernel.state(children[0]) == "queued"

    kernel.call("retry", id=root.id)
    assert kernel.state(children[-1]) == "cancelled"  # not back yet
    assert kernel.call("cancel", id=children[-1]).status == "cancelled"
    settle(kernel)
    assert totals(kernel, root) == {("leaf", "queued"): 3099, ("leaf", "cancelled"): 1}


@pytest.mark.large
def test_a_second_cancel_stands_when_a_child_stops_only_then(kernel):
    large, _ = wide_tree(kernel, "other", 3100)
    root = kernel.start("root")
    kernel.spawn(root, "a", "slow", resource="other")
    slow = kernel.run("slow")
    kernel.suspend(root)
    kernel.call("cancel", id=root.id)
    kernel.call("retry", id=root.id)
    kernel.call("cancel", id=large.id)  # whose letter holds the next one up
    kernel.call("cancel", id=root.id)
    kernel.end(slow, "cancelled")
    settle(kernel)
    assert kernel.state(slow.id) == "cancelled"


@pytest.mark.large
def test_a_tree_that_was_cancelled_by_filter_comes_back_with_its_root(kernel):
    root, _ = wide_tree(kernel, "one", 250, mission="m")
    page = kernel.call("cancel_where", filter={"mission": "m"})
    last = kernel.call("cancel_where", filter={"mission": "m"}, from_id=page.next_id)
    assert (page.changed + last.changed, last.next_id) == (251, None)
    kernel.call("retry", id=root.id)
    assert totals(kernel, root) == {("leaf", "queued"): 250}


@pytest.mark.large
@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_cancels_and_retries_ends_with_the_whole_tree_done(kernel, seed):
    """Each job has two children, the second after the first, down to depth 3."""
    rng, running, completed = random.Random(seed), [], Counter()
    kernel.conn.execute(  # so that letters overtake and wait for each other
        "create or replace function coordinator._tree_jobs_per_turn() returns integer"
        f" language sql return {rng.choice([1, 2, 1000])}"
    )
    root, cancelled = kernel.enqueue("node", recursive=True), False

    def work(job):
        depth = job.options.get("depth", 0)
        if kernel.as_job(job, "renew").cancel_requested:
            return kernel.end(job, rng.choice(["cancelled", "failed"]))
        before = []
        for key in "ab" if depth < 3 else "":
            place = RESOURCES[(job.id + len(before)) % 3]
            before = [kernel.spawn(job, key, "node", {}, place, recursive=True, depends_on=before)]
        if kernel.as_job(job, "await_children").status == "suspend":
            return kernel.end(job, "suspended")
        for key in "ab" if depth < 3 else "":
            assert kernel.as_job(job, "child_outcomes", key=key).state == "completed"
        completed[job.id] += 1
        return kernel.end(job)

    for step in range(400):
        if kernel.state(root) == "completed":
            break
        if cancelled and (step > 80 or rng.random() < 0.6):
            cancelled = kernel.call("retry", id=root).status != "queued"
        elif step < 80 and rng.random() < 0.25:
            kernel.call("cancel", id=root)
            cancelled = True
        started = kernel.take("node", want=3)
        assert not (cancelled and started)
        running += started
        if running and rng.random() < 0.7:
            work(running.pop(rng.randrange(len(running))))
    assert list(completed.values()) == [1] * 15
    assert kernel.left_over() == {}
