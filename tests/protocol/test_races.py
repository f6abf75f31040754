"""The protocol's 27 races, by number. Where locks decide, one side is held in mid-transaction."""

import json
import socket
from urllib.parse import urlsplit

from psycopg.types.json import Jsonb

from coordinator.service.auth import hash_of
from tests.protocol.world import LINUX, Lease, template
from tests.support import wait_until

NO_LEASE = "404 running-job-execution-not-found"


def call(conn, function, *arguments):
    """Call a SQL function inside an open transaction."""
    arguments = [Jsonb(each) if isinstance(each, list | dict) else each for each in arguments]
    query = f"select {function}({', '.join(['%s'] * len(arguments))})"
    return conn.execute(query, arguments).fetchone()[0]


def poll_in(conn, provisioner, slots=10):
    return call(conn, "poll_demand", provisioner.id, [template(slots=slots)], 10)


def launched(answer):
    return sum(reservation["count"] for reservation in answer["reservations"])


def idle(provisioner):
    machine = provisioner.start()
    assert machine.enroll() is None
    return machine


def test_01_provisioners_together_reserve_no_more_than_is_queued(world):
    first, *others = [world.provisioner() for _ in range(4)]
    world.enqueue(7)
    with world.transaction() as conn:
        assert launched(poll_in(conn, first, slots=3)) == 3
        polls = [world.blocked(other.poll, slots=3) for other in others]
    assert sorted(launched(poll.result()) for poll in polls) == [0, 1, 3]
    assert world.demand().reserved == 7


def test_02_unfilled_units_come_off_the_slots_and_filled_ones_only_once(world):
    provisioner = world.provisioner()
    reservation = provisioner.reserve(3, slots=4)
    world.enqueue(10)
    provisioner.start(reservation)
    assert launched(provisioner.poll(slots=3)) == 1
    assert launched(provisioner.poll(slots=3)) == 0


def test_03_an_adopted_runner_needs_no_launch_and_no_slot(world):
    provisioner = world.provisioner()
    machine = idle(provisioner)
    poll = world.waiting(provisioner.poll, slots=1, wait=30)
    world.enqueue()
    answer = poll.result(timeout=9)
    assert (answer["reservations"], answer["newly_reserved_count"]) == ([], 1)
    assert machine.activation()
    world.enqueue()
    assert launched(provisioner.poll(slots=1)) == 1


def test_04_one_idle_runner_goes_to_one_poll_and_only_while_it_qualifies(world):
    provisioner = world.provisioner()
    oldest, dying, next_oldest = [idle(provisioner) for _ in range(3)]
    world.enqueue()
    with world.transaction() as conn:
        assert poll_in(conn, provisioner)["newly_reserved_count"] == 1
        call(conn, "report_instances", provisioner.id, [provisioner.event(dying.name, "failed")])
        world.enqueue(2)
        second = world.blocked(provisioner.poll)
    assert (launched(second.result()), second.result()["newly_reserved_count"]) == (1, 2)
    assert oldest.row.reservation_id != next_oldest.row.reservation_id
    assert dying.row.reservation_id is None
    made = "select kind, units from runner_reservations where workspace = %s order by kind"
    assert world.rows(made, world.name) == [("bound", 1), ("bound", 1), ("launch", 1)]


def test_05_polls_and_claims_do_not_deadlock_with_sweeps(world):
    provisioner, session = world.provisioner(), world.manual()
    machine = provisioner.start(provisioner.reserve(2))
    machine.enroll()
    assert world.manual().claim()
    world.clock.advance(61)
    with world.transaction() as conn:
        world.sweep(sql=conn)
        poll, claim = world.blocked(provisioner.poll), world.blocked(session.claim)
    assert poll.result()["newly_reserved_count"] >= 1
    assert claim.result().job["attempt"] == 2

    world.clock.advance(61)
    with world.transaction() as conn:  # the other way round, the sweep passes over what is locked
        poll_in(conn, provisioner)
        assert "lease_token" in call(conn, "claim_job", session.id)
        world.sweep()
    assert world.history() == [("interrupted", "lease_expired")] * 2


