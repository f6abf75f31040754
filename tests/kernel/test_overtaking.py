"""Overtaking is bounded: later requests that keep its gates taken in turn do not starve a request.

The request needs all that each gate has. Each stream of rivals uses one gate alone, and always has
its next request waiting when the last one ends. A round ends one rival of each stream.
"""

import itertools
from math import inf

import pytest

ROUNDS = 3
# For each gate: its settings, what the request asks of it, and what its rivals ask.
GATES = {
    "slots": ({"capacity": 8}, {}, {"weight": 5, "host": "large"}),
    "host": ({"per_host": 4}, {}, {"host": "own"}),
    "tenant_limit": ({}, {}, {"tenant": "own"}),
    "tenant_rate": (
        {"tenant_rate": "4 calls/2s"},
        {"cost": {"calls": 4}},
        {"tenant": "own", "cost": {"calls": 4}},
    ),
    "rate": ({"rate": "4 tokens/2s"}, {"cost": {"tokens": 4}}, {"cost": {"tokens": 4}}),
    "budget": (
        {},
        {"budget": "spend", "cost": {"usd": 4}},
        {"budget": "spend", "cost": {"usd": 3}},  # one at a time: cheaper ones may always pass
    ),
    "also": ({}, {"also": {"licence": 1}}, {"resource": "licence"}),
    "worker": ({}, {}, {"resource": "gpu"}),
    "worker_elsewhere": ({}, {}, {"resource": "default"}),
}

# The kernel sets no bound for these. See "The reference model" in docs/faults.md.
UNBOUNDED = [{"budget", "worker"}, {"also", "worker"}, {"also", "worker_elsewhere"}]
PAIRS = [
    pair
    for pair in itertools.combinations(GATES, 2)
    if set(pair) not in UNBOUNDED and pair != ("worker", "worker_elsewhere")  # there is one worker
]
# Under fair share its own tenant's later requests can keep the whole tenant behind the others.
FAIR_PAIRS = [pair for pair in PAIRS if not {"tenant_limit", "tenant_rate"} & set(pair)]


class Tickets:
    def __init__(self, kernel, name, options):
        self.kernel, self.ids = kernel, []
        self.options = {"tenant": name, "host": name, "owner": name} | options
        self.resource = self.options.pop("resource", "gpu")

    def turn(self):
        held = set(self.ids) & set(self.kernel.running())
        self.ids.append(self.kernel.acquire(self.resource, options=self.options).id)
        for id in held:
            self.kernel.finish(id, usage={"usd": 0})


class Jobs:
    """They keep the request's only worker busy."""

    def __init__(self, kernel, worker, resource):
        self.kernel, self.worker, self.resource, self.held = kernel, worker, resource, []

    def turn(self):
        self.kernel.enqueue("work", resource=self.resource, tenant="jobs")
        rivals = [job for job in self.held if job["task"] == "work"]
        self.held = self.worker.exchange(rivals, want=1)


def rounds_until_it_starts(kernel, gates, is_job=False, fair_share=False):
    has_jobs = any(gate.startswith("worker") for gate in gates)
    settings, options = {"capacity": 100}, {"tenant": "own", "weight": 4, "cost": {}}
    for gate in gates:
        more_settings, asked, _ = GATES[gate]
        settings |= more_settings
        options |= asked | {"cost": options["cost"] | asked.get("cost", {})}
    kernel.register_resource("gpu", fair_share=fair_share, **settings)
    kernel.register_resource("licence", capacity=1)
    kernel.set_budget("spend", {"usd": 4})
    if "host" in gates:
        kernel.set_host("gpu", "large", 5)
    if "tenant_limit" in gates:
        kernel.set_tenant("gpu", "own", 4)
    worker = kernel.worker(resources=("gpu", "default"), tasks=("work", "own"), host="own")
    streams = [
        Jobs(kernel, worker, **GATES[gate][2])
        if gate.startswith("worker")
        else Tickets(kernel, gate, GATES[gate][2])
        for gate in gates
    ]

    def one_round():
        for stream in streams:
            kernel.advance(2 / len(streams))
            stream.turn()

    one_round()
    if is_job or has_jobs:
        id = kernel.enqueue("own", resource="gpu", options=options)
        if not has_jobs:
            worker.exchange(want=1)
    else:
        id = kernel.acquire("gpu", host="own", options=options).id
    for rounds in range(1, 2 * ROUNDS):
        one_round()
        if id in kernel.running():
            return rounds
    return inf


@pytest.mark.parametrize("gates", PAIRS, ids="+".join)
def test_the_oldest_request_starts_between_two_gates(kernel, gates):
    assert rounds_until_it_starts(kernel, gates) <= ROUNDS


@pytest.mark.slow
@pytest.mark.parametrize("gates", PAIRS, ids="+".join)
def test_it_starts_as_a_job_too_and_under_fair_share(shared, kernel, gates):
    for order, fair_share in itertools.product((gates, gates[::-1]), {False, gates in FAIR_PAIRS}):
        assert rounds_until_it_starts(shared.empty(), order, True, fair_share) <= ROUNDS


@pytest.mark.parametrize(("share", "turns"), [(1, 6), (100, 26)])
def test_newcomers_under_fair_share_starve_nobody(kernel, share, turns):
    kernel.register_resource("gpu", capacity=1, fair_share=True)
    kernel.set_tenant("gpu", "regular", share=share)
    kernel.enqueue_copies(40, tenant="regular")
    kernel.enqueue_copies(1, tenant="zoe")  # the oldest newcomer, and the last by name
    worker, served, jobs = kernel.worker(), [], []
    newcomers = itertools.count()
    for _ in range(30):
        while len(kernel.waiting()) < 44 - served.count("regular"):  # four others
            kernel.enqueue_copies(1, tenant=f"newcomer {next(newcomers)}")
        kernel.advance(1)
        jobs = worker.exchange(jobs, want=1)
        served += [job["tenant"] for job in jobs]
    assert "zoe" in served[:2]
    assert all("regular" in served[start : start + 5] for start in range(len(served) - 4))
    assert served.count("regular") == turns


def test_a_job_starts_though_its_worker_has_a_backlog_on_another_resource(kernel):
    kernel.register_resource("gpu", capacity=1)
    kernel.enqueue_copies(20, task="embed")
    kernel.enqueue_copies(20, resource="default")
    rival = kernel.worker("rival", tasks=["embed"])
    own = kernel.worker("own", ["gpu", "default"], ["train", "work"])
    held, own_jobs = rival.exchange(want=1), []
    urgent = kernel.enqueue("train", resource="gpu", priority=1000)
    for _ in range(ROUNDS):
        own_jobs = own.exchange(own_jobs, want=1)
        held = rival.exchange(held, want=1)
        if urgent in kernel.running():
            break
    assert urgent in kernel.running()
