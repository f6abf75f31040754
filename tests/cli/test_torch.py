"""examples/train_gang.py under real PyTorch: two members on this machine, over loopback."""

import os
import re
from pathlib import Path

import pytest

from coordinator import Coordinator
from tests.support import missing, wait_until

pytestmark = [pytest.mark.torch, pytest.mark.timeout(600)]

EXAMPLE = Path(__file__).parents[2] / "examples/train_gang.py"
STEPS = 4000
SPELLED_OUT = (
    "exec torchrun --nnodes $NNODES --node-rank $NODE_RANK --nproc-per-node 1"
    ' --master-addr $MASTER_ADDR --master-port $MASTER_PORT "$@"'
)


@pytest.fixture
def lab(cli, dsn):
    if "TORCH_BIN" not in os.environ:
        missing("there is no PyTorch: run `make test-torch`")
    cli("resource", "create", "gpu", "--per-host", 1)
    path = {"PATH": f"{os.environ['TORCH_BIN']}:{os.environ['PATH']}"}
    for host in ("h1", "h2"):
        cli.start("worker", "--shell", "-r", "gpu", "--host", host, env=path)
    with Coordinator(dsn) as co:
        wait_until(lambda: len(co.status().workers) == 2)
        yield co


def submit(cli, launcher, checkpoint, steps, *flags):
    command = (*launcher, EXAMPLE, "--checkpoint", checkpoint, "--steps", steps)
    return int(cli("submit", "gpu", "--hosts", 2, *flags, "--", *command).stdout)


def test_a_preempted_gang_resumes_from_its_checkpoint(cli, lab):
    job = submit(cli, ["torchrun"], "a.pt", STEPS, "--preemptible", "--stop-grace", 60)
    wait_until((cli.folder / "a.pt").exists, timeout=180)
    urgent = cli("submit", "gpu", "--priority", 1000, "--", "true").stdout.strip()
    cli("wait", urgent, job)

    attempts = sorted(lab.history(id=job), key=lambda each: each.attempt)
    assert [(each.state, each.cause) for each in attempts] == [
        ("interrupted", "preempted"),
        ("completed", None),
    ]
    first, second = (cli("logs", job, "--attempt", n).stdout for n in (1, 2))
    saved = int(re.findall(r"saved step (\d+)", first)[-1])
    assert 1000 <= saved < STEPS
    assert re.findall(r"of 2 starts at step (\d+)", second) == [str(saved)] * 2

    undisturbed = submit(cli, ["python"], "b.pt", STEPS)
    cli("wait", undisturbed)
    (ending,) = re.findall(rf"saved step {STEPS}, .*", cli("logs", undisturbed).stdout)
    assert ending in second


def test_torchrun_takes_the_variables_as_flags(cli, lab):
    job = submit(cli, ["sh", "-c", SPELLED_OUT, "sh"], "c.pt", 10)
    cli("wait", job)
    assert sorted(re.findall(r"rank (\d) of 2", cli("logs", job).stdout)) == ["0", "1"]
