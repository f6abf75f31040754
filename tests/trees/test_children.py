import pytest
from psycopg.types.json import Jsonb

from tests.trees.kernel import Kernel, refused


def test_a_key_finds_the_same_child_and_lineage_comes_from_the_parent(kernel):
    root = kernel.start("root", tenant="acme", priority=7, tree_budget={"children": 2})
    child = kernel.spawn(root, "a", "middle", {"n": 1}, "one")
    assert kernel.spawn(root, "a", "middle", {"n": 1}, "one") == child
    middle = kernel.run("middle")
    leaf = kernel.spawn(middle, "a", "leaf", priority=1)  # the replay above was not charged

    assert (middle.tenant, middle.options["priority"]) == ("acme", 7)
    assert [(n.job, n.parent, n.root, n.depth) for n in kernel.rows("tree", id=root.id)] == [
        (root.id, None, root.id, 0),
        (child, root.id, root.id, 1),
        (leaf, child, root.id, 2),
    ]
    with refused("CO010", "too little children left: 2 of 2"):
        kernel.spawn(middle, "b", "leaf", tree_budget={"children": 100})


def test_refusals_name_the_cause_and_create_nothing(kernel):
    root = kernel.start("root", tenant="acme", max_tree_depth=2)
    kernel.spawn(root, "a", "middle", {"n": 1})
    middle = kernel.run("middle")
    kernel.spawn(middle, "again", "middle", recursive=True, max_tree_depth=50)
    deepest = kernel.run("middle")
    before = kernel.rows("tree", id=root.id)

    for sqlstate, match, job, arguments, options in [
        ("CO022", "other arguments", root, ("a", "middle", {"n": 2}), {}),
        ("CO022", 'the task "middle"', root, ("a", "leaf", {"n": 1}), {}),
        ("CO020", "among its own ancestors", root, ("b", "root"), {}),
        ("CO020", "among its own ancestors", deepest, ("b", "root"), {}),
        ("CO021", "depth 3; the root's max_tree_depth is 2", deepest, ("b", "leaf"), {}),
        ("22023", "its parent's tenant", root, ("b", "leaf"), {"tenant": "rival"}),
        ("22023", 'unknown option "root"', root, ("b", "leaf"), {"root": 1}),
        ("22023", "key must not be empty", root, ("", "leaf"), {}),
        ("CO001", "unknown resource", root, ("b", "leaf", {}, "nowhere"), {}),
    ]:
        with refused(sqlstate, match):
            kernel.spawn(job, *arguments, **options)
    with refused("CO022", "does not continue"):
        kernel.fan_out(root, "b", "leaf", 3, first_index=5)
    with refused("22023", "spawned nothing under the key"):
        kernel.as_job(root, "await_children", keys=["b"])
    with refused("CO002", "lease lost"):
        kernel.call("spawn", id=root.id, token=root.token + 1, key="b", task="leaf")
    for budget, match in [({"call": 1}, 'no "call"'), ({"calls": -1}, "from 0 to")]:
        with refused("22023", match):
            kernel.enqueue("root", tree_budget=budget)
    assert kernel.rows("tree", id=root.id) == before


@pytest.mark.parametrize("resource", ["one", "other"])
def test_a_waiting_parent_holds_nothing_and_spends_no_attempt(kernel, resource):
    root = kernel.start("root", "one", max_attempts=1)
    kernel.fan_out(root, "parts", "part", 3, resource, options={"backoff": 0})
    kernel.spawn(root, "unawaited", "monitor")
    kernel.suspend(root, ["parts"])
    assert kernel.call("why", id=root.id).gate == "children"

    kernel.end(kernel.run("part"), "failed")  # it will be tried again
    watcher = kernel.start("watcher")
    kernel.spawn(watcher, "a", "flaky")
    kernel.end(kernel.run("flaky"), "failed", error="for now")
    pending = kernel.as_job(watcher, "child_outcomes", key="a")
    assert (pending.state, pending.error) == (None, None)
    kernel.end(watcher, "cancelled")
    for n in range(3):
        assert kernel.state(root.id) == "suspended"
        kernel.end(kernel.run("part"), result={"n": n})
    again = kernel.run("root")
    assert kernel.as_job(again, "await_children", keys=["parts"]).status == "ready"
    outcomes = kernel.rows("child_outcomes", id=again.id, token=again.token, key="parts")
    assert [each.result for each in outcomes] == [{"n": 0}, {"n": 1}, {"n": 2}]
    kernel.end(again)
    kernel.end(kernel.run("monitor"))
    assert kernel.left_over() == {}


