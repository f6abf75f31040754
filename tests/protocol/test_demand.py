"""What is counted as demand, and how a poll shares it out."""

import pytest
from psycopg.errors import InvalidParameterValue
from psycopg.types.json import Jsonb

from coordinator import Coordinator
from tests.protocol.world import LINUX, template

GPU = ["gpu", "linux"]


def launches(answer):
    return [(each["labels"], each["count"]) for each in answer["reservations"]]


def test_the_protocols_example(world):
    provisioner = world.provisioner()
    provisioner.start().enroll()
    world.enqueue(5)
    answer = provisioner.poll(slots=4)
    assert (launches(answer), answer["newly_reserved_count"]) == ([(LINUX, 3)], 4)
    [stat] = answer["stats"]
    assert stat.keys() == {"labels", "queued", "reserved", "oldest_queued_at"}
    assert (stat["queued"], stat["reserved"]) == (5, 4)
    assert "workspace_id" not in answer["reservations"][0]
    assert "newly_reserved_count" not in provisioner.poll(slots=3)


def test_labels_are_normalised_and_checked(world):
    with Coordinator(world.service.dsn) as co:
        co.enqueue("build", labels=["Linux", " GPU", "linux"], tenant=world.name)
        plain = co.enqueue("build", labels=["without-a-tenant"])
    assert world.demand(GPU).queued == 1
    assert world.value("select tenant from queue where id = %s", plain.id) == "default"
    assert world.row("select * from why(%s)", plain.id).gate == "no_runner"
    for bad in ([], ["a b"], ["é"], [1], ["x" * 129], "linux", [f"l{n}" for n in range(21)]):
        with pytest.raises(InvalidParameterValue, match="label"):
            world.enqueue(labels=bad)


def test_workers_and_runners_never_take_each_others_jobs(world):
    resource = world.resource(capacity=5)
    [labelled] = world.enqueue(resource=resource)
    [plain] = world.enqueue(resource=resource, labels=None, priority=5)
    session = world.manual()
    assert (session.claim().job["id"], session.claim()) == (labelled, None)
    world.enqueue(resource=resource)
    world.rows("select register_worker(%s, %s, %s)", resource, [resource], Jsonb({"build": {}}))
    assert [
        job["id"] for job in world.value("select jobs from exchange(%s, want => 5)", resource)
    ] == [plain]


def test_large_label_sets_go_first_and_small_templates_are_drawn_first(world):
    provisioner = world.provisioner()
    world.enqueue(3)
    world.clock.advance(1)
    world.enqueue(2, GPU)
    world.enqueue(1, ["windows"])
    answer = provisioner.poll(template(["Linux", "GPU"], 3), template(LINUX, 1))
    assert launches(answer) == [(GPU, 2), (LINUX, 2)]
    assert [stat["labels"] for stat in answer["stats"]] == [GPU, LINUX]


def test_a_small_label_set_goes_first_once_it_has_waited(world):
    world.enqueue()
    world.clock.advance(301)
    world.enqueue(1, GPU)
    assert launches(world.provisioner().poll(template(GPU, 1))) == [(LINUX, 1)]


def test_budget_and_lifetime_are_bounded(world):
    provisioner = world.provisioner()
    world.enqueue(5)
    assert provisioner.poll(budget=0, wait=30)["stats"][0]["reserved"] == 0
    assert provisioner.poll(slots=0, wait=30)["reservations"] == []
    [made] = provisioner.poll(budget=2, reservation_ttl_seconds=2**53 - 1)["reservations"]
    assert (made["count"], made["expires_at"][:19]) == (2, world.time(600)[:19])


def test_a_busy_runner_hides_no_new_job(world):
    provisioner = world.provisioner()
    provisioner.start(provisioner.reserve()).register().claim()
    demand = world.demand()
    assert (demand.queued, demand.reserved, demand.running) == (0, 0, 1)
    world.enqueue()
    assert launches(provisioner.poll()) == [(LINUX, 1)]


def test_a_pool_warmed_to_its_limit_is_used(world):
    provisioner = world.provisioner()
    machine = provisioner.start()
    machine.enroll()
    poll = world.waiting(machine.activation, wait=30)
    world.enqueue()
    assert provisioner.poll(slots=0, budget=0)["newly_reserved_count"] == 1
    assert world.register(poll.result(timeout=9)).claim()


def test_no_machine_is_started_for_a_job_that_a_limit_holds_back(world):
    other = world.resource(capacity=4)
    world.rows("select set_budget(%s, %s)", other, Jsonb({"pages": 25}))
    cases = [
        (3, {"capacity": 3}, {}),
        (2, {"capacity": 5}, {"weight": 2}),
        (1, {"capacity": 5, "tenant_limit": 1}, {}),
        (0, {"capacity": 5, "state": "paused"}, {}),
        (2, {"capacity": 5}, {"also": {other: 2}}),
        (4, {"capacity": 9, "rate": "1/hour", "burst": 4}, {}),
        (3, {"capacity": 9, "tenant_rate": "3/hour"}, {}),
        (2, {"capacity": 9}, {"budget": other, "cost": {"pages": 10}}),
    ]
    for number, (room, settings, options) in enumerate(cases):
        labels = [f"case-{number}"]
        world.enqueue(6, labels, world.resource(**settings), **options)
        assert (world.demand(labels).queued, world.demand(labels).admissible) == (6, room), settings
        polls = [world.provisioner().poll(template(labels)) for _ in range(2)]
        assert [each.get("newly_reserved_count", 0) for each in polls] == [room, 0]
        claims = iter(world.manual(labels).claim, None)
        assert (len(list(claims)), world.demand(labels).admissible) == (room, 0), settings


