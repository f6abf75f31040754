"""A runner's routes: from its bootstrap token to the result of its job."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response

from coordinator.db.jsontext import clean_text, decode, encode
from coordinator.db.payloads import enclose, restore_payload
from coordinator.runners import dto
from coordinator.service.auth import Allow, Principal, anyone, authenticate, hash_of
from coordinator.service.backend import Db
from coordinator.service.errors import ApiError, unless_refused
from coordinator.service.protocol import (
    DEMAND_TOPIC,
    LONGEST_WAIT,
    IdempotencyKey,
    PathId,
    ProtocolRoute,
    as_json,
    call_key,
)
from coordinator.service.provisioners import DemandFilter

router = APIRouter(tags=["runners"], route_class=ProtocolRoute)

Instance = Annotated[Principal, Depends(Allow("control"))]
Present = Annotated[Principal, Depends(Allow("presence"))]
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


@router.post(
    "/runner-enrollment/exchange",
    response_model=dto.RunnerBootstrapExchangeResponse,
    dependencies=[Depends(anyone)],
)
async def exchange_bootstrap(
    body: dto.RunnerBootstrapExchangeBody,
    db: Db,
    key: IdempotencyKey = None,
    presence: Annotated[bool, Query(include_in_schema=False)] = False,
) -> Any:
    """Spend a bootstrap token on a control session.

    Its token lasts an hour, and is for the routes under /runner-control.
    """
    digest = hash_of(body.bootstrap_token)
    return await db.answer("exchange_bootstrap", hash=digest, key=call_key(key), presence=presence)


@router.post("/runner-presence", include_in_schema=False, status_code=204)
async def attend(caller: Present, request: Request, db: Db) -> None:
    """Only waits. When the runner's process dies, its system hangs up."""
    with db.long_polls.waiting(request, "http:presence", seconds=LONGEST_WAIT) as waiter:
        call = await db.value("begin_presence", instance=caller.subject)
        while await waiter.wait():
            pass
    if waiter.client_left:
        await db.row("break_presence", instance=caller.subject, id=call)


@router.post("/runner-control/enrollment", response_model=dto.RunnerEnrollmentResponse)
async def enroll_instance(caller: Instance, body: dto.RunnerEnrollmentBody, db: Db) -> Any:
    """Say that the runner is up. Gives an activation token if it has a workspace already."""
    return await db.answer(
        "enroll_instance",
        instance=caller.subject,
        labels=as_json("labels", body.labels),
        provider_kind=body.provider_kind,
        protocol_version=body.protocol_version,
        capabilities=as_json("capabilities", body.capabilities),
    )


@router.post("/runner-control/provider-runner", response_model=dto.AttachResponse)
async def attach_self(caller: Instance, body: dto.AttachRunnerControlProviderIdBody, db: Db) -> Any:
    """Give the runner's instance its provider's name for it."""
    return await db.value(
        "attach_instance", instance=caller.subject, provider_runner_id=body.provider_runner_id
    )


@router.post("/runner-control/heartbeat", response_model=dto.RunnerControlHeartbeatResponse)
async def heartbeat_instance(caller: Instance, db: Db) -> Any:
    """Say that the runner is still up. After 35 s without a call it counts as silent."""
    return await db.answer("heartbeat_instance", instance=caller.subject)


@router.get("/runner-control/assignment", response_model=dto.RunnerAssignmentPollResponse)
async def poll_assignment(
    caller: Instance,
    query: Annotated[dto.RunnerAssignmentPollQuery, Query()],
    request: Request,
    db: Db,
) -> Any:
    """Wait for a workspace. Each token that this gives replaces the ones before.

    An activation token works once, within 300 s, for /runners/register.
    """
    topic, seconds = f"http:instance/{caller.subject}", min(query.wait_seconds, LONGEST_WAIT)
    with db.long_polls.waiting(request, topic, seconds=seconds) as waiter:
        answer = await db.answer("poll_assignment", instance=caller.subject)
        while not answer["activation_token"] and await waiter.wait():
            answer = await db.answer("poll_assignment", instance=caller.subject, again=True)
    return answer


