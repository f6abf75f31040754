"""What provisioners and runners send and receive."""

from typing import Annotated, Any, Literal

from pydantic import Field, RootModel

from coordinator.runners.wire import (
    DISTINCT,
    FROM_TEXT,
    WHOLE,
    Closed,
    Count,
    InstanceState,
    Labels,
    Length,
    Name,
    Omittable,
    OnlyTrue,
    Open,
    Positive,
    ShortName,
    Text,
    Time,
    Uuid,
    whole_number,
)

INTENT_HEADER = "x-shipfox-reconcile-intended-reservation"

LONGEST_BOOT = 30 * 86400

Slots = Annotated[int, whole_number(0, 100_000), WHOLE]
Explanation = Annotated[str, Length(500)]


class WorkspaceIdentity(Open):
    id: Uuid
    scope: Literal["workspace"]
    workspace_id: Uuid


class InstallationIdentity(Open):
    id: Uuid
    scope: Literal["installation"]


class ProvisionerIdentityResponse(RootModel[WorkspaceIdentity | InstallationIdentity]):
    pass


class Template(Open):
    template_key: Text
    labels: Labels
    available_slots: Slots
    starting: Slots
    running: Slots
    maximum: Omittable[Slots] = None
    problem: Omittable[Explanation] = Field(None, description="Why its machines do not start.")


class PollDemandBody(Open):
    wait_seconds: Omittable[Count] = None
    reservation_ttl_seconds: Omittable[Positive] = None
    max_reservations: Annotated[int, whole_number(0, 1000), WHOLE]
    templates: Annotated[list[Template], Field(max_length=1000)]
    release_unfilled: Omittable[bool] = Field(
        None, description="First give back the reserved units that have no machine yet."
    )


class DemandStat(Open):
    workspace_id: Omittable[Uuid] = None
    labels: list[str]
    queued: Count
    reserved: Count
    oldest_queued_at: Time


class Reservation(Open):
    reservation_id: Uuid
    workspace_id: Omittable[Uuid] = None
    labels: list[str]
    count: Positive
    expires_at: Time


class PollDemandResponse(Open):
    stats: list[DemandStat]
    reservations: list[Reservation]
    newly_reserved_count: Omittable[Count] = None
    terminate_provider_runner_ids: list[str]


class Boot(Closed):
    provider_runner_id: Name
    labels: Labels
    timeout_seconds: float = Field(
        gt=0, le=LONGEST_BOOT, description="The bootstrap token and the reservation last this long."
    )


class NewInstance(Closed):
    template_key: Omittable[Name] = None
    reservation_id: Omittable[Uuid] = None
    boot: Omittable[Boot] = None


class CreateRunnerInstancesBody(Closed):
    provider_kind: Omittable[ShortName] = None
    runner_instances: Annotated[list[NewInstance], Field(min_length=1, max_length=500)]


class CreatedInstance(Open):
    runner_instance_id: Uuid
    bootstrap_token: Text
    request_index: Omittable[Count] = None


class CreateRunnerInstancesResponse(Open):
    runner_instances: list[CreatedInstance]
    reservation_unavailable: Omittable[OnlyTrue] = None


class AttachRunnerControlProviderIdBody(Closed):
    provider_runner_id: Name


class AttachResponse(Open):
    attached: bool


class AssignRunnerInstancesBody(Closed):
    reservation_id: Uuid
    runner_instance_ids: Annotated[list[Uuid], Field(min_length=1, max_length=1000), DISTINCT]


class AssignRunnerInstancesResponse(Open):
    runner_instance_ids: list[Uuid]


class InstanceEvent(Closed):
    provider_runner_id: Name
    state: InstanceState
    labels: Labels
    reported_at: Time
    runner_instance_id: Omittable[Uuid] = None
    reservation_id: Omittable[Uuid] = None
    runner_session_id: Omittable[Uuid] = None
    template_key: Omittable[Name] = None
    reason: Omittable[Explanation] = None
    provider_kind: Omittable[ShortName] = None


class ReportRunnerInstancesBody(Open):
    events: Annotated[list[InstanceEvent], Field(min_length=1, max_length=1000)]


class ReportRunnerInstancesResponse(Open):
    accepted: Count
    reservations_released: Count


class ReconcileRunnerInstancesBody(Closed):
    observed_provider_runner_ids: Annotated[list[Name], Field(max_length=5000), DISTINCT]


