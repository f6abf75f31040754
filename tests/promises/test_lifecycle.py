"""What comes with years of use: large numbers, new days, upgrades and restores."""

import contextlib
import functools
import itertools
import os
import shutil
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

from coordinator import Coordinator, current_job
from coordinator.db.schema import migration
from coordinator.db.schema.sources import BUNDLED, Sources
from tests.kernel.calls import Kernel, refused
from tests.promises import frozen, sample
from tests.support import pooling, wait_until
from tests.support.command import run_inline
from tests.support.server import Server, database, with_options

LARGE = 2**32 + 2**31  # wrong as an integer, whether signed or not
COUNTERS = {
    "_ledger": "completed failed cancelled interrupted runs max_depth input_tokens output_tokens",
    "_worker": "granted delivered allowance",
    "_lease": "delivery",
    "_bucket": "successes backpressures successes_at_change",
    "_schedule": "runs skips",
    "_session": "claims",
    "_model": "serial",
    "_hourly": "attempts completed",
}


@contextlib.contextmanager
def working(co, **options):
    worker = co.worker(handle_signals=False, **options)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(worker.run)
        try:
            yield
        finally:
            worker.stop(0)
            running.result()


@pytest.mark.slow
def test_every_feature_works_with_sequences_and_counters_past_32_bits(dsn, kernel, service):
    kernel.run(
        """select setval(oid, %s) from pg_class
        where relkind = 'S' and relnamespace = 'coordinator'::regnamespace""",
        LARGE,
    )
    sample.fill(dsn)
    for table, columns in COUNTERS.items():
        raised = ", ".join(f"{column} = {column} + {LARGE}" for column in columns.split())
        assert kernel.run(f"update coordinator.{table} set {raised}").rowcount
    assert all(row["id"] > LARGE for row in sample.views(kernel.conn)["leases"])
    sample.carry_on(kernel)

    frozen.reinstall(dsn)  # for the real clock
    for target, token in [(dsn, None), (service.url, service.token("operator"))]:
        with Coordinator(target, token=token) as co:
            child = co.task(name="child")(
                lambda: current_job().step("id", lambda: current_job().id)
            )
            co.task(name="parent")(lambda: current_job().spawn("only", child).result())  # noqa: B023
            with working(co), co.acquire("licence") as lease:
                job = co.enqueue("parent")
                assert job.result(60) > job.id > lease.id > LARGE
            assert co.resource("default").completed > LARGE
    for command in (["why", job.id], ["tree", job.id], ["history"]):
        assert str(job.id) in run_inline(command, env={"COORDINATOR_DSN": dsn}).stdout


def test_admission_goes_on_beside_a_reader_while_days_of_history_come_and_go(
    kernel, clock, connect
):
    def one_request():
        with kernel.conn.transaction():
            kernel.run("set local lock_timeout = '10s'")  # the reader would outlast it
            lease = kernel.acquire("gpu")
            assert kernel.release(lease.id, lease.token).status == "released"

    kernel.register_resource("gpu", capacity=1)
    kernel.set_retention(history=timedelta(days=2))
    one_request()
    reader = connect(autocommit=False)
    rows = reader.cursor("report")
    rows.execute("select * from coordinator.history")
    for by_maintenance in (True, False, True, False):  # else the request makes its own partition
        clock.advance(3 * 86400)
        if by_maintenance:
            kernel.maintain()
        one_request()
        assert kernel.prune_history() == 0
    assert len(rows.fetchall()) == 1
    rows.close()
    reader.rollback()
    wait_until(kernel.prune_history)
    assert kernel.value("select count(*) from coordinator.history") == 1
    assert kernel.value("select sum(attempts) from coordinator.hourly_use") == 5


NEXT_REVISION = """
    alter table _history add note text default 'none';
    alter table _lane add note text;
    alter table _ledger add note text;
    alter table _waiting add note text default 'none';
    alter table _worker add note text;
    create table _note (text text);
"""
NEXT_CODE = """
    create or replace function schema_version() returns integer
    language sql stable security definer set search_path from current
    as $$ select version_num::integer as changed from _revision $$;
    create or replace view notes as select id, note from _history;
"""


