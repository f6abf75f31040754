"""The provisioner's calls to the service, and the token that it makes them with."""

import contextlib
import logging
import math
import time
from typing import Any

from coordinator.db.http.session import Request, Session, TokenLapsed
from coordinator.errors import DatabaseUnavailable, NotAuthorized, Unauthenticated
from coordinator.runners.token_file import TokenFile

log = logging.getLogger("coordinator.provisioner")

_INSTANCES = "provisioners/runner-instances"
_SLOW_SECONDS = 3.0


class Link:
    def __init__(self, session: Session, token: TokenFile, *, any_identity: bool) -> None:
        self.url = session.url
        self.refusal: TokenLapsed | NotAuthorized | None = None
        """Why the service takes no orders under this token, for as long as that lasts."""
        self.broke_at = -math.inf
        """When the service was last away or slow, so that it may not have heard the runners."""
        self._session = session
        self._token = token
        self._any_identity = any_identity
        self._identity = ""
        self._workspace_id: str | None = None
        self._tried = token.secret

    @property
    def cut_off(self) -> bool:
        """Whether no new secret can help."""
        refusal = self.refusal
        return isinstance(refusal, TokenLapsed) and (refusal.revoked or not self._token.path)

    async def identify(self) -> str:
        """Also under a lapsed token, whose machines may still be up."""
        answer = await self._session.apost(f"{_INSTANCES}/statuses", {"machines": []}, retry_for=30)
        self._identity, self._workspace_id = str(answer["id"]), answer["workspace_id"]
        return self._identity

    async def poll(self, request: dict[str, Any]) -> Any:
        try:
            timeout = request["wait_seconds"] + 15
            return await self._session.apoll(
                Request("POST", "provisioners/demand/poll", request, timeout=timeout)
            )
        except DatabaseUnavailable:
            self.broke_at = time.monotonic()
            raise
        except NotAuthorized as error:
            if self._workspace_id:
                raise
            cure = "`coordinator workspace policy --serve` names the workspaces that it may serve"
            raise NotAuthorized(f"{error}: {cure}") from None

    async def record(self, kind: str, instances: list[dict[str, Any]]) -> list[dict[str, Any]]:
        request = {"provider_kind": kind, "runner_instances": instances}
        answer = await self._session.apost(f"{_INSTANCES}/batch", request)
        return list(answer["runner_instances"])

    async def survey(self, request: dict[str, Any]) -> list[dict[str, Any]]:
        """The machines' statuses. While there is a `refusal`, nothing else comes of it."""
        began, answer = time.monotonic(), None
        try:
            await self._take_new_secret()
            try:
                answer = await self._session.apost(f"{_INSTANCES}/survey", request)
            except (TokenLapsed, NotAuthorized) as error:
                self._note(error)
                names = {"machines": request["machines"]}
                answer = await self._session.apost(f"{_INSTANCES}/statuses", names)
            else:
                self._note(None)
            return list(answer["machines"])
        finally:
            if answer is None or time.monotonic() - began > _SLOW_SECONDS:
                self.broke_at = time.monotonic()

    def _note(self, refusal: TokenLapsed | NotAuthorized | None) -> None:
        changed, self.refusal = str(refusal) != str(self.refusal), refusal
        if changed and refusal:
            then = "then exit" if self.cut_off else "and go on when the token works again"
            log.error("%s: will stop each machine once it has no job, %s", refusal, then)
        elif changed:
            log.info("the token works again")

    async def _take_new_secret(self) -> None:
        """A secret is tried first, so that a mistake in the file costs nothing."""
        if (secret := self._token.reread()) == self._tried:
            return
        path = self._token.path
        with contextlib.closing(Session(self.url, secret, 1)) as trial:
            try:
                me = await trial.asend(Request("GET", "provisioners/me"))
            except (Unauthenticated, NotAuthorized) as error:
                log.warning("the new secret in %s is not used: %s", path, error)
            else:
                same_scope = me.get("workspace_id") == self._workspace_id
                if me["id"] == self._identity or (self._any_identity and same_scope):
                    self._session.token = secret
                    log.info("using the new secret in %s", path)
                else:  # it would lose track of its machines
                    log.warning(
                        "the new secret in %s is not used: it is another token's. "
                        "`coordinator token rotate %s` gives this one a new secret",
                        path,
                        self._identity,
                    )
        self._tried = secret
