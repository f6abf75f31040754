"""A tree of jobs in which no task names labels, but the one that is for workers."""

from coordinator import Coordinator, current_job

co = Coordinator("host=/nonexistent")


@co.task
def leaf(n: int) -> int:
    return n


@co.task(labels=[])
def for_workers() -> int:
    return 100


@co.task
def branch() -> int:
    return sum(current_job().fan_out("leaves", leaf, [{"n": 1}, {"n": 2}]).results())


@co.task
def root() -> int:
    job = current_job()
    return sum(job.gather([job.spawn("a", branch), job.spawn("b", for_workers)]))
