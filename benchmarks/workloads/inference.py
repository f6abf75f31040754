"""The gateway before real Ollama: swaps and interactive calls."""

import http.client
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.harness import BenchmarkError, Metrics, Run, Target, Workload
from coordinator.db.schema import migration
from tests.residency.agents import run_agent
from tests.support import inference_setup

MODELS, BUDGET = ("smol", "smol-q8"), "450MB"  # either fits, and both do not
CLIENTS, CALLS, BATCH, TOKENS = 8, 40, 50, 8
MAX_WAIT = 30
ARRIVAL_ORDER, TIGHT = "coordinator:max_wait=0", "coordinator:max_wait=5"
CHAT = "/v1/chat/completions"


def install(run: Run) -> None:
    migration.upgrade(run.settings.dsn)


def install_with_runtimes(run: Run) -> None:
    install(run)
    subprocess.run([sys.executable, inference_setup.__file__], check=True)


class Stack:
    """An agent and a server, each in its own process."""

    def __init__(self, run: Run, **settings: Any) -> None:
        run.version = version("pg-coordinator")
        dsn, self.conn = run.settings.dsn, run.connect()
        run.stack.enter_context(run_agent(dsn, Path(run.settings.out), quiet=True, **settings))
        server = subprocess.Popen(
            [sys.executable, "-m", "coordinator", "serve", "--port", "0"],
            env=os.environ | {"COORDINATOR_DSN": dsn},
            stderr=subprocess.PIPE,
            text=True,
        )
        run.stack.enter_context(server)
        run.stack.callback(server.terminate)
        assert server.stderr
        self.address = server.stderr.readline().partition("http://")[2].strip().rstrip("/")
        self.secret = self.value("SELECT secret FROM coordinator.create_token('client')")
        self.wait_for("SELECT count(*) > 0 FROM coordinator.models")

    def value(self, query: str) -> Any:
        return self.conn.execute(query).fetchone()[0]

    def wait_for(self, query: str) -> None:
        deadline = time.monotonic() + 60
        while not self.value(query):
            if time.monotonic() > deadline:
                raise BenchmarkError(f"still false after a minute: {query}")
            time.sleep(0.01)

    def call(self, model: str, priority: str = "batch") -> None:
        messages = [{"role": "user", "content": "Tell a long story."}]
        body = {"model": model, "messages": messages, "max_tokens": TOKENS, "stream": True}
        headers = {"Authorization": f"Bearer {self.secret}", "X-Priority": priority}
        link = http.client.HTTPConnection(self.address, timeout=300)
        link.request("POST", f"/inference{CHAT}", json.dumps(body).encode(), headers)
        answer = link.getresponse()
        if b"[DONE]" not in (text := answer.read()):
            raise BenchmarkError(f"a call failed with {answer.status}: {text!r}")
        link.close()


def before_ollama(run: Run, **settings: Any) -> Stack:
    port = inference_setup.free_port()
    daemon = run.stack.enter_context(inference_setup.start_ollama(port))
    run.stack.callback(daemon.terminate)
    runtime = {"kind": "ollama", "url": f"http://127.0.0.1:{port}"}
    return Stack(run, memory=BUDGET, runtimes={"ollama": runtime}, **settings)


def swaps(run: Run) -> Metrics:
    bound = run.case.overrides.get("max_wait", MAX_WAIT)
    stack = before_ollama(run, max_wait=bound)

    def client(number: int) -> None:
        for call in range(CALLS // CLIENTS):
            stack.call(MODELS[(number + call) % 2])

    began = time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    return {
        "seconds": time.monotonic() - began,
        "loads": stack.value(
            "SELECT count(*) FROM coordinator.model_events WHERE event = 'loaded'"
        ),
        "longest_wait_s": stack.value(
            "SELECT max(waited) FROM coordinator.model_calls"
        ).total_seconds(),
    }


def interactive(run: Run) -> Metrics:
    stack = before_ollama(run)
    stack.conn.execute("SELECT coordinator.pause('inference')")
    metrics = {}
    with ThreadPoolExecutor(BATCH + 4) as pool:
        # Four more than BATCH, for those that run while the two interactive calls are made.
        batch = [pool.submit(stack.call, MODELS[0]) for _ in range(BATCH + 4)]
        stack.wait_for(f"SELECT count(*) = {len(batch)} FROM coordinator.queue")
        stack.conn.execute("""
            SELECT coordinator.pause('inference');  -- its lock comes before those of the rows
            UPDATE coordinator._waiting SET enqueued_at = enqueued_at - interval '1 hour',
                queued_at = queued_at - interval '1 hour', ready_at = ready_at - interval '1 hour';
            UPDATE coordinator._lane SET head_at = head_at - interval '1 hour';
            SELECT coordinator.resume('inference')""")
        for name, model in zip(("same_model", "other_model"), MODELS, strict=True):
            stack.wait_for("SELECT count(*) > 0 FROM coordinator.leases")
            stack.call(model, "interactive")
            metrics[f"waited_for_{name}"] = stack.value("""
                SELECT count(*) FROM coordinator.history b,
                    (SELECT * FROM coordinator.history ORDER BY id DESC LIMIT 1) urgent
                WHERE b.finished_at > urgent.enqueued_at AND b.admitted_at < urgent.admitted_at""")
        for call in batch:
            call.result()
    return metrics


WORKLOADS = [
    Workload(
        "swaps",
        f"{CALLS} calls from {CLIENTS} clients, alternating between two models of which one fits",
        swaps,
        profile="slots",
        prepare=install_with_runtimes,
        cases=["coordinator", TIGHT, ARRIVAL_ORDER],
        most_rounds=1,
        targets=[
            Target("loads", "at most", 1 / 3, against=ARRIVAL_ORDER),
            Target("longest_wait_s", "at most", MAX_WAIT),
            Target("longest_wait_s", "at most", 5, TIGHT),
        ],
    ),
    Workload(
        "interactive",
        f"the batch calls that an interactive one waits for, behind {BATCH} that are an hour old",
        interactive,
        profile="slots",
        prepare=install_with_runtimes,
        cases=["coordinator"],
        most_rounds=1,
        targets=[Target(f"waited_for_{each}_model", "at most", 1) for each in ("same", "other")],
    ),
]
