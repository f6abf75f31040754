"""Changing the priority, time limit or start time of what waits, however it waits."""

import json
from datetime import timedelta

import pytest

from coordinator import AsyncCoordinator, InvalidArgument
from tests.support.command import run_inline
from tests.trees.kernel import refused

NOW = timedelta(0)


def seconds(count):
    return timedelta(seconds=count)


def update(kernel, id, **changes):
    answer = kernel.call("update", id=id, **changes)
    assert answer.status == "updated"
    return answer.details["started"]


def gate(kernel, id):
    return kernel.call("why", id=id).gate


def drain(kernel, task="a"):
    """Runs all that can run, one at a time, and gives their ids."""
    order = []
    while jobs := kernel.take(task):
        order.append(jobs[0].id)
        kernel.end(jobs[0])
    return order


@pytest.mark.parametrize("fair_share", [False, True])
def test_a_new_priority_keeps_the_place_in_time_and_holds_through_retries(
    co, kernel, clock, fair_share
):
    co.register_resource("one", fair_share=fair_share, aging=3600)
    ids = []
    for priority in (0, 5, 0, 5, 0):  # no turn has folded these
        ids.append(kernel.enqueue("a", "one", priority=priority, tenant="t", backoff=0))
        clock.advance(1)
    update(kernel, ids[2], priority=5)
    update(kernel, ids[1], priority=0)
    kernel.end(kernel.run("a"), "failed")
    assert drain(kernel) == [ids[n] for n in (2, 3, 0, 1, 4)]
    assert kernel.left_over() == {}


def test_a_ticket_that_now_goes_first_starts_at_once_with_its_new_limit(co, kernel):
    co.register_resource("other", max_time_limit=100)
    held = kernel.call("acquire", resource="other", owner="o")
    kernel.call("acquire", resource="other", owner="o", weight=2)
    light = kernel.call("acquire", resource="other", owner="o").id
    with refused("22023", "only a job has a start time"):
        update(kernel, light, delay=NOW)
    with refused("22023", "100"):
        update(kernel, light, priority=100, time_limit=seconds(101))
    assert not update(kernel, light, timeout=seconds(70))
    assert update(kernel, light, priority=100)
    assert co.inspect(light).details["time_limit"] == 70

    assert co.update(held.id, priority=1).status == "running"
    kernel.end(held)
    assert dict(co.update(held.id, priority=1)) == {
        "status": "ended",
        "details": {"state": "completed"},
    }
    assert co.update(10**6, priority=1).status == "not_found"