def test_06_a_client_that_drops_loses_its_launches_and_keeps_its_adoptions(world):
    provisioner = world.provisioner()
    machine = idle(provisioner)
    world.enqueue(3)
    body = json.dumps({"templates": [template()], "max_reservations": 10})
    address, long_polls = urlsplit(world.service.url), world.service.backend.long_polls
    with world.transaction() as conn:
        call(conn, "_lock_provisioner", provisioner.id)
        with socket.create_connection((address.hostname, address.port)) as client:
            client.sendall(
                f"POST /provisioners/demand/poll HTTP/1.1\r\nHost: test\r\n"
                f"Authorization: Bearer {provisioner.secret}\r\nContent-Type: application/json\r\n"
                f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
            )
            [waiter] = wait_until(lambda: list(long_polls._waiters.get("http:demand", ())))
        wait_until(lambda: waiter.client_left)
    made = "select kind, state from runner_reservations where workspace = %s order by kind"
    wait_until(lambda: world.rows(made, world.name) == [("bound", "live"), ("launch", "withdrawn")])
    assert world.demand().reserved == 1
    assert machine.activation()


def test_07_batches_never_overfill_a_reservation(world):
    provisioner = world.provisioner()
    reservation = provisioner.reserve(3)
    with world.transaction() as conn:
        call(conn, "create_instances", provisioner.id, [{"reservation_id": reservation}] * 2)
        racing = world.blocked(provisioner.batch, reservation, reservation, None)
    assert [made["request_index"] for made in racing.result()["runner_instances"]] == [0, 2]
    assert racing.result()["reservation_unavailable"] is True
    replayed = provisioner.batch(reservation)
    assert replayed == {"runner_instances": [], "reservation_unavailable": True}
    counts = """
        select count(distinct i.id), count(t.id) as tokens from _instance i
        left join _token t on t.subject = i.id where i.provisioner_id = %s
    """
    assert world.row(counts, provisioner.id) == (4, 4)


def test_08_a_runner_that_outlives_its_reservation_is_adopted(world):
    provisioner = world.provisioner()
    for time_passes in (world.clock.advance, world.sweep):
        machine = provisioner.start(provisioner.reserve())
        time_passes(61)
        assert machine.enroll() is None
        assert provisioner.poll()["newly_reserved_count"] == 1
        assert world.register(machine.activation()).claim().finish() == {"status": "released"}


def test_09_a_slow_runner_is_left_alone_until_its_reservation_ends(world):
    provisioner = world.provisioner()
    reservation = provisioner.reserve()
    machine = provisioner.start(reservation)
    old_token = machine.enroll()
    world.enqueue()
    assert launched(provisioner.poll()) == 1
    assert str(machine.row.reservation_id) == reservation
    world.clock.advance(61)
    machine.heartbeat()
    assert provisioner.poll(budget=0)["newly_reserved_count"] == 1
    assert world.register(old_token) == "401 unauthorized"
    assert world.register(machine.activation()).claim()


def test_10_a_report_may_name_the_reservation_first(world):
    provisioner = world.provisioner()
    reservation = provisioner.reserve(3)
    intended, warm = provisioner.start(reservation), idle(provisioner)
    for machine in (intended, warm):
        provisioner.report(machine.name, "running", reservation_id=reservation)
        assert (str(machine.row.reservation_id), machine.row.assigned_at) == (reservation, None)
    assert intended.enroll()
    assert provisioner.assign(reservation, warm) == {"runner_instance_ids": [warm.id]}
    assert warm.activation()
    assert len(provisioner.batch(reservation, reservation)["runner_instances"]) == 1


def test_11_a_replayed_assignment_is_free(world):
    provisioner = world.provisioner()
    reservation = provisioner.reserve()
    machine = idle(provisioner)
    assigned = {"runner_instance_ids": [machine.id]}
    with world.transaction() as conn:
        call(conn, "assign_instances", provisioner.id, reservation, f"{{{machine.id}}}")
        replay = world.blocked(provisioner.assign, reservation, machine)
    assert replay.result() == assigned
    token = machine.activation()
    assert provisioner.assign(reservation, machine) == assigned
    assert world.register(token).id
    assert world.units(reservation) == 1
    world.sweep(61)
    assert provisioner.assign(reservation, machine) == assigned


