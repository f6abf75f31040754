import asyncio
import importlib
import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from coordinator import AsyncCoordinator, Coordinator, InvalidArgument, JobError, current_job
from coordinator.testing import Sandbox, Unfinished

USERS_TESTS = """
import pytest
from coordinator import Coordinator

co = Coordinator()

@co.task
def double(n: int) -> int:
    return 2 * n

@pytest.mark.parametrize("n", [1, 2])
def test_each_has_a_schema_of_its_own(coordinator_sandbox, n):
    coordinator_sandbox.use(co)
    job = double.enqueue(n)
    coordinator_sandbox.run_until_empty()
    assert (job.id, job.result()) == (1, 2 * n)
"""


SHOP = """
from coordinator import Coordinator, current_job

co = Coordinator({dsn!r}, schema="coordinator")

@co.task
def ship():
    return "shipped"

@co.task(process=True)
def order():
    return current_job().step("ship", lambda: ship.enqueue().id)
"""


@pytest.fixture
def sandbox(dsn):
    with Sandbox(dsn) as sandbox:
        yield sandbox


@pytest.mark.slow
def test_waits_are_skipped_and_the_application_gets_its_database_back(dsn, sql):
    with Coordinator(dsn) as co:

        @co.task(resource="api", backoff=600)
        def flaky() -> int:
            if current_job().attempt < 2:
                raise JobError("not yet")
            return 1

        @co.task
        def patient() -> int:
            job = current_job()
            job.suspend("a week", timedelta(days=7))
            return sum(job.fan_out("calls", flaky, [{}] * 3).results())

        real = patient.enqueue()
        with Sandbox(dsn) as sandbox:
            sandbox.use(co).register_resource("api", rate="1/hour")
            start, job = sandbox.clock.now, patient.options(delay=3600).enqueue()
            sandbox.run_until_empty()
            assert job.result() == 3
            assert timedelta(days=7, hours=6) <= sandbox.clock.now - start < timedelta(days=8)
        assert [entry.id for entry in co.queue()] == [real.id]
    assert "COORDINATOR_SCHEMA" not in os.environ
    assert not sql.execute("select from pg_namespace where nspname = %s", [sandbox.schema]).rowcount


@pytest.mark.large
async def test_run_for_stops_at_each_time_that_is_due(sandbox):
    co, ran, loop = sandbox.use(AsyncCoordinator()), [], asyncio.get_running_loop()

    @co.cron("30 2 * * *", timezone="Europe/Berlin")
    @co.task
    async def nightly() -> None:
        assert asyncio.get_running_loop() is loop
        ran.append(f"{current_job().scheduled_for or sandbox.clock.now:%d %H:%M}")

    sandbox.clock.set(datetime(2024, 3, 29, 12, tzinfo=UTC))
    for days in (1, 4):
        await nightly.options(delay=timedelta(days=days)).aenqueue()
    await sandbox.arun_for(0)
    assert ran == []
    await sandbox.arun_for(timedelta(days=3))
    assert ran == ["30 01:30", "30 12:00", "31 01:00", "01 00:30"]
    assert len(await co.queue()) == 1


@pytest.mark.slow
@pytest.mark.slow
def test_a_handler_in_a_child_process_leaves_the_applications_database_alone(
    sandbox, dsn, sql, tmp_path, monkeypatch
):
    (tmp_path / "sandboxed_shop.py").write_text(SHOP.format(dsn=dsn))
    monkeypatch.syspath_prepend(tmp_path)
    shop = importlib.import_module("sandboxed_shop")
    sandbox.use(shop.co)
    job = shop.order.enqueue()
    sandbox.run_until_empty()
    assert not sql.execute("select from coordinator.queue").rowcount
    assert shop.co.job(job.result()).result() == "shipped"


@pytest.mark.large
def test_a_run_that_cannot_end_says_why(sandbox):
    co = sandbox.use(Coordinator())
    with pytest.raises(Exception, match="first `use`"):
        sandbox.run_until_empty()
    endless = co.task(lambda: current_job().sleep(100), name="endless")
    typo = co.enqueue("endles")
    with pytest.raises(Unfinished, match=r"job 1 \(endles\): no live worker runs"):
        sandbox.run_until_empty()
    typo.cancel()
    endless.enqueue()
    with pytest.raises(Unfinished, match=r"longer than its timeout\n  job 2 \(endless\)"):
        sandbox.run_until_empty(timeout=0.2)
    co.cron("61 * * * *")(endless)
    with pytest.raises(InvalidArgument, match="bad cron line"):
        sandbox.run_until_empty()
    with pytest.raises(InvalidArgument, match="time zone"):
        sandbox.clock.set(datetime.fromisoformat("2030-01-01"))
    with pytest.raises(InvalidArgument, match="from 0 to"):
        sandbox.clock.advance(-1)


@pytest.mark.slow
def test_the_fixture_uses_the_embedded_database_and_not_the_applications(
    tmp_path, embedded_home, dsn, sql
):
    (tmp_path / "conftest.py").write_text('pytest_plugins = ["coordinator.testing"]')
    (tmp_path / "test_app.py").write_text(USERS_TESTS)
    env = os.environ | {"COORDINATOR_DSN": dsn, "COORDINATOR_TEST_DSN": ""}
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout
    assert (embedded_home / "embedded").exists()
    assert not sql.execute("select from coordinator.history").rowcount
