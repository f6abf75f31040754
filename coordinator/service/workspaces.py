"""Managing a workspace: its provisioners' and manual runners' tokens, and what is active in it."""

from datetime import timedelta
from typing import Annotated, Any

from fastapi import APIRouter, Depends

from coordinator.db.operations import Call
from coordinator.runners import management_dto as dto
from coordinator.service.auth import Operator, Principal
from coordinator.service.backend import Backend, Db
from coordinator.service.errors import ApiError
from coordinator.service.protocol import IdempotencyKey, PathId, ProtocolRoute, call_key
from coordinator.service.token_secrets import rotate

router = APIRouter(prefix="/workspaces", tags=["workspaces"], route_class=ProtocolRoute)

_PROVISIONER_TOKENS = "/{workspace_id}/provisioners/tokens"
_RUNNER_TOKENS = "/{workspace_id}/runners/manual-registration-tokens"


class TokenBody(dto.CreateProvisionerTokenBody, extra="forbid"):
    """The protocol would drop an unknown key, and a mistyped lifetime would then be for ever."""


async def _active_workspace(caller: Operator, workspace_id: PathId, db: Db) -> str:
    found = await db.read("workspaces", id=workspace_id)
    if not found or caller.workspace_id not in (None, found[0]["id"]):
        raise ApiError(403, "forbidden")
    if found[0]["state"] == "deleted":
        raise ApiError(403, "workspace-inactive")
    if found[0]["state"] == "suspended":
        raise ApiError(409, "workspace-suspended")
    return workspace_id


Workspace = Annotated[str, Depends(_active_workspace)]


async def _create(
    db: Backend, caller: Principal, workspace: str, kind: str, body: TokenBody
) -> Any:
    caller.require("admin-operator")
    arguments = {
        "workspace": workspace,
        "kind": kind,
        "actor": caller.token_id,
        "name": body.name,
        "ttl": body.ttl_seconds and timedelta(seconds=body.ttl_seconds),
    }
    [row] = await db.run(Call("create_workspace_token", arguments, repeatable=False))
    return row["create_workspace_token"]


async def _rotate(
    db: Backend,
    caller: Principal,
    workspace: str,
    kind: str,
    id: str,
    body: dto.RotateTokenBody,
    key: str | None,
) -> Any:
    caller.require("admin-operator")
    return await rotate(db, caller, kind, body, workspace=workspace, id=id, key=call_key(key))


async def _revoke(db: Backend, caller: Principal, workspace: str, kind: str, id: str) -> Any:
    caller.require("admin-operator")
    return await db.answer(
        "revoke_workspace_token", workspace=workspace, kind=kind, id=id, actor=caller.token_id
    )


@router.get("", response_model=dto.WorkspacesResponse)
async def list_workspaces(caller: Operator, db: Db) -> Any:
    """The workspaces that this token covers."""
    rows = await db.read("workspaces", "name", id=caller.workspace_id)
    return {"workspaces": [row | {"id": str(row["id"])} for row in rows]}


@router.post(
    _PROVISIONER_TOKENS, response_model=dto.CreateProvisionerTokenResponse, status_code=201
)
async def create_provisioner_token(
    caller: Operator, workspace: Workspace, body: TokenBody, db: Db
) -> Any:
    return await _create(db, caller, workspace, "provisioner", body)


@router.get(_PROVISIONER_TOKENS, response_model=dto.ListProvisionerTokensResponse)
async def list_provisioner_tokens(workspace: Workspace, db: Db) -> Any:
    return {"tokens": await db.value("workspace_tokens", workspace=workspace, kind="provisioner")}


@router.post(_PROVISIONER_TOKENS + "/{token_id}/rotate", response_model=dto.RotateTokenResponse)
async def rotate_provisioner_token(
    caller: Operator,
    workspace: Workspace,
    token_id: PathId,
    body: dto.RotateTokenBody,
    db: Db,
    key: IdempotencyKey = None,
) -> Any:
    """Give it a new secret. For a day, the same key and body give the same one."""
    return await _rotate(db, caller, workspace, "provisioner", token_id, body, key)


@router.post(_PROVISIONER_TOKENS + "/{token_id}/revoke", response_model=dto.ProvisionerToken)
async def revoke_provisioner_token(
    caller: Operator, workspace: Workspace, token_id: PathId, db: Db
) -> Any:
    return await _revoke(db, caller, workspace, "provisioner", token_id)


@router.get(
    "/{workspace_id}/provisioners/active", response_model=dto.ListActiveProvisionersResponse
)
async def list_active_provisioners(workspace: Workspace, db: Db) -> Any:
    """Those that were heard of in the last 120 s."""
    return await db.value("active_provisioners", workspace=workspace)


@router.post(
    _RUNNER_TOKENS, response_model=dto.CreateManualRegistrationTokenResponse, status_code=201
)
async def create_runner_token(
    caller: Operator, workspace: Workspace, body: TokenBody, db: Db
) -> Any:
    return await _create(db, caller, workspace, "runner", body)


@router.get(_RUNNER_TOKENS, response_model=dto.ListManualRegistrationTokensResponse)
async def list_runner_tokens(workspace: Workspace, db: Db) -> Any:
    tokens = await db.value("workspace_tokens", workspace=workspace, kind="runner")
    return {"manual_registration_tokens": tokens}


@router.post(_RUNNER_TOKENS + "/{token_id}/rotate", response_model=dto.RotateTokenResponse)
async def rotate_runner_token(
    caller: Operator,
    workspace: Workspace,
    token_id: PathId,
    body: dto.RotateTokenBody,
    db: Db,
    key: IdempotencyKey = None,
) -> Any:
    """Give it a new secret. For a day, the same key and body give the same one."""
    return await _rotate(db, caller, workspace, "runner", token_id, body, key)


@router.post(_RUNNER_TOKENS + "/{token_id}/revoke", response_model=dto.ManualRegistrationToken)
async def revoke_runner_token(
    caller: Operator, workspace: Workspace, token_id: PathId, db: Db
) -> Any:
    return await _revoke(db, caller, workspace, "runner", token_id)


@router.get("/{workspace_id}/runners/active", response_model=dto.ActiveRunnersResponse)
async def list_active_runners(workspace: Workspace, db: Db) -> Any:
    """Those that were heard of in the last 60 s."""
    return await db.value("active_runners", workspace=workspace)
