"""Declaring tasks and running their jobs.

`tasks` declares, `execution` turns one job into an `Outcome` without touching the database,
`exchange` trades outcomes for new jobs, and `lifecycle` starts and stops the two.
"""

from coordinator.worker.job import JobLogFilter, RunningJob, current_job
from coordinator.worker.lifecycle import Worker
from coordinator.worker.mixins import AsyncWorkMixin, WorkMixin
from coordinator.worker.outcomes import Outcome
from coordinator.worker.tasks import Task

__all__ = [
    "AsyncWorkMixin",
    "JobLogFilter",
    "Outcome",
    "RunningJob",
    "Task",
    "WorkMixin",
    "Worker",
    "current_job",
]
