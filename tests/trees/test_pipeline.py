"""examples/pipeline.py, with its worker killed again and again."""

import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from pathlib import Path

import pytest

from coordinator import JobFailed
from coordinator.testing import Sandbox
from examples import pipeline

SLOTS = 4


class Auditor(pipeline.WordService):
    """Checks each call against the record as it arrives. It takes calls one at a time, in order."""

    def __init__(self, conn):
        super().__init__(rate=1000)
        self.conn = conn
        self.calls = 0
        self.faults = []
        self.may_publish = threading.Event()

    def admits(self, key):
        self.calls += 1
        job, step = key.split("/")
        query = "select from steps where id = %s and name = %s"
        if self.conn.execute(query, [job, step]).rowcount:
            self.faults.append(f"the recorded step {key} ran again")
        [budget] = self.conn.execute("select used, \"limit\" from budgets where kind = 'calls'")
        if not self.calls <= budget.used <= budget.limit:
            self.faults.append(f"call {self.calls} came with {budget}")
        if step == "report":
            assert self.may_publish.wait(100)
        return super().admits(key) and self.calls % 97 != 0  # and now and then a 429

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError | TypeError | ValueError):  # a call cut short
            self.faults.append(repr(sys.exception()))


def work(environment):
    os.environ.update(environment)
    pipeline.co._core.lease_ttl = 600  # only a death may end a lease, however slow the machine
    pipeline.co.work(SLOTS, until_empty=True)


@pytest.fixture
def run(dsn, connect, tmp_path):
    """Runs the pipeline on copies of real files, and kills its worker so many times."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["tests.trees.test_pipeline"])
    workers = []

    def run(files, kills, calls):
        for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:files]:
            shutil.copy(path, tmp_path)
        co.register_resource("words", capacity=SLOTS, rate="400/s")
        job = pipeline.read_folder.options(tree_budget={"calls": calls}).enqueue(str(tmp_path))
        rng, steps = random.Random(4), min(2 * files, calls // 2) + 1
        # By the steps recorded so far: some in the fan-out, some in the fan-in, most between.
        points = [0, 0, 1, *rng.choices(range(steps), k=kills - 7), *[steps] * 3, steps + 1]
        for point in sorted(points):
            worker = start()
            query = """
                select from leases where (select count(*) from steps) >= %s or task = 'publish'
                union all select from history where id = %s and final
            """
            while worker.is_alive() and not sql.execute(query, [point, job.id]).rowcount:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.02))
            worker.kill()
            worker.join()
            while sql.execute(f"select from pg_stat_activity where {of_worker}").rowcount:
                time.sleep(0.002)
            sandbox.clock.advance(601)
            co.recover()
        service.may_publish.set()
        start().join()
        return job, service, sql, [worker.exitcode for worker in workers]

    def start():
        environment = dict(os.environ, WORDS_URL=service.url, PGAPPNAME="doomed")
        workers.append(worker := processes.Process(target=work, args=[environment]))
        worker.start()
        return worker

    of_worker = "application_name = 'doomed' and datname = current_database()"
    with Sandbox(dsn) as sandbox:
        co, path = sandbox.use(pipeline.co), f"-c search_path={sandbox.schema}"
        sql = connect(dsn, options=path)
        with Auditor(connect(dsn, options=path)) as service:
            threading.Thread(target=service.serve_forever, args=[0.01]).start()
            try:
                yield run
            finally:
                for worker in workers:
                    worker.kill()
                service.may_publish.set()
                service.shutdown()


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_fifty_kills_repeat_no_recorded_step_and_break_no_budget(run, tmp_path):
    job, service, sql, statuses = run(files=150, kills=50, calls=600)
    assert statuses == [-signal.SIGKILL] * 50 + [0]
    texts = [path.read_bytes() for path in tmp_path.iterdir()]
    lines, words = (
        sum(len(split(text)) for text in texts) for split in (bytes.splitlines, bytes.split)
    )
    assert job.result() == f"150 files, {lines:,} lines, {words:,} words"
    assert service.faults == []
    killed = sql.execute("select id, task from history where cause = 'lease_expired'").fetchall()
    assert {row.task for row in killed} >= {"read_file", "publish"}
    [(spared,)] = sql.execute("""
        select count(*) from steps s join history h on h.id = s.id and h.attempt = s.attempt
        where h.cause = 'lease_expired'
    """)
    assert spared > 0, "no kill came between a step's record and its job's end"
    print(f"{len(killed)} attempts killed, {spared} of their steps kept, {service.calls} calls")


@pytest.mark.slow
def test_a_budget_that_is_too_small_stops_the_tree_in_spite_of_kills(run):
    job, service, _, _ = run(files=100, kills=8, calls=150)
    with pytest.raises(JobFailed, match="too little calls left: 150 of 150"):
        job.result()
    assert service.faults == []
    assert 150 - 8 * SLOTS <= service.calls <= 150


@pytest.mark.slow
def test_the_example_runs_as_a_script(dsn, tmp_path):
    (tmp_path / "a.py").write_text("one two\nthree\n")
    command = [sys.executable, pipeline.__file__, tmp_path]
    output = subprocess.check_output(command, env=os.environ | {"COORDINATOR_DSN": dsn}, text=True)
    assert output.endswith("1 files, 2 lines, 3 words\n")
