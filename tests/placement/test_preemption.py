import pytest

from tests.trees.kernel import refused

LOW = {"preemptible": True}


def fill(lab, *weights, **options):
    """Preemptible jobs, each a second younger than the one before."""
    ids = []
    for weight in weights:
        ids.append(lab.add(weight=weight, **LOW, **options))
        lab.clock.advance(1)
    assert lab.running.keys() >= set(ids)
    return ids


@pytest.mark.parametrize("shape", [{"per_host": 2}, {"capacity": 2}, {"unlimited": True}], ids=str)
def test_the_victim_goes_back_in_its_place_and_its_slot_to_the_preemptor(lab, shape):
    lab.open(places=2, **shape)
    old, young = fill(lab, 1, 1, max_attempts=1)
    behind = lab.add(**LOW)
    lab.clock.advance(1000)  # all of them now rank ahead of the urgent one
    urgent = lab.add(priority=10)
    assert lab.told() == {young: "preempted"}
    assert urgent not in lab.running
    assert (lab.why(urgent).gate, str(young) in lab.why(urgent).reason) == ("preempting", True)
    assert f"preempted for request {urgent}" in lab.why(young).reason

    lab.finish(young, state="failed", error="killed by SIGTERM")
    assert lab.running.keys() == {old, urgent}
    assert lab.history(young) == [("interrupted", "preempted", False)]
    lab.finish(urgent)
    assert lab.running.keys() == {old, young}
    assert lab.why(behind).status == "queued"


@pytest.mark.parametrize(
    ("weights", "need", "stopped"),
    [
        ((1, 1, 1, 1), 2, [2, 3]),
        ((1, 3), 1, [0]),
        ((1, 4, 1), 2, [0, 2]),
        ((3, 2, 2), 3, [0]),
        ((2, 1, 1), 2, [1, 2]),
        ((4, 1), 4, [0]),
    ],
)
def test_as_little_as_will_do_and_the_least_progress_first(lab, weights, need, stopped):
    lab.open(per_host=sum(weights))
    ids = fill(lab, *weights)
    lab.add(priority=1, weight=need)
    assert lab.told().keys() == {ids[place] for place in stopped}


def test_nobody_is_stopped_in_vain_or_unmarked_or_by_an_equal(lab):
    lab.open(2, per_host=2)
    for _ in range(2):
        lab.add()
        fill(lab, 1)
    lab.add(priority=5, weight=2)
    lab.add()
    assert lab.told() == {}


def test_urgent_requests_preempt_side_by_side_and_each_starts_with_its_victims_exit(lab):
    lab.open(capacity=3)
    victims = fill(lab, 1, 1, 1)
    urgent = [lab.add(priority=1) for _ in range(2)]
    assert lab.told().keys() == set(victims[1:])
    lab.finish(victims[1], state="cancelled")
    assert len(lab.running.keys() & set(urgent)) == 1
    lab.obey()
    assert lab.running.keys() == {victims[0], *urgent}


def test_slots_that_come_free_one_by_one_are_kept_for_the_preemptor(lab):
    lab.open(per_host=2)
    first, second = fill(lab, 1, 1)
    urgent = lab.add(priority=1, weight=2)
    lab.finish(first, state="cancelled")
    lab.add(priority=1000)
    assert lab.running.keys() == {second}
    lab.finish(second)  # it was done anyway
    assert lab.running.keys() == {urgent}
    assert lab.history(second) == [("completed", None, True)]


def test_a_cancelled_preemptor_frees_the_slots_and_a_cancelled_victim_stays_so(lab):
    lab.open(capacity=2)
    kept, cancelled = fill(lab, 1, 1)
    urgent = lab.add(priority=1, weight=2)
    lab.call("cancel", id=urgent)
    lab.call("cancel", id=cancelled)
    lab.obey()
    assert lab.running.keys() == {kept}
    assert lab.history(cancelled) == [("cancelled", "cancelled", True)]


def test_a_tenant_at_its_limit_preempts_its_own_work(lab):
    lab.open(2, per_host=2, tenant_limit=2)
    own = fill(lab, 1, 1, tenant="a")
    fill(lab, 1, 1, tenant="b")
    urgent = lab.add(tenant="a", priority=1)
    assert lab.told().keys() == {own[1]}
    lab.obey()
    assert urgent in lab.running


def test_a_tenant_takes_back_its_share_and_no_more(lab):
    lab.open(per_host=4, fair_share=True)
    hog = fill(lab, 1, 1, 1, 1, tenant="a", priority=10)
    late = [lab.add(tenant="b", **LOW) for _ in range(4)]
    assert lab.told().keys() == set(hog[2:])
    lab.obey()
    assert lab.told() == {}
    assert lab.running.keys() == {*hog[:2], *late[:2]}


def test_preemptible_work_does_not_start_just_to_be_stopped(lab):
    lab.open(capacity=1)
    holder, low = lab.add(), lab.add(**LOW)
    lab.clock.advance(1000)
    urgent = lab.add(priority=1)
    lab.finish(holder)
    assert lab.running.keys() == {urgent}
    assert lab.history(low) == []


def test_a_request_that_a_budget_holds_stops_nobody(lab):
    lab.open(capacity=1)
    lab.call("set_budget", name="once", limits={"requests": 1})
    lab.finish(lab.add(budget="once"))
    fill(lab, 1)
    lab.add(priority=1, budget="once")
    assert lab.told() == {}


def test_the_preemptor_looks_elsewhere_when_its_victims_host_is_lost(lab):
    lab.open(2, per_host=1)
    other, victim = fill(lab, 1, 1)
    urgent = lab.add(priority=1)
    lab.lose(lab.running[victim].host)
    assert lab.history(victim) == [("interrupted", "preempted", False)]
    assert lab.told().keys() == {other}
    lab.obey()
    assert lab.running.keys() == {urgent}


