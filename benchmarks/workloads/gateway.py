"""What the gateway adds to a call, with a rate and a budget on, beside LiteLLM's proxy."""

import asyncio
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

from psycopg.types.json import Jsonb

from benchmarks import instant_runtime, peer_litellm
from benchmarks.harness import BenchmarkError, Metrics, Run, Target, Workload
from benchmarks.workloads.inference import CHAT, install
from tests.support.inference_setup import free_port

SAMPLES, PAUSE = 200, 0.020  # the pause of the hand-off workloads, whose bare commit this is too
CALLERS, SECONDS = 50, 5
NO_LIMITS = "coordinator:limits=0"
MESSAGES = [{"role": "user", "content": "Tell a long story."}]
BODY = json.dumps({"model": "toy", "messages": MESSAGES, "max_tokens": 64, "stream": True}).encode()


class Endpoint:
    def __init__(self, run: Run, process: subprocess.Popen[bytes], port: int, path: str, key: str):
        run.stack.enter_context(process)
        run.stack.callback(process.terminate)
        self.port, self.path, self.calls = port, path, 0
        self.headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        self._link = http.client.HTTPConnection("127.0.0.1", port)
        deadline = time.monotonic() + run.seconds
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            if process.poll() is not None or time.monotonic() > deadline:
                raise BenchmarkError(f"{process.args!r} did not start")
            time.sleep(0.05)

    def first_byte(self) -> float:
        """Make a call, and return the seconds until its body began."""
        began = time.perf_counter()
        self._link.request("POST", self.path, BODY, self.headers)
        answer = self._link.getresponse()
        first = answer.read(1)
        taken = time.perf_counter() - began
        self._count(first + answer.read())
        return taken

    async def keep_calling(self, until: float) -> None:
        headers = self.headers | {"Host": "localhost", "Content-Length": len(BODY)}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        request = f"POST {self.path} HTTP/1.1\r\n{head}\r\n".encode() + BODY
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        while time.monotonic() < until:
            writer.write(request)
            async with asyncio.timeout(30):
                self._count(await reader.readuntil(b"\r\n0\r\n\r\n"))
        writer.close()

    async def calls_a_second(self, seconds: float) -> float:
        before, began = self.calls, time.monotonic()
        await asyncio.gather(*(self.keep_calling(began + seconds) for _ in range(CALLERS)))
        return (self.calls - before) / (time.monotonic() - began)

    def _count(self, answer: bytes) -> None:
        if answer.count(b" word") != instant_runtime.TOKENS or b"[DONE]" not in answer:
            raise BenchmarkError(f"a call failed: {answer[:500]!r}")
        self.calls += 1


def start_gateway(run: Run, url: str) -> Endpoint:
    run.version = version("pg-coordinator")
    models = {"toy": {"input_price": 0.15, "output_price": 0.6}}
    limits = {"rate": "1000000000 tokens/min", "budget": "spend"}
    limits = {"adaptive": False} if run.case.label == NO_LIMITS else limits
    settings = {
        "budgets": {"spend": {"limits": {"usd": 1000}, "period": "month"}},
        "runtimes": {"toys": {"kind": "remote", "url": url, "models": models, **limits}},
    }
    conn, port = run.connect(), free_port()
    conn.execute("SELECT coordinator.apply(%s)", [Jsonb(settings)])
    [(secret,)] = conn.execute("SELECT secret FROM coordinator.create_token('client')")
    server = subprocess.Popen(
        [sys.executable, "-m", "coordinator", "serve", "--port", str(port)],
        env=os.environ | {"COORDINATOR_DSN": run.settings.dsn},
        stderr=subprocess.DEVNULL,
    )
    return Endpoint(run, server, port, f"/inference{CHAT}", secret)


def start_litellm(run: Run, url: str) -> Endpoint:
    run.version, port = peer_litellm.version(), free_port()
    proxy = peer_litellm.start(Path(run.settings.out), port, "toy", url)
    return Endpoint(run, proxy, port, CHAT, peer_litellm.KEY)


def measure(run: Run) -> Metrics:
    port, conn = free_port(), run.connect()
    runtime = subprocess.Popen([sys.executable, instant_runtime.__file__, str(port)])
    direct = Endpoint(run, runtime, port, CHAT, "none")
    ours = run.case.label != "litellm"
    proxy = (start_gateway if ours else start_litellm)(run, f"http://127.0.0.1:{port}/v1")
    conn.execute("CREATE TABLE counter AS SELECT 0 AS n")

    def commit() -> float:
        began = time.perf_counter()
        conn.execute("UPDATE counter SET n = n + 1", prepare=True)
        return time.perf_counter() - began

    probes = [commit, direct.first_byte, proxy.first_byte]
    taken: list[list[float]] = [[] for _ in probes]
    for _ in range(run.scaled(SAMPLES)):
        for probe, samples in zip(probes, taken, strict=True):
            time.sleep(PAUSE)
            samples.append(probe() * 1000)
    bare, straight, through = map(statistics.median, taken)
    asyncio.run(proxy.calls_a_second(1))  # opens the connections
    rate = asyncio.run(proxy.calls_a_second(SECONDS))

    if run.case.label == "coordinator":
        time.sleep(1)
        [(used,)] = conn.execute("SELECT used FROM coordinator.budgets")
        if round(used * 10**7) != proxy.calls * 66:  # 12 tokens at 0.15, and 8 at 0.6
            raise BenchmarkError(f"{proxy.calls} calls were charged {used} usd")
    added = through - straight
    return {"commit_ms": bare, "added_ms": added, "added/commit": added / bare, "calls/s": rate}


WORKLOADS = [
    Workload(
        "gateway",
        f"the delay added to a lone call's first byte, and calls a second from {CALLERS} callers",
        measure,
        profile="slots",
        prepare=install,
        cases=["coordinator", NO_LIMITS, "litellm"],
        seconds=120,
        targets=[
            Target("added/commit", "at most", 4),
            Target("added/commit", "at most", 4, NO_LIMITS),
            Target("added_ms", "at most", 1, against="litellm"),
            Target("calls/s", "at least", 2, against="litellm"),
        ],
    ),
]
