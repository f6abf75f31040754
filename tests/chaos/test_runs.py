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
    keyed, in_lab, spending = re.findall(r"^[\d,]+ cases [a-z ]+: (.*)", run.stdout, re.MULTILINE)
    assert not re.search(r"(^| )0 ", f"{keyed} {in_lab} {spending}")


# What each mutation must make fail: one of these checks.
CAUGHT_BY = {
    "ledger-lock": {"capacity", "slots"},
    "token-check": {"counters"},
    "recovery": {"leftovers"},
    "wake-ups": {"sleepers", "wakeups"},
    "serial-limits": {"serial_limit", "locks"},
    "serial-order": {"serial_order"},
    "signal-repeats": {"signals"},
    "signal-wake-ups": {"listeners"},
    "followers": {"unique"},
    "failure-reports": {"on_failure"},
    "backfill-limits": {"promises"},
    "victims-exit": {"preemption"},
    "whole-gangs": {"gangs"},
    "call-charges": {"budget"},
    "lost-calls": {"calls"},
}


# Mutations share a run if they break different things.
@pytest.mark.parametrize(
    ("missing", "faults"),
    [
        ("ledger-lock whole-gangs", "--only skew --faults 6 --load 2"),
        (
            "token-check serial-order failure-reports lost-calls",
            "--only wake_beside_successor --faults 1",
        ),
        ("recovery signal-wake-ups backfill-limits", "--only kill_holder --faults 1"),
        (
            "wake-ups serial-limits signal-repeats followers victims-exit call-charges",
            "--only skew --faults 1 --calm 1 --load 2",
        ),
    ],
)
def test_the_checker_fails_without(missing, faults, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # where a failed run leaves its journals
    run = chaos(f"--seed 1 --calm 0 --without {missing} {faults}")
    assert run.returncode == 1
    failed = set(re.findall(r"^VIOLATION of (\w+)", run.stdout, re.MULTILINE))
    assert [name for name in missing.split() if not CAUGHT_BY[name] & failed] == []
    assert "FAILED with seed 1" in run.stdout
