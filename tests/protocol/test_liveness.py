"""Which machines are alive, and what becomes of the job of one that is gone."""

import socket

import httpx
import pytest

from tests.protocol.world import INSTANCES, LINUX
from tests.support import wait_until


def busy(world, provisioner, **options):
    """A machine, and the lease of its job."""
    world.enqueue(**options)
    [made] = provisioner.poll()["reservations"]
    machine = provisioner.start(made["reservation_id"])
    return machine, machine.register().claim()


def test_a_silent_machine_is_not_adopted_and_is_stopped_whatever_its_provider_reports(world):
    provisioner = world.provisioner()
    dead, healthy = provisioner.start(), provisioner.start()
    dead.enroll(), healthy.enroll()
    world.clock.advance(36)
    healthy.heartbeat()
    provisioner.report(dead.name, "running")
    world.enqueue()
    answer = provisioner.poll()
    assert (answer["reservations"], answer["terminate_provider_runner_ids"]) == ([], [])
    assert world.register(healthy.activation()).claim()
    world.clock.advance(10)
    assert provisioner.terminations() == [dead.name]


def test_after_an_outage_a_machine_that_calls_again_is_as_good_as_before(world):
    provisioner = world.provisioner()
    machine = provisioner.start()
    machine.enroll()
    world.clock.advance(600)
    assert provisioner.terminations() == []
    world.clock.advance(9)
    machine.heartbeat()
    world.clock.advance(9)
    assert provisioner.terminations() == []
    world.enqueue()
    assert provisioner.poll()["reservations"] == []
    assert world.register(machine.activation()).claim()


@pytest.mark.parametrize("registers", [False, True])
def test_a_machine_that_dies_before_it_claims_gives_its_reservation_back(world, registers):
    provisioner = world.provisioner()
    machine = provisioner.start()
    machine.enroll()
    world.enqueue()
    assert provisioner.poll()["reservations"] == []
    session = registers and world.register(machine.activation())
    world.clock.advance(36 if registers else 16)
    assert provisioner.poll()["reservations"][0]["count"] == 1
    if registers:
        assert session.claim() == "409 runner-session-exhausted"


def test_only_a_runners_own_call_counts_and_not_the_servers_wait_for_it(world):
    provisioner = world.provisioner()
    machine = provisioner.start()
    machine.enroll()
    waiting = world.waiting(machine.activation, 30)
    world.enqueue()
    provisioner.poll()
    assert waiting.result()  # its system took the answer, but the runner is frozen
    world.clock.advance(16)
    assert provisioner.status(machine)["activity"] == "silent"


def test_a_runner_that_hangs_up_is_silent_a_second_later_unless_it_calls_again(world):
    provisioner = world.provisioner()
    machine = provisioner.start()
    secret = machine.exchange(presence=True)["presence_token"]
    machine.enroll()
    url = httpx.URL(world.service.url)

    def call():
        before = machine.row.presence
        connection = socket.create_connection((url.host, url.port))
        head = f"POST /runner-presence HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {secret}\r\n"
        connection.sendall(f"{head}Content-Length: 0\r\n\r\n".encode())
        wait_until(lambda: machine.row.presence != before)
        return connection

    def hang_up():
        call().close()
        wait_until(lambda: (machine.row.silent_at - world.clock.now).total_seconds() == 1)

    hang_up()
    with call():
        world.clock.advance(2)
        assert provisioner.status(machine)["activity"] == "idle"
    hang_up()
    world.clock.advance(1)
    assert provisioner.status(machine)["activity"] == "silent"


def test_a_listing_ends_a_job_only_if_the_runner_is_silent_too(world):
    provisioner = world.provisioner()
    resource = world.resource(capacity=1)
    machine, lease = busy(world, provisioner, resource=resource)
    missing = [{"name": machine.name, "reason": "it is no longer listed"}]
    world.clock.advance(30)
    assert lease.heartbeat() is False
    world.clock.advance(30)
    status = provisioner.status(machine, ended=missing, unwanted=[machine.name])
    assert (status["activity"], status.get("stop")) == ("busy", None)
    world.clock.advance(6)
    assert provisioner.status(machine, ended=missing)["activity"] == "ended"
    assert world.history() == [("interrupted", "lease_expired")]
    assert world.value("select error from history where tenant = %s", world.name) == (
        f"its machine {machine.name} is gone: it is no longer listed"
    )
    assert lease.finish() == "404 running-job-execution-not-found"
    assert world.manual().claim().job["attempt"] == 2  # in the resource's only slot


def test_reconcile_spares_a_machine_whose_runner_is_alive(world):
    provisioner = world.provisioner()
    machine, lease = busy(world, provisioner)

    def absent():
        return provisioner.reconcile("another")["terminated_absent_provider_runner_ids"]

    for _ in range(5):
        world.clock.advance(30)
        assert (lease.heartbeat(), absent()) == (False, [])
    world.clock.advance(36)
    assert absent() == []
    world.clock.advance(10)
    assert absent() == [machine.name]
    assert world.demand().queued == 1


