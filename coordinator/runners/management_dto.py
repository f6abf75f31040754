"""What operators and host applications send and receive: tokens, lists, events and queries."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from pydantic.alias_generators import to_camel

from coordinator.runners.dto import Capabilities
from coordinator.runners.wire import (
    FROM_TEXT,
    WHOLE,
    Closed,
    Count,
    InstanceState,
    Label,
    Labels,
    Length,
    Name,
    Omittable,
    Open,
    Reason,
    Text,
    Time,
    Uuid,
    whole_number,
)

TokenLife = Annotated[int, whole_number(1, 31_536_000), WHOLE]
TokenStatus = Literal["active", "expired", "revoked"]
Presence = Literal["assigned", "unassigned"]


class CreateProvisionerTokenBody(Open):
    name: Omittable[Text] = None
    ttl_seconds: Omittable[TokenLife] = None


class CreateManualRegistrationTokenBody(CreateProvisionerTokenBody):
    pass


class _Token(Open):
    id: Uuid
    workspace_id: Uuid
    prefix: str
    name: str | None
    expires_at: str | None
    created_at: str


class CreateManualRegistrationTokenResponse(_Token):
    raw_token: str


class ManualRegistrationToken(_Token):
    revoked_at: str | None
    updated_at: str


class ListManualRegistrationTokensResponse(Open):
    manual_registration_tokens: list[ManualRegistrationToken]


class ProvisionerToken(ManualRegistrationToken):
    scope: Literal["workspace"]
    created_by_user_id: Uuid
    revoked_by_user_id: Uuid | None
    last_seen_at: str | None


class CreateProvisionerTokenResponse(ProvisionerToken):
    raw_token: str


class ListProvisionerTokensResponse(Open):
    tokens: list[ProvisionerToken]


class ActiveProvisioner(Open):
    id: Uuid
    name: str | None
    prefix: str
    last_seen_at: str


class ListActiveProvisionersResponse(Open):
    provisioners: list[ActiveProvisioner]


class ActiveRunner(Open):
    state: Literal["starting", "running", "stopping", "busy"]
    labels: list[str]
    runner_session_id: Uuid | None
    provider_runner_id: str | None
    provisioner_id: Uuid | None
    template_key: str | None
    provider_kind: str | None
    job_id: Uuid | None
    workflow_run_attempt_id: Uuid | None
    project_id: Uuid | None
    reported_at: str | None
    last_heartbeat_at: str | None


class ActiveRunnersResponse(Open):
    runners: list[ActiveRunner]


class CreateAdministratorProvisionerTokenBody(Open):
    name: Omittable[Annotated[str, Length(256)]] = None
    ttl_seconds: Omittable[TokenLife] = None
    reason: Reason


class RevokeAdministratorProvisionerTokenBody(Open):
    reason: Reason


class AdministratorProvisionerToken(Open):
    id: Uuid
    scope: Literal["installation"]
    status: TokenStatus
    prefix: str
    name: str | None
    created_by_user_id: Uuid
    revoked_by_user_id: Uuid | None
    expires_at: Time | None
    revoked_at: Time | None
    last_seen_at: Time | None
    created_at: Time
    updated_at: Time


class RevokeAdministratorProvisionerTokenResponse(AdministratorProvisionerToken):
    correlation_id: Name


class CreateAdministratorProvisionerTokenResponse(RevokeAdministratorProvisionerTokenResponse):
    raw_token: Text


class RotateTokenBody(Closed):
    overlap_seconds: Omittable[Annotated[int, whole_number(0, 2_592_000), WHOLE]] = None
    ttl_seconds: Omittable[TokenLife] = None


class RotateInstallationTokenBody(RotateTokenBody):
    reason: Reason


class RotateTokenResponse(Open):
    id: Uuid
    raw_token: Text
    prefix: str
    expires_at: Time | None
    overlap_ends_at: Time
    correlation_id: Name


class _Page(Open):
    limit: Annotated[int, whole_number(1, 100), FROM_TEXT] = 50
    cursor: str | None = None


class ListAdministratorProvisionerTokensQuery(_Page):
    status: TokenStatus | None = None


class ListAdministratorProvisionerTokensResponse(Open):
    tokens: list[AdministratorProvisionerToken]
    next_cursor: str | None


class ListRunnerAdministratorInstancesQuery(_Page):
    state: InstanceState | None = None
    assignment: Presence | None = None
    label: Label | None = None


class WorkspaceReference(Open):
    id: Uuid


class ProvisionerReference(Open):
    id: Uuid
    scope: Literal["installation"]
    name: str | None


class AdministratorInstance(Open):
    id: Uuid
    lifecycle_state: Literal["unassigned", "assigned", "activated", "claimed", "completed"]
    compute_state: InstanceState
    enrollment_state: Literal["pending", "enrolled", "activated"]
    assignment_presence: Presence
    assigned_workspace: WorkspaceReference | None
    labels: Annotated[list[Label], Field(max_length=20)]
    created_at: Time
    last_heartbeat_at: Time
    closure_reason: Annotated[str, Length(500)] | None
    closed_at: Time | None
    provisioner: ProvisionerReference
    reconciliation_status: Literal["terminal", "unknown", "stale", "current"]


class ListRunnerAdministratorInstancesResponse(Open):
    runners: list[AdministratorInstance]
    next_cursor: str | None


class _JobEvent(Open):
    model_config = ConfigDict(alias_generator=to_camel)

    workflow_run_id: Name
    workflow_run_attempt_id: Name
    job_id: Name
    job_execution_id: Name


class JobQueuedEvent(_JobEvent):
    workspace_id: Name
    project_id: Name
    required_labels: Labels
    queued_at: Time
    resource: Omittable[Name] = None
    priority: Omittable[Annotated[int, whole_number(-(2**31), 2**31 - 1), WHOLE]] = None


class JobEndedEvent(_JobEvent):
    status: Literal["succeeded", "failed", "cancelled"]
    status_reason: str | None
    status_reason_message: str | None = None


class RunnerJobClaimedEvent(_JobEvent):
    claimed_at: Time


class RunnerJobLeaseExpiredEvent(_JobEvent):
    pass


class EventReceipt(Open):
    applied: bool
    """False for an event that changed nothing, such as a repeat."""
    id: int | None
    """The job's id in the queue and in history."""


