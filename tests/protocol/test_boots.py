"""A reservation, from the start of its machine until that is up."""

import pytest

from coordinator import Coordinator
from tests.protocol.world import LINUX, template

GPU = ["gpu", "linux"]
HOUR = 3600


def count(answer):
    return sum(each["count"] for each in answer["reservations"])


def test_a_slow_boot_keeps_its_reservation_and_its_token(world):
    provisioner = world.provisioner()
    machine = provisioner.boot(provisioner.reserve(reservation_ttl_seconds=1), HOUR)
    for _ in range(10):
        world.clock.advance(40)
        answer = provisioner.poll(release_unfilled=True)
        assert (count(answer), answer["terminate_provider_runner_ids"]) == (0, [])
    assert machine.register().claim()


def test_a_boot_outlasts_its_provisioners_absence_and_hides_no_demand_meanwhile(world):
    provisioner = world.provisioner()
    machine = provisioner.boot(provisioner.reserve(), HOUR)
    world.sweep(1000)
    assert (world.demand().reserved, machine.row.state) == (0, "starting")
    answer = provisioner.poll()
    assert (count(answer), answer["newly_reserved_count"]) == (0, 1)
    assert machine.register().claim()


def test_a_boot_past_its_timeout_fails_and_its_job_gets_another(world):
    provisioner = world.provisioner()
    machine = provisioner.boot(provisioner.reserve(), 20)
    world.clock.advance(20)
    assert count(provisioner.poll()) == 1
    status = provisioner.status(machine)
    assert status["failure"] == "it did not enrol within its boot_timeout of 20 s"
    assert status["stop"]
    assert machine.exchange() == "401 runner-bootstrap-token-invalid"


def test_a_failed_start_gives_its_reservation_back_unless_its_runner_is_up(world):
    provisioner = world.provisioner()
    reservation = provisioner.reserve(2)
    failed, up = provisioner.boot(reservation), provisioner.boot(reservation)
    session = up.register()
    provisioner.survey(
        ended=[{"name": each.name, "reason": "no capacity"} for each in (failed, up)]
    )
    assert (failed.row.state, failed.row.reason) == ("failed", "no capacity")
    assert count(provisioner.poll()) == 1
    assert session.claim()


def test_units_that_were_never_filled_are_given_back_on_request(world):
    provisioner = world.provisioner()
    provisioner.boot(provisioner.reserve(3))
    assert count(provisioner.poll()) == 0
    assert count(provisioner.poll(release_unfilled=True)) == 2


def test_a_survey_names_machines_that_the_provisioner_has_lost_track_of(world):
    provisioner = world.provisioner()
    machine = provisioner.boot()
    assert provisioner.survey()[machine.name]["template"] == "t"


def test_a_job_does_not_wait_for_a_boot_beside_an_idle_machine(world):
    provisioner = world.provisioner()
    warm = provisioner.start()
    slow = provisioner.boot(provisioner.reserve())
    warm.enroll()
    assert count(provisioner.poll()) == 0
    assert world.register(warm.activation()).claim()
    assert provisioner.status(slow)["spare"]


def test_a_boot_whose_job_has_gone_is_spare_and_serves_the_next(world):
    provisioner = world.provisioner()
    first, _ = world.enqueue(2)
    [made] = provisioner.poll()["reservations"]
    machines = [provisioner.boot(made["reservation_id"]) for _ in range(2)]
    world.rows("select cancel(%s)", first)
    assert [provisioner.status(each)["spare"] for each in machines] == [False, True]
    world.enqueue()
    assert count(provisioner.poll()) == 0
    assert all(each.register().claim() for each in machines)


def test_no_job_waits_for_a_larger_machines_boot_or_one_that_may_never_end(world):
    provisioner = world.provisioner()
    provisioner.boot(labels=GPU, key="large")
    world.enqueue()
    assert count(provisioner.poll(template(), template(GPU, key="large"))) == 1
    world.enqueue(labels=GPU)
    assert count(provisioner.poll(template(GPU, key="large") | {"problem": "no boot"})) == 1


def test_a_machine_that_enrols_without_its_templates_labels_holds_up_no_job(world):
    provisioner = world.provisioner()
    machine = provisioner.boot(provisioner.reserve())
    assert machine.enroll(["windows"]) == "409 runner-control-session-invalid"
    assert 'its template promised ["linux"]' in provisioner.status(machine)["failure"]
    assert provisioner.poll()["reservations"][0]["labels"] == LINUX


def test_a_slow_boot_holds_a_slot_only_against_jobs_behind_its_own(world):
    provisioner, resource = world.provisioner(), world.resource(capacity=1)
    offered = template(), template(GPU, key="large")
    world.enqueue(1, GPU, resource)
    [made] = provisioner.poll(*offered)["reservations"]
    provisioner.boot(made["reservation_id"], HOUR, GPU, "large")
    warm = provisioner.start()
    warm.enroll()

    def reserved_after(seconds):
        for _ in range(seconds // 20):
            world.clock.advance(20)
            warm.heartbeat()
            answer = provisioner.poll(*offered)
        return answer.get("newly_reserved_count", 0)

    [urgent] = world.enqueue(1, LINUX, resource, priority=1000)
    assert reserved_after(100) == 0
    with Coordinator(world.service.dsn) as co:
        assert co.job(urgent).why().gate == "order"
    assert reserved_after(20) == 1
    assert world.register(warm.activation()).claim().finish()
    world.clock.advance(600)
    world.enqueue(1, LINUX, resource, priority=-1000)
    assert count(provisioner.poll(*offered)) == 0


@pytest.mark.parametrize(
    ("change", "spare"),
    [
        ("select set_workspace(%(workspace)s, max_machines => 1)", 2),
        ("select set_workspace(%(workspace)s, 'suspended')", 3),
        ("select pause(%(resource)s)", 3),
    ],
)
def test_boots_whose_jobs_may_no_longer_run_become_spare(world, change, spare):
    provisioner, resource = world.installation(world), world.resource(capacity=3)
    world.enqueue(3, LINUX, resource)
    [made] = provisioner.poll()["reservations"]
    for _ in range(3):
        provisioner.boot(made["reservation_id"])
    world.sql.execute(change, {"workspace": world.name, "resource": resource})
    assert count(provisioner.poll()) == 0
    assert sum(each["spare"] for each in provisioner.survey().values()) == spare
