"""The producer's loops for the lab: backfill, preemption and gangs."""

import os
from pathlib import Path

from tests.chaos import holding, journal, limits
from tests.chaos.clients import new_client, new_key

_BACKLOG = 5
# Each kind's share of the load, its longest work and its options.
_KINDS = [
    (3, 1.5, {"preemptible": True, "timeout": 8}),
    (1, 0.5, {"preemptible": True, "timeout": 8, "hosts": 2}),
    (2, 0.5, {"timeout": 8}),
    (2, 0.1, {"weight": 2, "timeout": 4}),
    (2, 0.2, {"hosts": 2, "weight": 2, "timeout": 4}),
    (4, 0.1, {"timeout": 1}),
    (2, 0.1, {"priority": 50, "weight": 2, "timeout": 4}),
]


def flag(name):
    return Path(os.environ[journal.FOLDER], f"lab-{name}")


def enqueue(co, args, **options):
    key = new_key()
    job = co.enqueue("train", {"key": key, **args}, resource=limits.LAB, **options)
    journal.note("enqueued", ids=[job.id], keys=[key])
    if "hosts" in options:
        journal.note("gang", id=job.id, hosts=options["hosts"])
    return job


def loops(co):
    borrowers = [new_client(host=host) for host in limits.LAB_HOSTS]

    def submit(rng):
        if flag("open").exists() and co.resource(limits.LAB).queued < _BACKLOG:
            [(_, longest, options)] = rng.choices(_KINDS, [kind[0] for kind in _KINDS])
            args = {"seconds": rng.uniform(0, longest), "fails": rng.random() < 0.1}
            if options["timeout"] == 1 and rng.random() < 0.1:
                args["at_first"] = 60  # so it must be stopped at its limit
            enqueue(co, args, **options)

    def borrow(rng):
        """A holder that can be killed or frozen while its host's worker goes on."""
        if flag("open").exists():
            options = {"timeout": 3, "time_limit": 1, "stop_grace": 0.5}
            with rng.choice(borrowers).acquire(limits.LAB, **options) as lease:
                holding.hold(lease, rng.uniform(0, 0.5))

    return [(submit, 0.3), (borrow, 1)]
