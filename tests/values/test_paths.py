"""A value is the same after every path that it can take: results, steps, children, HTTP."""

import json
import os
import subprocess
import sys

import pytest
from psycopg.types.json import Jsonb

from coordinator import Coordinator, InvalidArgument, JobError, JobFailed, current_job
from tests.kernel.calls import Kernel, refused
from tests.values.samples import Patch, exactly

AWKWARD = {"quantity": 1e22, "price": -0.0, "id": {"bb": 1, "a": {"coordinator:json": "1"}}}


@pytest.fixture(params=["database", "service"])
def client(request, dsn):
    if request.param == "service":
        service = request.getfixturevalue("service")
        co = Coordinator(service.url, token=service.token("client", "acme"))
    else:
        co = Coordinator(dsn)
    with co:
        yield co


def test_arguments_results_steps_and_children(client):
    seen = []

    @client.task
    def echo(**given):
        return given

    @client.task
    def parent():
        job = current_job()
        seen.append(job.step("own", lambda: AWKWARD))
        seen.append(job.step("shared", lambda: AWKWARD, key=1))
        children = [job.spawn("typed", echo, AWKWARD), job.spawn("named", "echo", AWKWARD)]
        seen.extend(job.gather(children))
        raise JobError("so far", result=AWKWARD)

    jobs = [echo.enqueue(**AWKWARD), client.enqueue("echo", AWKWARD)]
    jobs += [*echo.enqueue_many([AWKWARD]), *client.enqueue_many("echo", [AWKWARD] * 2)]
    failing = parent.options(max_attempts=1).enqueue()
    # One job at a time, so that the parent always suspends and replays its two steps.
    client.work(1, until_empty=True)
    with pytest.raises(JobFailed) as failure:
        failing.result()
    seen += [*client.jobs(jobs).results(), jobs[0].status().result, failure.value.result]
    with client.acquire("default") as lease:
        lease.release(result=AWKWARD)
    seen.append(client.inspect(lease.id).result)
    assert exactly(seen) == exactly([AWKWARD] * 14)
    [attempt] = client.history(id=jobs[0].id)
    assert attempt.args == attempt.result == AWKWARD
    assert type(attempt.result["quantity"]) is float


def test_in_the_callers_transaction_and_from_a_schedule(co, connect):
    seen = []

    @co.task(backoff=0)
    def pay(**given):
        job, conn = current_job(), connect()
        with conn.transaction():
            seen.extend([given, job.step("s", lambda: AWKWARD, conn=conn)])
        if job.attempt == 1:
            raise JobError("once more")
        with conn.transaction():
            job.complete(conn, AWKWARD)

    with (conn := connect()).transaction():
        jobs = [pay.options(conn=conn).enqueue(**AWKWARD)]
    assert co.set_schedule("nightly", "0 0 1 1 *", "pay", AWKWARD).args == AWKWARD
    yearly = {"cron": "@yearly", "task": "pay", "args": AWKWARD}
    assert AWKWARD in [change.new for change in co.apply({"schedules": {"yearly": yearly}})]
    jobs += map(co.run_schedule, ("nightly", "yearly"))
    co.work(until_empty=True)
    assert exactly(seen + co.jobs(jobs).results()) == exactly([AWKWARD] * 15)


def test_plain_http(co, service):
    http = service.client(service.token("client", "acme"))
    co.task(name="echo")(lambda **given: given)
    ids = [http.post("/v1/jobs", json={"task": "echo", "args": AWKWARD}).json()["id"]]
    ids += http.post("/v1/jobs/batch", json={"task": "echo", "args": [AWKWARD]}).json()["ids"]
    co.work(until_empty=True)
    results = [http.get(f"/v1/jobs/{id}").json()["details"]["result"] for id in ids]
    assert exactly(results) == exactly([AWKWARD] * 2)
    huge = json.dumps({"coordinator:json": f'{{"a": [{",".join(["1e100000"] * 300)}]}}'})
    answer = http.post("/v1/sql/functions/enqueue", json={"arguments": {"task": "t", "args": huge}})
    assert answer.status_code == 413
    assert "written out in full" in answer.text


def test_what_json_would_change_is_refused_by_name(co):
    with pytest.raises(InvalidArgument, match=r"rows\.1: the key 7 is not text"):
        co.enqueue("t", {"rows": [{"7": 1}, {7: 1}]})
    co.task(name="result")(lambda: {"counts": {None: 1}})
    co.task(name="step")(lambda: current_job().step("s", lambda: {"a": [{1, 2}]}))
    jobs = co.jobs([co.enqueue("result"), co.enqueue("step")])
    co.work(until_empty=True)
    result, step = map(str, jobs.results(return_exceptions=True))
    assert "counts: the key None is not text" in result
    assert "a.0: a value of type set" in step


@pytest.mark.parametrize(
    ("envelope", "sqlstate"),
    [
        ({"coordinator:json": "[1]"}, "22023"),
        ({"coordinator:json": "{"}, "22P02"),
        ({"coordinator:json": {}}, "22023"),
        ({"coordinator:json": "{}", "other": 1}, "22023"),
        ({"coordinator:json": '{"a": [["\\""]], "a": 1}'}, "22023"),
        ({"coordinator:json": '{"a": 1' + " " * 2**20 + "}"}, "CO009"),
        ({"coordinator:json": '{"a": ' + "[" * 101 + "]" * 101 + "}"}, "CO009"),
    ],
)
def test_an_envelope_is_held_to_the_same_limits(dsn, envelope, sqlstate):
    kernel = Kernel(dsn)
    with kernel.conn:
        with refused(sqlstate):
            kernel.enqueue("t", envelope)
        with refused(sqlstate):
            kernel.enqueue_many("t", Jsonb([{}, envelope]))


REPLAYING = """
import sys
from coordinator import Coordinator, current_job
from tests.values.samples import Patch
co = Coordinator(sys.argv[1])

@co.task
def child(tags: set[str], listed: list[str], patch: Patch):
    return len(tags)

@co.task
def parent():
    tags = {"red", "green", "blue", "cyan", "pink"}
    job, args = current_job(), {"tags": tags, "listed": tags, "patch": Patch()}
    return job.spawn("one", child, args).result()

worker = co.worker(1, until_empty=True)
co.after_job(lambda job, outcome: outcome.state == "suspended" and worker.stop())
worker.run()
"""


def test_equal_arguments_replay_under_any_hash_seed_and_factory(co, dsn, pytestconfig):
    job = co.enqueue("parent")
    for hash_seed in "12":
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", REPLAYING, dsn]
        subprocess.run(command, env=env, cwd=pytestconfig.rootpath, check=True)
    assert job.result(0) == 5


def test_other_arguments_still_fail_the_replay(co):
    @co.task
    def child(patch: Patch):
        pass

    @co.task
    def parent():
        job = current_job()
        job.spawn("one", child, {"patch": Patch(title=str(job.attempt))}).result()

    job = parent.enqueue()
    co.work(until_empty=True)
    assert "other arguments" in job.wait().error
