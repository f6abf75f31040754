"""The harness as a command: a short seeded run passes, and a broken kernel does not."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.faults import ROUND

pytestmark = [pytest.mark.chaos, pytest.mark.timeout(400)]


def chaos(arguments):
    run = subprocess.run(
        [sys.executable, "-m", "tests.chaos", *arguments.split()],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(run.stdout)
    return run


def test_a_short_run_with_every_kind_of_fault_breaks_no_guarantee():
    run = chaos("--seed 1 --faults 25")
    assert run.returncode == 0
    [struck] = re.findall(r"^\d+ faults: (.*)", run.stdout, re.MULTILINE)
    assert set(re.findall(r"[a-z_]+", struck)) == {fault.__name__ for fault in ROUND}
    [waits] = re.findall(r"^[\d,]+ waits seen: (.*)", run.stdout, re.MULTILINE)
    gates = {"slots", "host_slots", "tenant_limit", "tenant_rate", "rate", "budget", "memory"}
    assert gates <= set(re.findall(r"[a-z_]+", waits))


@pytest.mark.parametrize(
    ("missing", "faults", "checks"),
    [
        ("ledger-lock", "--only skew --faults 6 --load 2", {"capacity", "slots"}),
        ("token-check", "--only wake_beside_successor --faults 1", {"counters"}),
        ("recovery", "--only kill_holder --faults 1", {"leftovers"}),
        ("wake-ups", "--only skew --faults 1 --calm 1 --load 2", {"sleepers", "wakeups"}),
    ],
)
def test_the_checker_fails_without(missing, faults, checks, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # where a failed run leaves its journals
    run = chaos(f"--seed 1 --calm 0 --without {missing} {faults}")
    assert run.returncode == 1
    assert checks & set(re.findall(r"^VIOLATION of (\w+)", run.stdout, re.MULTILINE))
    assert "FAILED with seed 1" in run.stdout
