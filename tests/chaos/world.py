"""A run's servers, proxies and processes."""

import collections
import contextlib
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psycopg

from coordinator import Coordinator
from coordinator.db.schema import migration
from tests.chaos import calls, clients, journal, keyed, lab, limits, mutations
from tests.chaos.actors import Actor, command
from tests.support.proxy import Proxy
from tests.support.replication import Pair, ask, multi_host

TOKEN = "COORDINATOR_API_TOKEN"
APP = "tests.chaos.tasks:co"
RUNTIME = [sys.executable, "-S", str(Path(__file__).with_name("runtime.py"))]
TABLES = """
    create table counter (name text primary key, value bigint not null) with (fillfactor = 20);
    create table increment (counter text, value bigint, id bigint, token bigint);
    create table payment (id bigint, token bigint);
    create table edit (document text, key text, given bigint, seen_by bigint);
    create index on edit (document);
    -- A limit took its new value at some moment between the two times.
    create table limit_change (name text, value bigint, began timestamptz, ended timestamptz);

    -- A turn reads the clock once, under its own ledger's lock. What it then does under further
    -- locks can be stamped earlier than what their last holder did, so note the true times.
    create table late_grant (id bigint, token bigint, at timestamptz);
    create function note_grant() returns trigger language plpgsql as $$ begin
        insert into public.late_grant values (new.id, new.token, clock_timestamp());
        return null;
    end $$;
    create trigger note after insert on coordinator._lease for each row
        when (new.options ?| array['also', 'budget', 'memory'] or new.options -> 'metadata' ? 'usd')
        execute function note_grant();
    create table model_move (model text, event text, at timestamptz);
    create function note_move() returns trigger language plpgsql as $$ begin
        insert into public.model_move values (new.model, new.event, clock_timestamp());
        return null;
    end $$;
    create trigger note after insert on coordinator._model_event for each row
        execute function note_move();
    -- A promise is made and moved too fast to watch, so note each grant of slots that have one.
    create table backfill (token bigint, promised bigint, starts_by timestamptz);
    create function note_backfill() returns trigger language plpgsql as $$ begin
        insert into public.backfill select new.token, id, coalesce(starts_by, new.admitted_at)
        from coordinator._promise
        where resource_id = new.resource_id and host = new.host and slots @> any(new.slots)
            and static >= coalesce((new.options -> 'priority')::integer, 0);
        return null;
    end $$;
    create trigger note_backfill after insert on coordinator._lease for each row
        when (new.options ? 'lasts') execute function note_backfill();
    create table missed_wakeup (resource text, condition text);
"""
# The view `resources` only counts the sleepers that maintenance had to wake, so note which.
NOTE_MISSED = r"insert into public.missed_wakeup select r.name, unnest(missed); \g<0>"
# The bound that the manual gives for a fenced transaction whose process is frozen or cut off.
SERVER_SETTINGS = {"idle_in_transaction_session_timeout": "3s"}