class EventsQuery(Open):
    after: Annotated[int, whole_number(0), FROM_TEXT] = 0
    limit: Annotated[int, whole_number(1, 1000), FROM_TEXT] = 100
    wait_seconds: Annotated[int, whole_number(0), FROM_TEXT] = 0


class OutgoingEvent(Open):
    position: int
    type: str
    workspace_id: Uuid | None
    created_at: Time
    payload: dict[str, Any]


class EventsResponse(Open):
    events: list[OutgoingEvent]
    cursor: int


class LeaseStateResponse(Open):
    active: bool
    state: Literal["pending", "leased", "cancel_requested", "ended", "unknown"]
    runner_session_id: Uuid | None
    last_heartbeat_at: Time | None


class JobCountsBody(Open):
    workspace_ids: Annotated[list[Uuid], Field(min_length=1, max_length=100)]


class JobCounts(Open):
    workspace_id: Uuid
    queued: Count
    running: Count


class JobCountsResponse(Open):
    counts: list[JobCounts]


class CapabilitiesResponse(Open):
    capabilities: Capabilities | None
    reported_at: Time | None
    stale: bool


class OutputQuery(Open):
    attempt: Annotated[int, whole_number(1), FROM_TEXT] | None = None
    start: Annotated[int, whole_number(0), FROM_TEXT] = 0


class OutputChunk(Open):
    sequence: int
    stream: Literal["stdout", "stderr"]
    text: str


class OutputResponse(Open):
    attempt: int
    chunks: list[OutputChunk]
    truncated: bool
    ended: bool


class WorkspaceEntry(Open):
    id: Uuid
    name: str
    state: Literal["active", "suspended", "deleted"]


class WorkspacesResponse(Open):
    workspaces: list[WorkspaceEntry]


class RunnerSettings(Closed):
    installation_workspaces: Omittable[list[str]] = None
    """Those that installation provisioners may serve, by name. `*` stands for all."""
    reserved_labels: Omittable[list[Label]] = None
    """Labels that only installation provisioners' runners may have."""
