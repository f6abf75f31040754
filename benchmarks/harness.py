"""Scratch databases, peers as child processes, and rounds that interleave them."""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import psycopg
from psycopg import sql

from benchmarks.common import RECORD, Settings

HERE = Path(__file__).parent
NODE = Path(sys.prefix, "node/bin/node")  # where `make bench` puts it
MS, SECOND = 1e6, 1e9

Metrics = dict[str, float]
Medians = Mapping[str, Metrics]  # by case label


class BenchmarkError(Exception):
    """A run that cannot give a figure."""


@dataclass(frozen=True)
class Case:
    """`peer[:key=value,...]`. The driver reads `jobs`; other keys go to the peer's TUNING."""

    label: str
    script: Path
    jobs: int | None
    overrides: dict[str, float]
    tree: Path = HERE.parent  # where its processes start, and so which coordinator they import

    @classmethod
    def parse(cls, text: str) -> "Case":
        name, _, rest = text.partition(":")
        scripts = {path.stem.removeprefix("peer_"): path for path in HERE.glob("peer_*.*")}
        if name not in scripts:
            raise BenchmarkError(f"unknown peer {name!r}; known: {', '.join(sorted(scripts))}")
        try:
            options = {k: float(v) for k, v in (o.split("=") for o in rest.split(",") if o)}
        except ValueError:
            raise BenchmarkError(f"{text!r} is not peer[:key=number,...]") from None
        jobs = int(options.pop("jobs")) if "jobs" in options else None
        return cls(text, scripts[name], jobs, options)


class Process:
    """A peer running as a child process; common.py describes the protocol."""

    def __init__(self, case: Case, settings: Settings) -> None:
        python = [sys.executable, "-m", f"benchmarks.{case.script.stem}"]
        self.child = subprocess.Popen(
            python if case.script.suffix == ".py" else [str(NODE), str(case.script)],
            cwd=case.tree,
            env=os.environ | {"PEER_BENCH": json.dumps(asdict(settings))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            process_group=0,
        )

    def kill(self) -> None:
        with self.child:
            os.killpg(self.child.pid, signal.SIGKILL)

    def send(self, command: str) -> None:
        print(command, file=self.child.stdin, flush=True)

    def read(self) -> str:
        assert self.child.stdout
        if not (line := self.child.stdout.readline()):
            raise BenchmarkError("a peer's process exited")
        return str(line)

    def call(self, command: str) -> float:
        """Run a command and return the seconds it took."""
        began = time.monotonic()
        self.send(command)
        self.read()
        return time.monotonic() - began

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self.child.pid}/task").glob("*/schedstat")
        return sum(int(path.read_text().split()[0]) for path in threads) / SECOND


@dataclass
class Run:
    """One case on one database."""

    case: Case
    settings: Settings
    jobs: int  # enqueued beforehand
    scale: float
    seconds: float
    stack: ExitStack
    version: str = ""
    unfinished: str = ""

    def scaled(self, count: int) -> int:
        return max(round(count * self.scale), 20)

    def start(self, count: int = 1, first: str = "connect") -> list[Process]:
        processes = [Process(self.case, self.settings) for _ in range(count)]
        for process in processes:
            self.stack.callback(process.kill)
        for process in processes:
            hello = json.loads(process.read())
            self.version, self.unfinished = hello["version"], hello["unfinished"]
            process.call(first)
        return processes

    def work(self, count: int) -> list[Process]:
        for process in (processes := self.start(count)):
            process.send("work")
        return processes

    def connect(self) -> psycopg.Connection[Any]:
        return self.stack.enter_context(psycopg.connect(self.settings.dsn, autocommit=True))

    def handled(self) -> int:
        return sum(log.stat().st_size for log in os.scandir(self.settings.out)) // RECORD.size

    def wait_for(self, handled: int) -> None:
        """Wait until that many handlers have ended."""
        deadline = time.monotonic() + self.seconds
        while self.handled() < handled:
            if time.monotonic() > deadline:
                raise BenchmarkError(
                    f"{self.case.label}: {handled} jobs did not run in {self.seconds:g} s"
                )
            time.sleep(0.01)

    def records(self) -> list[tuple[int, int, int]]:
        """(enqueued, started, ended) of every handler so far, in order of start."""
        rows: list[tuple[int, int, int]] = []
        for path in Path(self.settings.out).iterdir():
            data = path.read_bytes()
            rows += RECORD.iter_unpack(data[: len(data) - len(data) % RECORD.size])
        return sorted(rows, key=lambda row: row[1])


