"""A hand-off among many hosts. One connection plays all their workers, and times their calls."""

import random
import statistics
import time
from collections import deque
from typing import Any, NamedTuple

import psycopg
from psycopg.types.json import Jsonb

from benchmarks.harness import BenchmarkError, Metrics, Run, Target, Workload

FEW, MANY, SLOTS, SAMPLES, WARMUP = 3, 1000, 8, 300, 30


class Kind(NamedTuple):
    settings: str = ""
    weights: tuple[int, ...] = (1,)
    options: dict[str, Any] | None = None
    full: bool = True  # or else one job runs at a time


LAB = ", backfill => true, slots_per_device => 2, fair_share => true, declared_hosts_only => true"
KINDS = {
    "counted": Kind(),
    "idle": Kind(weights=(4,), full=False),
    "backfill": Kind(", backfill => true", (1, 1, 1, 2, 4, 8)),
    "all": Kind(LAB, (1, 2, 2, 4, 8), {"preemptible": True, "requires": ["a100|h100"]}),
}


class Cluster:
    """Each worker has more places than its host has slots, so all of them keep an offer open."""

    def __init__(self, conn: psycopg.Connection[Any], name: str, hosts: int, kind: Kind) -> None:
        self.conn, self.name, self.kind = conn, name, kind
        self.random = random.Random(1)
        self.seen = {f"{name}-{number}": 0 for number in range(hosts)}
        self.running: deque[tuple[str, dict[str, Any]]] = deque()
        self.seconds: list[float] = []
        self.granted = 0
        settings = f"per_host => {SLOTS}, lease_ttl => '1 day'{kind.settings}"
        conn.execute(f"SELECT register_resource(%s, {settings})", [name])
        for host in self.seen:
            conn.execute(
                "SELECT set_host(%(name)s, %(host)s, tags => '{a100}'), register_worker(%(host)s,"
                " array[%(name)s], '{\"t\": {}}', %(host)s, '1 day')",
                {"name": name, "host": host},
            )
            self.exchange(host)
        while kind.full and self.count("queued") < 20:
            for _ in range(max(hosts // 10, 5)):
                self.enqueue()
            self.exchange(host)
            self.fetch()

    def count(self, column: str) -> int:
        query = f"SELECT {column} FROM resources WHERE name = %s"
        return int(self.conn.execute(query, [self.name]).fetchall()[0][0])

    def enqueue(self) -> None:
        options = {
            "weight": self.random.choice(self.kind.weights),
            "timeout": self.random.randrange(3600, 86400),
            "tenant": f"team-{self.random.randrange(3)}",
        }
        self.conn.execute(
            "SELECT enqueue('t', '{}', %s, options => %s)",
            [self.name, Jsonb(options | (self.kind.options or {}))],
        )

    def exchange(self, host: str, *finished: dict[str, Any]) -> None:
        [(self.seen[host], jobs)] = self.conn.execute(
            "SELECT seen, jobs FROM exchange(%s, %s, 16, %s)",
            [host, Jsonb(finished), self.seen[host]],
        )
        self.running += ((host, job) for job in jobs)
        self.granted += len(jobs)

    def fetch(self) -> float:
        """Workers that have been granted a job fetch it. Returns the seconds that this took."""
        took = 0.0
        query = "SELECT owner FROM _worker WHERE granted > delivered"
        while rows := self.conn.execute(query).fetchall():  # a fetch's own turn may grant more
            for (host,) in rows:
                began = time.perf_counter()
                self.exchange(host)
                took += time.perf_counter() - began
        return took

    def hand_off(self) -> None:
        """A job comes and the oldest ends. The time covers every call until the next ones start."""
        began = time.perf_counter()
        self.enqueue()
        if self.running:
            host, job = self.running.popleft()
            self.exchange(host, {"id": job["id"], "token": job["token"]})
        else:
            self.exchange(next(iter(self.seen)))
        took = time.perf_counter() - began
        self.seconds.append(took + self.fetch())


def cluster(run: Run) -> Metrics:
    """The two clusters take turns, since a host's speed varies."""
    run.start()  # for its version
    conn = run.connect()
    conn.execute("SET search_path = coordinator")
    metrics = {}
    for name, kind in KINDS.items():
        conn.execute("SET synchronous_commit = off")
        sizes = (FEW, run.scaled(MANY))
        few, many = clusters = [Cluster(conn, f"{name}-{size}", size, kind) for size in sizes]
        conn.execute("VACUUM ANALYZE")
        conn.execute("RESET synchronous_commit")
        for count in (WARMUP, SAMPLES):
            for each in clusters:
                each.seconds, each.granted = [], 0
            for _ in range(count):
                for each in clusters:
                    each.hand_off()
        if min(few.granted, many.granted) < SAMPLES / 2:
            raise BenchmarkError(f"{name}: only {few.granted} and {many.granted} jobs started")
        small, large = (statistics.mean(each.seconds) for each in clusters)
        metrics |= {f"{name}_ms": small * 1000, f"{name}_many/few": large / small}
    return metrics


WORKLOADS = [
    Workload(
        "cluster",
        f"hand-off among {MANY:,} hosts of {SLOTS} slots, against {FEW} hosts",
        cluster,
        profile="slots",
        cases=["coordinator"],
        targets=[Target(f"{name}_many/few", "at most", 2) for name in KINDS],
    )
]
