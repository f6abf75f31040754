"""Every route with every kind of token. The routes are read from the application."""

import re
from uuid import uuid4

import pytest
from fastapi.routing import iter_route_contexts

from coordinator.service.auth import Allow

# The kinds of token that a path may take at most. The first match decides, and a route under a new
# prefix falls to the last line. Which of them a route takes is what its `Allow` says.
PEOPLE = {"operator", "client"}
MOST = {
    "/healthz$|/runner-enrollment/exchange$": None,
    "/$|/dashboard/?$|/dashboard/static/": None,
    "/metrics$|/dashboard/": {"operator"},
    "/openapi.json$": PEOPLE | {"provisioner", "runner"},
    "/provisioners/": {"provisioner"},
    "/runner-control/": {"control"},
    "/runner-presence$": {"presence"},
    "/runners/register$": {"runner", "activation"},
    "/runners/jobs/request$": {"session"},
    "/runners/jobs/": {"lease"},
    "/workspaces|/admin/|/events|/job-executions/|/runner-sessions/": {"operator"},
    "/v1/": PEOPLE | {"attempt", "lease"},
    "": PEOPLE,
}


def declared_kinds(dependant):
    found = [dependant.call.kinds] if isinstance(dependant.call, Allow) else []
    return found + [kinds for each in dependant.dependencies for kinds in declared_kinds(each)]


def routes(app):
    for route in iter_route_contexts(app.routes):
        most = next(kinds for prefix, kinds in MOST.items() if re.match(prefix, route.path))
        declared = declared_kinds(route.dependant)
        if most is None:
            assert not declared
        else:
            assert declared, f"{route.path} needs no token"
            assert declared[0] <= most, f"{route.path} takes too many kinds of token"
        path = re.sub(r"{(id|receipt)}", "0", route.path)
        path = re.sub(r"{.*?}", str(uuid4()), path)
        for method in route.methods:
            yield method, path, declared[0] if declared else None


@pytest.mark.slow
def test_every_route_takes_its_own_kinds_of_token_and_no_other(world):
    tokens = world.token_of_each_kind()
    everything = list(routes(world.service.app))
    assert len(everything) >= len(world.service.app.openapi()["paths"]) > 35
    assert set().union(*(kinds or () for *_, kinds in everything)) <= {kind for kind, _ in tokens}
    revoked = world.service.token("operator")
    world.rows("select revoke_token(id) from tokens where prefix = %s", revoked[:12])
    headers = [(kind, f"bEaReR {secret}") for kind, secret in tokens]
    headers += [("none", ""), ("unknown", "Bearer co_op_unknown"), ("revoked", f"Bearer {revoked}")]
    wrong = []
    with world.without_waiting():
        for method, path, kinds in everything:
            for kind, header in headers:
                # A body that no route takes: the token is judged first, and nothing is changed.
                response = world.http.request(
                    method,
                    path,
                    headers={"Authorization": header, "Content-Type": "application/json"},
                    content=None if method == "GET" else "{",
                )
                allowed = kinds is None or kind in kinds
                if (response.status_code != 401) != allowed or response.status_code >= 500:
                    wrong.append((method, path, kind, response.status_code))
    assert wrong == []


def test_the_header_must_be_well_formed(world):
    secret = world.operator.secret
    for header in (secret, f"Basic {secret}", f"Bearer  {secret}", "Bearer", b"Bearer \xff"):
        response = world.http.get("/workspaces", headers={"Authorization": header})
        assert (response.status_code, response.json()) == (401, {"code": "unauthorized"})
    assert world.http.get("/workspaces", params={"token": secret}).status_code == 401


def test_no_secret_is_stored(world):
    secrets = [secret for _, secret in world.token_of_each_kind()]
    admin = world.caller("operator")
    secrets.append(
        admin.post("/admin/runners/provisioner-tokens", {"reason": "r"}, "k")["raw_token"]
    )
    tables = world.rows("select tablename from pg_tables where schemaname = 'coordinator'")
    stored = "".join(
        row[0] for (name,) in tables for row in world.rows(f"select t::text from {name} t")
    )
    assert secrets[0][:12] in stored
    assert [secret for secret in secrets if secret in stored] == []
