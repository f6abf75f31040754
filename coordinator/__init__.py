"""Share scarce capacity between processes and hosts through PostgreSQL.

The names here are the public interface. The modules that they come from are private.
"""

# ruff: noqa: F403, F405 (every error is public)

from coordinator.api import AsyncCoordinator, Coordinator
from coordinator.client.bulk import RequestFilter
from coordinator.client.features.attempt_tokens import Authority
from coordinator.client.features.budgets import Allowance, AsyncAllowance
from coordinator.client.features.locks import LockOptions
from coordinator.client.features.parallel_map import MapOptions
from coordinator.client.features.rates import RateSettings
from coordinator.client.features.schedules import Schedule, ScheduleOptions
from coordinator.client.features.trees import Release, TreeNode
from coordinator.client.handles import AsyncJob, AsyncJobs, Job, Jobs
from coordinator.client.leases import AsyncLease, Lease
from coordinator.client.options import BulkOptions, JobOptions, ResourceSettings, TicketOptions
from coordinator.client.tickets import AsyncTicket, Ticket
from coordinator.errors import *
from coordinator.records import (
    Admission,
    CallOutcome,
    Erasure,
    Explanation,
    Failure,
    FeedPage,
    Health,
    HistoryEntry,
    LeaseEntry,
    LogChunk,
    Placement,
    QueueEntry,
    Record,
    Recovery,
    Resource,
    Status,
)
from coordinator.worker.execution.current import JobLogFilter, current_job
from coordinator.worker.job.children import Child, Children
from coordinator.worker.job.outcomes import Outcome
from coordinator.worker.job.running import RunningJob
from coordinator.worker.job.steps import StepOptions
from coordinator.worker.loop.worker import Worker
from coordinator.worker.tasks.task import Task

__all__ = [
    "Admission",
    "Allowance",
    "AlreadyCompleted",
    "AlreadyEnded",
    "AsyncAllowance",
    "AsyncCoordinator",
    "AsyncJob",
    "AsyncJobs",
    "AsyncLease",
    "AsyncTicket",
    "Authority",
    "Backpressure",
    "BudgetExhausted",
    "BulkOptions",
    "CallOutcome",
    "CapacityMismatch",
    "Child",
    "Children",
    "ClientClosed",
    "ConfigurationError",
    "Coordinator",
    "CoordinatorError",
    "CursorDiverged",
    "CursorExpired",
    "DatabaseError",
    "DatabaseUnavailable",
    "Erased",
    "Erasure",
    "Explanation",
    "Failure",
    "FeedPage",
    "Health",
    "HistoryEntry",
    "HostInUse",
    "InvalidArgument",
    "InvalidResult",
    "InvalidStep",
    "Job",
    "JobCancelled",
    "JobError",
    "JobExpired",
    "JobFailed",
    "JobInterrupted",
    "JobLogFilter",
    "JobOptions",
    "JobStopped",
    "JobTimedOut",
    "Jobs",
    "KeyConflict",
    "Lease",
    "LeaseEntry",
    "LeaseLost",
    "LockOptions",
    "LogChunk",
    "MapOptions",
    "ModelLoadFailed",
    "ModelTooLarge",
    "NoCurrentJob",
    "NotAuthorized",
    "Outcome",
    "PermanentFailure",
    "PermissionDenied",
    "Placement",
    "QueueDeadlinePassed",
    "QueueEntry",
    "QueueFull",
    "QueueTimeout",
    "RateSettings",
    "ReceiptBusy",
    "ReceiptFailed",
    "Record",
    "Recovery",
    "Release",
    "ReplayMismatch",
    "RequestCancelled",
    "RequestEnded",
    "RequestFilter",
    "ReservationConflict",
    "Resource",
    "ResourceDraining",
    "ResourceLocked",
    "ResourceSettings",
    "ResultTimeout",
    "RunningJob",
    "RuntimeUnavailable",
    "Schedule",
    "ScheduleOptions",
    "SchemaError",
    "ScopeChanged",
    "SignalTimeout",
    "Status",
    "StepOptions",
    "Task",
    "Ticket",
    "TicketLapsed",
    "TicketOptions",
    "TooLarge",
    "TreeCycle",
    "TreeNode",
    "TreeRefused",
    "TreeTooDeep",
    "Unauthenticated",
    "UnknownBudget",
    "UnknownHost",
    "UnknownModel",
    "UnknownRequest",
    "UnknownReservation",
    "UnknownResource",
    "UnknownSchedule",
    "UnknownWorker",
    "Worker",
    "current_job",
]