def test_no_order_of_a_childs_end_and_its_parents_suspension_loses_the_wake_up(kernel, connect):
    slow = Kernel(connect(autocommit=False))
    for order in ("child first", "child commits late", "parent commits late"):
        root = kernel.start("root", "one")
        kernel.spawn(root, "a", "part", resource="other")
        child = kernel.run("part")
        assert kernel.as_job(root, "await_children").status == "suspend"
        if order == "child first":
            kernel.end(child)
            kernel.end(root, "suspended")
        elif order == "child commits late":
            slow.end(child)
            kernel.end(root, "suspended")
        else:
            with kernel.conn.transaction():
                kernel.end(child)
                slow.end(root, "suspended")  # it sees the child run, and finds its ledger taken
        slow.conn.commit()
        kernel.take("nothing")  # any turn on the child's resource
        kernel.end(kernel.run("root"))
    assert kernel.left_over() == {}


@pytest.mark.direct
def test_a_letter_left_undelivered_wakes_a_worker_that_went_idle_meanwhile(kernel, connect):
    slow, worker = Kernel(connect(autocommit=False)), Kernel(connect())
    root = kernel.start("root", "one")
    kernel.spawn(root, "a", "part", resource="other")
    child = kernel.run("part")
    kernel.suspend(root)
    with kernel.conn.transaction():
        kernel.call("recover", resource="one")
        slow.end(child)  # it finds the parent's ledger taken, and no idle worker
    worker.call("register_worker", owner="w", resources=["one"], tasks={"root": {}})
    worker.call("listen", owner="w")
    reply = worker.call("exchange", owner="w", want=1)
    assert (reply.jobs, reply.wake_in is None or reply.wake_in > 60) == ([], True)
    slow.conn.commit()
    kernel.call("ping", owner="w", payload="the last")
    (first, *_) = worker.conn.notifies(timeout=60, stop_after=1)
    assert first.payload == '{"work": true}'


def test_a_sleep_is_counted_from_its_first_call(kernel, clock):
    job = kernel.start("nap", "one", max_attempts=1)
    first = kernel.as_job(job, "sleep", key="z", duration="1 hour")
    kernel.end(job, "suspended")
    clock.advance(3599)
    assert kernel.take("nap") == []
    clock.advance(1)
    again = kernel.as_job(kernel.run("nap"), "sleep", key="z", duration="1 hour")
    assert (first.status, again.status, again.wake_at) == ("suspend", "ready", first.wake_at)


def test_cancellation_goes_down_the_tree_and_no_further(kernel):
    bystander = kernel.start("root")
    spared = kernel.spawn(bystander, "a", "spared", resource="one")
    root = kernel.start("root")
    kernel.spawn(root, "a", "middle", resource="other")
    middle = kernel.run("middle")
    kernel.spawn(middle, "runs", "runner", resource="other")
    kernel.fan_out(middle, "many", "leaf", 1200, "one")  # more than one sweep
    kernel.end(middle)  # the way down leads through a job that has ended
    runner = kernel.run("runner")
    kernel.spawn(root, "b", "waiter")
    kernel.suspend(root, ["b"])

    assert kernel.call("cancel", id=root.id).status == "cancelled"
    assert kernel.as_job(runner, "renew").cancel_requested
    with refused("CO023", "can spawn no more"):
        kernel.spawn(runner, "late", "leaf")
    kernel.end(runner, "cancelled")
    kernel.take("nothing")
    assert {(t.task, t.state): t.jobs for t in kernel.rows("tree_totals", id=root.id)} == {
        ("leaf", "cancelled"): 1200,
        ("middle", "completed"): 1,
        ("runner", "cancelled"): 1,
        ("waiter", "cancelled"): 1,
    }
    assert kernel.state(spared) == "queued"

    kernel.end(bystander)
    assert kernel.state(spared) == "queued"
    assert kernel.call("cancel", id=bystander.id).status == "cancelled"
    assert kernel.left_over() == {}


