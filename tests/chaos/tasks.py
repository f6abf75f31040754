"""The jobs of a run. Each returns its attempt's token, so a result names its maker."""

import asyncio
import itertools
import time
from contextlib import contextmanager

import psycopg

from coordinator import (
    Backpressure,
    Coordinator,
    CoordinatorError,
    Failure,
    JobError,
    SignalTimeout,
    current_job,
)
from tests.chaos import holding, journal, lab, limits

co = Coordinator(lease_ttl=limits.LEASE_TTL, call_timeout=limits.CALL_TIMEOUT)


@contextmanager
def _failing_quietly():
    try:
        yield
    except (psycopg.Error, CoordinatorError) as error:
        raise JobError(f"{type(error).__name__}: {error}") from None


@co.task
async def tick(key: str) -> int:
    job, since = current_job(), time.monotonic()
    await asyncio.sleep(0)
    holding.testify(job, since)
    return job.token


@co.task(backoff=0.05)
def work(key: str, seconds: float = 0.0, first: str = "succeed") -> int:
    job = current_job()
    with _failing_quietly():
        holding.use(job, seconds)
    if job.attempt == 1 and first == "fail":
        raise JobError("the first attempt fails")
    if job.attempt == 1 and first == "backpressure":
        raise Backpressure(retry_after=0.1)
    return job.token


@co.task(backoff=0.05)
def pay(key: str) -> None:
    job = current_job()
    holding.hold(job, 0.01)
    with _failing_quietly(), holding.own_connection() as conn, conn.transaction():
        conn.execute("insert into payment values (%s, %s)", [job.id, job.token])
        job.complete(conn, job.token)


@co.task(backoff=0.05)
def parent(key: str) -> int:
    job = current_job()
    holding.hold(job, 0)
    with _failing_quietly():
        journal.note("stepped", id=job.id, value=job.step("once", lambda: job.token))
        parts = ({"key": f"{key}/{n}"} for n in range(2))
        children = job.fan_out("parts", work, parts, resource=job.resource)
    children.wait()
    return job.token


@co.task(backoff=0.05, max_attempts=100)
def listen(key: str, timeout: float | None, first: str) -> int:
    """Waits until a signal says that it is the last. Only the first wait can time out."""
    job = current_job()
    holding.hold(job, 0)
    for wait in itertools.count():
        with _failing_quietly():
            try:
                payload = job.wait_for("go", timeout=None if wait else timeout)
            except SignalTimeout:
                payload = {"key": None, "last": False}
        journal.note("heard", id=job.id, wait=wait, key=payload["key"])
        if job.attempt <= 2 and first == "fail":
            raise JobError("an early attempt fails")
        if payload["last"]:
            break
    return job.token


@co.task(backoff=0.05, max_attempts=100)
def index(key: str, document: str) -> int:
    job = current_job()
    with _failing_quietly(), holding.own_connection() as conn:
        seeing = "update edit set seen_by = %s where document = %s and seen_by is null"
        conn.execute(seeing, [job.id, document])
    holding.hold(job, 0)
    return job.token


@co.task(resource="bulk")
def alert(failure: Failure) -> int:
    job = current_job()
    holding.hold(job, 0)
    journal.note("alerted", id=job.id, of=failure.id, state=failure.state, cause=failure.cause)
    return job.token


@co.task(max_attempts=1, on_failure=alert)
def risk(key: str, seconds: float, fails: bool) -> int:
    job = current_job()
    holding.hold(job, seconds)
    if fails:
        raise JobError("it fails for good")
    return job.token


@co.task(backoff=0.05, max_attempts=100, stop_grace=2)
def train(key: str, seconds: float, at_first: float = 0, fails: bool = False) -> int:
    """Works until it is done or told to stop, and then takes a while to save a checkpoint."""
    job, since = current_job(), time.monotonic()
    facts = {"id": job.id, "token": job.token, "attempt": job.attempt}
    journal.note("began", rank=job.rank, peers=job.peers, **facts)
    if job.attempt == 1:
        if fails and job.rank >= len(job.peers) - 1:
            raise JobError("the last member fails at first")
        seconds = at_first or seconds

    def work_while(goes_on):
        holding.testify(job, since)
        while goes_on():
            time.sleep(0.05)
            holding.testify(job, since)

    work_while(lambda: time.monotonic() < since + seconds and not job.stopping)
    if job.stopping:
        journal.note("stopped", reason=job.stop_reason, **facts)
        saved_at = time.monotonic() + 0.3
        work_while(lambda: time.monotonic() < saved_at or lab.flag("saving").exists())
    else:
        journal.note("finished", **facts)
    return job.token
