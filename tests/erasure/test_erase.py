"""Erasing tenants, batches and chosen jobs, and what is answered afterwards."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg.types.json import Jsonb

from coordinator import (
    Coordinator,
    Erased,
    InvalidArgument,
    JobFailed,
    TooLarge,
    UnknownRequest,
    current_job,
)
from tests.erasure.marked import Marked, maintain_until, places, say, set_up, take
from tests.kernel.calls import Kernel, refused
from tests.support import pooling, wait_until

COUNTED = """
    select to_jsonb(ended) - '{args, result, error, cause, usage, command, metadata, agent,
        mission, assignment, execution, idempotency_key, serial_key, unique_key,
        erased_at, erased_by}'::text[]
    from coordinator.history ended order by id, attempt
"""


@pytest.fixture
def acme(kernel):
    set_up(kernel)
    return Marked(kernel, "acme", "MARKER")


def dump(dsn, postgres_bin):
    command = [postgres_bin / "pg_dump", "--data-only", "--schema=coordinator", pooling.direct(dsn)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def lines_with(marker, text):
    return sorted(
        line for line in text.splitlines() if marker in line or marker.encode().hex() in line
    )


def records(kernel):
    query = "select name, setting, new from coordinator.changes where kind = 'erasure' order by id"
    return [tuple(row) for row in kernel.rows(query)]


@pytest.mark.slow
def test_a_dump_has_none_of_the_tenants_text_and_others_were_admitted_meanwhile(
    acme, kernel, co, dsn, postgres_bin
):
    other = Marked(kernel, "other", "NEIGHBOUR")
    acme.ended(), acme.batch(), other.ended(), other.batch()
    ids = kernel.enqueue_many("bulk", Jsonb([acme.text] * 3000), options=acme.options())
    worker = kernel.worker("bulk", ["default"], ["bulk"])
    worker.exchange(worker.exchange(want=1000), result=acme.text)
    kernel.unregister_worker("bulk")
    maintain_until(kernel, lambda: not kernel.rows("table coordinator._progress"))
    acme.live()
    before = dump(dsn, postgres_bin)
    assert len(lines_with("MARKER", before)) > len(ids)

    done, admitted = threading.Event(), {"jobs": 0, "tickets": 0}
    with Coordinator(dsn) as busy, ThreadPoolExecutor(3) as pool:

        @busy.task(name="double")
        def double(number):
            return 2 * number

        def run_jobs():
            while not done.is_set():
                assert double.options(tenant="busy").enqueue(4).result(60) == 8
                admitted["jobs"] += 1

        def hold_tickets():
            while not done.is_set():
                with busy.acquire("default", tenant="busy", timeout=60):
                    admitted["tickets"] += 1

        def let_others_in(erasure):
            """No step is taken before more of both kinds have been admitted since the last."""
            seen = dict(admitted)
            wait_until(
                lambda: (
                    any(each.done() for each in load)
                    or all(admitted[kind] > seen[kind] for kind in seen)
                ),
                interval=0.001,
            )

        worker = busy.worker(2)
        working, *load = map(pool.submit, (worker.run, run_jobs, hold_tickets))
        try:
            erasure = co.erase(tenant="acme", wait=0, progress=let_others_in)
            acme.stop()
            maintain_until(kernel, lambda: not kernel.rows("table coordinator._erasing"))
        finally:
            done.set()
            try:
                [each.result() for each in load]
            finally:
                worker.stop(0)
        working.result()

    after = dump(dsn, postgres_bin)
    assert lines_with("MARKER", after) == []
    assert lines_with("NEIGHBOUR", after) == lines_with("NEIGHBOUR", before) != []
    assert erasure.requests > len(ids) and min(admitted.values()) > 40
    query = "select distinct state, erased_at from coordinator.history where tenant = 'busy'"
    assert kernel.rows(query) == [("completed", None)]
    assert kernel.recover().inconsistent == []


def test_counts_times_and_costs_stay(acme, kernel, co):
    acme.ended()
    queries = (
        COUNTED,
        "table coordinator.hourly_use order by 1, 2, 3, 4",
        "select id, tenant, kind, reserved, used from coordinator.charges order by id",
    )
    before = [kernel.rows(query) for query in queries]
    count = kernel.value("select count(distinct id) from coordinator.history")
    assert co.erase(tenant="acme").requests == count
    assert [kernel.rows(query) for query in queries] == before
    assert {row.erased_by for row in co.history()} == {"erasure"}
    counts = {"requests": count, "cancelled": 0, "schedules": 0, "finished": True}
    assert records(kernel) == [("acme", "tenant", counts)]


def test_a_dry_run_counts_the_same_and_changes_nothing(acme, kernel, co):
    acme.ended(), acme.live()
    acme.stop()
    before = places(kernel, "MARKER"), kernel.waiting(), kernel.rows("table coordinator.changes")
    planned = co.erase(tenant="acme", dry_run=True)
    assert (
        places(kernel, "MARKER"),
        kernel.waiting(),
        kernel.rows("table coordinator.changes"),
    ) == before
    for id in kernel.running():  # the lock's next holder
        kernel.cancel(id)
    erased = co.erase(tenant="acme", wait=0)
    assert planned.requests == erased.requests + len(erased.running)
    assert planned.schedules == erased.schedules == 1
    assert planned.cancelled == erased.cancelled + len(erased.running)


def test_jobs_go_with_their_descendants_gangs_and_failure_handlers(acme, kernel, co):
    ids = acme.ended()
    spared = Marked(kernel, "acme", "SPARED")
    spared.work(job := spared.start("spared"))
    kernel.release(*job, result=spared.text)
    before = places(kernel, "SPARED")
    assert co.erase(ids=ids, dry_run=True).requests == co.erase(ids=ids).requests > len(ids)
    assert co.erase(ids=ids, dry_run=True).requests == 0
    assert places(kernel, "MARKER") == set()
    assert places(kernel, "SPARED") == before
    assert records(kernel)[0][2]["ids"] == ids


def test_a_suspended_tree_goes_whole_and_tells_no_failure_handler(acme, kernel, co):
    root = acme.start("root", on_failure="alert")
    kernel.spawn_many(*root, "MARKER", "child", Jsonb([acme.text] * 60))
    kernel.await_children(*root)
    kernel.release(*root, "suspended")
    erasure = co.erase(ids=[root[0]])
    assert (erasure.requests, erasure.cancelled, kernel.waiting()) == (61, 61, [])
    assert places(kernel, "MARKER") == set()


@pytest.mark.parametrize("scope", ["tenant", "ids"])
def test_no_parent_wakes_to_find_its_children_cancelled(acme, kernel, co, scope):
    root = acme.start("root", on_failure="alert")
    children = kernel.spawn_many(*root, "MARKER", "child", Jsonb([acme.text] * 60)).children
    kernel.await_children(*root)
    kernel.release(*root, "suspended")
    later = kernel.enqueue_many("bulk", Jsonb([acme.text] * 40), options=acme.options())
    worker = kernel.worker("idle", ["default"], [acme.task("root")])

    def finds_no_work(erasure):
        assert not worker.exchange(want=1)

    scopes = {"tenant": "acme", "ids": [root[0], *children, *later]}
    assert co.erase(**{scope: scopes[scope]}, progress=finds_no_work).cancelled == 101


def test_a_parent_of_no_tenant_outlives_its_erased_child(acme, kernel, co):
    kernel.enqueue("parent")
    parent = take(kernel, "parent")
    kernel.spawn(*parent, "key", "child", acme.text, options=acme.options())
    assert co.erase(tenant="acme", wait=0).requests == 1
    assert not kernel.renew(*parent).cancel_requested


def test_a_batch_whose_ends_have_left_history_is_still_its_tenants(acme, kernel, co):
    kernel.create_batch("theirs", "default", "/NEIGHBOUR")
    lines = Jsonb([{"line": line, "command": "date"} for line in (1, 2, 3)])
    kernel.add_batch_lines("theirs", lines, options={"tenant": "other"})
    first, _, last = jobs = [take(kernel, "shell:theirs") for _ in range(3)]
    for job in jobs:
        kernel.release(*job)
    kernel.run("delete from coordinator._history where id in (%s, %s)", first[0], last[0])
    acme.enqueue("waits")
    co.erase(tenant="acme")
    assert places(kernel, "NEIGHBOUR") == {"_batch.directory"}
    co.erase(tenant="other")
    assert places(kernel, "NEIGHBOUR") == set()


def test_a_step_takes_a_bounded_amount_of_output(acme, kernel):
    jobs = [acme.start("prints") for _ in range(6)]
    for job in jobs:
        say(kernel, job, "MARKER")
        kernel.release(*job)
    kernel.run("update coordinator._output_stream set kept = 16 << 20")
    erasure = kernel.erase(ids=[id for id, _ in jobs]).erasure
    assert [kernel.erase(erasure=erasure).requests for _ in range(2)] == [4, 6]


def test_a_batch_goes_whole_and_cannot_be_resumed(acme, kernel, co):
    name = acme.batch()
    for dry_run in (True, False):
        erasure = co.erase(batch=name, dry_run=dry_run)
        assert (erasure.requests, erasure.cancelled) == (2, 1)
    assert places(kernel, "MARKER") == set()
    assert kernel.change_batch(name, "retry").changed == 0
    with refused("CO034", "has been erased"):
        kernel.open_batch(name)


def test_an_erased_job_has_no_result_output_or_retry(acme, kernel, co):
    done, failed = acme.start("done"), acme.start("failed")
    kernel.release(*done, result=acme.text)
    acme.fail(failed)
    co.erase(tenant="acme")
    with pytest.raises(Erased, match=f"job {done[0]} has no result: it has been erased"):
        co.job(done[0]).result()
    with pytest.raises(Erased, match="has no output"):
        list(co.job(done[0]).logs())
    with pytest.raises(Erased, match="cannot be retried"):
        co.retry(failed[0])
    assert kernel.retry_where({"tenant": "acme"}).changed == 0
    assert "it has been erased" in co.why(failed[0]).reason
    assert say(kernel, done, "MARKER").status == "lease_lost"
    with refused("CO033"):
        kernel.signal(failed[0], "MARKER")
    assert places(kernel, "MARKER") == set()


def test_a_parent_learns_that_its_child_was_erased(co, working):
    @co.task(name="child", resource="default")
    def child():
        return "secret"

    @co.task(name="parent")
    def parent():
        spawned = current_job().spawn("key", child.options(delay=3600))
        co.erase(ids=[spawned.id])
        return spawned.result()

    job = parent.enqueue()
    with working(), pytest.raises(JobFailed, match="it has been erased"):
        job.result(60)
    assert job.status().attempt <= 2


def test_a_running_job_is_told_to_stop_and_is_erased_when_it_has(acme, kernel, co):
    job = acme.start("runs")

    def stop_when_told(erasure):
        if erasure.running and kernel.running():
            assert kernel.renew(*job).cancel_requested
            assert records(kernel)[0][2]["finished"] is False
            kernel.release(*job, "failed", error="MARKER")

    erasure = co.erase(tenant="acme", progress=stop_when_told)
    assert (erasure.requests, erasure.cancelled, erasure.running) == (1, 1, [])
    assert places(kernel, "MARKER") == set()
    assert records(kernel)[0][2]["finished"] is True


def test_one_that_was_stopped_is_recorded_and_can_be_run_again(acme, kernel, co):
    kernel.enqueue_many("bulk", Jsonb([acme.text] * 600), options=acme.options())
    worker = kernel.worker("bulk", ["default"], ["bulk"])
    worker.exchange(worker.exchange(want=600))
    step = kernel.erase("acme")
    while not step.requests:
        step = kernel.erase(erasure=step.erasure)
    assert (step.requests, step.done) == (500, False)
    assert co.erase(tenant="acme").requests == 100
    assert places(kernel, "MARKER") == set()
    assert [(new["requests"], new["finished"]) for *_, new in records(kernel)] == [
        (500, False),
        (100, True),
    ]


def test_later_jobs_are_left_alone(acme, kernel):
    acme.enqueue("early")
    step = kernel.erase("acme")
    late = acme.enqueue("late")
    while not step.done:
        step = kernel.erase(erasure=step.erasure)
    assert kernel.waiting() == [late]


@pytest.fixture
def other(dsn):
    other = Kernel(dsn)
    with other.conn:
        yield other


def test_a_step_that_erases_holds_up_no_admission_and_a_retry_waits_for_it(acme, kernel, other):
    acme.fail(job := acme.start("failed"))
    erasure = kernel.erase(ids=[job[0]]).erasure
    assert kernel.begin().erase(erasure=erasure).requests == 1
    other.run("set statement_timeout = '20s'")
    other.finish(other.acquire("default", tenant="acme").id)
    other.enqueue("more", tenant="acme")
    other.release(*take(other, "more"))
    with other.blocked(lambda: other.retry(job[0]), by=kernel) as retried:
        kernel.commit()
        with refused("CO034"):
            retried.result()


def test_a_job_that_is_retried_first_is_cancelled_again(acme, kernel, other, co):
    acme.fail(job := acme.start("failed"))
    erasure = kernel.erase(ids=[job[0]]).erasure
    other.begin().retry(job[0])
    with kernel.blocked(lambda: kernel.erase(erasure=erasure), by=other) as waiting:
        other.commit()
        step = waiting.result()
    while not step.done or step.running:
        step = kernel.erase(erasure=erasure)
    assert kernel.attempts(job[0]) == [("failed", "error"), ("cancelled", "cancelled")]
    assert places(kernel, "MARKER") == set()


def test_what_an_open_transaction_adds_goes_later(acme, kernel, other, co):
    job = acme.start("prints")
    kernel.release(*job)
    say(other.begin(), job, "MARKER")
    co.erase(tenant="acme")
    kernel.maintain()
    other.commit()
    maintain_until(kernel, lambda: not places(kernel, "MARKER"))


@pytest.mark.parametrize(
    ("scope", "error", "message"),
    [
        ({}, InvalidArgument, "say what to erase"),
        ({"tenant": "acme", "ids": [1]}, InvalidArgument, "say what to erase"),
        ({"ids": []}, InvalidArgument, "must not be empty"),
        ({"ids": range(100_001)}, TooLarge, "the limit is 100000"),
        ({"tenant": ""}, InvalidArgument, "tenant"),
        ({"tenant": "Acme"}, InvalidArgument, "check its spelling"),
        ({"batch": "none"}, InvalidArgument, "unknown batch"),
        ({"ids": [1, 999]}, UnknownRequest, "unknown request 999: nothing was erased"),
        ({"tenant": "acme", "wait": "soon"}, InvalidArgument, "wait"),
    ],
)
def test_a_mistake_erases_nothing(acme, kernel, co, scope, error, message):
    id = acme.enqueue("waits")
    with pytest.raises(error, match=message):
        co.erase(**scope)
    assert (kernel.waiting(), records(kernel)) == ([id], [])
