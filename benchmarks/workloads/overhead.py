"""What a process costs before and between jobs: its start, and its queries while idle."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import LIMIT
from benchmarks.harness import Metrics, Run, Target, Workload

STARTS, IDLE_SECONDS = 10, 15
COMMANDS = {
    "bare": [sys.executable, "-c", "import psycopg, pydantic"],
    "import": [sys.executable, "-c", "import coordinator"],
    "run": [str(Path(sys.executable).with_name("coordinator")), "run", "slots", "--", "true"],
}


def start(run: Run) -> Metrics:
    environment = os.environ | {"COORDINATOR_DSN": run.settings.dsn}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled
    taken: dict[str, list[float]] = {name: [] for name in COMMANDS}
    for _ in range(STARTS):
        for name, command in COMMANDS.items():
            began = time.monotonic()
            subprocess.run(command, env=environment, check=True)
            taken[name].append(time.monotonic() - began)
    bare, imported, ran = (statistics.median(taken[name]) for name in COMMANDS)
    return {"bare_ms": bare * 1000, "import/bare": imported / bare, "run/bare": ran / bare}


def idle(run: Run) -> Metrics:
    """Each statement has its own start time, and they are far apart."""
    conn = run.connect()
    run.work(1)
    time.sleep(2)
    [(began,)] = conn.execute("SELECT now()")
    seconds = IDLE_SECONDS * min(run.scale * 4, 1)
    statements: set[tuple[object, ...]] = set()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        statements.update(
            conn.execute(
                "SELECT pid, query_start FROM pg_stat_activity WHERE datname = current_database()"
                " AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
                " AND query_start > %s",
                [began],
            )
        )
        time.sleep(0.001)
    return {"queries/s": len(statements) / seconds}


HOLDING = f"tickets:waiters={2 * LIMIT}"
WORKLOADS = [
    Workload(
        "start",
        "`import coordinator` and an uncontended `coordinator run`, beside importing their drivers",
        start,
        profile="slots",
        cases=["coordinator"],
        targets=[Target("import/bare", "at most", 1.5), Target("run/bare", "at most", 2)],
    ),
    Workload(
        "idle",
        "a worker with nothing to do; a process that holds four slots and waits for four more",
        idle,
        profile="slots",
        sleep=3600,
        cases=["coordinator", HOLDING],
        most_rounds=1,
        targets=[Target("queries/s", "at most", 1, case) for case in ("coordinator", HOLDING)],
    ),
]