def test_12_enrolling_again_changes_neither_assignment_nor_labels(world):
    provisioner = world.provisioner()
    machine = provisioner.start(provisioner.reserve())
    machine.enroll()
    before = machine.row
    world.clock.advance(1)
    assert machine.enroll(["windows"])
    after = machine.row
    assert (after.reservation_id, after.assigned_at) == (before.reservation_id, before.assigned_at)
    assert after.labels == LINUX


def test_13_a_report_of_the_old_reservation_leaves_the_new_one(world):
    provisioner = world.provisioner()
    old = provisioner.reserve()
    machine = provisioner.start(old)
    machine.enroll()
    world.clock.advance(61)
    machine.heartbeat()
    provisioner.poll()
    new = machine.row.reservation_id
    assert str(new) != old
    provisioner.report(machine.name, "running", reservation_id=old)
    assert machine.row.reservation_id == new
    released = [provisioner.report(machine.name, "failed", reservation_id=old) for _ in range(2)]
    assert (released, world.units(new), world.units(old)) == ([1, 0], 0, 1)


def test_14_a_reported_reservation_that_is_full_bound_or_foreign_is_dropped(world):
    provisioner = world.provisioner()
    full = provisioner.reserve()
    provisioner.start(full)
    foreign = world.provisioner().reserve()
    adopted = idle(provisioner)
    world.enqueue()
    provisioner.poll()
    for reservation in (full, foreign, str(adopted.row.reservation_id)):
        provisioner.report(reservation, "running", reservation_id=reservation)
        assert provisioner.reconcile(reservation)["runners"][0]["reservation_id"] is None
        assert provisioner.report(reservation, "failed", reservation_id=reservation) == 0
        assert world.units(reservation) == 1


def test_15_only_the_newest_activation_token_works(world):
    provisioner = world.provisioner()
    machine = provisioner.start(provisioner.reserve())
    *lost, newest = machine.enroll(), machine.activation(), machine.activation()
    assert [world.register(token) for token in lost] == ["401 unauthorized"] * 2
    assert world.register(newest).answer["mode"] == "activation"


def test_16_a_poll_whose_assignment_vanishes_goes_on_waiting(world):
    provisioner = world.provisioner()
    reservation = provisioner.reserve()
    machine = provisioner.start(reservation)
    machine.enroll()
    with world.transaction() as conn:
        call(conn, "withdraw_reservations", provisioner.id, f"{{{reservation}}}")
        poll = world.blocked(machine.activation, wait=30)
    wait_until(lambda: poll.done() or world.asleep())
    assert not poll.done()
    provisioner.poll()
    assert world.register(poll.result(timeout=9)).claim()


def test_17_an_activation_token_opens_one_session(world):
    provisioner = world.provisioner()
    machine = provisioner.start(provisioner.reserve())
    token = machine.enroll()
    token_id = world.row("select * from authenticate(%s)", hash_of(token)).id
    with world.transaction() as conn:
        winner = call(conn, "register_runner", token_id, LINUX)
        loser = world.blocked(world.register, token)
    assert loser.result() == "401 unauthorized"
    sessions = world.rows("select id::text from _session where workspace_id = %s", world.id)
    assert sessions == [(winner["session_id"],)]


def test_18_no_report_revives_a_runner_or_blocks_later_ones(world):
    provisioner = world.provisioner()
    machine = provisioner.start()
    provisioner.report(machine.name, "running", seconds=86_400, reason="from the future")
    world.clock.advance(1)
    provisioner.report(machine.name, "running", reason="now")
    assert machine.row.reason == "now"
    provisioner.report(machine.name, "stopped", seconds=-60)
    provisioner.report(machine.name, "running", seconds=86_400)
    assert machine.row.state == "stopped"
    provisioner.report(machine.name, "terminated", seconds=-120)
    assert machine.row.state == "terminated"


def test_19_every_way_of_ending_together_releases_one_unit(world):
    provisioner = world.provisioner()
    reservation = provisioner.reserve(2, reservation_ttl_seconds=600)
    machine = provisioner.start(reservation)
    world.clock.advance(301)
    with world.transaction() as conn:
        world.sweep(sql=conn)
        report = world.blocked(provisioner.report, machine.name, "terminated")
        reconcile = world.blocked(provisioner.reconcile, "another")
    assert report.result() == 0
    assert reconcile.result()["terminated_absent_provider_runner_ids"] == []
    world.sweep()
    assert provisioner.report(machine.name, "terminated") == 0
    assert world.units(reservation) == 1


