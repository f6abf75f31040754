"""A token's new secret, and what becomes of its old ones."""

import json
from datetime import timedelta
from hashlib import sha256
from uuid import uuid4

import psycopg
import pytest

from tests.protocol.world import Caller, Provisioner
from tests.support.command import run_inline
from tests.support.proxy import Proxy

ADMIN = "/admin/runners/provisioner-tokens"
ROUTES = {"provisioner": "provisioners/tokens", "runner": "runners/manual-registration-tokens"}
ROTATE = "select secret from rotate_token(%s, %s::interval, %s::interval)"


def create(world, kind="provisioner", ttl=None):
    made = world.row("select * from create_token(%s, %s, ttl => %s)", kind, world.name, ttl)
    return made.id, made.secret


def rotate(world, id, overlap=None, ttl=None):
    return world.value(ROTATE, id, overlap, ttl)


def look_up(world, secret):
    return world.row("select * from authenticate(%s)", sha256(secret.encode()).hexdigest())


def statuses(world, *secrets):
    return [look_up(world, secret).status for secret in secrets]


def listed(world, id):
    return world.row("select * from tokens where id = %s", id)


@pytest.mark.parametrize(
    ("kind", "confined", "settings"),
    [
        ("operator", False, {"role": "admin-observer"}),
        ("operator", True, {}),
        ("client", True, {"max_priority": "batch"}),
        ("provisioner", False, {}),
        ("provisioner", True, {}),
        ("runner", True, {}),
    ],
)
def test_both_secrets_are_the_same_token_for_an_hour(world, kind, confined, settings):
    old = world.service.token(kind, world.name if confined else None, **settings)
    before = look_up(world, old)
    new = rotate(world, before.id)
    assert new != old and new.split("_")[:2] == old.split("_")[:2]
    world.clock.advance(3599)
    assert look_up(world, old) == look_up(world, new) == before
    world.clock.advance(1)
    assert look_up(world, new) == before
    assert look_up(world, old)[:2] == ("expired", before.id)


def test_a_further_rotation_shortens_overlaps_and_lengthens_none(world):
    id, first = create(world)
    second = rotate(world, id, "10s")
    third = rotate(world, id, "1 day")
    world.clock.advance(10)
    assert statuses(world, first, second, third) == ["expired", "active", "active"]
    fourth = rotate(world, id, "1 day")
    assert statuses(world, first, second, third) == ["expired", "active", "active"]
    fifth = rotate(world, id, "0")
    assert statuses(world, second, third, fourth, fifth) == [*["expired"] * 3, "active"]


def test_a_new_ttl_is_for_the_new_secret_alone(world):
    id, first = create(world, ttl="60s")
    expiry = listed(world, id).expires_at
    second = rotate(world, id)
    assert listed(world, id).expires_at == listed(world, id).overlap_ends_at == expiry
    third = rotate(world, id, ttl="120s")
    world.clock.advance(60)
    assert statuses(world, first, second, third) == ["expired", "expired", "active"]
    world.clock.advance(60)
    with pytest.raises(psycopg.DataError, match="has expired: give it a new ttl"):
        rotate(world, id)
    fourth = rotate(world, id, ttl="1 day")
    assert statuses(world, third, fourth) == ["expired", "active"]


def test_revoking_ends_every_secret_for_good(world):
    id, old = create(world)
    new = rotate(world, id)
    world.rows("select revoke_token(%s)", id)
    assert statuses(world, old, new) == ["revoked", "revoked"]
    assert (listed(world, id).old_prefixes, listed(world, id).overlap_ends_at) == (
        [],
        world.clock.now,
    )
    with pytest.raises(psycopg.DataError, match="is revoked"):
        rotate(world, id, ttl="1 day")


def test_bad_arguments_change_nothing(world):
    id, secret = create(world)
    session = look_up(world, world.manual().secret).id
    for which, arguments, message in [
        (id, ", '-1s'", "must not be negative"),
        (id, ", '31 days'", "limit of 30 days"),
        (id, ", ttl => '0'", "must be positive"),
        (id, ", hash => repeat('a', 64)", "go together"),
        (id, ", hash => 'ab', prefix => 'co_pt_'", "go together"),
        (uuid4(), "", "there is no token"),
        (session, "", "there is no token"),
    ]:
        with pytest.raises(psycopg.Error, match=message):
            world.rows(f"select rotate_token(%s{arguments})", which)
    assert (listed(world, id).prefix, listed(world, id).rotated_at) == (secret[:12], None)