def test_a_jobs_limit_goes_up_and_down_under_either_name(co, kernel):
    co.register_resource("one", max_time_limit=100, default_time_limit=10)
    job = co.enqueue("a", resource="one", timeout=20, backoff=0)
    job.update(time_limit="1m")
    first = kernel.run("a")
    kernel.end(first, "failed")
    second = kernel.run("a")
    kernel.end(second, "failed")
    job.update(timeout=seconds(5))
    assert [each.options["timeout"] for each in (first, second, kernel.run("a"))] == [60, 60, 5]
    for changes, cause in [
        ({}, "nothing to update"),
        ({"weight": 2}, 'not "weight"'),
        ({"priority": 1.5}, "priority must be a whole number"),
        ({"timeout": 0}, "timeout must be a number of seconds"),
        ({"delay": -1}, "delay must be"),
        ({"timeout": 1, "time_limit": 2}, "the same limit"),
        ({"run_at": "2031-01-01T00:00:00"}, "with an offset"),
        ({"run_at": "2031-01-01T00:00:00Z", "delay": 1}, "not both"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            job.update(**changes)


def test_a_start_time_moves_the_place_and_the_queue_timeout(kernel, clock):
    delayed = kernel.enqueue("a", delay=1000)
    put_off = kernel.enqueue("a", queue_timeout=30, backoff=0)
    ready = kernel.enqueue("a", backoff=1000)
    late = kernel.enqueue("b", queue_timeout=5)
    clock.advance(10)
    assert kernel.call("update", id=late, delay=seconds(50)).status == "ended"
    update(kernel, put_off, delay=seconds(100))
    update(kernel, delayed, run_at=clock.now - seconds(3600))  # the past buys no place
    update(kernel, ready, delay=NOW)
    kernel.end(kernel.run("a"), "failed")
    assert gate(kernel, ready) == gate(kernel, put_off) == "time"
    update(kernel, ready, delay=NOW)  # its backoff ends, and it has its first place
    assert drain(kernel) == [ready, delayed]

    clock.advance(50)
    between = kernel.enqueue("a")
    clock.advance(79)
    first, second = kernel.take("a", want=2)
    kernel.end(second, "failed")
    kernel.end(first)
    assert (first.id, second.id, *drain(kernel)) == (between, put_off, put_off)

    expiring = kernel.enqueue("a", delay=1000, queue_timeout=5)
    update(kernel, expiring, delay=NOW)
    clock.advance(6)
    assert kernel.left_over() == {}


def test_a_start_time_releases_a_job_from_no_other_wait(kernel, clock):
    holder = kernel.start("first", serial_key="k")
    in_line = kernel.enqueue("a", serial_key="k", queue_timeout=50)
    dependent = kernel.enqueue("a", depends_on=[holder.id], delay=1000)
    parent = kernel.start("a")
    child = kernel.spawn(parent, "c", "child")
    kernel.suspend(parent)
    listener = kernel.start("a")
    kernel.as_job(listener, "wait_for_signal", name="go", key="go")
    kernel.end(listener, "suspended")
    sleeper = kernel.start("a")
    kernel.as_job(sleeper, "sleep", key="s", duration=seconds(60))
    kernel.end(sleeper, "suspended")

    waiting = [in_line, dependent, parent.id, listener.id]
    for id in waiting:
        update(kernel, id, delay=NOW)
    with refused("22023", "has asked to sleep until"):
        update(kernel, sleeper.id, delay=NOW)
    assert kernel.call("update_where", filter={"task": "a"}, delay=NOW).changed == 4
    waiting.append(sleeper.id)
    gates = ["serial_key", "dependencies", "children", "signal", "time"]
    assert [gate(kernel, id) for id in waiting] == gates

    for priority, id in enumerate(waiting):
        update(kernel, id, priority=priority * 1000, delay=seconds(100))
    kernel.end(holder)
    assert drain(kernel, "child") == [child]
    kernel.call("signal", id=listener.id, name="go")
    clock.advance(99)
    assert drain(kernel) == []
    clock.advance(1)
    assert drain(kernel) == waiting[::-1]
    assert kernel.left_over() == {}


def test_a_change_comes_after_the_enqueues_that_were_merged_before_it(kernel, clock):
    for n in range(2):
        options = {"unique_key": "k", "debounce": 100}
        id = kernel.call("enqueue", task="a", args={"n": n}, options=options).enqueue
    update(kernel, id, delay=NOW)
    assert kernel.run("a").args == {"n": 1}


def test_a_job_that_is_put_off_holds_nothing_back(co, kernel):
    kernel.call("acquire", resource="other", owner="o")
    kernel.call("register_worker", owner="w", resources=["one"], tasks={"a": {}})
    kernel.call("exchange", owner="w", want=1)
    heavy = kernel.enqueue("a", "one", also={"other": 2})
    kernel.call("recover")
    light = kernel.call("acquire", resource="other", owner="o")
    assert light.status == "queued"
    update(kernel, heavy, delay=seconds(100))
    assert co.inspect(light.id).status == "admitted"


async def test_many_are_changed_by_filter_batch_or_id(co, kernel, dsn, tmp_path):
    def cli(*arguments, status=0):
        return run_inline(arguments, status, {"COORDINATOR_DSN": dsn}, tmp_path)

    def priorities():
        query = "select priority, count(*) from coordinator.waiting group by 1"
        return dict(kernel.conn.execute(query).fetchall())

    co.enqueue_many("a", [{}] * 150, resource="one", delay=1000)
    co.enqueue_many("a", [{}] * 60, resource="other", delay=1000)
    running = kernel.start("b")
    (tmp_path / "lines").write_text("true\ntrue\n")
    cli("batch", "lines", "--detach", "--name", "sweep")
    stranger = co.enqueue("shell:sweep").id

    assert co.update_where(all=True, priority=1, dry_run=True) == 213
    assert priorities() == {0: 213}
    async with AsyncCoordinator(dsn) as aco:
        assert await aco.update_where(task=["a", "b"], priority=1) == 210
        assert (await aco.job(stranger).update(priority=2)).status == "updated"
    assert cli("update", "--batch", "sweep", "-p", 3).stdout == "Updated: 2 lines.\n"
    assert priorities() == {1: 210, 2: 1, 3: 2}
    assert "unknown batch" in cli("update", "--batch", "swep", "-p", 3, status=1).stderr

    done = cli("update", "-r", "other", "--run-at", "now", "--time-limit", "1h", "--json")
    assert json.loads(done.stdout) == {"changed": 60, "dry_run": False}
    assert [job.options["timeout"] for job in kernel.take("a", want=5)] == [3600] * 2
    done = cli("update", stranger, running.id, 9999, "-p", 0, status=1)
    assert done.stdout == f"Request {stranger} is updated.\n"
    assert "is running" in done.stderr and "9999 does not exist" in done.stderr
    assert "give --priority" in cli("update", stranger, status=2).stderr
    assert "give either ids" in cli("update", "-p", 1, status=2).stderr
