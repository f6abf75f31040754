"""`make recovery`: how long work takes to go on after a fault. Real processes, default settings.

Every time is read from `history` or from the server, so all are on the database's clock.
"""

import argparse
import collections
import contextlib
import os
import random
import statistics
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg

from coordinator import Coordinator, CoordinatorError
from coordinator.db.schema import migration
from tests.chaos import journal
from tests.chaos.actors import Actor, command
from tests.chaos.world import free_port, host_file, server_folder
from tests.support.proxy import Proxy
from tests.support.replication import Pair, ask, multi_host
from tests.support.waiting import wait_until

APP = "tests.chaos.recovery:co"
LEASE_TTL = 2.0
NOW = "select extract(epoch from clock_timestamp())::float8"
SET_IDLE_WAITERS_CAPACITY = "select coordinator.register_resource('idle-waiter', capacity => %s)"

co = Coordinator()


@co.task
def nap(seconds: float) -> None:
    time.sleep(seconds)


def keep_slot(resource):
    with Coordinator() as client, client.acquire(resource):
        time.sleep(3600)


def repeat(step):
    """Without rest, so that a fault meets a call under way. When one gives up, make another."""
    while True:
        try:
            step()
        except (CoordinatorError, OSError):
            time.sleep(0.05)


def keep_taking(resource):
    client = Coordinator()
    repeat(lambda: client.acquire(resource).release())


def keep_enqueueing(resource, options):
    client = Coordinator()
    repeat(lambda: client.enqueue("nap", {"seconds": 0}, resource=resource, **options).wait())