def test_one_budget_covers_the_whole_tree(kernel):
    root = kernel.start("root", tree_budget={"calls": 3, "credits": 10, "retries": 1})
    kernel.fan_out(root, "parts", "part", 2, options={"backoff": 0, "max_attempts": 9})
    first, second = kernel.take("part", want=2)
    for job in (root, first, first):
        kernel.as_job(job, "charge_tree", reservation="r", charges={"calls": 1, "credits": 4})
    with refused("CO010", "credits left: 8 of 10"):
        kernel.as_job(second, "charge_tree", reservation="r", charges={"calls": 1, "credits": 4})
    kernel.as_job(second, "charge_tree", reservation="r", charges={"calls": 1})

    kernel.end(first, "failed")
    kernel.end(second, "failed", error="boom")
    assert (kernel.state(first.id), kernel.state(second.id)) == ("queued", "failed")
    ending = kernel.call("inspect", id=second.id).details
    assert ending["cause"] == "budget"
    assert "retries left: 1 of 1" in ending["error"]
    assert "boom" in ending["error"]


def test_a_tree_is_forgotten_with_its_history(kernel, clock):
    root = kernel.start("root")
    kernel.spawn(root, "a", "part")
    kernel.as_job(root, "sleep", key="z", duration="0")
    kernel.end(kernel.run("part"))
    kernel.end(root)
    for days, kept in [(29, 3), (3, 0)]:
        clock.advance(days * 86400)
        kernel.call("prune_history")
        kernel.call("maintain")
        assert sum(map(kernel.count, ("_spawn", "_timer", "_replay"))) == kept


def test_a_runners_children_take_its_labels_unless_they_are_for_others(kernel):
    kernel.call("register_resource", name="lab", per_host=1)
    kernel.call("set_host", resource="lab", host="h1")
    kernel.call("set_host", resource="lab", host="h2")
    kernel.enqueue("root", labels=["Linux"])
    runner = kernel.call("create_token", kind="runner", workspace="default")
    session = kernel.call("register_runner", token=runner.id, labels=Jsonb(["linux"]))[0]
    kernel.call("claim_job", session=session["session_id"])
    root = kernel.conn.execute("select * from coordinator.leases").fetchone()

    kernel.spawn(root, "a", "plain")
    kernel.spawn(root, "b", "null", labels=None)
    kernel.spawn(root, "c", "elsewhere", resource="other")
    kernel.fan_out(root, "d", "paged", 1, is_last=False)
    kernel.fan_out(root, "d", "paged", 2, first_index=1)
    kernel.spawn(root, "e", "own", labels=["gpu"])
    kernel.spawn(root, "f", "for_workers", labels=[])
    kernel.spawn(root, "g", "gang", resource="lab", hosts=2)
    kernel.spawn(root, "h", "pinned", release="v2")
    assert kernel.conn.execute(
        "select task, labels from coordinator.queue order by id"
    ).fetchall() == [
        *((task, ["linux"]) for task in ("plain", "null", "elsewhere", *["paged"] * 3)),
        ("own", ["gpu"]),
        *((task, None) for task in ("for_workers", "gang", "pinned")),
    ]

    on_worker = kernel.run("for_workers")
    kernel.spawn(on_worker, "a", "leaf")
    kernel.spawn(on_worker, "b", "leaf", labels=[])
    assert len(kernel.take("leaf", want=2)) == 2
