"""Claims, leases, output and results; and the events that a host sends and follows."""

from psycopg.types.json import Jsonb

from coordinator.runners.management_dto import RunnerJobClaimedEvent, RunnerJobLeaseExpiredEvent
from tests.protocol.world import Caller

NO_LEASE = "404 running-job-execution-not-found"
TOOLS = {"harnesses": {"pi": {"tools": ["read"]}}}


def test_a_job_runs_from_claim_to_history(world):
    [id] = world.enqueue(resource=world.resource(capacity=1), timeout=5)
    lease = world.manual(["linux", "extra"]).claim()
    job = lease.job
    assert (job["id"], job["task"], job["args"], job["slots"]) == (id, "build", {"n": 0}, [0])
    assert (job["options"]["timeout"], job["lease_ttl"], job["cancel"]) == (5, 180, False)
    world.rows("select assert_fence(%s, %s)", id, job["token"])
    outcome = {"result": {"pages": None}, "usage": {"input_tokens": 7}}
    assert lease.finish(**outcome) == lease.finish("failed") == {"status": "released"}
    row = world.row("select * from history where id = %s", id)
    assert (row.state, row.result, row.input_tokens, row.labels) == (
        "completed",
        {"pages": None},
        7,
        ["linux"],
    )
    assert lease.heartbeat() == lease.job == NO_LEASE
    assert world.events() == ["claimed"]


def test_claims_follow_priority_across_resources_and_stay_in_their_workspace(world):
    world.neighbour().enqueue(priority=99)
    world.enqueue(1, ["gpu", "linux"], priority=99)
    [low] = world.enqueue()
    [high] = world.enqueue(resource=world.resource(capacity=1), priority=9)
    [middle] = world.enqueue(priority=5)
    assert [lease.job["id"] for lease in iter(world.manual().claim, None)] == [high, middle, low]


def test_each_attempt_is_a_new_execution_of_the_same_job(world):
    world.enqueue(max_attempts=3, backoff=0)
    session = world.manual()
    first = session.claim()
    poll = world.waiting(session.claim, wait_seconds=30)
    first.finish("failed", error="no\0way")
    second = poll.result(timeout=9)
    world.sweep(61)
    third = session.claim()
    assert second.finish() == NO_LEASE
    assert len({lease.execution for lease in (first, second, third)}) == 3
    assert first.path == second.path == third.path
    third.finish("failed")
    assert world.history() == [
        ("failed", "error"),
        ("interrupted", "lease_expired"),
        ("failed", "error"),
    ]
    assert session.claim() is None


def test_a_lease_lasts_60_seconds_until_its_first_heartbeat_and_then_180(world):
    world.enqueue(2, max_attempts=1)
    session = world.manual()
    silent, beating = session.claim(), session.claim()
    world.sweep(59)
    assert (beating.heartbeat(), world.demand().running) == (False, 2)
    world.sweep(1)
    assert silent.heartbeat() == NO_LEASE
    for _ in range(32):  # longer than a token lasts without heartbeats
        world.clock.advance(179)
        assert beating.heartbeat() is False
    world.sweep(179)
    assert world.demand().running == 1
    world.sweep(1)
    assert beating.heartbeat() == NO_LEASE


def test_a_managed_session_claims_once_and_may_ask_again_under_its_key(world):
    provisioner = world.provisioner()
    ids = world.queued()
    session = provisioner.start(provisioner.poll()["reservations"][0]["reservation_id"]).register()
    world.ended(ids)
    assert session.claim() is None
    world.enqueue(2)
    assert session.claim("k").execution == session.claim("k").execution
    assert session.claim() == session.claim("other") == "409 runner-session-exhausted"
    assert world.events() == ["claimed"]


def test_a_lease_token_is_for_its_own_job(world):
    world.enqueue(2)
    session = world.manual()
    mine, other = session.claim(), session.claim()
    assert mine.post(f"{other.path}/heartbeat") == mine.get(other.path) == "404 lease-job-mismatch"


