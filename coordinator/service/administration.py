"""Administering the installation's own provisioners."""

from datetime import timedelta
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query

from coordinator.runners import management_dto as dto
from coordinator.service.auth import Operator, Principal
from coordinator.service.backend import Db
from coordinator.service.errors import ApiError
from coordinator.service.protocol import PathId, ProtocolRoute
from coordinator.service.token_secrets import answer_with_secret, rotate

router = APIRouter(prefix="/admin/runners", tags=["administration"], route_class=ProtocolRoute)


class InstallationTokenBody(dto.CreateAdministratorProvisionerTokenBody, extra="forbid"):
    """Unlike the protocol's, it refuses an unknown key."""


def _role(least: str) -> Any:
    async def check(caller: Operator) -> Principal:
        if caller.workspace_id:
            raise ApiError(403, "forbidden", details={"required_role": least})
        caller.require(least)
        return caller

    return Depends(check)


async def _required_key(key: Annotated[str, Header(alias="Idempotency-Key")] = "") -> str:
    if not 0 < len(key.strip()) <= 256:
        raise ApiError(400, "idempotency-key-required")
    return key.strip()


RequiredIdempotencyKey = Annotated[str, Depends(_required_key)]


@router.get(
    "/provisioner-tokens",
    response_model=dto.ListAdministratorProvisionerTokensResponse,
    dependencies=[_role("admin-observer")],
)
async def list_installation_tokens(
    query: Annotated[dto.ListAdministratorProvisionerTokensQuery, Query()], db: Db
) -> Any:
    return await db.answer(
        "installation_tokens", max_rows=query.limit, cursor=query.cursor, status=query.status
    )


@router.post(
    "/provisioner-tokens",
    response_model=dto.CreateAdministratorProvisionerTokenResponse,
    status_code=201,
)
async def create_installation_token(
    caller: Annotated[Principal, _role("admin-owner")],
    key: RequiredIdempotencyKey,
    body: InstallationTokenBody,
    db: Db,
) -> Any:
    """For a day, the same key and body give the same token and secret."""
    return await answer_with_secret(
        db,
        caller,
        "create_installation_token",
        "provisioner",
        key=key,
        reason=body.reason,
        name=body.name,
        ttl=body.ttl_seconds and timedelta(seconds=body.ttl_seconds),
    )


@router.post("/provisioner-tokens/{token_id}/rotate", response_model=dto.RotateTokenResponse)
async def rotate_installation_token(
    caller: Annotated[Principal, _role("admin-owner")],
    key: RequiredIdempotencyKey,
    token_id: PathId,
    body: dto.RotateInstallationTokenBody,
    db: Db,
) -> Any:
    """Give it a new secret. For a day, the same key and body give the same one."""
    return await rotate(db, caller, "provisioner", body, id=token_id, key=key, reason=body.reason)


@router.post(
    "/provisioner-tokens/{token_id}/revoke",
    response_model=dto.RevokeAdministratorProvisionerTokenResponse,
)
async def revoke_installation_token(
    caller: Annotated[Principal, _role("admin-operator")],
    key: RequiredIdempotencyKey,
    token_id: PathId,
    body: dto.RevokeAdministratorProvisionerTokenBody,
    db: Db,
) -> Any:
    return await db.answer(
        "revoke_installation_token",
        actor=caller.token_id,
        key=key,
        id=token_id,
        reason=body.reason,
    )


@router.get(
    "/instances",
    response_model=dto.ListRunnerAdministratorInstancesResponse,
    dependencies=[_role("admin-observer")],
)
async def list_installation_instances(
    query: Annotated[dto.ListRunnerAdministratorInstancesQuery, Query()], db: Db
) -> Any:
    filters = query.model_dump(exclude={"limit"})
    return await db.answer("installation_instances", max_rows=query.limit, **filters)


@router.get("/settings", response_model=dto.RunnerSettings, dependencies=[_role("admin-observer")])
async def read_runner_settings(db: Db) -> Any:
    return await change_runner_settings(dto.RunnerSettings(), db)


@router.patch("/settings", response_model=dto.RunnerSettings, dependencies=[_role("admin-owner")])
async def change_runner_settings(body: dto.RunnerSettings, db: Db) -> Any:
    """A setting that is left out stays as it is."""
    settings = await db.row("configure_runners", **body.model_dump())
    return {name: settings[name] for name in dto.RunnerSettings.model_fields}
