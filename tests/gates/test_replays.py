"""A run that only replays is not charged the estimate again."""

import pytest


@pytest.fixture
def run(db, clock):
    """Runs one attempt at a job that costs 1 usd and 100 tokens, and says what it was charged."""
    db.register_resource("api", rate="10/day, 1000 tokens/day")
    db.set_budget("spend", {"usd": 5, "requests": None})
    db.enqueue("t", resource="api", options={"budget": "spend", "cost": {"usd": 1, "tokens": 100}})
    db.register_worker("w", ["api"], {"t": {}})

    def spent():
        used, left = db.used(), db.available()
        return [
            used.get("usd", 0),
            used.get("requests", 0),
            -left["10/day"],
            -left["1000 tokens/day"],
        ]

    seen = 0

    def run(work=None, state="suspended", **usage):
        nonlocal seen
        before = spent()
        answer = db.exchange("w", want=1, seen=seen)
        if not answer.jobs:
            return None
        seen, [job] = answer.seen, answer.jobs
        if work:
            work(job["id"], job["token"])
        db.release(job["id"], job["token"], state, usage=usage)
        return [now - then for now, then in zip(spent(), before, strict=True)]

    return run


ESTIMATE, NOTHING = [1, 1, 1, 100], [0, 0, 0, 0]


def test_only_runs_that_do_something_new_are_charged(db, run):
    assert run() == ESTIMATE
    assert [run() for _ in range(12)] == [NOTHING] * 12
    assert run(lambda *lease: db.record_step(*lease, "call")) == ESTIMATE
    assert run() == NOTHING
    assert run(usd=0.25, tokens=7) == [0.25, 1, 1, 7]
    assert run(db.take_permit) == [1, 1, 2, 100]
    assert run(state="completed") == ESTIMATE


def test_a_run_that_may_do_new_work_waits_for_room(db, run):
    assert run(usd=4.5) == [4.5, 1, 1, 100]
    assert run() is None
