"""A handler's own writes, committed together with its completion or its step."""

import psycopg
import pytest
import sqlalchemy
from sqlalchemy.orm import Session

from coordinator import JobError, JobFailed, current_job


@pytest.fixture
def paid(sql):
    sql.execute("create table payment (attempt integer)")
    return lambda: [row.attempt for row in sql.execute("table payment")]


def pay(conn):
    conn.execute("insert into payment values (%s)", [current_job().attempt])


def test_writes_commit_once_whatever_befalls_the_attempts(co, dsn, sql, paid):
    @co.task(max_attempts=9, backoff=0)
    def work():
        job = current_job()
        with psycopg.connect(dsn) as conn, conn.transaction():
            pay(conn)
            if job.attempt == 1:
                sql.execute(
                    "select coordinator.release(%s, %s, 'interrupted')", [job.id, job.token]
                )
            job.complete(conn, job.attempt)
            if job.attempt == 2:
                raise psycopg.Rollback
        if job.attempt == 3:
            raise JobError("too late to matter")
        return "not the result"

    job = work.enqueue()
    co.work(1, until_empty=True)
    assert (job.result(0), paid()) == (3, [3])
    attempts = list(co.history(id=job.id))
    assert [row.state for row in attempts] == ["interrupted", "failed", "completed"]
    assert "did not commit" in attempts[1].error


def test_a_committed_completion_outlives_its_worker(co, sql, connect, clock):
    job = co.enqueue("work")
    sql.execute("select coordinator.register_worker('w', '{default}', '{\"work\": {}}')")
    [grant] = sql.execute("select * from coordinator.exchange('w', want => 1)").fetchone().jobs
    conn = connect(autocommit=False)
    conn.execute("select coordinator.complete(%s, %s, '5')", [job.id, grant["token"]])
    clock.advance(3600)
    co.recover()
    assert co.inspect(job.id).status == "admitted"  # nobody may take it while that is open
    conn.commit()
    co.recover()
    assert job.result(0) == 5


def test_a_step_commits_with_its_writes(co, dsn, paid):
    @co.task(backoff=0)
    def work() -> None:
        job = current_job()
        with psycopg.connect(dsn) as conn, conn.transaction():
            job.step("pay", lambda: pay(conn), conn=conn)
            if job.attempt == 1:
                raise JobError("before the commit")
        if job.attempt == 2:
            raise JobError("after it")

    job = work.enqueue()
    co.work(until_empty=True)
    assert (job.result(0), paid()) == (None, [2])


def test_other_connections_and_one_without_a_transaction(co, dsn, sql):
    engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(dsn))

    @co.task
    def in_a_session() -> None:
        with Session(engine) as session, session.begin():
            current_job().complete(session, "session")

    @co.task
    async def in_a_coroutine() -> None:
        async with await psycopg.AsyncConnection.connect(dsn) as conn:
            await current_job().acomplete(conn, "async")

    alone = co.task(lambda: current_job().complete(sql), name="alone", max_attempts=1).enqueue()
    jobs = co.jobs([in_a_session.enqueue(), in_a_coroutine.enqueue()])
    co.work(until_empty=True)
    engine.dispose()
    assert jobs.results(timeout=0) == ["session", "async"]
    with pytest.raises(JobFailed, match="with a transaction open"):
        alone.result(0)