@dataclass(frozen=True)
class Target:
    """A bound on one case's median, or on its ratio to another case's in the same run.

    Against several cases, it is the ratio to the best of those that ran.
    """

    metric: str
    bound: Literal["at most", "at least"]
    limit: float
    case: str = "coordinator"
    against: str | tuple[str, ...] = ()

    def value(self, medians: Medians) -> float | None:
        """None if a case that it needs did not run."""
        if self.case not in medians or (self.against and not self.rival(medians)):
            return None
        value = medians[self.case][self.metric]
        return value / medians[rival][self.metric] if (rival := self.rival(medians)) else value

    def rival(self, medians: Medians) -> str | None:
        named = [self.against] if isinstance(self.against, str) else self.against
        best = min if self.bound == "at most" else max
        ran = [case for case in named if case in medians]
        return best(ran, key=lambda case: medians[case][self.metric], default=None)

    def met(self, value: float) -> bool:
        return value <= self.limit if self.bound == "at most" else value >= self.limit


def enqueue_beforehand(run: Run) -> None:
    run.start(first="install")
    if run.jobs:
        run.start()[0].call(f"bulk {run.jobs}")
        run.connect().execute("VACUUM ANALYZE")


@dataclass(frozen=True)
class Workload:
    """A module of `benchmarks.workloads` offers these in a list named WORKLOADS."""

    name: str
    description: str
    measure: Callable[[Run], Metrics]
    profile: str  # which entry of each peer's TUNING applies
    targets: Sequence[Target] = ()
    cases: Sequence[str] = ("coordinator", "pgqueuer")
    jobs: int = 0  # enqueued beforehand, unless the case says otherwise
    sleep: float = 0  # seconds that each handler takes
    seconds: float = 60  # the longest that any one wait may take
    most_rounds: int | None = None  # for one that takes long
    prepare: Callable[[Run], None] = field(default=enqueue_beforehand)


@dataclass
class Result:
    version: str = ""
    rounds: list[Metrics] = field(default_factory=list)

    def medians(self) -> Metrics:
        return {key: statistics.median(r[key] for r in self.rounds) for key in self.rounds[0]}


@contextmanager
def database(dsn: str, template: str = "template0") -> Iterator[tuple[str, str]]:
    """Create a scratch database, yield its name and URL, then drop it."""
    name = f"peer_bench_{uuid.uuid4().hex[:12]}"
    create = sql.SQL("CREATE DATABASE {} TEMPLATE {} STRATEGY FILE_COPY")
    url = urlsplit(dsn)
    with psycopg.connect(dsn, autocommit=True) as admin:
        admin.execute(create.format(sql.Identifier(name), sql.Identifier(template)))
        try:
            yield name, f"postgresql://{url.netloc}/{name}?{url.query}".removesuffix("?")
        finally:
            admin.execute(sql.SQL("DROP DATABASE {} WITH (FORCE)").format(sql.Identifier(name)))


def measure(
    dsn: str, workload: Workload, cases: Sequence[Case], rounds: int, scale: float
) -> dict[str, Result]:
    """Prepare each case once, then take turns, each on a fresh copy of its database."""

    @contextmanager
    def running(case: Case, dsn: str) -> Iterator[Run]:
        with tempfile.TemporaryDirectory() as out, ExitStack() as stack:
            settings = Settings(dsn, workload.profile, workload.sleep, out, case.overrides, scale)
            run = Run(case, settings, 0, scale, workload.seconds, stack)
            if jobs := case.jobs or workload.jobs:
                run.jobs = run.scaled(jobs)
            yield run

    results = {case.label: Result() for case in cases}
    with ExitStack() as stack:
        seeds = []
        for case in cases:
            seed, seed_dsn = stack.enter_context(database(dsn))
            with running(case, seed_dsn) as run:
                workload.prepare(run)
            seeds.append(seed)
        for _ in range(min(rounds, workload.most_rounds or rounds)):
            for case, seed in zip(cases, seeds, strict=True):
                with database(dsn, seed) as (_, copy), running(case, copy) as run:
                    metrics = workload.measure(run)
                results[case.label].version = run.version
                results[case.label].rounds.append(metrics)
                shown = {key: round(value, 2) for key, value in metrics.items()}
                print(workload.name, case.label, shown, file=sys.stderr)
    return results
