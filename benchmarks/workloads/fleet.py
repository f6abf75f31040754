"""A real service, provisioner and runners, whose machines are taken away in the middle of a job."""

import contextlib
import json
import math
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import BenchmarkError, Metrics, Run, Target, Workload
from benchmarks.peer_coordinator import TUNING
from benchmarks.workloads.polls import Service
from coordinator import Coordinator

SAMPLES = 10
HEARTBEAT = 3  # seconds between a busy runner's calls, whose phase matters too
KILLED = ["coordinator", "coordinator:interval=1", "coordinator:interval=5"]

# A machine boots at once: it is a new `coordinator runner`, listed for as long as its file exists.
START = """
    sh -c 'echo $$ >"$0"; exec "$@"' "$@" >/dev/null 2>&1 &
    until [ -s "$1" ]; do sleep 0.01; done"""
STOP = 'kill -KILL "$(cat "$1")"; rm -f "$1"'


def _provider(machines: Path, interval: float) -> str:
    runner = [sys.executable, "-m", "coordinator", "runner", "{runner}"]
    return f"""
        kind = "command"
        interval = {interval}
        start = {json.dumps(["sh", "-c", START, "start", f"{machines}/{{name}}", *runner])}
        list = {json.dumps(["ls", str(machines)])}
        stop = {json.dumps(["sh", "-c", STOP, "stop", f"{machines}/{{name}}"])}"""


def _provision(run: Run, folder: Path, provider: str) -> None:
    service = Service(run)
    [(secret,)] = service.sql.execute(
        "SELECT secret FROM coordinator.create_token('provisioner', 'default')"
    )
    (file := folder / "fleet.toml").write_text(f"""
        url = "{service.url}"
        state_dir = "{folder}"
        [templates.only]
        labels = ["linux"]
        maximum = 1
        runner = ["benchmarks.reclaimed:co"]
        [provider]
        {provider}""")
    provisioner = run.stack.enter_context(
        subprocess.Popen(
            [sys.executable, "-m", "coordinator", "provisioner", file, "--log-level", "error"],
            cwd=run.case.tree,
            env=os.environ | {"COORDINATOR_API_TOKEN": secret},
        )
    )
    run.stack.callback(provisioner.terminate)


def _attempt(run: Run, notes: Path, number: int) -> tuple[int, float]:
    """Its process, and when its handler began."""
    deadline = time.monotonic() + run.seconds
    while len(lines := notes.read_text().splitlines()) < number:
        if time.monotonic() > deadline:
            raise BenchmarkError(f"attempt {number} did not begin in {run.seconds:g} s")
        time.sleep(0.05)
    pid, began = lines[number - 1].split()
    return int(pid), float(began)


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def reclaim(run: Run) -> Metrics:
    """The template has room for one machine, so the slot must come back as well as the job."""
    run.start()  # for its version
    options, folder = run.settings.options(TUNING), Path(run.settings.out)
    (machines := folder / "cloud").mkdir()
    interval = options["interval"]
    provider = f"interval = {interval}" if options["local"] else _provider(machines, interval)
    _provision(run, folder, provider)
    co = run.stack.enter_context(Coordinator(run.settings.dsn))
    took, samples = [], max(round(SAMPLES * run.scale), 1)
    # Each loss falls at random within its own part of a whole number of intervals.
    part = interval * math.ceil(HEARTBEAT / interval) / samples
    for sample in range(samples):
        (notes := folder / f"{sample}.notes").touch()
        job = co.enqueue("job", {"notes": str(notes)}, labels=["linux"], tenant="default")
        pid, _ = _attempt(run, notes, 1)
        with contextlib.ExitStack() as stack:
            stack.callback(_kill, pid)
            time.sleep(interval + part * (sample + random.random()))
            reclaimed = time.monotonic()
            os.kill(pid, signal.SIGSTOP if options["powered_off"] else signal.SIGKILL)
            for machine in machines.iterdir():
                machine.unlink()
            took.append(_attempt(run, notes, 2)[1] - reclaimed)
        job.result(timeout=run.seconds)
    return {
        "p50_s": statistics.median(took),
        "worst_s": max(took),
        "p50_intervals": statistics.median(took) / interval,
        "worst_intervals": max(took) / interval,
    }


WORKLOADS = [
    Workload(
        "reclaim",
        "from the loss of a busy machine until its job runs again, with default leases",
        reclaim,
        profile="fleet",
        cases=[*KILLED, "coordinator:powered_off=1", "coordinator:local=1,interval=0.1"],
        most_rounds=1,
        targets=[Target("worst_intervals", "at most", 3, case) for case in KILLED],
    )
]
