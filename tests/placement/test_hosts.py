import pytest

from tests.trees.kernel import refused


def test_requests_go_to_hosts_with_the_tags_that_they_require(lab):
    lab.open(3, per_host=1)
    for host, tags in {"h0": ["t4"], "h1": ["a100"], "h2": ["h100", "nvlink"]}.items():
        lab.call("set_host", resource="gpu", host=host, tags=tags)
    both = lab.add(requires=["a100|h100", "nvlink"])
    waits = lab.add(requires=["nvlink"])
    either = lab.add(requires=["a100|h100"])
    assert {id: job.host for id, job in lab.running.items()} == {both: "h2", either: "h1"}
    assert "with nvlink" in lab.why(waits).reason
    assert lab.running[lab.add()].host == "h0"

    lab.call("set_host", resource="gpu", host="h2", tags=["h100"])
    assert lab.why(waits).gate == "hosts"
    lab.finish(either)
    lab.call("set_host", resource="gpu", host="h1", tags=["nvlink"])
    lab.settle()
    assert lab.running[waits].host == "h1"

    for requires, cause in [
        (["v100"], "requires v100, which no host .* their tags are: h100, nvlink, t4"),
        (["t4", "h100"], "requires h100 and t4, which no host"),
        (["t4|"], 'has the tag ""'),
        (["t4'"], "a tag is 1 to 100 letters"),
    ]:
        with refused("22023", cause):
            lab.enqueue("t", "gpu", requires=requires)
    with refused("22023", 'which its host "h0" does not have'):
        lab.call("acquire", resource="gpu", host="h0", options={"requires": ["h100"]})


@pytest.mark.parametrize("settings", [{}, {"backfill": True}], ids=str)
def test_a_disabled_slot_is_never_given_out(lab, settings):
    lab.open(per_host=3, declared_hosts_only=True, **settings)
    lab.call("set_host", resource="gpu", host="h0")
    first, holder = lab.add(), lab.add()
    lab.call("set_host", resource="gpu", host="h0", disabled_slots=[1])
    jobs = [lab.add() for _ in range(2)]
    lab.finish(holder)
    assert {id: job.slots for id, job in lab.running.items()} == {first: [0], jobs[0]: [2]}
    with refused("22023", "weight 3 can never be admitted"):
        lab.add(weight=3)
    with refused("22023", "slots 0 to 2, so slot 3 cannot be disabled"):
        lab.call("set_host", resource="gpu", host="h0", disabled_slots=[3])

    lab.call("set_host", resource="gpu", host="h0", capacity=3)
    lab.settle()
    assert jobs[1] not in lab.running
    lab.call("set_host", resource="gpu", host="h0", disabled_slots=[])
    lab.settle()
    assert lab.running[jobs[1]].slots == [1]


@pytest.mark.parametrize("shape", [{"per_host": 12}, {"capacity": 12}], ids=str)
def test_a_part_lies_within_one_device_and_a_whole_one_is_whole(lab, shape):
    lab.open(slots_per_device=4, **shape)
    jobs = [lab.add(devices=share) for share in (0.75, 0.5, 0.25, 1, 0.3)]
    assert [lab.running[id].slots for id in jobs] == [
        [0, 1, 2],
        [4, 5],
        [3],
        [8, 9, 10, 11],
        [6, 7],
    ]
    assert [lab.running[id].options["device_indexes"] for id in jobs] == [[0], [1], [0], [2], [1]]
    lab.finish(jobs[0])
    lab.finish(jobs[1])
    whole = lab.add(devices=1)
    assert lab.why(whole).status == "queued"  # five slots are free
    lab.finish(jobs[2])
    assert lab.running[whole].slots == [0, 1, 2, 3]


def test_a_share_of_another_resource_is_a_whole_device_too(lab):
    lab.open(per_host=4, slots_per_device=2)
    lab.add()
    ticket = lab.call("acquire", resource="default", host="h0", options={"also": {"gpu": 2}})
    assert ticket.details["also"] == {"gpu": [2, 3]}


def test_devices_that_make_no_sense_are_refused(lab):
    lab.open(per_host=4)
    assert lab.running[lab.add(devices=2)].slots == [0, 1]
    with refused("22023", "has no slots_per_device"):
        lab.add(devices=0.5)
    with refused("22023", "a weight or devices, not both"):
        lab.add(devices=1, weight=2)
    with refused("22023", "per_host counts slots, and 4 is no whole number of devices"):
        lab.call("register_resource", name="gpu", slots_per_device=3)
    with refused("22023", "drain it first"):
        lab.call("register_resource", name="gpu", slots_per_device=2)


@pytest.mark.parametrize("settings", [{}, {"backfill": True}], ids=str)
def test_a_laptop_has_no_gpus(lab, settings):
    lab.open(per_host=2, declared_hosts_only=True, **settings)
    job = lab.add()
    assert lab.running == {}
    assert "declared" in lab.why(job).reason
    with refused("22023", 'host "h0" has no slots of "gpu"'):
        lab.call("acquire", resource="gpu", host="h0")
    with refused("22023", 'host "h0" has no slots of "gpu"'):
        lab.call("acquire", resource="default", host="h0", options={"also": {"gpu": 1}})
    lab.call("set_host", resource="gpu", host="h0")
    lab.settle()
    assert job in lab.running
    lab.call("set_host", resource="gpu", host="h0", declared=False)
    assert lab.add() not in lab.running


def test_many_lanes_that_find_no_place_hide_none_that_does(lab):
    lab.open(2, per_host=1)
    lab.call("set_host", resource="gpu", host="h0", tags=["big"])
    holder = lab.add(requires=["big"])
    waiting = [lab.enqueue("t", "gpu", requires=["big"], tenant=f"t{n}") for n in range(150)]
    assert lab.add() in lab.running
    lab.finish(holder)
    assert waiting[0] in lab.running


def test_housekeeping_forgets_hosts_that_have_left_and_ends_placement(lab):
    lab.open(2, per_host=1)
    lab.finish(lab.add(preemptible=True))
    lab.call("unregister_worker", owner="h1")
    lab.clock.advance(10)
    lab.call("maintain")
    assert lab.conn.execute("select host from coordinator.hosts").fetchall() == [("h0",)]
    assert lab.conn.execute("select from coordinator._ledger where placed").fetchall() == []
