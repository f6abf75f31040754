"""A batch admits what single admissions would: the same requests, in the same order."""

import itertools
from contextlib import suppress

import psycopg
import pytest

from tests.kernel.scene import TENANTS, Scene

GATES = ("weights", "hosts", "tenants", "fair_share", "rates", "budgets", "serial", "also")
MIXES = [(), *itertools.combinations(GATES, 1), GATES[:-1]]
# Not these two: a request that waits for another resource holds its slots to the end of a turn,
# though under fair share its tenant may fall behind the others meanwhile.
PAIRS = [
    pytest.param(pair, marks=pytest.mark.slow)
    for pair in itertools.combinations(GATES, 2)
    if pair != ("fair_share", "also")
]
OFFER = 24


def fill(kernel, scene):
    for _ in range(14):
        request = scene.new_request("work", scene.resources["gpu"])
        with suppress(psycopg.errors.InvalidParameterValue):  # it could never fit
            kernel.enqueue_copies(scene.pick(1, 1, 2, 3, 8), **request.options)
        kernel.advance(scene.pick(0, 0, 1))


def served(kernel, worker, offers):
    """What the offers get, and in which slots. All is undone afterwards."""
    seen, jobs = worker.seen, []
    kernel.begin()
    for want in offers:
        jobs += (granted := worker.exchange(want=want))
        if not granted:
            break
    kernel.run("rollback")
    worker.seen = seen
    return [(job["id"], job.get("slots"), job.get("also")) for job in jobs]


def check_batches(shared, gates, seed):
    """Returns the size of the largest batch."""
    kernel = shared.empty()
    scene = Scene(kernel, gates, seed, scale=4)
    if "fair_share" in gates and "hosts" in gates:
        # Without a capacity, how far a tenant may lag depends on the slots in use at each call.
        kernel.register_resource("gpu", capacity=16)
    if "fair_share" in gates:
        # Shares that make ties rare: a tenant's place in one may follow a request that cannot run.
        for tenant, share in zip(TENANTS, ("0.709", "1.31", "2.53"), strict=True):
            kernel.set_tenant("gpu", tenant, share=share)
    worker, running, largest = kernel.worker(host="h1"), [], 0
    for _ in range(3):
        fill(kernel, scene)
        batch = served(kernel, worker, [OFFER])
        assert batch == served(kernel, worker, [1] * OFFER)
        largest = max(largest, len(batch))
        # Leave tenants unequal, and limits partly used.
        running += worker.exchange(want=scene.pick(2, 5, OFFER))
        worker.exchange()
        kernel.advance(scene.pick(1, 3, 8))
        ended = [job for job in running if scene.maybe(0.8)]
        worker.exchange(ended, usage={"tokens": scene.pick(0, 2)})
        running = [job for job in running if job not in ended]
    return largest


@pytest.mark.parametrize("gates", [*MIXES, *PAIRS], ids=lambda gates: "+".join(gates) or "plain")
def test_one_offer_of_many_gets_what_many_offers_of_one_do(shared, kernel, gates, seeds):
    assert max(check_batches(shared, gates, seed) for seed in seeds(2)) > 1
