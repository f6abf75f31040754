"""Retention keeps what a live or retryable job needs, and look-ups lock few of history's days."""

import pytest
from psycopg.types.json import Jsonb

from coordinator.db.schema import migration
from tests.promises import frozen
from tests.support import wait_until
from tests.support.clock import Clock
from tests.trees.kernel import Kernel

DAY = 86400


def make_every_day_busy(conn):
    conn.execute(
        "create or replace function coordinator._quiet_size() returns bigint language sql return 0"
    )


@pytest.fixture(params=["quiet", "busy"])
def pass_days(request, kernel, clock):
    """Lets time pass, by way of a day on which history is filed but has not expired."""
    if request.param == "busy":
        make_every_day_busy(kernel.conn)
    clock.advance((DAY / 2 - clock.now.timestamp()) % DAY)  # to noon, so that no minute ends a day

    def pass_days(days):
        for seconds in (2 * DAY, (days - 2) * DAY, 60):
            clock.advance(seconds)
            kernel.conn.execute("call coordinator.run_maintenance()")

    return pass_days


def known(kernel, *ids):
    return [kernel.call("inspect", id=id).status != "unknown" for id in ids]


def fail(kernel, task, **options):
    job = kernel.start(task, max_attempts=1, **options)
    kernel.end(job, "failed")
    return job.id


@pytest.mark.large
def test_a_sleeping_parent_finds_its_children_and_steps_and_then_all_goes(kernel, pass_days):
    root = kernel.start("root")
    child = kernel.spawn(root, "a", "part", resource="one")
    kernel.end(kernel.run("part"), result={"answer": 42})
    kernel.as_job(root, "record_step", name="s", result={"kept": True})
    kernel.as_job(root, "sleep", key="z", duration="100 days")
    kernel.end(root, "suspended")
    bystander = fail(kernel, "bystander")
    pass_days(45)
    assert known(kernel, child, bystander) == [True, False]
    assert kernel.call("why", id=root.id).reason.startswith("it sleeps until")
    assert kernel.conn.execute("table coordinator.retention").fetchone().oldest_at is None
    pass_days(60)

    replay = kernel.run("root")
    assert kernel.as_job(replay, "child_outcomes", key="a").result == {"answer": 42}
    assert kernel.as_job(replay, "recorded_steps").result == {"kept": True}
    kernel.end(replay)
    assert kernel.count("history") == 3
    pass_days(32)
    pass_days(2)
    tables = ("history", "_step", "_spawn", "_replay", "_retryable", "_history_block")
    assert [table for table in tables if kernel.count(table)] == []
    assert kernel.conn.execute("select sum(attempts) from coordinator.hourly_use").fetchone() == (
        4,
    )


@pytest.mark.large
def test_a_failed_parent_keeps_its_tree_for_as_long_as_it_can_be_retried(kernel, pass_days):
    root = kernel.start("root", max_attempts=1)
    child = kernel.spawn(root, "a", "part")
    kernel.end(kernel.run("part"))
    kernel.as_job(root, "sleep", key="z", duration="20 days")
    kernel.end(root, "suspended")
    pass_days(20)
    kernel.end(kernel.run("root"), "failed")
    pass_days(26)
    assert known(kernel, root.id, child) == [True, True]
    pass_days(6)
    assert known(kernel, root.id, child) == [False, False]


@pytest.mark.large
def test_a_live_child_keeps_the_ancestors_through_which_it_is_cancelled(kernel, pass_days):
    root = kernel.start("root")
    child = kernel.spawn(root, "a", "part", delay=100 * DAY)
    kernel.end(root)
    pass_days(45)
    assert kernel.call("cancel", id=root.id).status == "cancelled"
    assert kernel.state(child) == "cancelled"


