"""Trees and dependencies that cross resources, under several workers and stray cancellations."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator import Coordinator, JobError, JobFailed, current_job
from coordinator.worker.loop import exchange
from tests.support import wait_until
from tests.trees.kernel import RESOURCES


def application(dsn):
    co = Coordinator(dsn, lease_ttl=3600)

    @co.task(recursive=True, backoff=0)
    async def node(seed: int, depth: int) -> int:
        """The number of jobs in its tree."""
        job, rng = current_job(), random.Random(seed)
        if rng.random() < 0.1 and job.attempt == 1:
            raise JobError("once")
        if rng.random() < 0.1:
            await job.asuspend("nap", 0.01)
        children = []
        for n in range(rng.randint(1, 3) if depth else 0):
            args = {"seed": rng.getrandbits(32), "depth": depth - 1}
            after = children[-1:] if rng.random() < 0.3 else None
            place = rng.choice(RESOURCES)
            children.append(await job.aspawn(f"{n}", node, args, resource=place, depends_on=after))
        return 1 + sum(await job.agather(children))

    return co


@pytest.mark.parametrize("roots", [6, pytest.param(60, marks=pytest.mark.slow)])
def test_every_wait_is_woken_without_polling(dsn, co, kernel, monkeypatch, roots):
    monkeypatch.setattr(exchange, "_SAFETY_POLL_SECONDS", 3600)
    monkeypatch.setattr("coordinator.client.state.ClientState.maintain", idle)
    rng, apps = random.Random(roots), [application(dsn) for _ in range(4)]
    served = [*([name] for name in RESOURCES), RESOURCES]
    with ThreadPoolExecutor(4) as pool:
        workers = [app.worker(3, resources=names) for app, names in zip(apps, served, strict=True)]
        running = [pool.submit(worker.run) for worker in workers]
        try:
            jobs = [
                co.enqueue("node", {"seed": n, "depth": 3}, resource=rng.choice(RESOURCES))
                for n in range(roots)
            ]
            for job in (doomed := jobs[::3]):
                time.sleep(rng.uniform(0, 0.1))
                job.cancel()
            results = co.jobs(jobs).results(timeout=90, return_exceptions=True)
            wait_until(lambda: not (co.queue() or co.leases()))
        finally:
            for worker in workers:
                worker.stop(0)
    for app, future in zip(apps, running, strict=True):
        future.result()
        app.close()
    for job, result in zip(jobs, results, strict=True):
        assert result == len(co.tree(job.id)) or (job in doomed and isinstance(result, JobFailed))
    assert kernel.left_over() == {}


async def idle(runtime):
    """In place of the maintenance that would make up for a lost wake-up."""
