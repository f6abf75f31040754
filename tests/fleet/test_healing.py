"""The provisioner over a cloud that fails in the usual ways. tests/chaos/fleet mixes them."""

import re
import sys
from pathlib import Path

import pytest

from tests.fleet.conftest import TASKS
from tests.fleet.test_provisioner import template
from tests.support import wait_until

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("cloud.sh")


class Cloud:
    def __init__(self, yard):
        self._yard, self._folder = yard, yard.folder / "cloud"
        (self._folder / "machines").mkdir(parents=True)
        (yard.folder / "state/cloud/logs").mkdir(parents=True)
        self.token_file = yard.folder / "provisioner.token"
        self.token_file.write_text(yard.token("provisioner"))
        query = "select id from coordinator.tokens where workspace = %s"
        [self.token] = yard.sql.execute(query, [yard.workspace]).fetchone()

    def provisioner(self, text, *arguments, state="state"):
        provider = f"""state_dir = "{state}"
            [provider]
            kind = "command"
            interval = 0.3
            list_delay = 1
            start = "{SCRIPT} start {{name}} {{template}} {{runner}}"
            list = "{SCRIPT} list"
            stop = "{SCRIPT} stop {{name}}"
        """
        (self._folder / "fleet.toml").write_text(provider + text.replace("TASKS", TASKS))
        arguments = "cloud/fleet.toml", "--token-file", self.token_file, *arguments
        return self._yard.start("provisioner", *arguments, PYTHON=sys.executable)

    def behave(self, name, line):
        (self._folder / "new").write_text(line)
        (self._folder / "new").rename(self._folder / name)

    def calls(self, action):
        path = self._folder / "calls"
        return re.findall(rf"{action} (\S+)\n", path.read_text() if path.exists() else "")

    @property
    def machines(self):
        return list(self._folder.glob("machines/*"))


@pytest.fixture
def cloud(yard):
    return Cloud(yard)


def finish(yard, held):
    held.release()
    held.job.result(60)
    assert yard.attempts(held) == [("completed", None)]


def test_wrong_listings_spare_a_job_and_a_reclaimed_machines_job_runs_again(yard, cloud):
    cloud.provisioner(template())
    kept = yard.hold()
    kept.runner()
    blind = yard.folder / "blind"
    cloud.behave("list", "echo >>blind; exit")
    wait_until(lambda: blind.exists() and len(blind.read_text()) > 8, 60)
    cloud.behave("list", "true")
    [first] = cloud.machines

    lost = yard.hold()
    lost.runner().kill()
    [second] = set(cloud.machines) - {first}
    second.unlink()
    lost.job.result(60)  # its lease had 60 s at least
    assert yard.attempts(lost) == [("interrupted", "lease_expired"), ("completed", None)]
    assert f"{second.name} is gone" in next(iter(yard.co.history(id=lost.id))).error
    assert first.name not in cloud.calls("stop")
    finish(yard, kept)
    wait_until(lambda: not cloud.machines and not yard.instances(), 60)


def test_a_dead_warm_machine_is_replaced_though_it_is_listed(yard, cloud):
    cloud.provisioner(template(maximum=1, warm=1))
    wait_until(lambda: yard.instances("running"), 60)
    [dead] = yard.machines()
    dead.kill()
    assert yard.enqueue("square", n=3).result(60) == 9


def test_starts_that_hang_hold_up_no_other_template_no_stop_and_no_exit(yard, cloud):
    cloud.behave("stuck", "exec sleep 600")
    provisioner = cloud.provisioner(
        "parallel = 1\n" + template("stuck", "gpu", maximum=3) + template()
    )
    for _ in range(3):
        yard.enqueue("square", ["gpu"], n=1)
    wait_until(lambda: cloud.calls("start"), 60)
    assert yard.enqueue("square", n=3).result(60) == 9
    wait_until(lambda: not cloud.machines, 60)
    provisioner.terminate()
    assert provisioner.wait(60) == 0
    assert not yard.instances()
    reserved = "select sum(reserved) from coordinator.demand where workspace = %s"
    assert yard.sql.execute(reserved, [yard.workspace]).fetchone() == (0,)


def test_a_start_that_times_out_passes_its_job_and_those_behind_it_on(yard, cloud):
    cloud.behave("stuck", "exec sleep 600")
    jobs = [yard.enqueue("square", n=n) for n in range(2)]
    provisioner = cloud.provisioner(
        "parallel = 1\ntimeout = 4\n" + template("stuck") + template(cost=1)
    )
    assert [job.result(90) for job in jobs] == [0, 1]
    assert provisioner.log().count("provider.start ran longer than 4 s") == 1


def test_a_start_that_fails_once_its_runner_is_at_work_costs_no_job(yard, cloud):
    cloud.behave("small.after", "until [ -e go ]; do sleep 0.1; done; echo >failed; exit 1")
    cloud.provisioner(template())
    held = yard.hold()
    held.runner()
    [machine] = cloud.machines
    (yard.folder / "go").touch()
    wait_until((yard.folder / "failed").exists)
    cloud.behave("small.after", "true")
    assert yard.enqueue("square", n=3).result(60) == 9
    assert machine.name not in cloud.calls("stop")
    finish(yard, held)