@pytest.mark.large
def test_a_retried_job_sees_how_its_dependencies_ended(kernel, pass_days):
    green = kernel.start("green")
    kernel.end(green)
    red = fail(kernel, "red")
    pass_days(20)
    blocked = kernel.enqueue("deploy", depends_on=[red])
    cleared = kernel.enqueue("deploy", depends_on=[green.id])
    kernel.call("cancel", id=cleared)
    pass_days(20)
    last = kernel.enqueue("announce", depends_on=[blocked])
    pass_days(20)  # only `last` is within the retention, and needs `blocked`, which needs `red`
    assert known(kernel, red, blocked, last, green.id, cleared) == [True] * 3 + [False] * 2
    kernel.call("retry", id=blocked)
    assert kernel.take("deploy") == []
    assert kernel.call("inspect", id=blocked).details["error"].endswith("ended as failed")


@pytest.mark.large
def test_a_dependency_that_completed_long_ago_still_lets_a_retry_run(kernel, pass_days):
    green = kernel.start("green")
    kernel.end(green)
    pass_days(20)
    job = kernel.enqueue("deploy", depends_on=[green.id])
    kernel.call("cancel", id=job)
    pass_days(26)
    kernel.call("retry", id=job)
    assert kernel.run("deploy").id == job


def test_a_dependency_whose_history_is_gone_does_not_count_as_completed(kernel):
    red = fail(kernel, "red")
    job = kernel.enqueue("deploy", depends_on=[red])
    kernel.call("recover")
    kernel.conn.execute("delete from coordinator._history where id = %s", [red])
    kernel.call("retry", id=job)
    assert kernel.take("deploy") == []
    assert "whose history is gone" in kernel.call("inspect", id=job).details["error"]


def test_a_dependency_that_is_not_committed_yet_is_not_pruned(kernel, clock, connect, pass_days):
    green = kernel.start("green")
    kernel.end(green)
    pass_days(3)
    clock.advance(30 * DAY)
    caller = Kernel(connect(autocommit=False))
    job = caller.enqueue("deploy", depends_on=[green.id])
    assert kernel.call("prune_history").prune_history == 0
    caller.conn.commit()
    pass_days(2)
    assert kernel.run("deploy").id == job


@pytest.mark.large
def test_a_batch_keeps_every_line_while_one_is_unfinished(kernel, pass_days):
    kernel.call("create_batch", name="b", resource="default", directory="/")
    lines = Jsonb([{"line": n, "command": "true"} for n in (1, 2)])
    kernel.call("add_batch_lines", batch="b", lines=lines)
    kernel.end(kernel.run("shell:b"))
    pass_days(45)
    kernel.call("prune_batches")
    summary = kernel.call("batch_summary", batch="b").batch_summary
    assert (summary["completed"], summary["unfinished"], summary["forgotten"]) == (1, 1, 0)


def test_a_receipt_stays_for_the_job_that_may_ask_again(kernel, pass_days):
    job = kernel.start("root")
    asking = {"operation": "charge", "key": {"order": 1}}
    claim = kernel.as_job(job, "claim_receipt", **asking)
    kernel.as_job(job, "complete_receipt", receipt=claim.receipt, lease=claim.lease)
    kernel.as_job(job, "sleep", key="z", duration="44 days")
    kernel.end(job, "suspended")
    pass_days(45)
    replay = kernel.run("root")
    assert kernel.as_job(replay, "claim_receipt", **asking).status == "completed"
    kernel.end(replay)
    pass_days(32)
    assert kernel.count("receipts") == 0


def test_a_key_ends_with_its_request(kernel, pass_days):
    kernel.conn.execute("select coordinator.set_retention('2 days')")
    first = kernel.call("enqueue", task="t", idempotency_key="k").enqueue
    kernel.end(kernel.run("t"))
    pass_days(2)
    assert kernel.call("enqueue", task="t", idempotency_key="k").enqueue == first
    pass_days(2)
    again = kernel.call("enqueue", task="t", idempotency_key="k").enqueue
    assert known(kernel, first, again) == [False, True]


