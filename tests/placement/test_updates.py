"""`update` where slots are promised, backfilled and taken from others."""

from datetime import timedelta

from tests.placement.lab import HOUR


def test_a_shorter_limit_backfills_and_a_later_start_gives_the_promise_up(lab):
    lab.open(capacity=3, backfill=True)
    lab.add(timeout=HOUR)
    heavy = lab.add(weight=3, timeout=HOUR)
    shortened, long = lab.add(timeout=2 * HOUR), lab.add()
    assert lab.call("update", id=shortened, time_limit=timedelta(minutes=30)).details["started"]
    assert lab.why(long).status == "queued"
    lab.call("update", id=heavy, delay=timedelta(days=1))
    assert lab.why(long).status == "admitted"


def test_a_higher_priority_preempts_at_once_and_a_gang_keeps_what_it_took(lab):
    lab.open(hosts=2, per_host=1)
    victims = {lab.add(preemptible=True), lab.add(preemptible=True)}
    gang = lab.add(hosts=2)
    assert lab.told() == {}
    lab.call("update", id=gang, priority=10)
    assert lab.told() == dict.fromkeys(victims, "preempted")
    lab.finish(victims.pop(), state="cancelled")
    lab.call("update", id=gang, priority=20, timeout=timedelta(hours=1))
    lab.obey()
    assert [member.options["timeout"] for member in lab.members(gang)] == [HOUR, HOUR]
    assert lab.call("update", id=gang, priority=0).status == "running"
