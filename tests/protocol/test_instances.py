"""A machine's record, from its creation to its end."""

from uuid import uuid4

from tests.protocol.world import INSTANCES, LINUX, Caller


def test_attaching_is_safe_to_repeat_and_happens_once(world):
    provisioner = world.provisioner()
    named, unnamed = provisioner.start(), provisioner.start(attach=False)
    assert provisioner.attach(named.id, named.name) == {"attached": True}
    for caller, machine, name in [
        (provisioner, named, "another"),
        (provisioner, unnamed, named.name),
        (world.provisioner(), unnamed, "foreign"),
    ]:
        assert caller.attach(machine.id, name) == {"attached": False}
    assert provisioner.attach(uuid4(), "unknown") == {"attached": False}
    assert provisioner.attach("no-uuid", "x") == "400 validation-error"
    assert provisioner.response.json()["message"].startswith("[params]")


def test_a_runner_that_enrols_before_it_is_named_is_assigned_once_it_is(world):
    provisioner = world.provisioner()
    machine = provisioner.start(provisioner.reserve(), attach=False)
    assert machine.enroll() is None
    named = machine.control.post("/runner-control/provider-runner", {"provider_runner_id": "me"})
    assert named == {"attached": True}
    assert machine.activation()


def test_a_bootstrap_token_is_spent_once_unless_the_key_is_the_same(world):
    provisioner = world.provisioner()
    machine, keyed, late = [provisioner.start() for _ in range(3)]
    invalid = "401 runner-bootstrap-token-invalid"
    assert machine.exchange()["runner_instance_id"] == machine.id
    assert machine.exchange() == invalid
    assert keyed.exchange("k")["expires_at"] == keyed.exchange("k")["expires_at"]
    assert keyed.exchange("other") == invalid
    world.clock.advance(300)
    assert late.exchange() == invalid
    assert machine.control.post("/runner-control/heartbeat") == {"ok": True}
    world.clock.advance(3300)
    assert machine.control.post("/runner-control/heartbeat") == "401 unauthorized"


def test_registering_closes_the_control_session_and_keeps_to_the_enrolled_labels(world):
    provisioner = world.provisioner()
    machine = provisioner.start(provisioner.reserve())
    world.enqueue(1, ["gpu"], priority=9)
    token = machine.enroll()
    assert world.register(token, ["gpu"]) == "400 empty-runner-labels"
    session = world.register(token, ["gpu", "linux"], key="k")
    assert world.register(token, ["gpu", "linux"], key="k").id == session.id
    assert (session.answer["mode"], session.answer["max_claims"]) == ("activation", 1)
    assert machine.activation() == "401 unauthorized"
    assert session.claim().job["options"]["labels"] == LINUX


def test_assignment_is_all_or_nothing(world):
    provisioner = world.provisioner()
    reservation = provisioner.reserve(2)
    first, second, third, unfit, unbooted = [provisioner.start() for _ in range(5)]
    for machine in (first, second, third):
        machine.enroll()
    unfit.enroll(["windows"])
    foreign = world.provisioner().start()
    foreign.enroll()
    for machines in ([first, unfit], [first, unbooted], [first, foreign], [first, second, third]):
        assert provisioner.assign(reservation, *machines) == "409 runner-instance-not-assignable"
    assert first.row.reservation_id is None
    assert provisioner.assign(str(uuid4()), first) == "404 reservation-not-found"
    assert world.provisioner().assign(reservation, foreign) == "404 reservation-not-found"
    assert provisioner.assign(reservation, second, first)["runner_instance_ids"] == [
        second.id,
        first.id,
    ]
    world.sweep(61)
    assert provisioner.assign(reservation, third) == "409 reservation-expired"


def test_events_of_one_runner_collapse(world):
    provisioner = world.provisioner()
    events = [
        provisioner.event("a", "starting", -9, template_key="small", reason="booting"),
        provisioner.event("a", "stopping", -8, labels=["B", "a"]),
        provisioner.event("a", "running", -1, provider_kind="late"),
        provisioner.event("b", "terminated"),
    ]
    answer = provisioner.post(f"{INSTANCES}/report", {"events": events})
    assert answer == {"accepted": 2, "reservations_released": 0}
    query = "select * from runners where provisioner_id = %s and provider_runner_id = 'a'"
    row = world.row(query, provisioner.id)
    assert (row.state, row.labels, row.template_key) == ("stopping", ["a", "b"], "small")
    assert (row.reason, row.launch_kind, row.workspace) == (None, "manual", world.name)


def test_a_terminal_runner_cannot_enrol(world):
    provisioner = world.provisioner()
    machine = provisioner.start()
    provisioner.report(machine.name, "stopped")
    assert machine.enroll() == "409 runner-control-session-invalid"


