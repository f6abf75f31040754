import pytest

from tests.placement.lab import HOUR, SLACK
from tests.trees.kernel import refused


def test_members_start_together_and_the_job_ends_with_the_last(lab):
    lab.open(3, per_host=4)
    gang = lab.add(hosts=2, weight=4)
    after = lab.add(depends_on=[gang])
    first, second = lab.members(gang)
    assert first.options["gang"] == {"id": gang, "rank": 0, "peers": [first.host, second.host]}
    assert first.host != second.host
    assert "as a gang on" in lab.why(gang).reason
    lab.call("assert_fence", id=gang, token=second.token)
    assert lab.as_job(second, "meet").meet is None
    lab.as_job(first, "meet", place={"port": 1})
    assert lab.as_job(second, "meet").meet == {"port": 1}

    lab.finish(first.id, result="from rank 0", usage={"input_tokens": 1})
    assert lab.why(gang).status == "admitted"
    assert after not in lab.running
    lab.finish(second.id, result="other", usage={"input_tokens": 2})
    assert (lab.last(gang)["result"], lab.last(gang)["usage"]) == (
        "from rank 0",
        {"input_tokens": 3},
    )
    lab.finish(after)
    assert lab.left_over() == {}
    assert lab.count("_running") + lab.count("_promise") == 0


@pytest.mark.parametrize("fault", ["fails", "is lost"])
def test_if_one_member_fails_all_stop_and_the_job_is_retried_as_one(lab, fault):
    lab.open(3, per_host=1)
    gang = lab.add(hosts=2, backoff=0, max_attempts=2, on_failure={"task": "t", "resource": "gpu"})
    first, second = lab.members(gang)
    lab.as_job(first, "meet", place={"port": 1})
    if fault == "fails":
        lab.finish(second.id, state="failed", error="out of memory")
    else:
        lab.lose(second.host)
    assert lab.told() == {first.id: "gang"}
    lab.obey()
    assert lab.history(first.id) == [("interrupted", "gang", True)]

    again = lab.members(gang)
    assert [(job.id, job.attempt) for job in again] == [(first.id, 2), (second.id, 2)]
    assert lab.as_job(again[1], "meet").meet is None
    lab.finish(first.id, state="failed", error="again")
    lab.obey()
    assert lab.last(gang)["error"].startswith("again (rank 0 on ")
    assert [row.final for row in lab.history(gang)] == [False, True]
    assert [job.args["failure"]["id"] for job in lab.running.values()] == [gang]
    assert lab.call("retry", id=first.id).status == "not_retryable"
    assert lab.call("retry", id=gang).status == "queued"


@pytest.mark.parametrize("how", ["job", "member", "release"])
def test_cancelling_stops_every_member(lab, how):
    lab.open(2, per_host=1)
    gang = lab.add(hosts=2)
    if how == "release":
        lab.end(lab.call("inspect", id=gang))
    else:
        lab.call("cancel", id=gang if how == "job" else lab.members(gang)[1].id)
    lab.obey()
    lab.obey()
    assert lab.history(gang) == [("cancelled", "cancelled", True)]
    assert lab.left_over() == {}


@pytest.mark.parametrize("shape", [{"per_host": 1}, {"per_host": 8, "places": 1}], ids=str)
def test_a_stream_of_small_jobs_starves_no_gang_and_gangs_do_not_deadlock(lab, shape):
    lab.open(3, **shape)
    small = [lab.add() for _ in range(3)]
    gangs = [lab.add(hosts=3), lab.add(hosts=2)]
    later = [lab.add() for _ in range(3)]
    for id in small:
        assert not lab.running.keys() & set(later)
        lab.finish(id)
    assert [len(lab.members(gang)) for gang in gangs] == [3, 0]
    for job in lab.members(gangs[0]):
        lab.finish(job.id)
    assert len(lab.members(gangs[1])) == 2
    assert later[0] in lab.running


def test_a_waiting_gang_holds_back_only_what_it_needs_and_is_backfilled(lab):
    lab.open(2, per_host=4, backfill=True)
    lab.add(weight=4, timeout=HOUR)
    gang = lab.add(hosts=2, weight=2)
    assert lab.starts_in(gang) == HOUR + SLACK
    jobs = [lab.add(weight=2), lab.add(), lab.add(timeout=60)]
    assert [id in lab.running for id in jobs] == [True, False, True]


def test_a_gang_preempts_and_is_preempted_as_one(lab):
    lab.open(2, per_host=2)
    low = lab.add(hosts=2, weight=2, preemptible=True, max_attempts=1)
    urgent = lab.add(priority=1)
    assert list(lab.told().values()) == ["preempted"] * 2
    lab.obey()
    assert lab.history(low) == [("interrupted", "preempted", False)]
    lab.finish(urgent)
    assert len(lab.members(low)) == 2

    high = lab.add(hosts=2, priority=1)
    lab.obey()
    assert len(lab.members(high)) == 2


def test_a_gang_is_charged_once_and_counts_all_its_slots(lab):
    lab.open(3, per_host=2, tenant_limit=4, rate="2/day", burst=2)
    first, second = (lab.add(hosts=2, weight=2, tenant="a", serial_key="k") for _ in range(2))
    assert lab.why(lab.add(tenant="a")).gate == "tenant_limit"
    assert lab.why(second).gate == "serial_key"
    assert len(lab.members(first)) == 2
    assert lab.add(tenant="b") in lab.running


def test_a_gang_without_enough_live_workers_holds_nothing_back(lab):
    lab.open(2, per_host=1)
    lab.lose("h1")
    gang = lab.add(hosts=2)
    assert lab.why(gang).gate == "no_worker"
    lab.finish(lab.add())
    lab.add_worker("h1")
    lab.settle()
    assert len(lab.members(gang)) == 2


def test_a_gang_that_could_never_run_is_refused(lab):
    lab.open(2, per_host=4, capacity=6)
    for options, cause in [
        ({"hosts": 3}, 'needs 3 hosts with a slot, and "gpu" has 2'),
        ({"hosts": 2, "weight": 4}, "its 2 members need 8 slots"),
        ({"hosts": 2, "also": {"default": 1}}, "cannot have the option also"),
        ({"hosts": 0}, "hosts must be a whole number from 1"),
    ]:
        with refused("22023", cause):
            lab.enqueue("t", "gpu", **options)
    with refused("22023", "for a resource with slots per host"):
        lab.enqueue("t", hosts=2)


def test_workers_that_also_serve_a_busy_resource_keep_a_place_for_a_gang(lab):
    lab.call("register_resource", name="gpu", per_host=1)
    for host in ("h0", "h1"):
        lab.add_worker(host, places=1, resources=["gpu", "default"])
    for _ in range(6):
        lab.enqueue("t")
    lab.settle()
    gang = lab.add(hosts=2)
    for _ in range(3):
        if not lab.members(gang):
            lab.finish(min(lab.running))
            lab.clock.advance(HOUR)
    assert len(lab.members(gang)) == 2
