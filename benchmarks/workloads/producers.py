"""Many producers at once, beside plain INSERTs. pgbench drives both, so no Python is measured."""

import re
import subprocess
import time

from benchmarks.common import LIMIT
from benchmarks.harness import Metrics, Run, Target, Workload
from benchmarks.server import program

PRODUCERS, SECONDS = 16, 3
ENQUEUE = """SELECT coordinator.enqueue('job', '{"sent": 0}', 'slots')"""
INSERT = """
    INSERT INTO plain (id, resource_id, lane, enqueued_at, queued_at, ready_at, attempt, spent,
        task, options, args)
    VALUES (nextval('plain_id'), 1, 1, now(), now(), now(), 1, 0, 'job', '{}', '{"sent": 0}')
    RETURNING id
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


WORKLOADS = [
    Workload(
        "producers",
        f"{PRODUCERS} connections enqueue one job a transaction while every slot is held",
        producers,
        profile="slots",
        jobs=100,
        sleep=3600,
        cases=["coordinator"],
        targets=[Target("ratio", "at least", 0.7)],
    )
]