def keep_calling(url):
    body = b'{"model": "small", "prompt": "", "seconds": 0}'
    headers = {"authorization": f"Bearer {os.environ['COORDINATOR_API_TOKEN']}"}
    call = urllib.request.Request(f"{url}/inference/v1/completions", body, headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    repeat(lambda: opener.open(call).read())


class Stage:
    def __init__(self, stack):
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.pair = Pair(stack.enter_context(server_folder()), synchronous=True)
        migration.upgrade(self.pair.primary.dsn)
        self.pair.add_standby()
        self.proxies = [stack.enter_context(Proxy(server.dsn)) for server in self.pair.servers]
        for proxy in self.proxies:
            proxy.statements = collections.deque(maxlen=0)
        self.dsn = multi_host(*(proxy.dsn for proxy in self.proxies))
        self._actors = []
        stack.callback(self.clear)

    def ask(self, query, *parameters):
        return ask(self.pair.primary.dsn, query, *parameters)

    def wait_for(self, query, *parameters):
        return wait_until(lambda: self.ask(query, *parameters), 120, interval=0.1)

    def start(self, name, *program, **environment):
        environment |= {journal.FOLDER: str(self.folder), "CHAOS_SEED": "0"}
        shared = {"COORDINATOR_DSN": self.dsn, "COORDINATOR_HOST": name}
        self._actors.append(actor := Actor(name, shared | environment, *program))
        actor.revive()
        return actor

    def clear(self):
        while self._actors:
            self._actors.pop().kill()

    def new_resource(self, name=None, lease_ttl=None):
        name = name or f"trial-{random.getrandbits(32)}"
        self.ask(
            "select coordinator.register_resource(%s, capacity => 1, lease_ttl => %s)",
            name,
            lease_ttl,
        )
        return name

    def await_holder(self, resource, host):
        """Gives the time of that host's admission."""
        return self.wait_for(
            "select extract(epoch from admitted_at)::float8 from coordinator.leases"
            " where resource = %s and host = %s",
            resource,
            host,
        )

    def await_attached(self, resource, host):
        self.wait_for(
            "select true from coordinator._waiting w join coordinator.queue q using (id)"
            " where resource = %s and host = %s and w.options ? 'attached'",
            resource,
            host,
        )


def _kill_holder(stage, resource, holder):
    time.sleep(random.uniform(0, LEASE_TTL / 3))  # anywhere between two renewals
    killed_at = stage.ask(NOW)
    holder.kill()
    return stage.await_holder(resource, "next") - killed_at


def killed_ticket_holder(stage):
    resource = stage.new_resource(lease_ttl=f"{LEASE_TTL} s")
    holder = stage.start("first", keep_slot, resource)
    stage.await_holder(resource, "first")
    stage.start("next", keep_slot, resource)
    stage.await_attached(resource, "next")
    return _kill_holder(stage, resource, holder)


def killed_worker(stage):
    resource = stage.new_resource(lease_ttl=f"{LEASE_TTL} s")
    stage.ask("select coordinator.enqueue('nap', '{\"seconds\": 3600}', %s)", resource)
    holder = stage.start("first", command, "worker", APP, "--resource", resource)
    stage.await_holder(resource, "first")
    stage.start("next", command, "worker", APP, "--resource", resource)
    ready = "select attached from coordinator.workers where host = 'next' and %s = any(resources)"
    stage.wait_for(ready, resource)
    return _kill_holder(stage, resource, holder)


def killed_waiter(stage):
    """The slot is released once the server has seen the first waiter's connection close. A waiter
    that is granted its slot in the moment before that is a killed holder."""
    connected = "select count(*) from pg_locks where locktype = 'advisory' and mode = 'ShareLock'"
    resource = stage.new_resource()
    with Coordinator(stage.pair.primary.dsn) as own, own.acquire(resource):
        waiters = []
        for name in ("first", "next"):
            waiters.append(stage.start(name, keep_slot, resource))
            stage.await_attached(resource, name)
        before, killed_at = stage.ask(connected), stage.ask(NOW)
        waiters[0].kill()
        wait_until(lambda: stage.ask(connected) < before, interval=0.001)
    return stage.await_holder(resource, "next") - killed_at


def start_steady_load(stage):
    """One client of each kind, on a resource of its name. Two have nothing to do for now."""
    url = f"http://127.0.0.1:{(port := free_port())}"

    def token(kind):
        secret = stage.ask("select secret from coordinator.create_token(%s, 'acme')", kind)
        return {"COORDINATOR_API_TOKEN": secret}

    stage.start("service", command, "serve", "--port", port)
    stage.start("agent", command, "host", host_file(stage.folder, lease_ttl=15))
    stage.wait_for("select count(*) from coordinator.models")
    for name in ("tickets", "jobs", "runners", "idle-worker", "idle-waiter"):
        stage.new_resource(name)
    stage.ask("select coordinator.acquire('idle-waiter', lease_ttl => '1 day')")  # fills it
    stage.start("idle-worker", command, "worker", APP, "--resource", "idle-worker")
    stage.start("idle-waiter", keep_taking, "idle-waiter")
    stage.start("tickets", keep_taking, "tickets")
    stage.start("worker", command, "worker", APP, "--resource", "jobs")
    stage.start("producer", keep_enqueueing, "jobs", {})
    stage.start("caller", keep_calling, url, **token("client"))
    served = "select true from coordinator.model_calls where state = 'completed'"
    stage.wait_for(served)
    stage.start("runner", command, "runner", APP, "--labels=a", "--url", url, **token("runner"))
    stage.start("builder", keep_enqueueing, "runners", {"labels": ["a"], "tenant": "acme"})


def resumption(stage, since):
    """For each kind of client: until it has finished work that it was granted after `since`."""
    done = """
        select extract(epoch from min(finished_at))::float8 - %s from coordinator.history
        where resource = %s and state = 'completed' and admitted_at > to_timestamp(%s)
    """
    kinds = {"tickets": "tickets", "jobs": "jobs", "runners": "runners", "gateway": "inference"}
    kinds |= {"idle worker": "idle-worker", "idle waiter": "idle-waiter"}
    stage.ask("select coordinator.enqueue('nap', '{\"seconds\": 0}', 'idle-worker')")
    stage.ask(SET_IDLE_WAITERS_CAPACITY, 2)
    times = {kind: stage.wait_for(done, since, name, since) for kind, name in kinds.items()}
    stage.ask(SET_IDLE_WAITERS_CAPACITY, 1)
    return times


def first_write(dsn):
    """The last moment at which the server was seen to refuse writes, so never too late."""
    refused_at = time.time()
    while True:
        with contextlib.suppress(psycopg.OperationalError):
            asked_at = time.time()
            if not ask(dsn, "select pg_is_in_recovery()"):
                return refused_at
        refused_at = asked_at
        time.sleep(0.01)


def outage(stage, seconds, *, failover=False, vanish=False):
    pair = stage.pair
    resumption(stage, stage.ask(NOW))
    time.sleep(random.uniform(1, 3))  # the idle fall quiet
    proxy = stage.proxies[pair.servers.index(pair.primary)]
    if vanish:
        proxy.blackhole()
    pair.primary.crash()
    time.sleep(seconds and seconds + random.uniform(0, 0.5))
    with ThreadPoolExecutor(1) as pool:
        writable = pool.submit(first_write, (pair.standby if failover else pair.primary).dsn)
        pair.promote() if failover else pair.primary.start()
    times = resumption(stage, writable.result())
    if vanish:
        proxy.heal()
        proxy.cut()
    if failover:
        pair.add_standby()
    return times


KILLS = {
    f"killed ticket holder, {LEASE_TTL:g} s lease": (killed_ticket_holder, LEASE_TTL + 1),
    f"killed worker, {LEASE_TTL:g} s lease": (killed_worker, LEASE_TTL + 1),
    "killed waiter": (killed_waiter, 1),
}
OUTAGES = {
    "crash, restarted at once": {"seconds": 0},
    "crash, down for 20 s": {"seconds": 20},
    "crash, down for 70 s": {"seconds": 70},  # past every lease time and every patience
    "failover": {"seconds": 1, "failover": True},
    "silent host, failover at once": {"seconds": 0, "failover": True, "vanish": True},
    "silent host, failover after 7 s": {"seconds": 7, "failover": True, "vanish": True},
    "silent host, failover after 40 s": {"seconds": 40, "failover": True, "vanish": True},
}
RESUMPTION_TARGET = 2


def report(name, times, target):
    missed = max(times) >= target
    aim = f"  target {target:g} s{'  MISSED' * missed}"
    print(f"{name:<48}median {statistics.median(times):6.2f} s  worst {max(times):6.2f} s{aim}")
    return missed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.recovery", description=__doc__)
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--only", default="", help="the cases whose name contains this")
    options, missed = parser.parse_args(), False
    sys.stdout.reconfigure(line_buffering=True)
    with contextlib.ExitStack() as stack:
        stage = Stage(stack)
        for name, (trial, target) in KILLS.items():
            if options.only in name:
                times = []
                for _ in range(options.trials):
                    times.append(trial(stage))
                    stage.clear()
                missed |= report(name, times, target)
        start_steady_load(stage)
        for name, fault in OUTAGES.items():
            if options.only in name:
                trials = [outage(stage, **fault) for _ in range(options.trials)]
                for kind in trials[0]:
                    times = [trial[kind] for trial in trials]
                    missed |= report(f"{name}: {kind}", times, RESUMPTION_TARGET)
    sys.exit(missed)


if __name__ == "__main__":
    main()