def test_delayed_jobs_are_no_demand_until_their_time(world):
    world.enqueue(delay=60)
    poll = world.waiting(world.provisioner().poll, wait=30)
    assert world.demand().queued == 0
    world.sweep(61)
    assert launches(poll.result(timeout=9)) == [(LINUX, 1)]


def test_demand_follows_an_update_and_counts_only_declared_tenants(world):
    provisioner = world.provisioner()
    resource = f"lab-{world.name}"
    with Coordinator(world.service.dsn) as co:
        co.register_resource(resource, capacity=5, declared_tenants_only=True)
        co.set_tenant(resource, world.name)
        job = co.enqueue("build", labels=LINUX, resource=resource, tenant=world.name)
        job.update(delay=600)
        assert launches(provisioner.poll()) == []
        co.set_tenant(resource, world.name, declared=False)
        job.update(delay=0, priority=5)
        assert launches(provisioner.poll()) == []
        co.set_tenant(resource, world.name)
        assert launches(provisioner.poll()) == [(LINUX, 1)]


def test_a_job_is_no_demand_until_its_dependency_has_ended(world):
    world.enqueue(depends_on=world.enqueue(1, ["first"]))
    lease = world.manual(["first"]).claim()
    poll = world.waiting(world.provisioner().poll, wait=30)
    lease.finish()
    assert launches(poll.result(timeout=9)) == [(LINUX, 1)]


def test_workspaces_share_a_resources_slots(world):
    neighbour, resource = world.neighbour(), world.resource(capacity=3)
    world.enqueue(2, resource=resource)
    neighbour.enqueue(5, resource=resource)
    world.enqueue(9, ["unserved"], resource, priority=100)
    assert launches(world.provisioner().poll()) == [(LINUX, 2)]
    provisioner = neighbour.provisioner()
    assert launches(provisioner.poll()) == [(LINUX, 1)]

    lease = world.manual().claim()
    world.manual().claim()
    world.clock.advance(1)
    world.rows(
        "select withdraw_reservations(provisioner_id, array[id]) from runner_reservations"
        " where workspace = %s",
        world.name,
    )
    poll = world.waiting(provisioner.poll, wait=30)
    lease.finish()
    assert launches(poll.result(timeout=9)) == [(LINUX, 1)]


def test_a_waiting_poll_holds_no_connection_and_hears_only_of_its_own_jobs(world):
    polls = [world.waiting(world.provisioner().poll, wait=30) for _ in range(2)]
    busy = """
        select count(*) from pg_stat_activity
        where datname = current_database() and query like '%%poll_demand%%' and state <> 'idle'
            and pid <> pg_backend_pid()
    """
    assert world.value(busy) == 0
    waiters = list(world.service.backend.long_polls._waiters["http:demand"])
    world.neighbour().enqueue()
    world.enqueue(1, ["windows"])
    world.enqueue(1)
    world.enqueue(20)
    assert all(poll.result(timeout=9)["reservations"] for poll in polls)
    heard = [hint for waiter in waiters for hint in waiter.messages if "workspace" in hint]
    assert {(hint["workspace"], *hint["labels"]) for hint in heard} == {(world.name, "linux")}


def test_an_installation_provisioner_serves_the_allowed_workspaces_evenly(world):
    second, barred = world.neighbour(), world.neighbour()
    assert world.installation().poll() == "403 forbidden"
    provisioner = world.installation(world, second)
    assert provisioner.get("/provisioners/me") == {"id": provisioner.id, "scope": "installation"}
    barred.enqueue()
    poll = world.waiting(provisioner.poll, wait=30)
    second.enqueue()
    assert [each["workspace_id"] for each in poll.result(timeout=9)["reservations"]] == [second.id]

    second.enqueue(1)
    world.enqueue(50)
    answer = provisioner.poll(slots=100, budget=6)
    shares = {each["workspace_id"]: each["count"] for each in answer["reservations"]}
    assert shares == {second.id: 1, world.id: 5}
    assert {stat["workspace_id"] for stat in answer["stats"]} == shares.keys()


def test_a_workspaces_own_provisioner_goes_before_the_installations(world):
    installation = world.installation(world)
    world.provisioner().poll(slots=0)
    world.enqueue()
    assert installation.poll() == {
        "stats": [],
        "reservations": [],
        "terminate_provider_runner_ids": [],
    }
    world.clock.advance(121)
    [made] = installation.poll()["reservations"]
    assert installation.start(made["reservation_id"]).register().claim().job["tenant"] == world.name


def test_reserved_labels_are_the_installations_alone(world):
    world.configure(reserved_labels=["Trusted"])
    both = ["linux", "trusted"]
    world.enqueue(1, both)
    assert world.provisioner().poll(template(both))["stats"] == []
    assert world.manual(both).claim() is None
    assert world.manual(["trusted"]) == "400 runner-labels-reserved"
    installation = world.installation(world)
    [made] = installation.poll(template(both))["reservations"]
    assert installation.start(made["reservation_id"]).register(both).claim()


def test_a_suspended_workspace_gets_no_runner_and_no_job(world):
    provisioner, session = world.provisioner(), world.manual()
    world.enqueue()
    world.rows("select set_workspace(%s, 'suspended')", world.name)
    assert session.claim() is None
    poll = world.waiting(provisioner.poll, wait=30)
    world.rows("select set_workspace(%s, 'active')", world.name)
    assert launches(poll.result(timeout=9)) == [(LINUX, 1)]
