"""A run's database, service, provisioner and cloud, and what an operator does with them."""

import asyncio
import collections
import contextlib
import itertools
import multiprocessing
import os
import signal
import time

import psycopg
from psycopg.rows import dict_row

from coordinator import AsyncCoordinator
from coordinator.db.schema import migration
from tests.chaos import journal
from tests.chaos.actors import Actor, command
from tests.chaos.fleet import settings
from tests.chaos.fleet.cloud import Cloud
from tests.chaos.world import free_port, server_folder
from tests.support.server import Server


class Stuck(Exception):
    pass


async def until(what, condition):
    """Wait until the condition, which may be async, gives something true, and return that."""
    deadline = time.monotonic() + settings.PATIENCE
    while True:
        value = condition()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        if time.monotonic() > deadline:
            raise Stuck(f"waited {settings.PATIENCE} s until {what}")
        await asyncio.sleep(0.2)


class Held:
    """A job that runs until it is released."""

    def __init__(self, cloud, job, file):
        self.job, self._cloud, self._file = job, cloud, file

    def running_on(self):
        machine = self._cloud.machines.get(self._file.read_text().strip())
        return machine if machine and machine.runner.alive else None

    async def machine(self):
        return await until(f"job {self.job} runs", self.running_on)

    def release(self):
        self._file.unlink()


class World:
    def __init__(self, folder):
        self.folder = folder
        self.cloud = Cloud()
        self.locks = collections.defaultdict(asyncio.Lock)  # for faults that would undo each other
        self.processes = {}
        self.drains = False
        self.bystanders = []
        self._numbers = itertools.count()
        multiprocessing.set_forkserver_preload(["tests.chaos.fleet.preload"])
        os.environ |= {journal.FOLDER: str(folder), journal.ACTOR: "harness"}

    @contextlib.asynccontextmanager
    async def running(self):
        async with contextlib.AsyncExitStack() as stack:
            home = stack.enter_context(server_folder())
            (database := Server(home / "database")).start()
            migration.upgrade(database.dsn)
            self._dsn, self._port = database.dsn, free_port()
            self.co = await stack.enter_async_context(AsyncCoordinator(self._dsn))
            self._sql = await stack.enter_async_context(
                await psycopg.AsyncConnection.connect(
                    self._dsn, autocommit=True, row_factory=dict_row
                )
            )
            for name in (*settings.WORKSPACES, "staged"):
                await self.ask("select coordinator.set_workspace(%s)", name)
            await self.ask(
                "select coordinator.set_workspace('capped', max_machines => %s)", settings.CAP
            )
            await self.ask("select coordinator.configure_runners('{*}')")
            [self.token] = await self.ask("select * from coordinator.create_token('provisioner')")
            self.write_secret(self.token["secret"])
            url = f"http://127.0.0.1:{self._port}"
            self._file = settings.provisioner_file(self.folder, url, home / "cloud")
            stack.callback(self.cloud.close)
            stack.callback(
                (await asyncio.start_unix_server(self.cloud.serve, home / "cloud")).close
            )
            stack.callback(lambda: [each.kill() for each in self.processes.values()])
            await self.start_service()
            self.start_provisioner(drains=False)
            yield

    async def ask(self, statement, *parameters):
        return await (await self._sql.execute(statement, parameters or None)).fetchall()

    def write_secret(self, secret):
        (draft := self.folder / "token.draft").write_text(secret)
        draft.rename(self.folder / "token")

    async def start_service(self):
        self._start("service", "serve", "--port", self._port, "--dsn", self._dsn)
        await until("the service listens", self._listens)

    async def _listens(self):
        with contextlib.suppress(ConnectionError):
            _, writer = await asyncio.open_connection("127.0.0.1", self._port)
            writer.close()
            return True

    def start_provisioner(self, *, drains):
        self.drains = drains
        flags = ["--token-file", self.folder / "token", *["--drain", 3] * drains]
        self._start("provisioner", "provisioner", self._file, *flags)

    def _start(self, name, *arguments):
        self.processes[name] = Actor(name, {"CHAOS_SEED": ""}, command, *arguments)
        self.processes[name].revive()

    async def end(self, name, number):
        process = self.processes[name]
        if not process.alive:
            journal.note("surprise", error=f"the {name} had exited with {process.status}")
        process.signal(number)
        await until(f"the {name} exits", lambda: not process.alive)
        if number == signal.SIGTERM and process.status not in (0, -number):
            journal.note("surprise", error=f"the {name} answered SIGTERM with {process.status}")

    async def enqueue(self, label, workspace, arguments, lease_ttl=settings.LEASE_TTL):
        options = {"lease_ttl": lease_ttl, "max_attempts": 100, "backoff": 0.05}
        job = await self.co.enqueue("work", arguments, labels=[label], tenant=workspace, **options)
        short_lease = lease_ttl < settings.LEASE_TTL
        journal.note("enqueued", job=job.id, workspace=workspace, short_lease=short_lease)
        return job.id

    async def hold(self, label, workspace="staged", **options):
        (file := self.folder / f"{next(self._numbers)}.hold").touch()
        job = await self.enqueue(label, workspace, {"hold": str(file)}, **options)
        return Held(self.cloud, job, file)

    async def cancel(self, held):
        journal.note("cancelled", job=held.job)
        await self.co.cancel(held.job)

    async def freeze_idle_machine(self, template):
        """Frozen, it cannot claim a job between this answer and what is then done to it."""

        async def idle():
            names = await self.open_runners("enrolled_at is not null and workspace is null")
            machines = filter(None, map(self.cloud.machines.get, names))
            return [each for each in machines if each.template == template and each.runner.alive]

        async def freeze():
            for machine in (await idle())[:1]:
                machine.runner.signal(signal.SIGSTOP)
                if machine in await idle():
                    return machine
                self.cloud.thaw(machine)
            return None

        async with self.locks["new jobs"]:
            return await until(f"a {template} is idle", freeze)

    async def open_runners(self, condition="true"):
        rows = await self.ask(
            "select coalesce(provider_runner_id, id::text) as name from coordinator.runners"
            f" where closed_at is null and {condition}"
        )
        return [row["name"] for row in rows]

    async def open_jobs(self):
        [row] = await self.ask("select busy + queued + delayed as open from coordinator.totals")
        return row["open"]