def test_rotations_at_once_take_turns(world):
    id, first = create(world)
    with world.transaction() as one, world.transaction() as other:
        second = one.execute(ROTATE, [id, "10s", None]).fetchone().secret
        waiting = world.blocked(other.execute, ROTATE, [id, "20s", None])
        assert statuses(world, first) == ["active"]
        one.commit()
        third = waiting.result().fetchone().secret
    world.clock.advance(10)
    assert statuses(world, first, second, third) == ["expired", "active", "active"]
    world.clock.advance(10)
    assert statuses(world, second, third) == ["expired", "active"]


def test_the_view_says_whether_an_old_secret_is_in_use_and_changes_tell_of_it(world):
    id, old = create(world)
    look_up(world, old)
    now = world.clock.advance(20)
    new = rotate(world, id, "60s")
    look_up(world, new)
    row = listed(world, id)
    assert (row.prefix, row.old_prefixes, row.old_secret_seen_at) == (new[:12], [old[:12]], None)
    assert (row.rotated_at, row.overlap_ends_at) == (now, now + timedelta(seconds=60))
    for prefixes in ([old[:12]], []):
        now = world.clock.advance(30)
        look_up(world, old)
        row = listed(world, id)
        assert (row.old_secret_seen_at, row.old_prefixes) == (now, prefixes)
    changed = world.rows("select setting from changes where name = %s order by id", str(id))
    assert [row.setting for row in changed] == ["kind", "rotated_at", "overlap_ends_at"]


def test_old_secrets_are_kept_as_long_as_their_token(lone_world):
    world = lone_world
    (kept, old), (revoked, _) = create(world), create(world)
    rotate(world, kept)
    rotate(world, revoked)
    world.rows("select revoke_token(%s)", revoked)
    world.rows("select _prune_dead_tokens(%s)", world.clock.advance(31 * 86400))
    assert world.rows("select token_id from _old_secret") == [(kept,)]
    assert look_up(world, old)[:2] == ("expired", kept)


def test_a_provisioner_keeps_its_machines_and_their_runners_notice_nothing(world):
    provisioner = world.provisioner()
    machine = provisioner.start(provisioner.reserve())
    session = machine.register()
    world.clock.advance(1)
    renewed = Provisioner(world, rotate(world, provisioner.id, "0"))
    assert provisioner.poll() == "401 provisioner-token-expired"
    assert renewed.id == provisioner.id
    lease = session.claim()
    [known] = renewed.reconcile(machine.name)["runners"]
    assert known["desired_intent"] == "keep"
    assert lease.heartbeat() is False


def test_a_manual_runners_sessions_end_with_the_overlap_and_its_job_runs_on(world):
    id, old = create(world, "runner")
    before = world.register(old)
    world.enqueue(1)
    lease = before.claim()
    world.clock.advance(1)
    new = rotate(world, id, "30s")
    now = world.clock.advance(1)
    assert before.claim() is None
    assert listed(world, id).old_secret_seen_at == now
    during = world.register(old)
    assert during.claim() is None
    world.clock.advance(29)
    world.enqueue(1)
    assert before.claim() == during.claim() == "401 unauthorized"
    assert world.register(old) == "401 registration-token-expired"
    assert world.register(new).claim().heartbeat() is False
    assert lease.heartbeat() is False
    lease.finish()
    assert [state for state, *_ in world.history()] == ["completed"]


def test_v1_and_the_gateway_take_an_old_secret_until_its_overlap_ends(world):
    id, old = create(world, "client")
    new = rotate(world, id, "5s")

    def refused(secret):
        http = world.service.client(secret)
        return [
            response.status_code == 401
            for response in (
                http.get("/v1/workspaces"),
                http.post("/inference/v1/chat/completions", json={"model": "none"}),
            )
        ]

    assert refused(old) == [False, False]
    world.clock.advance(5)
    assert (refused(old), refused(new)) == ([True, True], [False, False])


