"""What a running job may do, and the token with which it lets something else do that."""

from typing import TYPE_CHECKING, cast

from coordinator.client import authority
from coordinator.client.authority import Authority
from coordinator.client.core import Core
from coordinator.client.plans import Plan

if TYPE_CHECKING:
    from coordinator.worker.job import RunningJob


class Authorised:
    def authority(self) -> Authority:
        """The job's capabilities and secrets."""
        job = cast("RunningJob", self)
        return job._core.drive(_of(job))

    async def aauthority(self) -> Authority:
        job = cast("RunningJob", self)
        return await job._core.adrive(_of(job))

    def attempt_token(self) -> str:
        """A new secret that acts for this attempt, and dies with its lease."""
        job = cast("RunningJob", self)
        return job._core.drive(authority.issue(job.id, job.token))

    async def aattempt_token(self) -> str:
        job = cast("RunningJob", self)
        return await job._core.adrive(authority.issue(job.id, job.token))


def act_through_service(core: Core, url: str) -> None:
    """On a runner, a job has only its attempt's token, whatever DSN its application gave."""
    from coordinator.db.http.transport import Service  # httpx is slow to import

    before = core.transport
    core.transport = Service(url, None, patience=before.patience, silence=before.silence)
    core.close()


def _of(job: "RunningJob") -> Plan[Authority]:
    facts = {"attempt": job.attempt, "task": job.task, "tenant": job.tenant}
    return authority.of_job(job.id, job.token, **facts)
