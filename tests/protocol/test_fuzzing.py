"""Schemathesis against the published description, with valid and invalid requests."""

import os
from unittest import SkipTest

import pytest
import schemathesis
from fastapi.routing import iter_route_contexts
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis.errors import Unsatisfiable
from schemathesis import GenerationMode, checks
from schemathesis.core.failures import FailureGroup
from schemathesis.specs.openapi import checks as openapi

from tests.protocol.test_access import declared_kinds

EXAMPLES = int(os.environ.get("COORDINATOR_FUZZ_EXAMPLES", "8"))
CHECKS = [
    checks.not_a_server_error,
    openapi.status_code_conformance,
    openapi.content_type_conformance,
    openapi.response_headers_conformance,
    openapi.response_schema_conformance,
    openapi.negative_data_rejection,
]


def fuzz(world, operation, mode, tokens, real_ids, statuses):
    @seed(5)
    @settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode))
    def run(case):
        if mode is GenerationMode.POSITIVE:  # or few requests would get past a 403 or a 404
            for name in real_ids.keys() & (case.path_parameters or {}).keys():
                case.path_parameters[name] = real_ids[name]
        secret = tokens[len(statuses) % len(tokens)]
        response = case.call(world.service.url, headers={"Authorization": f"Bearer {secret}"})
        statuses.append(response.status_code)
        case.validate_response(response, checks=CHECKS)

    run()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_schemathesis_finds_nothing(lone_world):
    world = lone_world
    description = world.http.get(
        "/openapi.json", headers={"Authorization": f"Bearer {world.operator.secret}"}
    ).json()
    config = schemathesis.Config.from_dict({"generation": {"with-security-parameters": False}})
    schema = schemathesis.openapi.from_dict(description, config=config)
    world.configure(installation_workspaces=[world.name])
    tokens = world.token_of_each_kind()
    real_ids = {"workspace_id": world.id, "job_id": world.lease.claimed["job_id"]}
    succeeded, failures = 0, []
    routes = [
        each for each in iter_route_contexts(world.service.app.routes) if each.include_in_schema
    ]
    with world.without_waiting():
        for route in routes:
            [kinds, *_] = declared_kinds(route.dependant) or [{"client"}]
            fitting = [secret for kind, secret in tokens if kind in kinds]
            for method in route.methods:
                operation, statuses = schema[route.path_format][method], []
                for mode in GenerationMode:
                    try:
                        fuzz(world, operation, mode, fitting, real_ids, statuses)
                    except (Unsatisfiable, SkipTest):  # it takes nothing that could be invalid
                        assert mode is GenerationMode.NEGATIVE
                    except FailureGroup as failure:
                        failures.append(f"{method} {route.path}: {failure.message}")
                succeeded += min(statuses) < 300
    assert not failures, "\n\n".join(failures)
    assert succeeded > len(routes) / 2
