"""Which failures are retried, and who hears of the last one."""

import asyncio
import logging
import traceback

import psycopg
import pytest

from coordinator import (
    Backpressure,
    Coordinator,
    DatabaseUnavailable,
    Failure,
    InvalidArgument,
    JobError,
    JobTimedOut,
    PermanentFailure,
    current_job,
)
from coordinator.testing import Sandbox
from tests.worker import failing_app


@pytest.fixture(params=["database", "service"])
def client(request, co):
    if request.param == "database":
        yield co
        return
    service = request.getfixturevalue("service")
    with Coordinator(service.url, token=service.token("client", "acme")) as remote:
        yield remote


def hearing(co):
    """What `after_job` was told, by job."""
    heard = {}
    co.after_job(lambda job, outcome: heard.setdefault(job.id, []).append(outcome))
    return heard


def errors_in(caplog):
    return [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_retry_on_picks_the_exceptions(co, kind):
    cases = [  # what the first attempt raises, and whether another follows
        (ConnectionResetError(), True),
        (KeyError(), True),
        (ValueError(), False),
        (SystemExit(), False),
        (asyncio.CancelledError(), False),
        (JobError("again"), True),
        (Backpressure("0"), True),
        (DatabaseUnavailable("away"), True),
        (PermanentFailure("no"), False),
        (ExceptionGroup("", [KeyError(), ExceptionGroup("", [JobError("")])]), True),
        (ExceptionGroup("", [KeyError(), ExceptionGroup("", [ValueError()])]), False),
        (BaseExceptionGroup("", [KeyError(), asyncio.CancelledError()]), True),
    ]

    def plain(n: int):
        if current_job().attempt == 1:
            raise cases[n][0]

    async def awaited(n: int):
        plain(n)

    function = plain if kind == "plain" else awaited
    task = co.task(function, retry_on=(ConnectionError, KeyError), backoff=0)
    jobs = co.enqueue_many(task.name, [{"n": n} for n in range(len(cases))])
    co.work(until_empty=True)
    assert [job.wait().state == "completed" for job in jobs] == [again for _, again in cases]


@pytest.mark.parametrize(
    ("retry_on", "cause"),
    [
        (ValueError(), "takes exception classes, not ValueError()"),
        ("ValueError", "not 'ValueError'"),
        ((KeyError, int), "not <class 'int'>"),
        (PermanentFailure, "never retried"),
    ],
)
def test_retry_on_is_checked_at_the_declaration(retry_on, cause):
    with pytest.raises(InvalidArgument, match=cause):
        Coordinator().task(retry_on=retry_on)


def test_hooks_and_the_log_agree_with_the_database(client, caplog):
    heard, boom = hearing(client), ValueError("boom")

    @client.task(backoff=0, max_attempts=3)
    def fail(cancel: bool = False):
        if cancel:
            client.cancel(current_job().id)  # which the worker has had no time to learn
        raise boom

    @client.task(retry_on=(), timeout=0.05, max_attempts=2, backoff=0)
    async def hang():
        await asyncio.sleep(600)

    @client.task
    def sleeper():
        current_job().suspend("nap", 0.05)

    jobs = {
        "declared": (client.enqueue("fail"), 3),
        "its own": (fail.options(max_attempts=2).enqueue(), 2),
        "cancelled": (fail.enqueue(cancel=True), 1),
        "time limit": (hang.enqueue(), 2),
    }
    slept = sleeper.enqueue()
    client.work(until_empty=True)

    for job, count in [*jobs.values(), (slept, len(heard[slept.id]))]:
        stored = [(each.state, each.final) for each in client.history(id=job.id)]
        assert [(each.state, each.final) for each in heard[job.id]] == stored
        assert len(stored) == count
    assert [each.exception for each in heard[jobs["declared"][0].id]] == [boom] * 3
    assert {each.exception for each in heard[slept.id]} == {None}
    overrun = heard[jobs["time limit"][0].id][-1].exception
    assert isinstance(overrun, JobTimedOut)
    assert ", in hang\n" in "".join(traceback.format_exception(overrun))
    failed = {id: last.exception for id, (*_, last) in heard.items() if last.state == "failed"}
    assert len(failed) >= 3
    assert [
        (r.job_id, r.exc_info[1]) for r in sorted(errors_in(caplog), key=lambda r: r.job_id)
    ] == [(id, failed[id]) for id in sorted(failed)]


def test_final_follows_a_trees_budget_and_a_completion(co, dsn, caplog):
    heard = hearing(co)

    @co.task(backoff=0, max_attempts=9, tree_budget={"retries": 1})
    def costly():
        raise ValueError

    @co.task(max_attempts=1)
    def pay(commit: bool):
        with psycopg.connect(dsn) as conn, conn.transaction(force_rollback=not commit):
            current_job().complete(conn)
        if commit:
            raise ValueError("too late to matter")

    spent, paid, unpaid = costly.enqueue(), pay.enqueue(True), pay.enqueue(False)
    co.work(until_empty=True)
    assert (spent.wait().cause, [each.final for each in heard[spent.id]]) == (
        "budget",
        [False, True],
    )
    assert [(each.state, each.final) for each in heard[paid.id] + heard[unpaid.id]] == [
        ("completed", True),
        ("failed", True),
    ]
    assert sorted(record.job_id for record in errors_in(caplog)) == [spent.id, unpaid.id]


def test_a_failure_is_told_even_if_the_database_gives_no_verdict(co, sql, caplog):
    sql.execute("revoke execute on function coordinator.judge_attempt from coordinator_worker")
    heard = hearing(co)
    job = co.task(name="job", max_attempts=2, backoff=0)(lambda: 1 / 0).enqueue()
    co.work(until_empty=True)
    assert [each.final for each in heard[job.id]] == [False, True]
    assert len(errors_in(caplog)) == 1


@pytest.fixture(params=["by default", "reading the log"])
def sentry_events(request):
    import sentry_sdk
    from sentry_sdk.integrations.logging import LoggingIntegration

    events = []

    class Kept(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            events.extend(filter(None, [envelope.get_event()]))

    reading = (
        [] if request.param == "by default" else [LoggingIntegration(event_level=logging.ERROR)]
    )
    # The integrations for frameworks would stay patched into them for all later tests.
    sentry_sdk.init(transport=Kept(), integrations=reading, auto_enabling_integrations=False)
    yield events
    sentry_sdk.get_global_scope().set_client(None)


def test_sentry_gets_a_final_failure_once(co, sentry_events):
    def divide(by):
        return 1 / by

    async def awaited():
        divide(0)

    co.task(name="plain", backoff=0)(lambda: divide(0))
    co.task(awaited, backoff=0)
    co.task(name="recovers", backoff=0)(lambda: divide(current_job().attempt - 1))
    for name in co.tasks:
        co.enqueue(name)
    co.work(until_empty=True)
    assert sorted(event["extra"]["job_task"] for event in sentry_events) == ["awaited", "plain"]
    for event in sentry_events:
        [exception] = event["exception"]["values"]
        frame = exception["stacktrace"]["frames"][-1]
        assert (exception["type"], event["extra"]["job_attempt"]) == ("ZeroDivisionError", 3)
        assert (frame["function"], frame["context_line"].strip()) == ("divide", "return 1 / by")


@pytest.mark.slow
@pytest.mark.parametrize("sentry_events", ["by default"], indirect=True)
def test_a_child_processes_exceptions_arrive_with_their_tracebacks(dsn, sentry_events, monkeypatch):
    with Sandbox(dsn) as sandbox:
        co = sandbox.use(failing_app.co)
        monkeypatch.setattr(co._setup.hooks, "after_job", [])
        heard = hearing(co)
        ways = ["refuse", "local", "group", "again", "crash"]
        jobs = {how: failing_app.fail.enqueue(how) for how in ways}
        jobs["hang"] = failing_app.fail.options(timeout=0.1, max_attempts=1).enqueue("hang")
        pair = failing_app.pair.enqueue()
        sandbox.run_until_empty()
        assert pair.result() == (1, {"a"})

    finals = {how: [each.final for each in heard[job.id]] for how, job in jobs.items()}
    assert finals == dict.fromkeys(jobs, [True]) | dict.fromkeys(ways[3:], [False, True])  # noqa: RUF024
    last = {how: heard[job.id][-1].exception for how, job in jobs.items()}
    refused = last["refuse"]
    assert (type(refused), refused.status, str(refused)) == (failing_app.Refused, 403, "status 403")
    assert (type(refused.__cause__), refused.__cause__.filename) == (FileNotFoundError, "/nowhere")
    assert (type(last["local"]).__name__, isinstance(last["local"], KeyError)) == ("Unheard", True)
    assert [type(each) for each in last["group"].exceptions] == [TimeoutError, failing_app.Refused]
    assert (str(last["crash"]), type(last["hang"])) == (
        "the child process exited with status 3",
        JobTimedOut,
    )

    assert [event["extra"]["job_id"] for event in sentry_events] == [j.id for j in jobs.values()]
    frame = sentry_events[0]["exception"]["values"][-1]["stacktrace"]["frames"][-1]
    assert (frame["module"], frame["function"]) == (failing_app.__name__, "refuse")
    assert frame["context_line"].strip() == "raise Refused(status=403) from error"


def test_on_failure_gets_a_failure_however_the_job_was_enqueued(client):
    told = {}

    @client.task(resource="one", priority=7)
    async def alert(failure: Failure, channel: str = "ops"):
        told[failure.id] = failure, current_job().resource

    @client.task(on_failure=alert, max_attempts=2, backoff=0)
    def charge(order: int):
        raise ValueError("declined")

    plain = client.task(name="plain", max_attempts=1)(lambda: 1 / 0)
    typed, by_name = charge.enqueue(1), client.enqueue("charge", {"order": 2})
    others = [
        plain.options(on_failure=alert).enqueue(),
        client.enqueue("plain", on_failure=alert),
        plain.options(on_failure="alert").enqueue(),
    ]
    plain.enqueue()
    client.work(until_empty=True)

    assert [told[job.id][1] for job in (typed, by_name, *others)] == ["one"] * 4 + ["default"]
    failure = told[by_name.id][0]
    assert len(told) == 5
    assert (failure.task, failure.attempt, failure.args) == ("charge", 2, {"order": 2})
    assert (failure.state, failure.cause) == ("failed", "error")
    assert failure.error.startswith("ValueError: declined")


def test_on_failure_is_checked_at_the_declaration():
    co = Coordinator()

    def wrong_name(error: Failure): ...
    def needs_more(failure: Failure, channel: str): ...
    def wrong_type(failure: int): ...

    for handler in (wrong_name, needs_more, wrong_type):
        with pytest.raises(InvalidArgument, match=f"'{handler.__name__}' cannot be on_failure"):
            co.task(on_failure=co.task(handler))(lambda: None)
    with pytest.raises(InvalidArgument, match="takes a declared task or a task's name"):
        co.tasks["wrong_name"].options(on_failure=print)
    co.task(name="by_name", on_failure="wrong_name")(lambda: None)
    with pytest.raises(InvalidArgument, match="'wrong_name' cannot be on_failure"):
        co.work()
