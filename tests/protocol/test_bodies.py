"""Bad bodies get the protocol's errors, and the largest good ones are served."""

import json

import pytest

from tests.protocol.world import INSTANCES, template

POLL = "/provisioners/demand/poll"
JSON = "application/json"


def test_bad_bodies_get_the_protocols_errors(world):
    secret = world.provisioner().secret
    good = json.dumps({"max_reservations": 0, "templates": [template(key="KEY")]}).encode()
    for content_type, body, expected in [
        (JSON, good, (200, None)),
        ("Application/JSON; charset=utf-8", b"\xef\xbb\xbf" + good + b"\r\n", (200, None)),
        (JSON, b"", (400, "empty-json-body")),
        (JSON, b"{", (400, "invalid-json-body")),
        (JSON, b'"\xff"', (400, "invalid-json-body")),
        (JSON, b"NaN", (400, "invalid-json-body")),
        (JSON, b"[" * 100_000, (400, "invalid-json-body")),
        (JSON, good.replace(b"KEY", rb"\ud800"), (400, "invalid-json-body")),
        (JSON, good.replace(b"KEY", rb"\u0000"), (400, "validation-error")),
        (JSON, good.replace(b": 0,", b": 1e999,"), (400, "validation-error")),
        (JSON, good.replace(b": 0,", b": " + b"9" * 5000 + b","), (400, "invalid-json-body")),
        (JSON, b"null", (400, "validation-error")),
        (None, b"", (400, "validation-error")),
        ("text/plain", good, (415, "invalid-media-type")),
        (JSON, good + b" " * 2**20, (413, "body-too-large")),
        (JSON, iter([good, b" " * 2**20]), (413, "body-too-large")),
    ]:
        headers = {"Authorization": f"Bearer {secret}"}
        headers |= {"Content-Type": content_type} if content_type else {}
        response = world.http.post(POLL, content=body, headers=headers)
        assert (response.status_code, response.json().get("code")) == expected, str(body)[:99]


def test_a_validation_error_names_the_part_and_the_field(world):
    provisioner = world.provisioner()
    assert provisioner.poll(template(["a b"])) == "400 validation-error"
    assert provisioner.response.json()["message"].startswith("[body] templates/0/labels/0: ")
    machine = provisioner.start()
    machine.exchange()
    assert machine.activation(wait=0) == "400 validation-error"
    assert machine.control.response.json()["message"].startswith("[querystring] wait_seconds")
    assert provisioner.get(POLL) == "404 not-found"


def test_a_heartbeat_may_have_no_body_or_null(world):
    world.enqueue()
    lease = world.manual().claim()
    headers = {"Authorization": f"Bearer {lease.secret}", "Content-Type": JSON}
    assert world.http.post(f"{lease.path}/heartbeat", content="null", headers=headers).is_success
    assert lease.heartbeat() is lease.heartbeat({}) is False
    assert lease.heartbeat({"more": 1}) == "400 validation-error"


@pytest.mark.slow
def test_the_largest_requests_are_served(world):
    provisioner = world.provisioner()
    world.enqueue(1000)
    templates = [template(["linux", f"kind-{n}"], 1, str(n)) for n in range(1000)]
    [made] = provisioner.poll(*templates, budget=1000)["reservations"]
    assert made["count"] == 1000
    assert len(provisioner.batch(*[made["reservation_id"]] * 500)["runner_instances"]) == 500
    names = [str(n) for n in range(5000)]
    event = provisioner.event("", "running", reservation_id=made["reservation_id"])
    events = [event | {"provider_runner_id": name} for name in names[:1000]]
    assert provisioner.post(f"{INSTANCES}/report", {"events": events})["accepted"] == 1000
    runners = provisioner.reconcile(*names)["runners"]
    assert sum(runner["reservation_id"] is not None for runner in runners) == 500
    world.rows("select revoke_token(%s)", provisioner.id)
    assert world.demand().reserved == 0
