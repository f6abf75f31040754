"""Secrets that are never stored, and yet are shown again to an operator who repeats its call."""

import base64
import hmac
import secrets
from datetime import timedelta
from typing import Any

from coordinator.runners.management_dto import RotateTokenBody
from coordinator.service.auth import Principal, hash_of
from coordinator.service.backend import Backend
from coordinator.service.errors import ApiError

_PREFIXES = {"provisioner": "co_pt_", "runner": "co_mrt_"}
_SHOWN = 12


async def answer_with_secret(
    db: Backend, caller: Principal, function: str, kind: str, /, **arguments: Any
) -> Any:
    """Call a SQL function that takes a new secret's hash, and add the secret to its answer."""
    salt = secrets.token_hex()
    secret = _derive(caller, kind, salt)
    token = await db.answer(
        function,
        actor=caller.token_id,
        hash=hash_of(secret),
        prefix=secret[:_SHOWN],
        salt=salt,
        **arguments,
    )
    secret = _derive(caller, kind, token["salt"])
    if secret[:_SHOWN] != token["prefix"]:  # that token or the caller's has been rotated since
        raise ApiError(409, "idempotency-replay-unavailable")
    return token | {"raw_token": secret}


async def rotate(
    db: Backend, caller: Principal, kind: str, body: RotateTokenBody, **arguments: Any
) -> Any:
    return await answer_with_secret(
        db,
        caller,
        "rotate_fleet_token",
        kind,
        kind=kind,
        overlap=None if body.overlap_seconds is None else timedelta(seconds=body.overlap_seconds),
        ttl=body.ttl_seconds and timedelta(seconds=body.ttl_seconds),
        **arguments,
    )


def _derive(caller: Principal, kind: str, salt: str) -> str:
    """It takes both the operator's secret, which is never stored, and the salt, never shown."""
    digest = hmac.digest(caller.secret.encode(), salt.encode(), "sha256")
    return _PREFIXES[kind] + base64.urlsafe_b64encode(digest).decode().rstrip("=")