@pytest.mark.parametrize("state", ["stopped", "failed", "terminated"])
def test_a_cancelled_job_ends_with_its_machine_though_the_runner_says_nothing(world, state):
    provisioner = world.provisioner()
    ids = world.queued()
    machine = provisioner.start(provisioner.poll()["reservations"][0]["reservation_id"])
    assert machine.register().claim()
    world.ended(ids, "cancelled")
    provisioner.report(machine.name, state)
    ours, lease = busy(world, provisioner)
    world.rows("select cancel(%s)", lease.job["id"])
    provisioner.report(ours.name, state)
    assert [state for state, _ in world.history()] == ["cancelled"] * 2
    assert (world.demand().queued, world.demand().running) == (0, 0)


def test_so_it_does_once_our_provisioner_has_stopped_a_stock_runners_machine(world):
    provisioner = world.provisioner()
    machine, lease = busy(world, provisioner)
    world.rows("select cancel(%s)", lease.job["id"])
    assert provisioner.status(machine)["stop"] == "cancelled"
    provisioner.survey(ended=[{"name": machine.name, "reason": "it was stopped"}])
    assert world.history()[0][0] == "cancelled"


def test_a_host_application_has_a_moment_to_tell_how_a_clean_exit_went(world):
    provisioner = world.provisioner()
    told, _ = world.queued(), world.queued()
    [made] = provisioner.poll()["reservations"]
    for machine in [provisioner.start(made["reservation_id"]) for _ in range(2)]:
        lease = machine.register().claim()
        provisioner.report(machine.name, "stopped")
        if lease.execution == told["jobExecutionId"]:
            world.ended(told, "succeeded")
    world.sweep(31)
    assert world.history() == [("completed", None), ("interrupted", "lease_expired")]


@pytest.mark.parametrize("status", ["succeeded", "cancelled"])
def test_that_moment_counts_from_when_the_report_arrives(world, status):
    provisioner, ids = world.provisioner(), world.queued()
    machine = provisioner.start(provisioner.poll()["reservations"][0]["reservation_id"])
    assert machine.register().claim()
    world.clock.advance(20)
    provisioner.report(machine.name, "terminated", -10)
    world.ended(ids, status)
    world.sweep()
    assert world.history()[0][0] == {"succeeded": "completed", "cancelled": "cancelled"}[status]


@pytest.mark.parametrize(
    "lock",
    [
        "select assert_fence(id, token) from _lease where id = %s",
        "select from _ledger join _lease using (resource_id) where id = %s for update of _ledger",
    ],
)
def test_an_open_transaction_puts_off_the_end_of_a_lost_job_and_nothing_else(world, lock):
    provisioner = world.provisioner()
    machine, lease = busy(world, provisioner, resource=world.resource())
    with world.transaction() as conn:
        conn.execute(lock, [lease.job["id"]])
        assert provisioner.report(machine.name, "failed") == 0
        assert world.value("select wake_in from advance_runner_jobs()") <= 0.5
        assert world.history() == []
    world.sweep()
    assert world.history() == [("interrupted", "lease_expired")]


def test_a_silent_machine_that_is_to_be_stopped_gets_no_job_if_it_speaks_again(world):
    provisioner = world.provisioner()
    machine = provisioner.boot()
    machine.enroll()
    for seconds in (36, 10):
        world.clock.advance(seconds)
        status = provisioner.status(machine)
    assert status["stop"]
    machine.heartbeat()
    world.enqueue()
    assert provisioner.poll()["reservations"]


def test_a_machine_that_is_given_up_gets_no_job_and_one_that_has_just_got_one_stays(world):
    provisioner = world.provisioner()
    reservation = provisioner.reserve(2)
    early, late = provisioner.start(reservation), provisioner.start(reservation)
    first, second = early.register(), late.register()
    with world.transaction() as conn:
        conn.execute("select claim_job(%s)", [first.id])
        survey = world.blocked(provisioner.survey, unwanted=[early.name, late.name])
    assert [survey.result()[each.name].get("stop") for each in (early, late)] == [None, "spent"]
    assert second.claim() == "409 runner-session-exhausted"


def test_a_lapsed_token_learns_which_of_its_machines_are_busy_and_nothing_else(world):
    provisioner = world.provisioner()
    (machine, lease), idle = busy(world, provisioner), provisioner.start()
    other = world.neighbour()
    theirs, _ = busy(other, other.provisioner())
    world.rows("select revoke_token(%s)", provisioner.id)
    assert provisioner.survey() == "401 provisioner-token-revoked"

    def stops(caller, *machines):
        names = {"machines": [each.name for each in machines]}
        return [
            each.get("stop") for each in caller.post(f"{INSTANCES}/statuses", names)["machines"]
        ]

    assert stops(provisioner) == []
    assert stops(provisioner, machine, idle, theirs) == [None, "ended", "unknown"]
    successor = world.provisioner()
    assert stops(successor, machine, idle) == [None, "unknown"]
    lease.finish()
    assert stops(provisioner, machine) + stops(successor, machine) == ["spent", "unknown"]
    world.sweep()
    assert (machine.row.state, machine.row.labels) == ("terminated", LINUX)