def test_a_stop_that_fails_is_named_as_the_cause(yard, cloud):
    cloud.behave("stop", "echo denied >&2; exit 1")
    cloud.provisioner(template(maximum=1))
    first, second = yard.enqueue("square", n=1), yard.enqueue("square", n=2)
    first.result(60)
    wait_until(lambda: "denied" in second.why().reason, 60, interval=0.2)
    cloud.behave("stop", "true")
    assert second.result(60) == 4


def rotate(yard, token):
    query = "select secret from coordinator.rotate_token(%s, overlap => '0')"
    return yard.sql.execute(query, [token]).fetchone()[0]


def test_a_new_secret_keeps_the_fleet_even_if_it_reaches_the_file_late(yard, cloud):
    provisioner = cloud.provisioner(template())
    held = yard.hold()
    held.runner()
    secret = rotate(yard, cloud.token)
    cloud.token_file.write_text("")
    wait_until(lambda: "provisioner-token-expired" in provisioner.log(), 60)
    cloud.token_file.write_text(yard.token("provisioner"))
    wait_until(lambda: "it is another token's" in provisioner.log(), 60)
    cloud.token_file.write_text(f"\ufeff{secret}\r\n")
    assert yard.enqueue("square", n=3).result(60) == 9
    finish(yard, held)
    wait_until(lambda: not cloud.machines, 60)
    assert "co_" not in provisioner.log()


def test_a_manual_runner_waits_for_its_new_secret(yard):
    file = yard.folder / "runner.token"
    file.write_text(yard.token("runner"))
    runner = yard.start("runner", TASKS, "-l", "linux", "--token-file", file)
    held = yard.hold()
    held.runner()
    query = "select id from coordinator.tokens where workspace = %s"
    secret = rotate(yard, *yard.sql.execute(query, [yard.workspace]).fetchone())
    finish(yard, held)
    wait_until(lambda: "waiting for a new one" in runner.log(), 60)
    file.write_text(secret)
    assert yard.enqueue("square", n=3).result(60) == 9


@pytest.mark.parametrize("how", ["revoked", "revoked while away", "drained"])
def test_it_winds_its_fleet_down_and_lets_the_last_job_finish(yard, cloud, how):
    provisioner = cloud.provisioner(template(warm=1), "--drain", "5m")
    held = yard.hold()
    held.runner()
    wait_until(lambda: len(yard.instances("running")) == 2, 60)
    if how == "drained":
        provisioner.terminate()
    else:
        if how == "revoked while away":
            provisioner.kill(), provisioner.wait()
        yard.sql.execute("select coordinator.revoke_token(%s)", [cloud.token])
        if how == "revoked while away":
            provisioner = cloud.provisioner(template(warm=1))
    wait_until(lambda: len(cloud.machines) == 1, 60)
    yard.enqueue("square", n=3)
    assert provisioner.poll() is None
    finish(yard, held)
    assert provisioner.wait(60) == (how != "drained")
    assert (len(cloud.calls("start")), cloud.machines) == (2, [])
    assert ("provisioner-token-revoked" in provisioner.log()) == (how != "drained")


def test_a_drain_leaves_a_successors_machines_alone_and_ends_at_a_second_signal(yard, cloud):
    provisioner = cloud.provisioner(template(), "--drain", "1h")
    held = yard.hold()
    held.runner()
    provisioner.terminate()
    wait_until(lambda: "draining" in provisioner.log(), 60)
    cloud.provisioner(template(), state="successor")
    assert yard.enqueue("square", n=3).result(60) == 9
    assert len(cloud.calls("start")) == 2
    provisioner.terminate()
    assert provisioner.wait(30) == 0
    finish(yard, held)


def test_an_outage_takes_two_lines_of_the_log(open_yard, dsn):
    yard = open_yard("", dsn)

    def serve(port):
        server = yard.start("serve", "--port", port, COORDINATOR_DSN=dsn)
        yard.url = wait_until(lambda: re.search(r"serving on (\S+)\n", server.log()), 60)[1]
        return server

    server, cloud = serve(0), Cloud(yard)
    provisioner = cloud.provisioner(template())
    wait_until(lambda: "offers" in provisioner.log(), 60)
    server.kill()
    tries = yard.folder / "tries"
    cloud.behave("list", "echo >>tries; (($(wc -l <tries) % 2)) || { echo $$ >&2; exit 1; }")
    wait_until(lambda: tries.exists() and len(tries.read_text()) > 8, 60)
    cloud.behave("list", "true")
    serve(yard.url.rpartition(":")[2])
    wait_until(lambda: provisioner.log().count("again, after") == 2, 60)
    assert sorted(re.findall(r"[A-Z] (can(?:not)? \w+)", provisioner.log())) == [
        "can list",
        "can use",
        "cannot list",
        "cannot use",
    ]