@pytest.fixture
def following(tmp_path):
    """The sources of a later release."""
    for folder in ("sql", "alembic"):
        shutil.copytree(BUNDLED.root / folder, tmp_path / folder)
    revision = tmp_path / f"alembic/versions/{BUNDLED.version + 1:04}_next.py"
    shutil.copy(revision.with_name("0001_kernel.py"), revision)
    revision.with_suffix(".sql").write_text(NEXT_REVISION)
    with (tmp_path / "sql/admin/version.sql").open("a") as last_file:
        last_file.write(NEXT_CODE)
    return Sources(tmp_path)


@pytest.mark.direct
@pytest.mark.slow
def test_a_sql_session_that_outlives_an_upgrade_keeps_working(dsn, kernel, following):
    def one_request():
        lease = kernel.acquire("gpu", tenant="acme")
        assert kernel.release(lease.id, lease.token).status == "released"

    kernel.register_resource("gpu", capacity=1, fair_share=True, rate="1000/s")
    for _ in range(8):  # until the session keeps its plans
        one_request()
    assert migration.upgrade(dsn, sources=following).changed
    one_request()


@pytest.mark.direct
@pytest.mark.slow
@pytest.mark.timeout(300)
def test_an_upgrade_under_load_rewrites_nothing_and_equals_a_fresh_install(
    dsn, server_dsn, kernel, connect, following, caplog
):
    rows = 1_000_000
    kernel.register_resource("gpu", capacity=3)
    kernel.cancel(kernel.enqueue_copies(rows // 2, task="nobody runs this")[0])
    kernel.run(
        "insert into coordinator._history select h.* from coordinator._history h,"
        " generate_series(1, %s)",
        rows // 2,
    )
    files = """select relname, relfilenode from pg_class
        where relnamespace = 'coordinator'::regnamespace and relkind in ('r', 'i')"""
    before = set(kernel.rows(files))
    done, ran = threading.Event(), []

    def produce(co):
        for number in itertools.count():
            if done.is_set():
                break
            assert co.enqueue("work", {"n": number}, resource="gpu").result(100) == number
            with co.acquire("gpu"):
                pass
        return number

    def progress():
        so_far = len(ran)
        wait_until(lambda: len(ran) > so_far + 10 or any(each.done() for each in producers), 60)

    reader = connect(autocommit=False)
    reader.execute("select from coordinator.history limit 1")
    held_up = "select from pg_locks where not granted and %s = any(pg_blocking_pids(pid))"
    with Coordinator(dsn) as co, ThreadPoolExecutor(5) as pool:
        co.task(name="work", resource="gpu")(lambda n: ran.append(n) or n)
        with working(co), working(co):
            producers = [pool.submit(produce, co) for _ in range(3)]
            try:
                progress()
                migrators = [pool.submit(migration.upgrade, dsn, sources=following) for _ in "ab"]
                wait_until(lambda: kernel.rows(held_up, reader.info.backend_pid))
                progress()
                assert not any(each.done() for each in migrators)
                reader.rollback()
                assert sorted(each.result().changed for each in migrators) == [False, True]
                progress()
            finally:
                done.set()
                reader.rollback()
            assert sum(each.result() for each in producers) == len(ran)

    assert not [record for record in caplog.records if record.levelname == "ERROR"]
    assert before <= set(kernel.rows(files))
    assert kernel.resource("gpu").queued == rows // 2 - 1
    definitions = ["--schema-only", "--exclude-table=coordinator._history_2*"]
    with database(server_dsn, direct=True) as fresh:
        migration.upgrade(fresh, sources=following)
        assert frozen.dump(dsn, *definitions) == frozen.dump(fresh, *definitions)


def across_a_new_column(upgrade, table, call):
    """Make a call while a table is altered. The change commits once the call waits for it."""
    upgrade.execute(f"alter table coordinator.{table} add note_{uuid.uuid4().hex} text")
    waits = """select from pg_locks
        where not granted and pg_backend_pid() = any(pg_blocking_pids(pid))"""
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(call)
        try:
            wait_until(lambda: answer.done() or upgrade.execute(waits).rowcount, interval=0.002)
        finally:
            upgrade.commit()
        return answer.result()


@pytest.mark.direct
def test_an_enqueue_in_the_callers_transaction_survives_a_new_column(kernel, connect):
    kernel.enqueue("work")
    kernel.begin()
    job = across_a_new_column(connect(autocommit=False), "_waiting", lambda: kernel.enqueue("work"))
    kernel.commit()
    assert kernel.waiting()[1:] == [job]


@pytest.mark.direct
@pytest.mark.slow
@pytest.mark.parametrize("table", ["_waiting", "_lane", "_lease", "_ledger", "_history", "_tenant"])
def test_calls_go_on_when_the_table_that_they_wait_for_gains_a_column(dsn, kernel, connect, table):
    altered = functools.partial(across_a_new_column, connect(autocommit=False), table)
    with Coordinator(dsn) as co:
        co.register_resource("gpu", capacity=1, fair_share=True, rate="1000/s")
        co.task(name="work", resource="gpu")(lambda: None)
        for _ in range(2):  # with new plans, and with kept ones
            lease = altered(lambda: co.acquire("gpu", tenant="acme"))
            job = altered(lambda: co.enqueue("work", resource="gpu", tenant="acme"))
            altered(altered(lambda: co.request("gpu", tenant="acme")).cancel)
            altered(lease.release)
            altered(co.worker(handle_signals=False, until_empty=True).run)
            assert kernel.attempts(job.id) == kernel.attempts(lease.id) == [("completed", None)]


def new_cluster(home, postgres_bin, epoch):
    """One without our roles, whose transaction ids have wrapped around this often."""
    server = Server(home)
    server.copy_from(Path(home.parents[1], "pristine"))
    owner = server.cluster.data.stat()
    user = {"user": owner.st_uid, "group": owner.st_gid} if os.geteuid() == 0 else {}
    command = [postgres_bin / "pg_resetwal", f"--epoch={epoch}", server.cluster.data]
    subprocess.run(command, check=True, capture_output=True, cwd="/", **user)
    server.start()
    return server


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [(1, 0), (0, 1)], ids=["to lower xids", "to higher xids"])
def test_a_dump_restored_into_a_new_cluster_brings_everything_back(
    open_folder, postgres_bin, epochs
):
    old, new = (new_cluster(open_folder / str(epoch), postgres_bin, epoch) for epoch in epochs)
    migration.upgrade(old.dsn)
    sample.fill(old.dsn)
    source = Kernel(old.dsn)
    with source.conn:
        source.register_resource("one", capacity=1)
        running, waiting = source.enqueue_copies(2, "one", backoff=0)
        _, token = sample.take(source, "work", "one")
        shown = sample.views(source.conn)
        backup = frozen.run("pg_dump", old.dsn)
        source.advance(1)
        source.release(running, token)
        _, lost_token = sample.take(source, "work", "one")
    old.crash()

    # As by someone who has not read that a dump refers to the roles.
    frozen.run("psql", new.dsn, "-X", "-q", script=backup)
    kernel = Kernel(new.dsn)
    assert sample.views(kernel.conn) == shown
    statements = run_inline(["db", "roles"], env={"COORDINATOR_DSN": new.dsn}).stdout
    assert "create role coordinator_worker" in statements
    frozen.restore(new.dsn, statements)
    assert not migration.upgrade(new.dsn).changed
    with kernel.conn:
        sample.carry_on(kernel)
        with Coordinator(with_options(new.dsn, options="-c role=coordinator_worker")) as co:
            co.task(name="work", resource="one")(lambda: current_job().token)
            with working(co):
                assert min(co.jobs([running, waiting]).results(60)) > lost_token
        assert kernel.attempts(running) == [("interrupted", "lease_expired"), ("completed", None)]
        with refused("CO002"):
            kernel.assert_fence(waiting, lost_token)
        for _ in range(3):
            kernel.advance(7200)
            kernel.maintain()
        totalled = "select totalled_to > coordinator._now() - interval '5 hours'"
        assert kernel.value(f"{totalled} from coordinator._housekeeping")
        assert kernel.value("select sum(attempts) from coordinator.hourly_use") == kernel.value(
            "select count(*) from coordinator.history"
        )


def test_a_call_waits_out_a_table_that_is_locked_for_longer_than_its_lock_timeout(dsn, connect):
    impatient = pooling.with_setting(dsn, "lock_timeout", "20")
    upgrade = connect(autocommit=False)
    tries = "select waitstart from pg_locks where not granted and waitstart is not null"
    with Coordinator(impatient) as co, ThreadPoolExecutor(1) as pool:
        upgrade.execute("lock table coordinator._waiting")
        job, seen = pool.submit(co.enqueue, "work"), set()
        ours = f"{tries} and relation = 'coordinator._waiting'::regclass"
        wait_until(
            lambda: seen.update(upgrade.execute(ours)) or len(seen) > 1 or job.done(),
            interval=0.002,
        )
        upgrade.rollback()
        assert [job.result().id] == [entry.id for entry in co.queue()]
