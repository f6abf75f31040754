"""A release's own workers, clients, service and batch keep working across today's upgrade."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator.db.schema import migration
from tests.promises import frozen
from tests.support import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.direct, pytest.mark.timeout(300)]
ROOT = Path(__file__).parents[2]
APP = Path(__file__).with_name("rolling_app.py")


@pytest.fixture(params=sorted(frozen.RELEASES.glob("*/commit.txt")), ids=lambda f: f.parent.name)
def released(request, tmp_path):
    """A folder with the release's code."""
    commit, folder = request.param.read_text().strip(), tmp_path / "released"
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"this test needs the project's history: {archive.stderr}"
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


@pytest.fixture
def start(empty_dsn, tmp_path):
    """Starts Python with the package in the given folder. The process has a `log`."""
    processes = []

    def start(code, *arguments, **variables):
        env = os.environ | {"PYTHONPATH": str(code), "COORDINATOR_DSN": empty_dsn} | variables
        log = tmp_path / f"{len(processes)}.log"
        with log.open("w") as output:
            command = [sys.executable, *arguments]
            process = subprocess.Popen(command, env=env, cwd=tmp_path, stdout=output, stderr=output)
        process.log = log.read_text
        processes.append(process)
        return process

    yield start
    for process in processes:
        process.kill()
        process.wait()
        print(process.args, process.log())


def test_a_releases_processes_run_through_the_upgrade(
    released, start, empty_dsn, connect, tmp_path
):
    def value(query, *values):
        return sql.execute(query, values or None).fetchone()[0]

    def progress(*tenants):
        done = "select count(*) from history where task = 'invoice' and final and tenant = %s"
        for tenant in tenants:
            goal = value(done, tenant) + 5
            wait_until(lambda: value(done, tenant) >= goal, 60)  # noqa: B023

    def stop(*processes):
        for process in processes:
            assert process.poll() is None, process.log()
            process.terminate()
        assert [process.wait(60) for process in processes] == [0] * len(processes)

    assert start(released, "-m", "coordinator", "db", "upgrade").wait() == 0
    sql = connect(empty_dsn, options="-c search_path=coordinator")
    version = value("select schema_version()")
    sql.execute(
        "select register_resource('gpu', capacity => 2, fair_share => true, rate => '999/s')"
    )
    sql.execute("""select set_budget('spend', '{"usd": 1000000}')""")
    service = start(released, "-m", "coordinator", "serve", "--port", "0")
    url = wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+", service.log()), 60)[0]
    secret = value("select secret from create_token('operator')")
    remote = {"COORDINATOR_DSN": url, "COORDINATOR_API_TOKEN": secret}
    # Over HTTP, one of 0.1.0's threads could stall another's call for minutes.
    workers = [start(released, APP, "work", "10"), start(released, APP, "work", "1", **remote)]
    producers = [
        start(released, APP, "produce", "a"),
        start(released, APP, "produce", "b", **remote),
    ]
    (tmp_path / "lines").write_text("until [ -e upgraded ]; do sleep 0.1; done; echo done\n" * 4)
    batch = start(released, "-m", "coordinator", "batch", "lines", "--workers", "2")
    progress("a", "b")
    wait_until(lambda: value("select count(*) from leases where task like 'shell:%'") == 2, 60)

    assert migration.upgrade(empty_dsn).before == version
    (tmp_path / "upgraded").touch()
    producers.append(start(ROOT, APP, "produce", "c"))
    progress("a", "b", "c")  # on the release's workers alone
    newer = start(ROOT, APP, "work", "10")
    wait_until(lambda: value("select count(*) from workers where 'price' = any(tasks)") == 3, 60)
    progress("a", "b", "c")
    assert (batch.wait(60), batch.log().count("done\n") >= 4) == (0, True)
    stop(*workers)
    progress("a", "b", "c")
    stop(*producers)
    stop(newer)

    endings = "select array_agg(distinct state order by state) from history where cause is distinct from 'shutdown'"  # noqa: E501
    assert value(endings) == ["completed", "suspended"]
    assert value("select inconsistent from recover()") == []
