"""Serial keys and locks, in SQL."""

import pytest
from psycopg.types.json import Jsonb

from tests.trees.kernel import Kernel, refused


def ids(jobs):
    return sorted(job.id for job in jobs)


def all_clear(kernel):
    return kernel.left_over() == {} and kernel.count("_serial_holder") == 0


def test_a_key_keeps_its_order_over_tasks_and_priorities_and_holds_up_no_other(kernel):
    first = kernel.enqueue("a", serial_key="k")
    second = kernel.enqueue("b", serial_key="k", priority=100)
    third = kernel.enqueue("a", serial_key="k", priority=200)
    others = [
        kernel.enqueue("a", serial_key="other"),
        kernel.enqueue("a", serial_key="k", tenant="t"),
        kernel.enqueue("a", "other", serial_key="k"),
        kernel.enqueue("a"),
    ]
    running = kernel.take("a", "b", want=10)
    assert ids(running) == [first, *others]
    why = kernel.call("why", id=third)
    assert (why.gate, why.reason) == (
        "serial_key",
        f"it waits for its turn under its serial key, behind {first} and 1 more",
    )
    for expected in ([second], [third], []):
        for job in running:
            kernel.end(job)
        running = kernel.take("a", "b", want=10)
        assert ids(running) == expected
    assert all_clear(kernel)


def test_the_first_of_a_key_is_explained_like_any_job_before_a_turn_has_seen_it(kernel):
    first, second = (kernel.enqueue("a", serial_key="k") for _ in range(2))
    assert [kernel.call("why", id=id).gate for id in (first, second)] == ["no_worker", "serial_key"]


def test_a_job_keeps_its_turn_through_a_retry_a_sleep_and_a_lost_worker(kernel, clock):
    first = kernel.enqueue("a", serial_key="k", backoff=10, max_attempts=3, lease_ttl=30)
    second = kernel.enqueue("a", serial_key="k")
    kernel.end(kernel.run("a"), "failed")
    assert kernel.take("a") == []
    clock.advance(10)
    job = kernel.run("a")
    kernel.as_job(job, "sleep", key="nap", duration="1 hour")
    kernel.end(job, "suspended")
    assert kernel.take("a") == []
    clock.advance(3600)
    assert kernel.run("a").id == first
    clock.advance(31)
    job = kernel.run("a", want=2)
    assert (job.id, job.attempt) == (first, 4)
    kernel.end(job, "failed")  # for good
    kernel.end(job := kernel.run("a"))
    assert job.id == second
    assert all_clear(kernel)


def test_each_request_has_no_more_company_than_its_own_limit_allows(kernel):
    shared = [kernel.enqueue("a", serial_key="k", serial_limit=3) for _ in range(4)]
    alone = kernel.enqueue("a", serial_key="k")
    last = [kernel.enqueue("a", serial_key="k", serial_limit=3) for _ in range(2)]
    running = kernel.take("a", want=10)
    assert ids(running) == shared[:3]
    kernel.end(running.pop())
    running += [kernel.run("a", want=10)]
    while running:
        assert kernel.take("a") == []
        kernel.end(running.pop())
    kernel.end(job := kernel.run("a", want=10))
    assert job.id == alone
    assert ids(kernel.take("a", want=10)) == last


@pytest.mark.parametrize("leaves", ["cancel", "queue_timeout"])
@pytest.mark.parametrize("holder", [False, True])
def test_a_request_that_leaves_the_line_lets_the_next_go(kernel, clock, leaves, holder):
    if not holder:  # then it is the limit of 1 that keeps the next one back
        kernel.start("a", serial_key="k", serial_limit=2)
    leaver = kernel.enqueue("unserved", serial_key="k", queue_timeout=5)
    following = kernel.enqueue("a", serial_key="k", serial_limit=2)
    assert kernel.take("a") == []
    kernel.call("cancel", id=leaver) if leaves == "cancel" else clock.advance(5)
    assert kernel.run("a").id == following


def test_requests_whose_time_is_up_together_get_no_turn(kernel, clock):
    holder = kernel.call("lock", name="n")
    lapsed = [kernel.call("lock", name="n", lease_ttl=f"{ttl} s").id for ttl in range(1, 6)]
    live = kernel.call("lock", name="n", lease_ttl="60 s")
    clock.advance(11)
    kernel.end(holder)
    assert kernel.call("inspect", id=live.id).status == "admitted"
    assert {kernel.call("inspect", id=id).details["cause"] for id in lapsed} == {"waiter_lapsed"}


