"""An earlier commit of coordinator as a peer: its library and schema, under today's workloads."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import HERE, BenchmarkError, Case, Target, Workload

LABEL = "earlier"


def no_longer(metric: str) -> Target:
    return Target(metric, "at most", 1.1, against=LABEL)


def no_fewer(metric: str) -> Target:
    return Target(metric, "at least", 0.9, against=LABEL)


def is_rival_in(workload: Workload) -> bool:
    return any(target.against == LABEL for target in workload.targets)


@contextmanager
def extracted(commit: str) -> Iterator[Case]:
    command = ["git", "archive", "--end-of-options", commit, "coordinator", "sql", "alembic"]
    archive = subprocess.run(command, cwd=HERE.parent, capture_output=True, check=False)
    if archive.returncode:
        raise BenchmarkError(f"--against {commit}: {archive.stderr.decode().strip()}")
    with tempfile.TemporaryDirectory() as tree:
        subprocess.run(["tar", "-x"], cwd=tree, input=archive.stdout, check=True)
        Path(tree, HERE.name).symlink_to(HERE)
        yield replace(Case.parse("coordinator"), label=LABEL, tree=Path(tree))