def test_reconcile_answers_in_order_and_ends_what_is_absent(world):
    provisioner = world.provisioner()
    reservation = provisioner.reserve(2, reservation_ttl_seconds=600)
    busy, absent, warm = (
        provisioner.start(reservation),
        provisioner.start(reservation),
        provisioner.start(),
    )
    lease = busy.register().claim()
    lease.heartbeat()
    assert provisioner.reconcile(busy.name)["terminated_absent_provider_runner_ids"] == []
    world.clock.advance(121)
    assert provisioner.reconcile() == {"runners": [], "terminated_absent_provider_runner_ids": []}
    answer = provisioner.reconcile(warm.name, 'un"known,', busy.name)
    assert (answer["terminated_absent_provider_runner_ids"], world.units(reservation)) == (
        [absent.name],
        1,
    )
    assert [each["state"] for each in answer["runners"]] == ["starting", None, "running"]
    assert answer["runners"][2]["bound_job"]["job_id"] == lease.claimed["job_id"]
    assert all("intended_reservation_id" in each for each in answer["runners"])
    [gone] = provisioner.reconcile(absent.name, headers={})["runners"]
    assert (gone["desired_intent"], "intended_reservation_id" in gone) == ("terminate", False)


def test_a_report_cannot_reach_another_workspaces_job(world):
    neighbour, provisioner = world.neighbour(), world.provisioner()
    neighbour.enqueue()
    session = neighbour.manual()
    session.claim()
    provisioner.report("spy", "running", runner_session_id=session.id)
    [runner] = provisioner.reconcile("spy")["runners"]
    assert (runner["runner_session_id"], runner["bound_job"]) == (None, None)


def test_a_machine_that_never_activates_is_to_be_stopped_without_cutting_later_waits_short(world):
    provisioner = world.provisioner()
    ids = world.queued()
    stuck = provisioner.start(provisioner.poll()["reservations"][0]["reservation_id"])
    provisioner.start().enroll()
    world.ended(ids)
    world.clock.advance(301)
    assert provisioner.poll(wait=30)["terminate_provider_runner_ids"] == [stuck.name]
    stuck_poll = world.waiting(provisioner.poll, wait=30)
    world.enqueue()
    assert stuck_poll.result(timeout=9)["terminate_provider_runner_ids"] == [stuck.name]
    provisioner.report(stuck.name, "terminated")
    assert provisioner.terminations() == []


def test_the_machine_of_an_ended_job_is_to_be_stopped(world):
    provisioner = world.provisioner()
    for end in (
        lambda job: job.finish(),
        lambda job: world.rows("select cancel(%s)", job.job["id"]),
    ):
        machine = provisioner.start(provisioner.reserve())
        lease = machine.register().claim()
        poll = world.waiting(provisioner.poll, wait=30)
        end(lease)
        assert poll.result(timeout=9)["terminate_provider_runner_ids"] == [machine.name]
        assert provisioner.report(machine.name, "terminated") == 1


def test_machines_fail_only_when_their_provisioner_is_silent_too(world):
    silent, alive = world.provisioner(), world.provisioner()
    lost, kept = silent.start(), alive.start()
    world.clock.advance(301)
    alive.poll()
    world.sweep()
    assert (lost.row.state, lost.row.reason, kept.row.state) == (
        "failed",
        "stale-provisioner",
        "starting",
    )


def test_revoking_a_provisioner_ends_all_but_its_claimed_jobs(world):
    provisioner = world.provisioner()
    reservation = provisioner.reserve(4)
    unbooted, assigned, registered, busy = [provisioner.start(reservation) for _ in range(4)]
    activation, session, lease = assigned.enroll(), registered.register(), busy.register().claim()
    waiting = provisioner.start()
    waiting.enroll()
    polls = world.waiting(provisioner.poll, wait=30), world.waiting(waiting.activation, wait=30)
    world.operator.post(f"/workspaces/{world.id}/provisioners/tokens/{provisioner.id}/revoke")
    assert [each.result(timeout=9) for each in polls] == [
        "401 provisioner-token-revoked",
        "401 unauthorized",
    ]
    assert unbooted.exchange() == "401 runner-bootstrap-token-invalid"
    assert world.register(activation) == "401 unauthorized"
    assert session.claim() == "409 runner-session-exhausted"
    assert [each.row.state for each in (unbooted, assigned, busy)] == [
        "terminated",
        "terminated",
        "running",
    ]
    assert (lease.heartbeat(), world.demand().reserved) == (False, 0)


def test_an_expired_provisioner_token_says_so(world):
    made = world.operator.post(f"/workspaces/{world.id}/provisioners/tokens", {"ttl_seconds": 5})
    world.clock.advance(5)
    assert (
        Caller(world, made["raw_token"]).get("/provisioners/me") == "401 provisioner-token-expired"
    )