@pytest.mark.slow
def test_a_turn_makes_a_bounded_number_of_holders_and_leaves_none_out(kernel):
    for key in range(100):
        options = {"serial_key": str(key), "serial_limit": 52}
        kernel.call("enqueue_many", task="a", args=Jsonb([{}] * 53), options=options)
    with kernel.conn.transaction(force_rollback=True):
        kernel.conn.execute("""
            set local search_path = coordinator;
            select from _open((_find_resource('default')).id) v,
                _pass_turns(v.r, v.l, array(select distinct line from _waiting), null)""")
        assert kernel.count("_serial_holder") == 5000
    kernel.call("recover")
    assert kernel.count("_serial_holder") == 5200


def test_a_job_keeps_its_place_while_it_waits_for_a_time_or_a_dependency(kernel, clock):
    target = kernel.start("target", "other")
    line = [
        kernel.enqueue("a", serial_key="k", **options)
        for options in ({"delay": 60}, {"depends_on": [target.id]}, {})
    ]
    assert kernel.take("a") == []
    assert kernel.call("why", id=line[0]).gate == "time"
    clock.advance(60)
    kernel.end(kernel.run("a"))
    assert kernel.take("a") == []
    assert kernel.call("why", id=line[1]).gate == "dependencies"
    kernel.end(target)
    for id in line[1:]:
        kernel.end(job := kernel.run("a", want=2))
        assert job.id == id
    assert all_clear(kernel)


def test_a_retry_by_hand_waits_for_the_holder_and_goes_before_later_jobs(kernel):
    failed = kernel.start("a", serial_key="k", max_attempts=1)
    kernel.end(failed, "failed")
    holder = kernel.start("a", serial_key="k")
    kernel.enqueue("a", serial_key="k")
    kernel.call("retry", id=failed.id)
    assert kernel.take("a") == []
    kernel.end(holder)
    assert kernel.run("a", want=2).id == failed.id


def test_an_open_transaction_holds_nobody_up_and_its_job_joins_when_it_commits(kernel, connect):
    slow = Kernel(connect(autocommit=False))
    late = slow.enqueue("a", serial_key="k")
    holder = kernel.start("a", serial_key="k")
    slow.conn.commit()
    assert kernel.take("a") == []
    kernel.end(holder)
    assert kernel.run("a").id == late


def test_a_long_line_does_not_crowd_out_a_later_key(kernel):
    kernel.call(
        "enqueue_many", task="a", args=Jsonb([{}] * 50), resource="one", options={"serial_key": "k"}
    )
    running = kernel.run("a")
    later = kernel.enqueue("a", "one", serial_key="later")
    kernel.end(running)
    assert kernel.run("a").id == later


def test_a_key_works_with_other_limits_and_not_on_the_resources_in_also(kernel, co):
    co.set_tenant("default", "t", slot_limit=1)
    first, second = (
        kernel.enqueue("a", serial_key="k", tenant="t", also={"one": 1}) for _ in range(2)
    )
    other = kernel.enqueue("a", serial_key="j", tenant="t")
    for id in (first, other, second):
        kernel.end(job := kernel.run("a", want=3))
        assert job.id == id
    assert all_clear(kernel)


def test_a_line_counts_against_the_maximum_depth(kernel, co):
    co.register_resource("one", max_depth=2)
    for _ in range(3):
        kernel.enqueue("a", "one", serial_key="k")
    with refused("CO004", "is full"):
        kernel.enqueue("a", "one", serial_key="k")


def test_a_descendant_cannot_have_the_key_that_its_ancestor_holds(kernel):
    root = kernel.start("root", serial_key="k")
    kernel.spawn(root, "child", "child", serial_key="j")
    with refused("CO020", f"serial key of its ancestor {root.id}"):
        kernel.spawn(kernel.run("child"), "grandchild", "grandchild", serial_key="k")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"serial_key": "k" * 256}, "serial_key must be text of 1 to 255 characters"),
        ({"serial_key": ""}, "serial_key must be text of 1 to 255"),
        ({"serial_limit": 1}, "serial_limit needs a serial_key"),
        ({"serial_key": "k", "serial_limit": 0}, "serial_limit must be a whole number from 1"),
    ],
)
def test_bad_options_are_refused(kernel, options, message):
    with refused("22023", message):
        kernel.enqueue("a", **options)


