from tests.placement.lab import HOUR, SLACK
from tests.trees.kernel import refused


def test_a_job_has_its_own_limit_or_its_tasks_or_the_resources(lab):
    lab.call("register_resource", name="gpu", capacity=9, max_time_limit="2 hours")
    lab.add_worker("h0", tasks={"t": {}, "short": {"timeout": 5}, "long": {"timeout": 9 * HOUR}})
    jobs = [lab.add()]
    lab.call("register_resource", name="gpu", default_time_limit="1 hour")
    jobs += [lab.enqueue("short", "gpu"), lab.enqueue("long", "gpu"), lab.add(timeout=7), lab.add()]
    assert [lab.running[id].options["timeout"] for id in jobs] == [2 * HOUR, 5, 2 * HOUR, 7, HOUR]


def test_a_limit_above_the_maximum_is_refused_wherever_it_is_asked(lab):
    lab.open(capacity=1, max_time_limit="1 hour")
    cause = 'a time limit of 3601 s is above the max_time_limit of "gpu", which is 3600 s'
    with refused("22023", cause):
        lab.add(timeout=HOUR + 1)
    with refused("22023", cause):
        lab.call("acquire", resource="gpu", options={"time_limit": HOUR + 1})
    with refused("22023", cause):
        lab.enqueue("t", timeout=HOUR + 1, also={"gpu": 1})
    with refused("22023", "only for a ticket; a job has timeout"):
        lab.add(time_limit=60)
    with refused("22023", "default_time_limit is 7200 s, which is above"):
        lab.call("register_resource", name="gpu", default_time_limit="2 hours")
    ticket = lab.call("acquire", resource="default", options={"also": {"gpu": 1}})
    assert ticket.details["time_limit"] == HOUR


def test_a_ticket_is_told_to_stop_at_its_limit_and_then_loses_its_lease(lab):
    lab.open(capacity=2)
    obeys, ignores = (
        lab.call("acquire", resource="gpu", options={"time_limit": 60}) for _ in range(2)
    )
    assert not lab.as_job(obeys, "renew").cancel_requested
    lab.clock.advance(60)
    assert lab.as_job(obeys, "renew").details == {"lease_ttl": SLACK, "stop": "timeout"}
    lab.end(obeys, "cancelled")
    lab.clock.advance(SLACK)
    assert lab.add(weight=2) in lab.running
    assert lab.history(obeys.id) == lab.history(ignores.id) == [("failed", "timeout", True)]
