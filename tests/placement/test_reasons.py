"""Refusals, `why` and `doctor` name the true cause."""

from coordinator.cli.status import describe_slots
from tests.placement.lab import HOUR
from tests.trees.kernel import refused


def test_a_request_that_is_too_heavy_is_told_what_limits_it(lab):
    lab.open(2, per_host=8, capacity=12, slots_per_device=4)
    lab.call("set_tenant", resource="gpu", tenant="course", slot_limit=4)
    for options, cause in [
        ({"devices": 3}, "is 8, the most that one host can give; a device is 4 slots"),
        ({"devices": 2, "tenant": "course"}, 'is 4, the limit of tenant "course";'),
        ({"devices": 1, "hosts": 2, "tenant": "course"}, 'is 4, the limit of tenant "course";'),
        ({"devices": 2, "hosts": 2}, "is 12; a device"),
    ]:
        with refused("22023", cause):
            lab.enqueue("t", "gpu", **options)
    with refused("22023", 'is 8, the most that host "h0" can give'):
        lab.call("acquire", resource="gpu", host="h0", weight=9)


def test_no_start_is_guessed_for_work_behind_a_promise(lab):
    lab.open(per_host=2, backfill=True)
    lab.finish(lab.add())  # the mean run is now short
    lab.add(timeout=HOUR)
    heavy, long = lab.add(weight=2), lab.add(timeout=2 * HOUR)
    assert lab.starts_in(heavy) > HOUR
    assert (lab.why(long).gate, lab.why(long).estimated_start) == ("order", None)


def test_a_host_that_is_down_is_named(lab):
    def diagnosed():
        query = "select problem from coordinator.diagnoses where code = 'no_worker'"
        return [row.problem for row in lab.conn.execute(query)]

    lab.open(2, per_host=1, backfill=True, declared_hosts_only=True)
    for host in ("h0", "h1"):
        lab.call("set_host", resource="gpu", host=host)
    lab.lose("h1")
    query = "select host, workers from coordinator.hosts order by host"
    assert lab.conn.execute(query).fetchall() == [("h0", 1), ("h1", 0)]
    remote = lab.why(lab.add(labels=["far"], tenant="acme"))
    assert remote.gate == "no_runner" and "it needs a declared host" in remote.reason
    assert diagnosed() == []

    assert "only 1 such host has a live worker" in lab.why(lab.add(hosts=2)).reason
    assert diagnosed() == ['jobs wait on "gpu", and no live worker is on its host "h1"']
    lab.call("set_host", resource="gpu", host="h1", capacity=0)
    assert diagnosed() == []


def test_runs_of_slots_are_written_as_ranges():
    assert describe_slots([0, 1, 2, 3, 8, 10, 11, *range(16, 32)]) == "0-3,8,10,11,16-31"
