import contextlib
import os
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from coordinator import Coordinator
from tests.support import wait_until
from tests.support.server import database

TASKS = str(Path(__file__).with_name("tasks.py"))


class Yard:
    """Starts real commands for one new workspace, and ends whatever they leave running."""

    def __init__(self, folder, url, sql, co):
        self.folder, self.url, self.sql, self.co = folder, url, sql, co
        self.workspace = f"team-{uuid.uuid4().hex[:8]}"
        self._processes = []

    def token(self, kind):
        query = "select secret from coordinator.create_token(%s, %s)"
        return self.sql.execute(query, [kind, self.workspace]).fetchone()[0]

    def enqueue(self, task, labels=("linux",), options=(), **args):
        return self.co.enqueue(
            task, args, labels=list(labels), tenant=self.workspace, **dict(options)
        )

    def start(self, *arguments, **variables):
        log = self.folder / f"{arguments[0]}-{len(self._processes)}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "coordinator", *map(str, arguments)],
                env=os.environ | {"COORDINATOR_URL": self.url, **variables},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        process.log = lambda: log.read_text(errors="replace")
        self._processes.append(process)
        return process

    def runner(self, *arguments):
        token = self.token("runner")
        return self.start(
            "runner", TASKS, "-l", "Linux,big", *arguments, COORDINATOR_API_TOKEN=token
        )

    def provisioner(self, text, token=None, **variables):
        """`TASKS` in the file's text stands for the path of the tasks' module."""
        file = self.folder / f"provisioner-{len(self._processes)}.toml"
        file.write_text(f'state_dir = "{self.folder}/state"\n{text.replace("TASKS", TASKS)}')
        token = token or self.token("provisioner")
        process = self.start("provisioner", file, COORDINATOR_API_TOKEN=token, **variables)
        process.again = lambda text=text: self.provisioner(text, token, **variables)
        return process

    def hold(self, task="hold", **settings):
        """Enqueues a job that runs until `.release()`. `.runner()` waits for its process."""
        path = self.folder / uuid.uuid4().hex
        job = self.enqueue(task, path=str(path), **settings)
        return Held(job, path)

    def machines(self):
        """The processes of the local provider's runners, found by the logs that they write to."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                # Listing open files is dear, and a server has thousands.
                if os.getsid(process.pid) != process.pid or process.name() == "postgres":
                    continue
                files = [Path(file.path) for file in process.open_files()]
                if any(file.match(f"{self.folder}/state/*/logs/*") for file in files):
                    found.append(process)
        return found

    def instances(self, *states):
        query = "select * from coordinator.runners where state = any(%s)"
        mine = {path.name for path in self.folder.glob("state/*")}
        rows = self.sql.execute(query, [list(states or ("starting", "running"))])
        return [row for row in rows if (row.provider_runner_id or "").partition("--")[0] in mine]

    def attempts(self, job):
        return [(row.state, row.cause) for row in self.co.history(id=job.id)]

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
            print(f"--- {process.args[3:]}\n{process.log()[-3000:]}")
        for machine in self.machines():
            with contextlib.suppress(psutil.NoSuchProcess):
                machine.kill()


class Held:
    def __init__(self, job, path):
        self.job, self.id, self._path = job, job.id, path

    def runner(self):
        wait_until(self._path.exists, 60)
        return psutil.Process(int(self._path.read_text()))

    def release(self):
        self._path.unlink()


@pytest.fixture(scope="package")
def site(server_dsn, template):
    from tests.support.service import run_service

    with database(server_dsn, template) as dsn, run_service(dsn) as service:
        yield service


@pytest.fixture
def open_yard(tmp_path, connect):
    with contextlib.ExitStack() as stack:

        def open_yard(url, dsn):
            yard = Yard(tmp_path, url, connect(dsn), stack.enter_context(Coordinator(dsn)))
            stack.callback(yard.close)
            return yard

        yield open_yard


@pytest.fixture
def yard(site, open_yard):
    return open_yard(site.url, site.dsn)
