"""Many connections at once. pgbench drives them, so no Python is measured."""

import re
import subprocess
import time

from benchmarks.common import LIMIT
from benchmarks.harness import Metrics, Run, Target, Workload
from benchmarks.server import program

PRODUCERS = 16
SECONDS = 10  # long beside the time that each new session takes to plan its statements
ENQUEUE = """SELECT coordinator.enqueue('job', '{"sent": 0}', 'slots')"""
INSERT = """
    INSERT INTO plain (id, resource_id, lane, enqueued_at, queued_at, ready_at, attempt, spent,
        task, options, args)
    VALUES (nextval('plain_id'), 1, 1, now(), now(), now(), 1, 0, 'job', '{}', '{"sent": 0}')
    RETURNING id
"""
TICKET = """
    \\set n random(1, {resources})
    SELECT id, token FROM coordinator.acquire('shard-' || :n) \\gset
    SELECT coordinator.release(:id, :token)
"""


def _per_second(run: Run, statement: str) -> float:
    options = ["-n", "-M", "prepared", "-c", str(PRODUCERS), "-T", str(SECONDS), "-f", "-"]
    printed = subprocess.check_output(
        [program("pgbench"), *options, run.settings.dsn], input=statement, text=True
    )
    return float(re.findall(r"tps = ([\d.]+)", printed)[0])


def producers(run: Run) -> Metrics:
    conn = run.connect()
    conn.execute("CREATE TABLE plain (LIKE coordinator._waiting INCLUDING ALL)")
    conn.execute("CREATE SEQUENCE plain_id")
    run.work(1)
    while conn.execute("SELECT busy FROM coordinator.totals").fetchone() != (LIMIT,):
        time.sleep(0.05)
    inserts, enqueues = _per_second(run, INSERT), _per_second(run, ENQUEUE)
    return {"enqueues/s": enqueues, "inserts/s": inserts, "ratio": enqueues / inserts}


def ceiling(run: Run) -> Metrics:
    run.connect().execute(
        "SELECT coordinator.register_resource('shard-' || n, %s)"
        " FROM generate_series(1, %s::integer) n",
        [PRODUCERS, PRODUCERS],
    )
    return {
        "one_resource/s": _per_second(run, TICKET.format(resources=1)),
        "16_resources/s": _per_second(run, TICKET.format(resources=PRODUCERS)),
    }


WORKLOADS = [
    Workload(
        "ceiling",
        f"{PRODUCERS} connections each acquire and release, on one resource and on {PRODUCERS}",
        ceiling,
        profile="slots",
        cases=["coordinator"],
    ),
    Workload(
        "producers",
        f"{PRODUCERS} connections enqueue one job a transaction while every slot is held",
        producers,
        profile="slots",
        jobs=100,
        sleep=3600,
        cases=["coordinator"],
        targets=[Target("ratio", "at least", 0.7)],
    ),
]
