"""Runners on one host share its slots with each other, and with its workers and tickets."""

import pytest
from psycopg.types.json import Jsonb


def runner(world, host, labels=("linux",)):
    return world.register(world.service.token("runner", world.name), list(labels), host=host)


def ticket(world, resource, host, **options):
    query = "select * from acquire(%s, options => %s)"
    return world.row(query, resource, Jsonb({"host": host} | options))


def test_each_gets_other_slots_and_the_views_name_the_host(world):
    gpu = world.resource(per_host=4)
    assert ticket(world, gpu, "h1").status == "admitted"
    world.rows("""select register_worker(%s, %s, '{"embed": {}}', host => 'h1')""", gpu, [gpu])
    world.rows("select enqueue('embed', resource => %s)", gpu)
    assert len(world.value("select jobs from exchange(%s, want => 1)", gpu)) == 1
    world.enqueue(4, resource=gpu)

    first, second, third = (runner(world, "h1") for _ in range(3))
    leases = [first.claim(), second.claim(), runner(world, "h2").claim()]
    assert [lease.job["slots"] for lease in leases] == [[2], [3], [0]]
    assert third.claim() is None
    hosts = world.rows("select host, busy, idle from hosts where resource = %s order by 1", gpu)
    assert hosts == [("h1", 4, 0), ("h2", 1, 3)]

    leases[0].finish()
    assert third.claim().job["slots"] == [2]
    assert world.value("select host from history where resource = %s", gpu) == "h1"


def test_a_waiting_runner_is_woken_when_its_neighbour_ends(world, monkeypatch):
    monkeypatch.setattr("coordinator.service.runners._HELD_BACK_RETRY", 600)
    monkeypatch.setattr("coordinator.service.long_polls._RECHECK_NOTIFIED", 600)
    world.enqueue(2, resource=world.resource(per_host=1))
    first = runner(world, "h1").claim()
    claim = world.waiting(runner(world, "h1").claim, wait_seconds=25)
    first.finish()
    assert claim.result(20).job["slots"] == [0]  # before the poll's last look


def test_a_hosts_settings_hold_for_its_runners(world):
    gpu = world.resource(per_host=2, declared_hosts_only=True)
    world.rows("select set_host(%s, 'small', 1)", gpu)
    world.rows("select set_host(%s, 'big', 4, '{a100}', '{0}')", gpu)
    [heavy] = world.enqueue(resource=gpu, weight=2)
    [tagged, _] = world.enqueue(2, resource=gpu, requires=["a100"])
    [plain] = world.enqueue(resource=gpu)

    assert runner(world, "laptop").claim() is None
    assert world.manual().claim() is None
    assert runner(world, "small").claim().job["id"] == plain
    leases = [runner(world, "big").claim() for _ in range(2)]
    assert [(each.job["id"], each.job["slots"]) for each in leases] == [
        (heavy, [1, 2]),
        (tagged, [3]),
    ]

    world.rows("select set_host(%s, 'big', 0)", gpu)
    assert leases[0].heartbeat() is False
    leases[0].finish()
    assert runner(world, "big").claim() is None
    world.rows("select set_host(%s, 'big', 4)", gpu)
    assert runner(world, "big").claim().job["slots"] == [1]


def test_parts_of_a_device_share_it(world):
    gpu = world.resource(per_host=4, slots_per_device=2)
    for devices in (0.5, 1, 0.5, 0.5):
        world.enqueue(resource=gpu, devices=devices)
        world.clock.advance(1)
    jobs = [runner(world, "h1").claim().job for _ in range(3)]
    assert [job["options"]["device_indexes"] for job in jobs] == [[0], [1], [0]]
    assert runner(world, "h1").claim() is None


def test_light_jobs_wait_behind_a_heavy_one_on_its_host(world):
    gpu = world.resource(per_host=2)
    world.enqueue(resource=gpu)
    first = runner(world, "h1").claim()
    [heavy] = world.enqueue(resource=gpu, weight=2)
    world.enqueue(resource=gpu)
    assert runner(world, "h1").claim() is None
    first.finish()
    assert runner(world, "h1").claim().job["id"] == heavy


def test_only_short_jobs_are_backfilled(world):
    gpu = world.resource(per_host=2, backfill=True)
    world.enqueue(resource=gpu, timeout=3600)
    first = runner(world, "h1").claim()
    [heavy] = world.enqueue(resource=gpu, weight=2)
    world.enqueue(resource=gpu, timeout=7200)
    [short] = world.enqueue(resource=gpu, timeout=600)
    second = runner(world, "h1").claim()
    assert second.job["id"] == short
    second.finish()
    assert runner(world, "h1").claim() is None
    first.finish()
    assert runner(world, "h1").claim().job["id"] == heavy


def test_a_runners_job_preempts_on_its_host_and_gets_the_slot(world):
    gpu = world.resource(per_host=1)
    world.enqueue(resource=gpu, preemptible=True)
    victim = runner(world, "h1").claim()
    [urgent] = world.enqueue(resource=gpu, priority=5)
    second = runner(world, "h1")
    assert second.claim() is None
    assert victim.post(f"{victim.path}/heartbeat")["stop"] == "preempted"
    victim.finish("interrupted", cause="preempted")
    assert second.claim().job["id"] == urgent


@pytest.mark.parametrize(
    ("settings", "own", "declared", "limit"),
    [
        ({}, None, 90, 90),
        ({}, None, 30, 30),
        ({}, None, None, 60),
        ({}, 60, 90, 60),
        ({"max_time_limit": "70s"}, None, 90, 70),
        ({"backfill": True}, None, 90, 60),
        ({"backfill": True}, None, 30, 30),
    ],
)
def test_a_tasks_time_limit_goes_before_the_resources(world, settings, own, declared, limit):
    resource = world.resource(capacity=1, default_time_limit="60s", **settings)
    world.enqueue(resource=resource, timeout=own)
    lease = world.manual().claim()
    lease.post(f"{lease.path}/defaults", {"defaults": {"timeout": declared}})
    assert lease.job["options"]["timeout"] == limit
