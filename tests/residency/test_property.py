"""Concurrent requests never take a host over its budget, or evict a model that is in use.

Clients on three resources race each other, an operator and two agents. The referee knows nothing of
the database's accounts. It keeps what a real host would hold: a model's bytes from the moment its
agent is told to load it until the agent has freed them, and what clients use under their leases.
"""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import psycopg
import pytest

from tests.residency.fleet import Host, Ticket, call, new_key

BUDGET, MAX_LOADED, CLIENTS = 100, 3, 6
RESOURCES = ("one", "two")


class Referee:
    def __init__(self, models):
        self.models = models
        self.lock = threading.Lock()
        self.loaded = {"a": {}, "b": {}}  # model: whether it is ready
        self.plain = Counter()
        self.calls = Counter()
        self.seen = Counter()

    def _check_room(self, host):
        taken = sum(self.models[name]["memory"] for name in self.loaded[host]) + self.plain[host]
        assert taken <= BUDGET, f"{host} holds {self.loaded[host]} and {self.plain[host]} bytes"
        assert len(self.loaded[host]) <= MAX_LOADED

    def begin(self, host, model, state):
        with self.lock:
            assert not self.calls[host, model], f"{model} is {state} on {host} while it is in use"
            self.loaded[host][model] = False
            self.seen[state] += 1
            self._check_room(host)

    def finish(self, host, model, found):
        with self.lock:
            self.loaded[host][model] = found == "resident"
            if found == "gone":
                del self.loaded[host][model]

    def use(self, host, model, memory, step):
        with self.lock:
            self.plain[host] += step * memory
            self._check_room(host)
            if model:
                assert self.loaded[host].get(model), f"{model} is not ready on {host}"
                self.calls[host, model] += step
                assert self.calls[host, model] <= self.models[model]["parallel"]
            self.seen["bytes" if memory else "calls"] += step > 0


def act_as_agent(host, referee, rng, done):
    actions = {}
    while not done.is_set():
        for model, state in host.sync().items():
            if state in ("loading", "unloading") and model not in actions:
                referee.begin(host.name, model, state)
                actions[model] = host.models[model]
        if actions:
            model = rng.choice(sorted(actions))
            told = actions.pop(model)
            loaded = rng.choices(["resident", "failed"], [30, 1])[0]
            found = loaded if told["state"] == "loading" else "gone"
            referee.finish(host.name, model, found)
            host.sync(reports=[told | {"is": found, "error": "bad luck"}])
        time.sleep(rng.uniform(0, 0.01))


def act_as_client(conn, referee, rng, rounds, done):
    key = new_key(conn)
    for _ in range(rounds):
        memory = rng.choice([0, 0, 0, rng.randint(1, 70)])
        model = rng.choice([*referee.models, *[None] * (4 if memory else 0)])
        options = {
            "model": model,
            "memory": memory,
            "host": rng.choice("ab"),
            "priority": rng.choice([0, 0, 5]),
            "keep_alive": rng.choice([None, None, 0]),
        }
        try:
            if model and rng.random() < 0.1:
                call(conn, "unload_model", model=model)
            if model and not memory and rng.random() < 0.5:
                ticket = Ticket.through_gateway(conn, key, model)
            else:
                ticket = Ticket(conn, rng.choice(RESOURCES), options)
        except psycopg.Error as refusal:
            if refusal.sqlstate not in ("CO061", "CO063"):
                raise
            continue
        impatient, deadline = rng.random() < 0.1, time.monotonic() + 60
        while (row := ticket.poll()).status == "queued":
            if done.is_set():
                return
            assert time.monotonic() < deadline, f"starved: {row}"
            if impatient:
                ticket.cancel()
            time.sleep(0.02)
        if row.status == "admitted":
            host = row.details["placement"]["host"] if model else options["host"]
            referee.use(host, model, memory, +1)
            time.sleep(rng.uniform(0, 0.03))
            referee.use(host, model, memory, -1)
            ticket.release()


@pytest.mark.parametrize(
    ("seed", "rounds"),
    [
        pytest.param(0, 12, marks=pytest.mark.large),
        *(pytest.param(seed, 40, marks=pytest.mark.slow) for seed in (1, 2, 3)),
    ],
)
def test_no_host_goes_over_budget_and_no_model_in_use_is_evicted(seed, rounds, dsn, sql, connect):
    rng = random.Random(seed)
    models = {
        f"m{n}": {"memory": rng.randint(low, low + 15), "parallel": rng.randint(1, 2)}
        for n, low in enumerate([5, 10, 20, 40, 55])
    }
    referee, done = Referee(models), threading.Event()
    for resource in RESOURCES:
        call(sql, "register_resource", name=resource, unlimited=True)
    hosts = [
        Host(connect(dsn), name, BUDGET, models, max_loaded=MAX_LOADED, max_wait=max_wait)
        for name, max_wait in [("a", 0.2), ("b", 0)]
    ]
    with ThreadPoolExecutor(CLIENTS + len(hosts)) as pool:
        agents = [
            pool.submit(act_as_agent, host, referee, random.Random(rng.random()), done)
            for host in hosts
        ]
        clients = [
            pool.submit(
                act_as_client, connect(dsn), referee, random.Random(rng.random()), rounds, done
            )
            for _ in range(CLIENTS)
        ]
        for actor in (*agents, *clients):
            actor.add_done_callback(lambda ended: ended.exception() and done.set())
        wait(clients)
        done.set()
    for actor in (*agents, *clients):
        actor.result()
    assert min(referee.seen[what] for what in ("calls", "bytes", "loading", "unloading")) > 0
    leaked = "select from coordinator.model_hosts where plain_bytes > 0"
    leaked += " union all select from coordinator.models where running + queued > 0"
    assert sql.execute(leaked).rowcount == 0