@router.post("/runners/register", response_model=dto.RegisterRunnerResponse)
async def register_runner(
    caller: Registering, body: dto.RegisterRunnerBody, db: Db, key: IdempotencyKey = None
) -> Any:
    """Open a session. One from an activation token may claim a single job.

    With a runner token it may claim any number. A session lasts an hour.
    """
    answer = await db.answer(
        "register_runner",
        token=caller.token_id,
        labels=as_json("labels", body.labels),
        capabilities=as_json("capabilities", body.capabilities),
        key=call_key(key),
        host=body.host,
    )
    if caller.kind == "runner":  # a rotation that came in between has missed this session
        await authenticate(db, caller.secret, frozenset({caller.kind}))
    return answer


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
    key: IdempotencyKey = None,
) -> Any:
    """Lease the next job whose labels the session has.

    The lease lasts 60 s until its first heartbeat and 180 s after each, unless the job or its
    resource sets `lease_ttl`. Its token is for the routes under /runners/jobs/{job_id}.
    """
    arguments = {"session": caller.subject, "key": call_key(key)}
    wanted = DemandFilter(caller, None)
    seconds = min(query.wait_seconds, LONGEST_WAIT)
    with db.long_polls.waiting(request, DEMAND_TOPIC, seconds=seconds, wanted=wanted) as waiter:
        answer = await db.answer("claim_job", **arguments)
        while "lease_token" not in answer:
            wanted.label_sets, wanted.held_back = [answer["labels"]], answer["held_back"]
            if not await waiter.wait(_HELD_BACK_RETRY if wanted.held_back else None):
                return Response(status_code=204)
            wanted.held_back = True
            async with db.repoll_limit:
                answer = await db.answer("claim_job", **arguments, again=True)
    return answer


@router.post(
    "/runners/jobs/{job_id}/heartbeat",
    response_model=dto.HeartbeatResponse,
    response_model_exclude_none=True,
)
async def heartbeat_job(caller: Holder, db: Db, body: dto.HeartbeatBody | None = None) -> Any:
    """Renew the lease, and its token with it.

    The token lasts 90 minutes from now. The answer says whether to cancel the job.
    """
    capabilities = as_json("capabilities", body.capabilities if body else None)
    answer = await db.value("heartbeat_job", execution=caller.subject, capabilities=capabilities)
    return unless_refused(answer) | {"lease_token": caller.secret}


@router.get("/runners/jobs/{job_id}", response_model=dto.RunnerJobResponse)
async def read_job(caller: Holder, db: Db) -> Any:
    """What to run."""
    return restore_payload(await db.answer("read_job", execution=caller.subject), "args")


@router.post("/runners/jobs/{job_id}/defaults", response_model=dto.JobDefaultsResponse)
async def declare_job(caller: Holder, body: dto.JobDefaultsBody, db: Db) -> Any:
    """The task's own retry settings and limits, for those that the job leaves out."""
    defaults = as_json("the defaults", body.defaults)
    return await db.answer("declare_job", execution=caller.subject, defaults=defaults)


@router.post("/runners/jobs/{job_id}/output", response_model=dto.JobOutputResponse)
async def write_output(caller: Holder, body: dto.JobOutputBody, db: Db) -> Any:
    """Add a numbered chunk of output. A number that has been stored is ignored."""
    return await db.answer(
        "write_output",
        execution=caller.subject,
        sequence=body.sequence,
        stream=body.stream,
        text=clean_text(body.text),
    )


@router.post("/runners/jobs/{job_id}/result", response_model=dto.JobResultResponse)
async def finish_job(caller: Holder, body: dto.JobResultBody, db: Db) -> Any:
    """End the attempt. `busy`: a fenced transaction is still open, so send it again."""
    if body.error:
        body.error = clean_text(body.error)
    if body.result is not None:
        body.result = decode(enclose(encode(body.result, "the result", None)))
    outcome = as_json("the result", body)
    return await db.answer("finish_job", execution=caller.subject, outcome=outcome)
