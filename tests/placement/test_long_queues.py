"""Many kinds of request wait, so a turn is long."""

import pytest

from tests.chaos.mutations import edit


@pytest.fixture
def crowded(lab):
    lab.open(2, per_host=4, backfill=True)
    lab.holders = [lab.add(weight=3, timeout=3600) for _ in range(2)]
    lab.waiting = [lab.enqueue("t", "gpu", weight=2, priority=-n) for n in range(12)]
    lab.settle()
    return lab


def turns(lab):
    return lab.conn.execute("select sum(turns) from coordinator._ledger").fetchone()[0]


def test_idle_workers_do_not_each_repeat_the_turn(crowded):
    before = turns(crowded)
    crowded.settle()
    assert turns(crowded) == before
    crowded.clock.advance(6)
    crowded.settle()
    assert turns(crowded) == before + 1

    assert crowded.add(timeout=60) in crowded.running
    crowded.finish(crowded.holders[0])
    assert crowded.waiting[0] in crowded.running
    crowded.add_worker("h2")
    assert sum(job.host == "h2" for job in crowded.running.values()) == 2


def test_a_turn_that_runs_out_of_time_and_starts_nothing_is_not_repeated_at_once(crowded):
    edit(crowded.conn, ["_place"], "'1.5 seconds'", "'-1 second'")
    crowded.clock.advance(6)
    seen = crowded.workers["h0"].seen
    assert crowded.call("exchange", owner="h0", want=63, seen=seen).wake_in == 5


def test_the_last_of_many_kinds_is_backfilled_and_preempts(lab):
    lab.open(2, per_host=4, backfill=True, fair_share=True)
    lab.add(weight=3, timeout=3600, tenant="a")
    victim = lab.add(weight=3, timeout=7200, tenant="a", preemptible=True, priority=-500)
    for n in range(130):
        lab.enqueue("t", "gpu", weight=1 if n > 1 else 4, priority=-600 - n, tenant="a")
    last = lab.add(priority=-1000, tenant="a")
    lab.call("update", id=last, timeout="1 minute")
    lab.settle()
    assert last in lab.running
    lab.add(weight=2, priority=-1000, tenant="b")
    assert lab.told().keys() == {victim}
