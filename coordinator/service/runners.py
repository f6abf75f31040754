"""A runner's routes: from its bootstrap token to the result of its job."""

from typing import Annotated, Any
from uuid import uuid4

from fastapi import APIRouter, Depends, Query, Request, Response

from coordinator.db.jsontext import clean_text, decode, encode
from coordinator.db.payloads import enclose, restore
from coordinator.runners import dto
from coordinator.service.auth import Allow, Principal, anyone, hash_of
from coordinator.service.backend import Db
from coordinator.service.errors import ApiError
from coordinator.service.protocol import (
    DEMAND,
    LONGEST_WAIT,
    PathId,
    ProtocolRoute,
    RetryKey,
    accepted,
    as_json,
)
from coordinator.service.provisioners import Interest

router = APIRouter(tags=["runners"], route_class=ProtocolRoute)

Booted = Annotated[Principal, Depends(Allow("control"))]
Registering = Annotated[Principal, Depends(Allow("runner", "activation"))]
Session = Annotated[Principal, Depends(Allow("session"))]

_HELD_BACK_RETRY = 1.0  # a rate refills without a notification


async def _holder(
    caller: Annotated[Principal, Depends(Allow("lease"))], job_id: PathId
) -> Principal:
    if caller.settings["job_id"] != job_id.lower():
        raise ApiError(404, "lease-job-mismatch")
    return caller


Holder = Annotated[Principal, Depends(_holder)]


def _key(given: str | None) -> str:
    """A call always has a key, since the server itself repeats one whose answer it lost."""
    return given or uuid4().hex


@router.post(
    "/runner-enrollment/exchange",
    response_model=dto.RunnerBootstrapExchangeResponse,
    dependencies=[Depends(anyone)],
)
async def exchange_bootstrap(
    body: dto.RunnerBootstrapExchangeBody, db: Db, key: RetryKey = None
) -> Any:
    """Spend a bootstrap token on a control session."""
    digest = hash_of(body.bootstrap_token)
    return accepted(await db.value("exchange_bootstrap", hash=digest, key=_key(key)))


@router.post("/runner-control/enrollment", response_model=dto.RunnerEnrollmentResponse)
async def enroll_instance(caller: Booted, body: dto.RunnerEnrollmentBody, db: Db) -> Any:
    """Say that the runner is up. Gives an activation token if it has a workspace already."""
    return accepted(
        await db.value(
            "enroll_instance",
            instance=caller.subject,
            labels=as_json("labels", body.labels),
            provider_kind=body.provider_kind,
            protocol_version=body.protocol_version,
            capabilities=as_json("capabilities", body.capabilities),
        )
    )


@router.post("/runner-control/provider-runner", response_model=dto.AttachResponse)
async def attach_self(caller: Booted, body: dto.AttachRunnerControlProviderIdBody, db: Db) -> Any:
    """Give the runner's instance its provider's name for it."""
    return await db.value(
        "attach_instance", instance=caller.subject, provider_runner_id=body.provider_runner_id
    )


@router.post("/runner-control/heartbeat", response_model=dto.RunnerControlHeartbeatResponse)
async def heartbeat_instance(caller: Booted, db: Db) -> Any:
    return accepted(await db.value("heartbeat_instance", instance=caller.subject))


@router.get("/runner-control/assignment", response_model=dto.RunnerAssignmentPollResponse)
async def poll_assignment(
    caller: Booted,
    query: Annotated[dto.RunnerAssignmentPollQuery, Query()],
    request: Request,
    db: Db,
) -> Any:
    """Wait for a workspace. Each token that this gives replaces the ones before."""
    topic, seconds = f"http:instance/{caller.subject}", min(query.wait_seconds, LONGEST_WAIT)
    with db.hints.waiting(request, topic, seconds=seconds) as waiter:
        while True:
            answer = accepted(await db.value("poll_assignment", instance=caller.subject))
            if answer["activation_token"] or not await waiter.again():
                return answer


@router.post("/runners/register", response_model=dto.RegisterRunnerResponse)
async def register_runner(
    caller: Registering, body: dto.RegisterRunnerBody, db: Db, key: RetryKey = None
) -> Any:
    """Open a session. One from an activation token may claim a single job."""
    return accepted(
        await db.value(
            "register_runner",
            token=caller.token_id,
            labels=as_json("labels", body.labels),
            capabilities=as_json("capabilities", body.capabilities),
            key=_key(key),
        )
    )


@router.post(
    "/runners/jobs/request",
    response_model=dto.ClaimedJobResponse,
    responses={204: {"description": "There is no job for this runner"}},
)
async def claim_job(
    caller: Session,
    query: Annotated[dto.ClaimQuery, Query()],
    request: Request,
    db: Db,
    key: RetryKey = None,
) -> Any:
    """Lease the next job whose labels the session has."""
    arguments = {"session": caller.subject, "key": _key(key)}
    interest = Interest(caller, None)
    seconds = min(query.wait_seconds, LONGEST_WAIT)
    with db.hints.waiting(request, DEMAND, seconds=seconds, wanted=interest) as waiter:
        answer = accepted(await db.value("claim_job", **arguments))
        while "lease_token" not in answer:
            interest.label_sets, interest.held_back = [answer["labels"]], answer["held_back"]
            if not await waiter.again(_HELD_BACK_RETRY if interest.held_back else None):
                return Response(status_code=204)
            interest.held_back = True
            async with db.second_looks:
                answer = accepted(await db.value("claim_job", **arguments))
    return answer


@router.post("/runners/jobs/{job_id}/heartbeat", response_model=dto.HeartbeatResponse)
async def heartbeat_job(caller: Holder, db: Db, body: dto.HeartbeatBody | None = None) -> Any:
    """Renew the lease, and its token with it."""
    capabilities = as_json("capabilities", body.capabilities if body else None)
    answer = await db.value("heartbeat_job", execution=caller.subject, capabilities=capabilities)
    return accepted(answer) | {"lease_token": caller.secret}


@router.get("/runners/jobs/{job_id}", response_model=dto.RunnerJobResponse)
async def read_job(caller: Holder, db: Db) -> Any:
    """What to run."""
    return restore(accepted(await db.value("read_job", execution=caller.subject)), "args")


@router.post("/runners/jobs/{job_id}/defaults", response_model=dto.JobDefaultsResponse)
async def declare_job(caller: Holder, body: dto.JobDefaultsBody, db: Db) -> Any:
    """The task's own retry settings and limits, for those that the job leaves out."""
    defaults = as_json("the defaults", body.defaults)
    return accepted(await db.value("declare_job", execution=caller.subject, defaults=defaults))


@router.post("/runners/jobs/{job_id}/output", response_model=dto.JobOutputResponse)
async def write_output(caller: Holder, body: dto.JobOutputBody, db: Db) -> Any:
    """Add a numbered chunk of output. A number that has been stored is ignored."""
    return accepted(
        await db.value(
            "write_output",
            execution=caller.subject,
            sequence=body.sequence,
            stream=body.stream,
            text=clean_text(body.text),
        )
    )


@router.post("/runners/jobs/{job_id}/result", response_model=dto.JobResultResponse)
async def finish_job(caller: Holder, body: dto.JobResultBody, db: Db) -> Any:
    """End the attempt. `busy`: a fenced transaction is still open, so send it again."""
    if body.error:
        body.error = clean_text(body.error)
    if body.result is not None:
        body.result = decode(enclose(encode(body.result, "the result", None)))
    outcome = as_json("the result", body)
    return accepted(await db.value("finish_job", execution=caller.subject, outcome=outcome))