def test_a_whole_device_costs_the_fewest_parts(lab):
    lab.open(per_host=8, slots_per_device=4)
    parts = fill(lab, 1, 1, 1, 1, 1, 1, 1)
    for part in parts[1:4]:
        lab.finish(part)
    urgent = lab.add(devices=1, priority=1)
    assert lab.told().keys() == {parts[0]}
    lab.obey()
    assert lab.running[urgent].slots == [0, 1, 2, 3]


def test_tickets_preempt_and_are_preempted(lab):
    lab.open(capacity=1)
    victim = lab.call("acquire", resource="gpu", options=LOW)
    urgent = lab.call("acquire", resource="gpu", priority=1)
    assert lab.as_job(victim, "renew").details["stop"] == "preempted"
    lab.end(victim, "cancelled")
    assert lab.history(victim.id) == [("interrupted", "preempted", True)]
    assert lab.call("inspect", id=urgent.id).status == "admitted"
    with refused("CO002", "lease lost"):
        lab.as_job(victim, "assert_fence")


@pytest.mark.direct
def test_a_full_worker_hears_of_an_urgent_job(lab, connect):
    lab.open(places=1, per_host=1)
    fill(lab, 1)
    listener = connect()
    listener.execute("select coordinator.listen('h0')")
    lab.enqueue("t", "gpu", priority=1)
    assert [hint.payload for hint in listener.notifies(timeout=10, stop_after=1)] == [
        '{"work": true}'
    ]


def test_the_victims_place_on_its_worker_does_not_go_to_another_resource(lab):
    lab.call("register_resource", name="gpu", per_host=1)
    lab.add_worker("h0", places=1, resources=["gpu", "default"])
    fill(lab, 1)
    lab.enqueue("t")
    urgent = lab.add(priority=1)
    lab.obey()
    assert lab.running.keys() == {urgent}


@pytest.mark.parametrize("victim_has_it", [True, False])
def test_a_request_for_several_resources_preempts_only_if_that_frees_all(lab, victim_has_it):
    lab.open(per_host=1)
    lab.call("register_resource", name="licence", capacity=1)
    also = {"also": {"licence": 1}}
    if not victim_has_it:
        lab.call("acquire", resource="licence")
    (victim,) = fill(lab, 1, **(also if victim_has_it else {}))
    urgent = lab.add(priority=1, **also)
    lab.obey()
    assert lab.running.keys() == {urgent if victim_has_it else victim}


def test_a_later_promise_does_not_keep_the_preemptor_from_its_slots(lab):
    lab.open(2, per_host=3, tenant_limit=3)
    lab.add(weight=2, tenant="b")
    (victim,) = fill(lab, 3, tenant="c")
    urgent = lab.add(tenant="a", priority=1, weight=2)
    assert "held back for it" in lab.why(lab.add(tenant="a", priority=1, weight=3)).reason
    lab.finish(victim, state="cancelled")
    assert urgent in lab.running


def test_free_slots_that_are_promised_do_not_keep_a_request_from_preempting(lab):
    lab.open(2, per_host=2)
    for host, size in (("h0", 1), ("h1", 2)):
        lab.call("set_host", resource="gpu", host=host, capacity=size)
    (victim,) = fill(lab, 1)
    lab.add()
    heavy = lab.add(weight=2)
    lab.clock.advance(1000)  # so that it ranks ahead of the urgent one
    urgent = lab.add(priority=1)
    assert lab.told().keys() == {victim}
    assert urgent not in lab.running
    lab.obey()
    assert lab.running[urgent].host == "h0"
    assert 'held back for it on "h1"' in lab.why(heavy).reason


def test_a_gang_frees_only_what_its_remaining_members_hold(lab):
    lab.open(2, per_host=2, capacity=3)
    gang = lab.add(hosts=2, **LOW)
    lab.finish(lab.members(gang)[0].id)
    assert lab.add(weight=2) in lab.running
    lab.add(weight=2, priority=1)
    assert lab.told() == {}


def test_a_gang_spares_a_victim_that_a_later_one_makes_needless(lab):
    lab.open(2, per_host=3)
    wide = lab.add(hosts=2, **LOW)
    fill(lab, 1, 1)
    assert lab.running[lab.add(weight=2)].host == "h1"
    lab.add(hosts=2, priority=1)
    assert lab.told().keys() == {job.id for job in lab.members(wide)}


def test_old_work_does_not_lose_its_place_by_waiting_behind_preemptible_work(lab):
    lab.open(capacity=1)
    holder, _, old = lab.add(), lab.add(**LOW), lab.add()
    lab.clock.advance(1000)
    lab.add(priority=1)
    lab.finish(holder)
    assert lab.running.keys() == {old}


def test_a_place_that_comes_free_counts_only_if_its_worker_can_run_the_request(lab):
    lab.open(capacity=3)
    lab.add_worker("h1", places=1, tasks={"rare": {}})
    lab.enqueue("rare", "gpu")
    fill(lab, 1, 1)
    lab.call("cancel", id=lab.add(priority=1))
    leaving = lab.told()
    lab.enqueue("rare", "gpu", priority=1, weight=2)
    lab.settle()
    assert lab.told() == leaving != {}


def test_going_before_another_tenants_preemptible_work_keeps_the_order_within_a_tenant(lab):
    lab.open(capacity=1, fair_share=True)
    holder = lab.add(tenant="b")
    lab.add(tenant="a", **LOW)
    first = lab.add(tenant="b", priority=5, **LOW)
    lab.add(tenant="b", priority=1)
    lab.clock.advance(10)
    lab.finish(holder)
    assert lab.running.keys() == {first}
