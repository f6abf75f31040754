"""The SQL that the dashboard, `top` and the metrics read."""

import random
from datetime import timedelta

import psycopg
import pytest

from tests.residency.fleet import Ticket, call


def head(sql, **arguments):
    return call(sql, "queue_head", resource="gpu", **arguments)


@pytest.mark.parametrize("settings", [{}, {"fair_share": True}, {"strict_priority": True}])
def test_the_head_agrees_with_the_queue_and_with_why(sql, clock, settings):
    chance = random.Random(1)
    call(sql, "register_resource", name="gpu", **settings)
    for n in range(60):
        options = {"priority": chance.randrange(4), "tenant": chance.choice("abc")}
        if chance.random() < 0.2:
            options["delay"] = 1000 - n
        call(sql, "enqueue", task=chance.choice("xy"), resource="gpu", options=options)
        clock.advance(chance.choice([0, 0.4]))
        if n == 40:
            call(sql, "recover")  # the rest stay notes
    queue = sql.execute("select * from coordinator.queue").fetchall()
    places = {row.id: row.position for row in queue if row.position}

    whole = head(sql, max_rows=1000)
    assert {row.id: row.position for row in whole} == places
    for count in (1, 7, 20):
        assert head(sql, max_rows=count) == whole[:count]
    for row in whole[:5] + head(sql, delayed=True):
        [why] = call(sql, "why", id=row.id)
        assert (row.gate, row.reason) == (why.gate, why.reason)

    wanted = [r.id for r in whole if (r.details["task"], r.details["tenant"]) == ("x", "a")]
    assert [(r.id, r.position) for r in head(sql, task="x", tenant="a")] == [
        (id, None) for id in wanted
    ]
    delayed = sorted((row for row in queue if row.waits_for), key=lambda row: row.ready_at)
    assert [row.id for row in head(sql, delayed=True)] == [row.id for row in delayed]
    assert sql.execute("select sum(queued) from coordinator.backlog").fetchone()[0] == len(places)
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="from 1 to 1000"):
        head(sql, max_rows=0)


def test_a_long_queue_is_not_read(sql):
    call(sql, "register_resource", name="gpu")
    call(sql, "enqueue_many", task="x", args=[{}] * 5000, resource="gpu")
    with sql.transaction():
        query = (
            "select seq_tup_read + idx_tup_fetch from pg_stat_xact_user_tables"
            " where relname = '_waiting'"
        )
        before = sql.execute(query).fetchone()[0]
        assert len(head(sql, max_rows=10)) == 10
        assert call(sql, "vitals")
        assert sql.execute("select queued from coordinator.backlog").fetchone()[0] == 5000
        assert sql.execute("select * from coordinator.waiting where id = 4000").fetchone()
        assert sql.execute(query).fetchone()[0] - before < 100


def test_vitals(sql, clock):
    def vitals():
        return next(row for row in call(sql, "vitals") if row.resource == "gpu")

    call(sql, "register_resource", name="gpu")
    first, _ = Ticket(sql, "gpu", {}), Ticket(sql, "gpu", {"lease_ttl": 20})
    for task in ("served", "orphan", "orphan"):
        call(sql, "enqueue", task=task, resource="gpu")
    sql.execute("""select coordinator.register_worker('w', '{gpu}', '{"served": {}}')""")
    clock.advance(7)
    assert vitals()[1:7] == (1, 1, 7, 2, 0, None)
    first.release()
    clock.advance(21)
    assert vitals()[1:10] == (2, 1, 28, 2, 1, 0, 0, 7, 7)
    clock.advance(600)
    assert (vitals().workers, vitals().unserved, vitals().run_p50) == (0, 3, None)


def test_load_is_sampled_once_per_step_and_forgotten_after_a_day(sql, clock):
    def sample(after):
        clock.advance(after)
        return call(sql, "record_load")[0][0]

    def load(resource="gpu", span=timedelta(hours=1)):
        step = timedelta(seconds=10)
        return [
            r[1:6] for r in call(sql, "load_over_time", resource=resource, span=span, step=step)
        ]

    call(sql, "register_resource", name="gpu")
    assert (sample(0), sample(0)) == (True, False)
    first, second = Ticket(sql, "gpu", {}), Ticket(sql, "gpu", {})
    sample(10)
    first.release()
    sample(10)
    second.release()
    sample(10)
    expected = [(0, 0, 0, 0, None), (1, 1, 10, 1, 0), (0, 1, 0, 1, 10), (0, 0, 0, 0, None)]
    assert load() == load(None) == expected

    Ticket(sql, "gpu", {}).release()
    sample(600)  # what happened while nobody sampled is not put down to this step
    assert load() == [*expected, (0, 0, 0, 0, None)]
    sample(26 * 3600)
    assert len(load(span=timedelta(days=9))) == 1