def test_revoking_a_manual_token_stops_claims_and_not_jobs(world):
    path = f"/workspaces/{world.id}/runners/manual-registration-tokens"
    made = world.operator.post(path, {"ttl_seconds": 30})
    session = world.register(made["raw_token"])
    assert (session.answer["mode"], session.answer["max_claims"]) == ("manual", None)
    world.enqueue(2)
    lease = session.claim()
    world.operator.post(f"{path}/{made['id']}/revoke")
    assert (session.claim(), lease.heartbeat()) == ("401 unauthorized", False)
    assert world.register(made["raw_token"]) == "401 manual-registration-token-revoked"
    world.clock.advance(30)
    assert world.register(made["raw_token"]) == "401 registration-token-expired"


def test_cancelling_keeps_the_slot_until_the_runner_has_stopped(world):
    first, _ = world.enqueue(2, resource=world.resource(capacity=1))
    session = world.manual()
    lease = session.claim()
    world.rows("select cancel(%s)", first)
    assert (lease.heartbeat(), lease.job["cancel"]) == (True, True)
    poll = world.waiting(session.claim, wait_seconds=30)
    lease.finish("cancelled")
    assert poll.result(timeout=9).job["id"] != first


def test_an_empty_claim_leaves_a_rates_alarm_to_those_who_wait(world):
    resource = world.resource(capacity=5, rate="1/hour")
    world.enqueue(2, resource=resource)
    session = world.manual()
    assert session.claim()
    ticket = world.row("select * from acquire(%s, owner => 'patient')", resource)
    assert (ticket.status, session.claim()) == ("queued", None)
    alarm = (
        "select alarm_owner from _ledger l join _resource r on r.id = resource_id where name = %s"
    )
    assert world.value(alarm, resource) == "patient"


def test_output_is_stored_once_in_order_and_within_a_limit(world):
    [id] = world.enqueue()
    lease = world.manual().claim()

    def write(sequence, text, **more):
        return lease.post(f"{lease.path}/output", {"sequence": sequence, "text": text} | more)

    for answer in (write(1, "b\0", stream="stderr"), write(0, "a"), write(0, "again")):
        assert answer == {"truncated": False}
    reader, path = world.caller("client", world.name), f"/runner-jobs/{id}/output"
    assert [(c["stream"], c["text"]) for c in reader.get(path)["chunks"]] == [
        ("stdout", "a"),
        ("stderr", "b\\x00"),
    ]
    assert world.neighbour().operator.get(path) == reader.get(path, attempt=2) == "404 not-found"
    flood = [write(sequence, "x" * 1_000_000)["truncated"] for sequence in range(2, 20)]
    assert flood == [False] * 16 + [True] * 2
    lease.finish()
    assert write(20, "late") == NO_LEASE
    assert [chunk["sequence"] for chunk in reader.get(path)["chunks"]] == [1, *range(4, 20)]
    assert reader.get(path, start=20) == {
        "attempt": 1,
        "chunks": [],
        "truncated": True,
        "ended": True,
    }


def test_queued_events_run_in_their_producers_order_with_their_ids(world):
    later, earlier = world.queued(), world.queued(seconds=-5)
    session = world.manual()
    for ids in (earlier, later):
        claimed = session.claim().claimed
        del claimed["lease_token"]
        assert list(claimed.values()) == list(ids.values())
    world.sweep(61)
    assert session.claim() is None
    first, _, expired, _ = world.operator.get("/events")["events"]
    assert RunnerJobClaimedEvent.model_validate(first["payload"]).job_id == earlier["jobId"]
    assert RunnerJobLeaseExpiredEvent.model_validate(expired["payload"])
    assert expired["payload"] in (earlier, later)


def test_ids_that_are_no_uuids_are_kept_in_events_and_mapped_for_runners(world):
    ids = world.queued({name: f"{world.name} {name}" for name in world.ids()})
    lease = world.manual().claim()
    assert lease.heartbeat() is False
    assert world.operator.get("/events")["events"][0]["payload"].items() > ids.items()
    assert world.ended(ids, "succeeded")["applied"]


