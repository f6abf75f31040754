"""For a project's tests, in which no job runs until one of these functions is called."""

from coordinator.django.conf import config
from coordinator.django.isolation.pool import TestPool
from coordinator.django.project import project_coordinator
from coordinator.testing.runs import Runs, Unfinished

__all__ = [
    "Unfinished",
    "arun_for",
    "arun_until_empty",
    "clock",
    "run_for",
    "run_until_empty",
]


class _ProjectRuns(Runs):
    _no_tasks = "no task to run: declare one with @co.task in an installed app's tasks.py"


_runs = _ProjectRuns(TestPool(config().schema), [project_coordinator()])

clock = _runs.clock
run_until_empty = _runs.run_until_empty
run_for = _runs.run_for
arun_until_empty = _runs.arun_until_empty
arun_for = _runs.arun_for