def test_a_lock_is_fair_and_fenced_and_outlives_dead_holders_and_waiters(kernel, clock):
    holder, lapsing, second, third = (
        kernel.call("lock", name="n", lease_ttl=f"{ttl} s") for ttl in (20, 10, 60, 60)
    )
    assert [each.status for each in (holder, second)] == ["admitted", "queued"]
    assert kernel.call("lock", name="another").status == "admitted"
    clock.advance(21)
    assert kernel.call("admission_status", id=third.id).status == "queued"
    assert kernel.call("inspect", id=lapsing.id).details["cause"] == "waiter_lapsed"
    second = kernel.call("admission_status", id=second.id)
    assert second.token > holder.token
    with refused("CO002", "lease lost"):
        kernel.as_job(holder, "assert_fence")
    kernel.end(second)
    assert kernel.call("inspect", id=third.id).status == "admitted"


@pytest.mark.parametrize("call", ["poll_tickets", "admission_status"])
def test_a_waiter_whose_connection_is_gone_is_passed_over_until_it_asks(kernel, call):
    holder = kernel.call("lock", name="n")
    gone = kernel.call("lock", name="n", owner="gone", options={"attached": True})
    live = kernel.call("lock", name="n")
    kernel.end(holder)
    kernel.end(kernel.call("admission_status", id=live.id))
    assert kernel.call("inspect", id=gone.id).status == "queued"
    arguments = {"ids": [gone.id], "attached": False} if call == "poll_tickets" else {"id": gone.id}
    assert kernel.call(call, **arguments).status == "admitted"


def test_the_locks_resource_takes_no_job(kernel):
    kernel.call("lock", name="n")
    with refused("22023", "is for locks"):
        kernel.enqueue("a", "coordinator:locks", serial_key="n")


def take_turns(kernel, count):
    kernel.conn.execute(
        """select (coordinator.release(id, token)).status
        from generate_series(1, %s) n, coordinator.acquire(
            'other', priority => n * 0, options => '{"serial_key": "k"}')""",
        [count],
    )


def test_a_busy_key_costs_no_more_under_an_old_snapshot(kernel, connect):
    def entries_read():
        query = "select pg_stat_get_xact_tuples_returned('coordinator._waiting_line'::regclass)"
        with kernel.conn.transaction():
            before = kernel.conn.execute(query).fetchone()[0]
            take_turns(kernel, 1)
            return kernel.conn.execute(query).fetchone()[0] - before

    old = connect(autocommit=False)
    old.execute("set transaction isolation level repeatable read; select 1")
    for _ in range(12):
        take_turns(kernel, 50)
    assert 0 < entries_read() < 400  # from the start, each of its searches would read 600


@pytest.mark.parametrize("folded", [False, True])
def test_a_late_commit_below_a_busy_keys_floor_still_goes_first(kernel, connect, folded):
    slow = Kernel(connect(autocommit=False))
    late = slow.enqueue("a", "other", serial_key="k")
    while not kernel.count("_serial_floor"):
        take_turns(kernel, 20)
    holder = kernel.start("a", "other", serial_key="k")
    slow.conn.commit()
    kernel.enqueue("a", "other", serial_key="k")
    if folded:
        kernel.call("recover")
    kernel.end(holder)
    assert kernel.run("a", want=2).id == late
    assert kernel.take("a") == []


def test_statistics_of_one_long_line_do_not_make_other_keys_read_it(kernel):
    line = {"task": "b", "args": Jsonb([{}] * 3000), "options": {"serial_key": "long"}}
    kernel.call("enqueue_many", **line)
    kernel.call("recover")
    kernel.conn.execute("analyze coordinator._waiting")
    query = "select pg_stat_get_xact_tuples_returned('coordinator._waiting_pkey'::regclass)"
    with kernel.conn.transaction():
        before = kernel.conn.execute(query).fetchone()[0]
        take_turns(kernel, 100)
        kernel.call("why", id=kernel.enqueue("a", serial_key="k"))
        assert kernel.conn.execute(query).fetchone()[0] - before < 2000
