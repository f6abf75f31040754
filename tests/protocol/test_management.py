"""Operators' routes: a workspace's, and the installation's."""

from uuid import uuid4

from tests.protocol.world import Caller, Provisioner

TOKENS = "/admin/runners/provisioner-tokens"


def test_a_workspaces_tokens_are_made_listed_and_revoked(world):
    operator, neighbour = world.operator, world.neighbour()
    for part, key in [
        ("provisioners/tokens", "tokens"),
        ("runners/manual-registration-tokens", "manual_registration_tokens"),
    ]:
        path = f"/workspaces/{world.id}/{part}"
        made = []
        for body in ({"name": "old"}, {"ttl_seconds": 1}, {}, {"name": "new"}):
            made.append(operator.post(path, body))
            assert operator.response.status_code == 201
            world.clock.advance(1)
        revoke = f"{made[2]['id']}/revoke"
        assert (
            neighbour.operator.post(f"/workspaces/{neighbour.id}/{part}/{revoke}")
            == "404 not-found"
        )
        revoked = operator.post(f"{path}/{revoke}")
        world.clock.advance(1)
        assert revoked["revoked_at"] and operator.post(f"{path}/{revoke}") == revoked
        assert [token["name"] for token in operator.get(path)[key]] == ["new", "old"]
        assert made[0]["raw_token"].startswith(made[0]["prefix"])
        assert made[0]["raw_token"] not in operator.response.text


def test_only_members_of_an_active_workspace_manage_it(world):
    path, root = f"/workspaces/{world.id}/runners/active", world.caller("operator")
    assert world.neighbour().operator.get(path) == "403 forbidden"
    assert root.get(f"/workspaces/{uuid4()}/runners/active") == "403 forbidden"
    assert [each["id"] for each in world.operator.get("/workspaces")["workspaces"]] == [world.id]
    for state, refusal in (
        ("suspended", "409 workspace-suspended"),
        ("deleted", "403 workspace-inactive"),
    ):
        world.rows("select set_workspace(%s, %s)", world.name, state)
        assert world.operator.get(path) == root.get(path) == refusal


def test_active_lists_show_who_was_heard_of_lately(world):
    provisioner = world.provisioner()
    reservation = provisioner.reserve(3)
    busy, assigned = provisioner.start(reservation), provisioner.start(reservation)
    busy.register().claim()
    assigned.enroll()
    world.manual()
    manual = world.manual(["linux", "own"]).claim()

    def active(kind):
        return world.operator.get(f"/workspaces/{world.id}/{kind}/active")[kind]

    assert {(each["provider_runner_id"], each["state"]) for each in active("runners")} == {
        (busy.name, "busy"),
        (assigned.name, "running"),
        (None, "busy"),
    }
    world.clock.advance(61)
    manual.heartbeat()
    assert [each["labels"] for each in active("runners")] == [["linux", "own"]]
    assert [each["id"] for each in active("provisioners")] == [provisioner.id]
    world.clock.advance(60)
    assert active("provisioners") == []


def test_roles_rank(world):
    revoke, body = f"{TOKENS}/{uuid4()}/revoke", {"reason": "why not"}
    observer = world.caller("operator", role="admin-observer")
    operator = world.caller("operator", role="admin-operator")
    assert observer.get(TOKENS).keys() == {"tokens", "next_cursor"}
    assert operator.post(revoke, body, "k") == "404 not-found"
    for caller, method, path, sent, role in [
        (world.operator, "GET", TOKENS, None, "admin-observer"),
        (observer, "POST", revoke, body, "admin-operator"),
        (observer, "POST", f"/workspaces/{world.id}/provisioners/tokens", {}, "admin-operator"),
        (observer, "POST", "/events/job-queued", world.queued_event(world.ids()), "admin-operator"),
        (operator, "POST", TOKENS, body, "admin-owner"),
        (operator, "PATCH", "/admin/runners/settings", {}, "admin-owner"),
    ]:
        assert caller.send(method, path, sent) == "403 forbidden"
        assert caller.response.json()["details"] == {"required_role": role}


def test_installation_tokens_are_made_once_for_a_key_and_audited(world):
    owner, body = world.caller("operator"), {"reason": "a new region", "name": "eu"}
    cursor = 0
    while (page := owner.get("/events", after=cursor, limit=1000))["events"]:
        cursor = page["cursor"]
    assert (
        owner.post(TOKENS, body)
        == owner.post(TOKENS, body, "k" * 257)
        == "400 idempotency-key-required"
    )
    made, twin = world.together(*[lambda: owner.post(TOKENS, body, "k")] * 2)
    assert made == twin
    assert Provisioner(world, made["raw_token"]).id == made["id"]
    assert owner.post(TOKENS, body | {"name": "us"}, "k") == "409 idempotency-key-reused"
    assert world.caller("operator").post(TOKENS, body, "k")["raw_token"] != made["raw_token"]
    for key in ("r", "r", "again"):
        revoked = owner.post(f"{TOKENS}/{made['id']}/revoke", {"reason": "closed"}, key)
        assert revoked["status"] == "revoked"
    assert (
        Caller(world, made["raw_token"]).get("/provisioners/me") == "401 provisioner-token-revoked"
    )
    audit = [event["payload"] for event in owner.get("/events", after=cursor)["events"]]
    assert [each["reason"] for each in audit if each["targetId"] == made["id"]] == [
        "a new region",
        "closed",
    ]
    assert world.events() == []
    world.clock.advance(86_401)
    assert owner.post(TOKENS, body, "k") == "409 idempotency-replay-unavailable"


def test_administrators_page_through_tokens_and_instances(world):
    def pages(path, key, **query):
        while True:
            page = owner.get(path, limit=2, **query)
            yield from page[key]
            if not page["next_cursor"]:
                return
            query["cursor"] = page["next_cursor"]

    owner = world.caller("operator")
    made = [owner.post(TOKENS, {"reason": "paging"}, str(n))["id"] for n in range(5)]
    listed = [token["id"] for token in pages(TOKENS, "tokens", status="active")]
    assert set(made) <= set(listed) and len(set(listed)) == len(listed)

    provisioner, labels = world.installation(world), ["linux", world.name]
    world.enqueue(3)
    reservation = provisioner.poll()["reservations"][0]["reservation_id"]
    provisioner.start().enroll(labels)
    provisioner.start(reservation).enroll(labels)
    provisioner.start(reservation).register(labels)
    provisioner.start(reservation).register(labels).claim()
    world.provisioner().start().enroll(labels)
    path = "/admin/runners/instances"
    runners = list(pages(path, "runners", label=world.name.upper()))
    assert [each["lifecycle_state"] for each in runners] == [
        "claimed",
        "activated",
        "assigned",
        "unassigned",
    ]
    assert list(pages(path, "runners", label=world.name, assignment="unassigned")) == runners[3:]
    assert list(pages(path, "runners", label=world.name, state="failed")) == []
    assert owner.get(path, cursor="x") == owner.get(TOKENS, cursor="x") == "400 invalid-cursor"