def test_a_snapshot_from_before_a_move_still_finds_the_attempt(kernel, clock, connect):
    id = fail(kernel, "t")
    reader = Kernel(connect())
    reader.conn.execute("begin isolation level repeatable read; select 1")
    clock.advance(2 * DAY)
    kernel.conn.execute("call coordinator.run_maintenance()")
    assert kernel.count("_archive") == 1
    assert known(reader, id) == [True]
    reader.conn.execute("commit")
    wait_until(lambda: kernel.call("prune_history") and partitions(kernel) == 2)


def test_a_day_stays_open_for_a_turn_that_has_not_committed(kernel, clock, connect):
    make_every_day_busy(kernel.conn)
    fail(kernel, "t", resource="one")
    id = kernel.enqueue("t", "one")
    slow = Kernel(connect(autocommit=False))
    slow.call("cancel", id=id)
    clock.advance(2 * DAY)
    kernel.conn.execute("call coordinator.run_maintenance()")
    slow.conn.commit()
    assert known(Kernel(connect()), id) == [True]


def test_the_archive_has_the_columns_of_history(sql):
    def columns(table):
        return [c.name for c in sql.execute(f"table coordinator.{table}").description]

    assert columns("_history") == columns("_archive") == columns("_attempts")


def partitions(kernel):
    query = "select count(*) from pg_inherits where inhparent = 'coordinator._history'::regclass"
    return kernel.conn.execute(query).fetchone()[0]


def end_a_job_each_day(kernel, clock, days):
    """Returns the first, which is retried and ends again on the last day."""
    kernel.conn.execute("select coordinator.set_retention('500 days')")
    first = kernel.call("enqueue", task="t", idempotency_key="k").enqueue
    kernel.call("cancel", id=first)
    for _ in range(days):
        clock.advance(DAY)
        kernel.conn.execute("select coordinator.cancel(coordinator.enqueue('t'))")
    kernel.call("retry", id=first)
    kernel.call("cancel", id=first)
    return first


LOOKUPS = [
    "select inspect(%(id)s)",
    "select why(%(id)s)",
    "select watch('me', array[%(id)s])",
    "select retry(%(id)s)",
    "select cancel(%(id)s)",
    "select release(%(id)s, 1)",
    "select tree(%(id)s)",
    "select reachable_requests(array[%(id)s])",
    "select enqueue('t', idempotency_key => 'k')",
    "select enqueue('t', options => jsonb_build_object('depends_on', array[%(id)s]))",
    "select retry_where(jsonb_build_object('since', _now()))",
    "select * from history_of(%(id)s)",
    "select * from schedules",
    "select * from vitals()",
]


def history_locks(conn, query, id):
    """How many of history's tables and indexes a query locks."""
    with conn.transaction(force_rollback=True):
        conn.execute("set local search_path = coordinator")
        assert conn.execute(query, {"id": id}).description
        return conn.execute("""
            select count(distinct relation) from pg_locks
            where pid = pg_backend_pid() and relation::regclass::text ~ '^_(history|archive)'
        """).fetchone()[0]


def assert_few_locks(conn, id, queries=LOOKUPS, most=32):
    locks = {query: history_locks(conn, query, id) for query in queries}
    assert {query: count for query, count in locks.items() if count > most} == {}


LENGTHS = [pytest.param(25, marks=pytest.mark.large), pytest.param(400, marks=pytest.mark.slow)]