def test_20_a_runner_that_dies_before_enrolling_releases_its_unit(world):
    provisioner = world.provisioner()
    machine = provisioner.start(provisioner.reserve())
    assert provisioner.report(machine.name, "failed") == 1
    assert launched(provisioner.poll()) == 1


def test_21_a_dead_runner_gives_back_its_unit_with_its_lease(world):
    provisioner = world.provisioner()
    world.queued()
    [made] = provisioner.poll(reservation_ttl_seconds=600)["reservations"]
    machine = provisioner.start(made["reservation_id"])
    assert machine.register().claim()
    assert [provisioner.report(machine.name, "failed") for _ in range(2)] == [1, 0]
    assert world.events() == ["claimed", "lease_expired"]


def test_22_a_fresh_report_saves_a_runner_from_reconcile(world):
    provisioner = world.provisioner()
    saved, absent = provisioner.start(), provisioner.start()
    world.clock.advance(121)
    with world.transaction() as conn:
        call(conn, "report_instances", provisioner.id, [provisioner.event(saved.name, "running")])
        reconcile = world.blocked(provisioner.reconcile, "another")
    assert reconcile.result()["terminated_absent_provider_runner_ids"] == [absent.name]
    assert saved.row.state == "running"


def test_23_two_runners_one_job_one_lease_one_event(world):
    first, second = world.manual(), world.manual()
    world.queued()
    with world.transaction() as conn:
        assert "lease_token" in call(conn, "claim_job", first.id)
        claim = world.blocked(second.claim)
    assert claim.result() is None
    assert (world.demand().running, world.events()) == (1, ["claimed"])


def test_24_a_job_that_ends_while_it_is_claimed(world):
    session = world.manual()
    for status in ("succeeded", "cancelled"):
        ids = world.queued()
        with world.transaction() as conn:
            lease = Lease(world, call(conn, "claim_job", session.id))
            ending = world.blocked(world.ended, ids, status)
        assert ending.result()["applied"]
        assert lease.heartbeat() is True

    ids = world.queued()
    sibling = world.queued(world.ids(jobId=ids["jobId"]), seconds=1)
    with world.transaction() as conn:
        call(conn, "job_ended", ids | {"status": "cancelled"})
        claim = world.blocked(session.claim)
    assert claim.result().execution == sibling["jobExecutionId"]
    assert claim.result().heartbeat() is False
    assert session.claim() is None


def test_25_a_redelivered_job_never_runs_twice(world):
    session, ids = world.manual(), world.ids()
    with world.transaction() as conn:
        assert call(conn, "job_queued", world.queued_event(ids))["applied"]
        twin = world.blocked(world.queued, ids)
    twin.result()
    assert session.claim()
    for then in (lambda: None, lambda: world.sweep(61)):
        then()
        world.queued(ids)
        assert (world.receipt["applied"], session.claim()) == (False, None)
    behind = world.queued()
    assert session.claim().execution == behind["jobExecutionId"]


def test_26_a_heartbeat_saves_a_lease_or_it_expires_once(world):
    world.queued()
    lease = world.manual().claim()
    execution = world.row("select * from authenticate(%s)", hash_of(lease.secret)).subject
    world.clock.advance(61)
    with world.transaction() as conn:
        assert call(conn, "heartbeat_job", execution) == {"cancel": False}
        world.sweep()
    world.sweep(1)
    assert lease.heartbeat() is False

    world.clock.advance(181)
    with world.transaction() as conn:
        conn.execute("select advance_runner_jobs()")
        world.sweep()
        late = world.blocked(lease.heartbeat)
    assert late.result() == NO_LEASE
    world.sweep(1)
    assert world.events() == ["claimed", "lease_expired"]


def test_27_only_the_newest_lease_decides_termination(world):
    provisioner, session = world.provisioner(), world.manual()
    provisioner.report("reused", "running", runner_session_id=session.id)
    old = world.queued()
    session.claim()
    world.ended(old)
    assert provisioner.terminations() == ["reused"]
    new = world.queued()
    session.claim()
    assert provisioner.terminations() == []
    [runner] = provisioner.reconcile("reused")["runners"]
    assert (runner["desired_intent"], runner["bound_job"]["job_id"]) == ("keep", new["jobId"])