def test_a_finished_job_loses_its_lease_without_an_expiry_and_its_runner_is_told(world):
    provisioner = world.provisioner()
    ids = world.queued()
    machine = provisioner.start(provisioner.poll()["reservations"][0]["reservation_id"])
    session = machine.register()
    state = f"/job-executions/{ids['jobExecutionId']}/lease"
    assert world.operator.get(state)["state"] == "pending"
    lease = session.claim()
    assert world.operator.get(state)["active"]
    assert [world.ended(ids, "succeeded")["applied"] for _ in range(2)] == [True, False]
    assert (world.history(), lease.heartbeat()) == ([("completed", None)], True)
    assert provisioner.terminations() == [machine.name]
    assert provisioner.reconcile(machine.name)["runners"][0]["bound_job"][
        "cancellation_requested_at"
    ]
    world.sweep(181)
    assert (lease.heartbeat(), world.events()) == (NO_LEASE, ["claimed"])
    assert world.operator.get(state)["state"] == "ended"


def test_a_job_whose_end_came_first_never_runs(world):
    ids = world.ids()
    assert world.ended(ids) == {"applied": False, "id": None}
    world.queued(ids)
    assert (world.receipt["applied"], world.demand().queued) == (False, 0)


def test_events_and_queries_stay_in_their_workspace(world):
    neighbour = world.neighbour()
    ids = world.queued()
    assert (
        neighbour.operator.post("/events/job-queued", world.queued_event(world.ids()))
        == "403 forbidden"
    )
    world.enqueue(2)
    session = world.manual()
    assert session.claim().heartbeat({"capabilities": TOOLS}) is False
    assert neighbour.events() == []
    assert (
        neighbour.operator.get(f"/job-executions/{ids['jobExecutionId']}/lease")["state"]
        == "unknown"
    )
    assert neighbour.ended(ids)["applied"] is False
    tools = f"/runner-sessions/{session.id}/capabilities"
    assert neighbour.operator.get(tools) == "404 not-found"
    assert (world.operator.get(tools)["capabilities"], world.operator.get(tools)["stale"]) == (
        TOOLS,
        False,
    )
    world.clock.advance(61)
    assert world.operator.get(tools)["stale"]
    both = {"workspace_ids": [world.id, neighbour.id]}
    assert neighbour.operator.post("/workspaces/job-counts", both) == "403 forbidden"
    counts = world.caller("operator").post("/workspaces/job-counts", both)["counts"]
    assert [(each["queued"], each["running"]) for each in counts] == [(2, 1), (0, 0)]


def test_a_host_may_bring_its_own_workspace_ids(world):
    id = world.ids()["jobId"]
    host = world.caller("operator")
    assert host.post("/events/job-queued", world.queued_event(world.ids(), workspaceId=id))[
        "applied"
    ]
    assert {"id": id, "name": id, "state": "active"} in host.get("/workspaces")["workspaces"]


def test_a_cursor_misses_no_event_that_commits_late(world):
    emit = "select _emit(%s, %s, %s)"
    with world.transaction() as slow:
        slow.execute(emit, ["began first", world.id, Jsonb({})])
        world.rows(emit, "committed first", world.id, Jsonb({}))
        page = world.operator.get("/events")
        assert [event["type"] for event in page["events"]] == ["committed first"]
        poll = world.waiting(world.operator.get, "/events", after=page["cursor"], wait_seconds=30)
    assert [event["type"] for event in poll.result(timeout=9)["events"]] == ["began first"]
    assert world.operator.get("/events", limit=1) == page


def test_old_records_are_pruned_and_a_cursor_before_them_is_told(world):
    provisioner = world.provisioner()
    machine = provisioner.start(provisioner.reserve())
    lease = machine.register().claim()
    lease.post(f"{lease.path}/output", {"sequence": 0, "text": "kept for a month"})
    cursor = world.operator.get("/events")["cursor"]
    world.rows("select _emit('unread', %s, '{}')", world.id)
    lease.finish()
    provisioner.report(machine.name, "terminated")
    world.sweep(31 * 86_400)
    for table in ("_instance", "_session", "_execution", "_runner_reservation", "_event"):
        assert world.rows(f"select from {table} where workspace_id = %s", world.id) == [], table
    assert world.rows("select from _token where subject is not null") == []
    assert world.operator.get("/events", after=cursor) == "410 cursor-expired"
    resume = world.operator.response.json()["details"]["resume_after"]
    assert world.operator.get("/events", after=resume) == {"events": [], "cursor": resume}
    assert Caller(world, lease.secret).get(lease.path) == "401 unauthorized"