class BoundJob(Closed):
    job_id: Uuid
    workflow_run_attempt_id: Uuid
    last_heartbeat_at: Time
    cancellation_requested_at: Time | None


class ReconciledRunner(Closed):
    provider_runner_id: str
    state: InstanceState | None
    intended_reservation_id: Uuid | None = None
    reservation_id: Uuid | None
    runner_session_id: Uuid | None
    bound_job: BoundJob | None
    desired_intent: Literal["keep", "terminate"]


class ReconcileRunnerInstancesResponse(Closed):
    runners: list[ReconciledRunner]
    terminated_absent_provider_runner_ids: list[str]


class Harness(Closed):
    tools: Annotated[list[Text], DISTINCT]


class Harnesses(Closed):
    pi: Omittable[Harness] = None
    claude: Omittable[Harness] = None


class Capabilities(Closed):
    harnesses: Harnesses


class RunnerBootstrapExchangeBody(Closed):
    bootstrap_token: Text


class RunnerBootstrapExchangeResponse(Open):
    runner_instance_id: Uuid
    control_session_token: Text
    expires_at: Time
    presence_token: Omittable[Text] = None


class RunnerEnrollmentBody(Closed):
    labels: Labels
    capabilities: Omittable[Capabilities] = None
    provider_kind: ShortName
    protocol_version: ShortName


class RunnerEnrollmentResponse(Open):
    activation_token: Text | None


class RunnerControlHeartbeatResponse(Open):
    ok: OnlyTrue


class RunnerAssignmentPollQuery(Closed):
    wait_seconds: Annotated[int, whole_number(1), FROM_TEXT] = 30


class RunnerAssignmentPollResponse(Open):
    activation_token: Text | None


class RegisterRunnerBody(Open):
    labels: Labels
    capabilities: Omittable[Capabilities] = None
    host: Omittable[Name] = Field(None, description="Whose slots it uses.")


class RegisterRunnerResponse(Open):
    session_token: Text
    session_id: Uuid
    mode: Literal["manual", "activation", "ephemeral"]
    max_claims: Positive | None


class ClaimedJobResponse(Open):
    workflow_run_id: Uuid
    workflow_run_attempt_id: Uuid
    job_id: Uuid
    job_execution_id: Uuid
    lease_token: Text


class HeartbeatBody(Closed):
    capabilities: Omittable[Capabilities] = None


class HeartbeatResponse(Open):
    cancel: bool
    lease_token: Text
    stop: str | None = Field(None, description="Why it must stop, unless it is cancelled.")
    lease_ttl: float | None = Field(
        None, description="What is left of the lease near its last moment."
    )


# The rest is for runners that execute our jobs. The protocol's other runners use none of it.


class ClaimQuery(Open):
    wait_seconds: Annotated[int, whole_number(0), FROM_TEXT] = 0


class RunnerJobResponse(Open):
    id: int
    token: int
    task: str
    args: dict[str, Any]
    attempt: int
    spent: int = Field(description="The attempts that count against its limit, this one too.")
    resource: str
    tenant: str
    slots: list[int]
    also: dict[str, Any] | None
    lease_ttl: float
    options: dict[str, Any]
    job_id: Uuid
    job_execution_id: Uuid
    cancel: bool


class JobDefaultsBody(Closed):
    defaults: dict[str, Any]


class JobDefaultsResponse(Open):
    ok: bool


class JobOutputBody(Closed):
    sequence: Count
    stream: Literal["stdout", "stderr"] = "stdout"
    text: str


class JobOutputResponse(Open):
    truncated: bool


class JobResultBody(Closed):
    state: Literal["completed", "failed", "cancelled", "interrupted", "suspended"]
    result: Any = None
    error: str | None = None
    cause: str | None = None
    usage: dict[str, Any] | None = None
    retry: bool | None = None
    spend: bool | None = None
    delay: Annotated[float, Field(ge=0, le=2**31 - 1)] | None = None


class JobResultResponse(Open):
    status: Literal["released", "busy"]


# And these are for our own provisioner. Its machines' names may be twice as many as its maximum,
# since it also has those that are on their way out.

MachineNames = Annotated[list[Name], Field(max_length=10_000)]


class StatusesBody(Closed):
    machines: MachineNames


class EndedMachine(Closed):
    name: Name
    reason: Explanation
    certain: bool = False


class SurveyBody(StatusesBody):
    ended: Annotated[list[EndedMachine], Field(max_length=1000)]
    unwanted: MachineNames
    leaving: bool