@pytest.mark.parametrize("days", LENGTHS)
def test_a_lookup_locks_few_of_many_busy_days(kernel, clock, co, days):
    make_every_day_busy(kernel.conn)
    first = end_a_job_each_day(kernel, clock, days)
    assert_few_locks(kernel.conn, first)  # before any maintenance
    kernel.conn.execute("call coordinator.run_maintenance()")
    assert partitions(kernel) > days
    assert_few_locks(kernel.conn, first + days // 2)
    assert [entry.attempt for entry in co.history(id=first)] == [1, 2]
    assert len(list(co.history(id=range(first, first + days + 1)))) == days + 2

    kernel.conn.execute("select coordinator.set_retention('1 day')")
    clock.advance(60)
    kernel.conn.execute("call coordinator.run_maintenance()")
    assert partitions(kernel) <= 4


@pytest.mark.parametrize("days", LENGTHS)
def test_quiet_days_keep_no_partition(kernel, clock, days):
    first = end_a_job_each_day(kernel, clock, days)
    before = kernel.conn.execute("table coordinator.history order by id, attempt").fetchall()
    kernel.conn.execute("call coordinator.run_maintenance()")
    assert (
        kernel.conn.execute("table coordinator.history order by id, attempt").fetchall() == before
    )
    assert_few_locks(kernel.conn, first, [*LOOKUPS, "select * from history where id = %(id)s"])


@pytest.mark.large
def test_a_busy_day_is_listed_in_parts(kernel, clock):
    make_every_day_busy(kernel.conn)
    first = fail(kernel, "t")
    kernel.conn.execute("""
        insert into coordinator._history (
            id, resource_id, attempt, spent, enqueued_at, ready_at, finished_at, weight, state,
            options)
        select id + 2 * n, resource_id, 1, 1, enqueued_at, ready_at, finished_at, 1, 'completed',
            '{}'
        from coordinator._history, generate_series(1, 20500) n""")
    clock.advance(2 * DAY)
    ids = [first + n for n in (0, 1, 39998, 40000, 40001, 41000)]
    for _ in range(2):
        kernel.call("maintain")
        assert known(kernel, *ids) == [True, False, True, True, False, True]


@pytest.mark.direct
@pytest.mark.usefixtures("template")  # which makes the roles that the dump names
@pytest.mark.parametrize("days", LENGTHS)
def test_the_history_of_format_1_is_found_kept_and_pruned(empty_dsn, connect, days):
    frozen.restore(empty_dsn, frozen.read(frozen.RELEASES / "0.1.0", "database.sql"))
    kernel = Kernel(connect(empty_dsn))
    clock = Clock(kernel.conn)
    clock.advance(-(days + 1) * DAY)
    kernel.conn.execute("select coordinator.register_resource('old')")
    red = kernel.enqueue("red", "old")
    kernel.call("cancel", id=red)
    first = end_a_job_each_day(kernel, clock, days)
    blocked = kernel.enqueue("deploy", "old", depends_on=[red])
    kernel.enqueue("root", "old")
    root = kernel.run("root", resources=["old"])
    child = kernel.spawn(root, "a", "part", resource="old")
    kernel.suspend(root)
    kernel.call("cancel", id=root.id)

    migration.upgrade(empty_dsn)
    kernel = Kernel(connect(empty_dsn))
    # A few days also hold the release's own attempts, and so span our ids. Which ones depends on
    # today's date, and each costs four locks.
    assert_few_locks(kernel.conn, first + days // 2, most=52)
    kernel.conn.execute("select coordinator.set_retention('5 days')")
    kernel.conn.execute("call coordinator.run_maintenance()")
    assert known(kernel, red, blocked, first + 1) == [True, True, False]
    kernel.call("retry", id=root.id)
    assert kernel.state(child) == "queued"


def test_history_of_shows_a_role_what_the_view_does(kernel):
    id = kernel.call("enqueue", task="t", args={"secret": 1}).enqueue
    kernel.call("cancel", id=id)
    query = "select args from coordinator.history_of(%s)"
    assert kernel.conn.execute(query, [id]).fetchall() == [({"secret": 1},)]
    with kernel.conn.transaction():
        role = "select role from coordinator._access where level = 'reader'"
        kernel.conn.execute(f"select set_config('role', ({role}), true)")
        assert kernel.conn.execute(query, [id]).fetchall() == [(None,)]
