"""`coordinator provisioner`, with real processes for machines."""

import json
import os
import re
import sys
from pathlib import Path

import psutil
import pytest

from coordinator import JobCancelled
from tests.support import wait_until

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples" / "provisioner"


def template(name="small", labels="linux", **settings):
    settings = {"labels": f'"{labels}"', "maximum": 2, "runner": '["TASKS"]'} | settings
    return f"[templates.{name}]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items())


def empty(yard):
    wait_until(lambda: not yard.instances() and not yard.machines(), 60, interval=0.1)


def test_it_starts_the_cheapest_machines_that_fit_up_to_their_maximum(yard):
    dear = template("dear", "linux,gpu", cost=5, maximum=1, env='{COORDINATOR_KIND = "dear"}')
    provisioner = yard.provisioner(dear + template(cost=1))
    seen = yard.enqueue("environment").result(60)
    assert "--small--" in seen["COORDINATOR_MACHINE"]
    assert [value[:6] for value in seen.values() if value.startswith("co_")] == ["co_at_"]
    assert yard.enqueue("environment", ["gpu"]).result(60)["COORDINATOR_KIND"] == "dear"
    empty(yard)

    *first, last = [yard.hold() for _ in range(4)]
    for held in first:
        held.runner()
    assert sorted(row.template_key for row in yard.instances()) == ["dear", "small", "small"]
    yard.co.cancel(first[0].id)
    with pytest.raises(JobCancelled):
        first[0].job.result(60)
    last.runner()

    provisioner.terminate()
    assert provisioner.wait(30) == 0
    for held in (*first[1:], last):
        held.release()
        held.job.result(60)
    wait_until(lambda: not yard.machines())
    assert "co_" not in provisioner.log()
    reserved = "select sum(granted) from coordinator.runner_reservations where workspace = %s"
    assert yard.sql.execute(reserved, [yard.workspace]).fetchone() == (6,)


def test_machines_inherit_no_credential_that_they_are_not_given(yard):
    ours = {"PGPASSWORD": "hunter2", "STORE": "postgresql://db/a", "PGHOST": "db", "MINE": "kept"}
    text = template(env='{DATABASE_URL = "postgresql://db/given"}')
    provisioner = yard.provisioner(text, COORDINATOR_PASS_ENV="PGHOST", **ours)
    seen = yard.enqueue("variables", names=[*ours, "DATABASE_URL"]).result(60)
    assert seen == [None, None, "db", "kept", "postgresql://db/given"]
    assert re.search("do not inherit .*PGPASSWORD, .*STORE", provisioner.log())


def test_a_machine_is_not_killed_during_its_jobs_stop_grace(yard):
    yard.provisioner("[provider]\nstop_grace = 0.1\n" + template(runner='["--shell"]'))
    saves = "trap 'sleep 12; echo > saved; exit' TERM; echo > started; sleep 600 & wait"
    job = yard.enqueue("shell", options={"stop_grace": 60}, command=saves)
    wait_until((yard.folder / "started").exists, 60)
    yard.co.cancel(job.id)
    with pytest.raises(JobCancelled):
        job.result(60)
    assert (yard.folder / "saved").exists()
    empty(yard)


def test_a_warm_pool_is_used_refilled_and_stopped_at_the_end(yard):
    provisioner = yard.provisioner(template(warm=1))
    wait_until(lambda: yard.instances("running"), 60)
    [warm] = yard.machines()
    held = yard.hold()
    assert held.runner() == warm
    wait_until(lambda: len(yard.instances("running")) == 2)
    held.release()
    held.job.result(60)
    provisioner.terminate()
    assert provisioner.wait(30) == 0
    empty(yard)


def test_after_a_crash_it_takes_over_its_machines_and_leaks_none(yard):
    provisioner = yard.provisioner(template(maximum=3, warm=1))
    living, dying = yard.hold(), yard.hold(options={"lease_ttl": 3, "max_attempts": 1})
    living.runner(), dying.runner()
    wait_until(lambda: len(yard.instances("running")) == 3)
    twin = provisioner.again()
    assert twin.wait(60) == 1
    assert "already runs here" in twin.log()

    provisioner.kill()
    dying.runner().kill()
    [idle] = wait_until(
        lambda: len(found := set(yard.machines()) - {living.runner()}) == 1 and found
    )
    # The server forgets the idle one, so only the provider's list can tell of it.
    yard.sql.execute(
        "delete from coordinator._instance where session_id is null and id = any(%s)",
        [[row.id for row in yard.instances()]],
    )
    idle.suspend()
    successor = provisioner.again('[provider]\nstop_grace = "1s"\n' + template())
    wait_until(lambda: yard.machines() == [living.runner()], 60)
    wait_until(lambda: len(yard.instances()) == 1)
    living.release()
    living.job.result(60)
    empty(yard)
    assert yard.attempts(living) == [("completed", None)]
    assert successor.poll() is None


def test_a_template_that_cannot_start_is_rested_and_another_takes_the_job(yard):
    broken = template("broken", cost=0, runner='["no_such_module"]')
    provisioner = yard.provisioner(broken + template(cost=1))
    assert yard.enqueue("square", n=4).result(60) == 16
    assert "ended before it enrolled" in provisioner.log()
    assert "no module no_such_module" in next(yard.folder.glob("state/*/logs/*broken*")).read_text()
    empty(yard)


def test_commands_that_fail_are_quoted_and_start_nothing_blind(yard):
    provider = """[provider]
        kind = "command"
        interval = 0.1
        start = ["sh", "-c", "env > started; echo full: $COORDINATOR_BOOTSTRAP_TOKEN >&2; exit 7"]
        list = "cat machines"
        stop = "true"
    """
    yard.enqueue("square", n=1)
    provisioner = yard.provisioner(provider + template(), PGPASSWORD="hunter2")
    wait_until(lambda: "provider.list exited with status 1" in provisioner.log(), 60)
    assert not (yard.folder / "started").exists()
    (yard.folder / "machines").touch()
    wait_until(lambda: "exited with status 7: full: ***" in provisioner.log())
    wait_until(lambda: yard.instances("failed"))
    assert "hunter2" not in wait_until((yard.folder / "started").read_text)


@pytest.mark.parametrize("example", ["docker", "slurm"])
def test_the_examples_work_with_stand_ins_for_their_programs(yard, example):
    programs = yard.folder / "bin"
    programs.mkdir()
    for name in ("docker", "sbatch", "squeue", "scancel"):
        (programs / name).symlink_to(Path(__file__).with_name("stand_in.sh"))
    (programs / "coordinator").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m coordinator "$@"')
    (programs / "coordinator").chmod(0o755)
    text = (EXAMPLES / f"{example}.toml").read_text().replace("myapp.tasks:co", "TASKS")
    text = text.replace("https://coordinator.example.com", yard.url).replace('"10s"', "0.2")
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    image = (EXAMPLES.parents[1] / "ops/docker/Dockerfile").read_text()
    entry_point = json.loads(re.search(r"ENTRYPOINT (.*)", image)[1])
    settings = " ".join([*re.findall(r"COORDINATOR_\w+=\w+", image), *entry_point])
    provisioner = yard.provisioner(text, PATH=path, IMAGE_SETTINGS=settings)
    held = yard.hold("deaf")
    machine = held.runner()
    yard.co.cancel(held.id)
    with pytest.raises(JobCancelled):
        held.job.result(60)
    wait_until(lambda: not machine.is_running() or machine.status() == psutil.STATUS_ZOMBIE)
    wait_until(lambda: yard.instances("terminated"))
    provisioner.terminate()
    assert provisioner.wait(60) == 0
    empty(yard)