@pytest.mark.parametrize("kind", ROUTES)
def test_a_workspaces_operator_rotates_only_what_it_can_create(world, kind):
    id, old = create(world, kind)
    base = f"/workspaces/{world.id}/{ROUTES[kind]}"
    path, neighbour = f"{base}/{id}/rotate", world.neighbour()
    others = [create(world, other)[0] for other in {"operator", "client", *ROUTES} - {kind}]
    others += [create(neighbour, kind)[0], look_up(world, world.service.token("provisioner")).id]
    for other in others:
        assert world.operator.post(f"{base}/{other}/rotate", {}) == "404 not-found"
    for caller in (neighbour.operator, world.caller("operator", role="admin-observer")):
        assert caller.post(path, {}) == "403 forbidden"
    for bad in ({"overlap": 0}, {"overlap_seconds": -1}, {"ttl_seconds": 0}):
        assert world.operator.post(path, bad) == "400 validation-error"
    assert listed(world, id).rotated_at is None

    body = {"overlap_seconds": 0, "ttl_seconds": 60}
    answer = world.operator.post(path, body, "key")
    assert world.operator.post(path, body, "key") == answer
    assert world.operator.post(path, {}, "key") == "409 idempotency-key-reused"
    assert statuses(world, old, answer["raw_token"]) == ["expired", "active"]
    assert answer["raw_token"].split("_")[:2] == old.split("_")[:2]
    assert listed(world, id).expires_at == world.clock.now + timedelta(seconds=60)
    without_key = [world.operator.post(path, {})["raw_token"] for _ in range(2)]
    assert statuses(world, *set(without_key)) == ["active", "active"]
    assert world.operator.post(path, body, "key") == "409 idempotency-replay-unavailable"


def test_an_installation_provisioners_token_takes_an_owner_and_a_reason(world):
    owner, body = world.caller("operator"), {"reason": "yearly"}
    made = owner.post(ADMIN, body, "create")
    path = f"{ADMIN}/{made['id']}/rotate"
    for caller in (world.operator, world.caller("operator", role="admin-operator")):
        assert caller.post(path, body, "key") == "403 forbidden"
    owners_id = look_up(world, owner.secret).id
    for other in (owners_id, create(world)[0]):
        assert owner.post(f"{ADMIN}/{other}/rotate", body, "key") == "404 not-found"
    assert owner.post(path, {}, "key") == "400 validation-error"
    assert owner.post(path, body) == "400 idempotency-key-required"
    for route in ("rotate_token", "rotate_fleet_token"):
        call = {"arguments": {"id": str(owners_id)}}
        assert owner.post(f"/v1/sql/functions/{route}", call) == "403 not-authorized"

    answer = owner.post(path, body, "key")
    assert owner.post(path, body, "key") == answer
    assert Provisioner(world, answer["raw_token"]).id == made["id"]
    commands = "select payload ->> 'command' from _event where payload ->> 'targetId' = %s"
    assert sorted(command for (command,) in world.rows(commands, made["id"])) == [
        "runners.provisioner_token.create",
        "runners.provisioner_token.rotate",
    ]
    # Neither replay could give a secret that works.
    assert owner.post(ADMIN, body, "create") == "409 idempotency-replay-unavailable"
    renewed = Caller(world, rotate(world, owners_id))
    assert renewed.post(path, body, "key") == "409 idempotency-replay-unavailable"


def test_the_command_prints_the_one_new_secret_though_its_answer_was_lost(world):
    def run(*arguments):
        return run_inline(["token", *arguments, "--dsn", proxy.dsn]).stdout

    id, first = create(world, "runner")
    with Proxy(world.service.dsn) as proxy:
        proxy.drop_reply("rotate_token")
        [second] = run("rotate", id, "--overlap", "10m").splitlines()
        assert len([each for each in proxy.statements if "rotate_token" in str(each)]) == 2
        assert second.startswith("co_mrt_") and len(second) == len(first)
        assert listed(world, id).old_prefixes == [first[:12]]
        assert listed(world, id).overlap_ends_at == world.clock.now + timedelta(minutes=10)
        assert statuses(world, first, second) == ["active", "active"]
        assert "OLD SECRET SEEN AT" in run("list", "--workspace", world.name)

        third = json.loads(run("rotate", first, "--overlap", "0", "--ttl", "1h", "--json"))
        assert third["id"] == str(id)
        assert statuses(world, first, second, third["secret"]) == ["expired", "expired", "active"]
        assert listed(world, id).expires_at == world.clock.now + timedelta(hours=1)
        assert not [each for each in (first, second) if each in str(proxy.statements)]