@contextlib.contextmanager
def server_folder():
    """A folder whose servers are stopped and removed at the end, even if this process is killed."""
    folder = Path(tempfile.mkdtemp(prefix="coordinator-chaos-", dir="/tmp"))
    folder.chmod(0o755)
    cleaner = subprocess.Popen(
        [sys.executable, "-m", "tests.support.server", folder],
        stdin=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        yield folder
    finally:
        cleaner.communicate(b".")


def free_port():
    """From below the range of outgoing connections, which could take it during a restart."""
    while True:
        with contextlib.suppress(OSError):
            address = ("127.0.0.1", random.randrange(10_000, 32_000))
            socket.create_server(address).close()
            return address[1]


@contextlib.contextmanager
def provider():
    """Gives the URL of a remote runtime. No fault strikes it, and it ends with this process."""
    words = [*RUNTIME, limits.HOSTED, str(port := free_port())]
    environment = os.environ | {journal.ACTOR: "provider"}
    with subprocess.Popen(words, stdin=subprocess.PIPE, env=environment):
        yield f"http://127.0.0.1:{port}/v1"


def host_file(folder, lease_ttl):
    lines = [
        f"name = {limits.MODEL_HOST!r}\nmemory = {limits.MEMORY}\nlease_ttl = {lease_ttl}",
        "max_wait = 1\nstop_grace = 1\n[runtimes.toy]\nkind = 'process'",
    ]
    for model, size in limits.MODELS.items():
        words = json.dumps([*RUNTIME, model, "{port}"])
        lines += [f"[runtimes.toy.models.{model}]\ncommand = {words}"]
        lines += [f"memory = {size}\nparallel = {limits.PARALLEL}"]
    (path := folder / "host.toml").write_text("\n".join(lines))
    return path


class World:
    """Clients reach each server through its own proxy, with one DSN that names both."""

    def __init__(self, folder, seed, load):
        self.folder = folder
        self.actors = {}
        self.server_fault = threading.Lock()
        self._seed, self._load = seed, load
        self._budgets = collections.Counter()
        self._stack = contextlib.ExitStack()
        os.environ |= {journal.FOLDER: str(folder), journal.ACTOR: "harness"}
        os.environ["CHAOS_SEED"] = f"{seed}-harness"  # with which its jobs' keys begin

    def __enter__(self):
        with self._stack as stack:
            home = stack.enter_context(server_folder())
            self.pair = Pair(home, synchronous=True, settings=SERVER_SETTINGS)
            stack.callback(self._keep_server_logs)
            self._install(stack.enter_context(provider()))
            self.pair.add_standby()
            self.proxies = [stack.enter_context(Proxy(each.dsn)) for each in self.pair.servers]
            for proxy in self.proxies:
                proxy.statements = collections.deque(maxlen=0)
            self._cast()
            stack.callback(self.kill_all)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def dsn(self):
        """The harness's own way to the primary, past the proxies."""
        return self.pair.primary.dsn

    @property
    def proxy(self):
        return self.proxies[self.pair.servers.index(self.pair.primary)]

    def supervise(self):
        for actor in self.actors.values():
            if actor.afflicted.acquire(blocking=False):
                actor.revive()
                actor.afflicted.release()

    def kill_all(self):
        for actor in self.actors.values():
            actor.kill()

    def resize(self, capacity):
        self._change("cpu", capacity, "register_resource('cpu', capacity => %s)")

    def raise_budget(self, name, amount):
        self._budgets[name] += amount
        setting = f"set_budget('{name}', jsonb_build_object('usd', %s))"
        self._change(name, self._budgets[name], setting)

    def _change(self, name, value, call):
        statement = (
            "insert into limit_change select %s, %s, statement_timestamp(), clock_timestamp()"
            f" from (select coordinator.{call} offset 0) changed"
        )
        ask(self.dsn, statement, name, value, value)

    def _install(self, provider_url):
        migration.upgrade(self.dsn)
        models = json.dumps({limits.HOSTED: {}})
        ask(self.dsn, "select coordinator.set_runtime('cloud', %s, %s)", provider_url, models)
        with Coordinator(self.dsn) as co:
            for name, settings in limits.RESOURCES.items():
                if name != limits.LOCKS:
                    co.register_resource(name, lease_ttl=limits.LEASE_TTL, key_ttl=120, **settings)
            for name, per_tenant in itertools.product(limits.RATES, (False, True)):
                rules = ", ".join(
                    f"{amount} {unit}/s burst {burst}"
                    for unit, whose, amount, burst in limits.RATES[name]
                    if whose == per_tenant
                )
                co.set_rate(name, rules, per_tenant=per_tenant)
        with psycopg.connect(self.dsn, autocommit=True) as conn:
            conn.execute(TABLES)
            mutations.edit(conn, ["_check_sleepers"], r"l\.missed_wakeups :=", NOTE_MISSED)
            conn.execute(
                "insert into counter select name || '/' || slot, 0"
                " from unnest(%s::text[]) name, generate_series(0, 9) slot"
                " union all select unnest(%s::text[]), 0",
                [limits.COUNTED, limits.LOCK_NAMES],
            )
        self.resize(limits.RESOURCES["cpu"]["capacity"])
        self._set_up_spending()

    def _set_up_spending(self):
        self.raise_budget(limits.BUDGET, 10)
        self.raise_budget(limits.CALLS_BUDGET, 300)
        with Coordinator(self.dsn) as co:
            co.register_resource("paid", budget=limits.BUDGET)
            co.register_resource(limits.PROVIDER, budget=limits.CALLS_BUDGET)  # and the caller's
            co.set_rate(limits.PROVIDER, adaptive=True, initial_rate=100, min_rate=10)
        prices = [price * 10**6 for price in limits.PRICES]
        for model in (*limits.MODELS, limits.HOSTED):
            ask(self.dsn, "select coordinator.set_model(%s, %s, %s)", model, *prices)

    def _token(self, kind, workspace=None, **settings):
        create = "select secret from coordinator.create_token(%s, %s, settings => %s)"
        return {TOKEN: ask(self.dsn, create, kind, workspace, json.dumps(settings))}

    def _cast(self):
        dsn, port = multi_host(*(proxy.dsn for proxy in self.proxies)), free_port()
        url, workspace = f"http://127.0.0.1:{port}", limits.TENANTS[0]
        shared = {journal.FOLDER: str(self.folder), "COORDINATOR_DSN": dsn, "CHAOS_DSN": dsn}
        shared |= {"CHAOS_SEED": str(self._seed), "CHAOS_LOAD": str(self._load)}

        def add(name, *program, host=None, **environment):
            environment = shared | environment | {"COORDINATOR_HOST": host or name}
            self.actors[name] = Actor(name, environment, *program)

        add("service", command, "serve", "--port", port, "--connections", 4)
        add("agent", command, "host", host_file(self.folder, 2 * limits.LEASE_TTL))
        served = [f"--resource={name}" for name in (*limits.WORKED, limits.KEYED, limits.LAB)]
        for number in (1, 2):
            add(f"worker-{number}", command, "worker", APP, "--concurrency", 24, *served)
            add(f"bulk-{number}", command, "worker", APP, "--concurrency", 300, "--resource=bulk")
            runner = ["runner", APP, "--labels", "linux", "--url", url]
            add(f"runner-{number}", command, *runner, **self._token("runner", workspace))
            everything = [*limits.WORKED, "inference"]
            add(f"tickets-{number}", clients.tickets, everything, host=f"worker-{number}")
        remote = self._token("operator") | {"COORDINATOR_DSN": url}
        add("tickets-http", clients.tickets, ["solo", "cpu", "render"], **remote)
        add("producer", clients.producer, keyed.loops, lab.loops)
        token = self._token("client", workspace, budget=limits.CALLS_BUDGET)
        self.port, self.caller_secret = port, token[TOKEN]
        add("caller", calls.caller, port, **token)

    def _keep_server_logs(self):
        for server in self.pair.servers:
            if server.cluster.log.exists():
                kept = self.folder / f"postgresql-{server.cluster.home.name}.log"
                kept.write_bytes(server.cluster.log.read_bytes())
