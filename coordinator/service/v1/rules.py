"""Which SQL functions and views /v1 offers, and to whom. What is not listed here is refused."""

from dataclasses import dataclass
from typing import Literal, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Rule:
    """An operator of the whole installation may call anything listed. This binds the others."""

    who: Literal["operator", "workspace", "all"] = "all"
    """The least that it takes: `all` includes attempts."""
    reads: bool = False
    ids: Literal["visible", "held", "own", None] = None
    """What the ids that it names must be. `own` is `held`, or the calling attempt itself."""
    listed_in: str | None = None
    """A JSON argument whose elements have an `id`."""
    tenant_in: Literal["argument", "list", "options", "filter", None] = None
    makes_jobs: bool = False
    retries: bool = False
    updates: bool = False
    erases: bool = False
    """It takes an operator's token, which may be a workspace's."""
    lifts_budgets: bool = False
    """It can raise a limit or lower a price, so a token that carries a budget may not call it."""
    capability: str | None = None
    """What an attempt needs, where the function has no lease at which to check that itself."""
    slow: bool = False
    """It changes nothing and may take long, so it runs on the connections for reports."""
    unbounded: bool = False
    """Its answer grows with what is asked, and does not keep to a size by itself."""


def _each(names: str, value: T) -> dict[str, T]:
    return dict.fromkeys(names.split(), value)


FUNCTIONS: dict[str, Rule] = {
    "acquire": Rule(tenant_in="options", capability="rate.acquire"),
    **_each("admission_status cancel", Rule(ids="visible")),
    "signal": Rule(ids="visible", capability="event.wait"),
    "poll_tickets": Rule(ids="visible", unbounded=True),
    **_each("renew renew_many release", Rule(ids="held")),
    **_each("enqueue enqueue_many submit", Rule(tenant_in="options", makes_jobs=True)),
    **_each("inspect watch poll_logs", Rule(reads=True, ids="visible")),
    **_each("why tree_outline tree_totals", Rule(reads=True, ids="visible", slow=True)),
    "tree": Rule(reads=True, ids="visible", slow=True, unbounded=True),
    "usage": Rule("workspace", reads=True, tenant_in="list", slow=True, unbounded=True),
    "feed": Rule("workspace", reads=True, tenant_in="list", slow=True),
    "cancel_where": Rule("workspace", tenant_in="filter"),
    "retry_where": Rule("workspace", tenant_in="filter", retries=True),
    "retry": Rule("workspace", ids="visible", retries=True),
    "update": Rule("workspace", ids="visible", updates=True),
    "update_where": Rule("workspace", tenant_in="filter", updates=True),
    "set_token": Rule("workspace"),
    **_each(
        "channel resource_for slots_on_host attempt_authority schema_version", Rule(reads=True)
    ),
    **_each("plan_residency explain_residency", Rule(reads=True)),
    "cron_times": Rule(reads=True, unbounded=True),
    "suggested_parallelism": Rule(reads=True, tenant_in="argument"),
    # Inside a job.
    **_each(
        "record_step recorded_steps report_progress claim_receipt heartbeat_receipt"
        " complete_receipt fail_receipt skip_receipt await_children child_outcomes sleep"
        " charge_tree take_permit report_success report_backpressure job_authority"
        " issue_attempt_token spawned report_runtime_failure write_batch_output wait_for_signal",
        Rule(ids="own"),
    ),
    **_each("judge_attempt meet", Rule(ids="own")),
    "append_output": Rule(ids="own", listed_in="chunks"),
    "record_steps": Rule(ids="own", listed_in="steps"),
    **_each("spawn spawn_many", Rule(ids="own", tenant_in="options")),
    **_each("reserve settle", Rule(tenant_in="argument", capability="budget.charge")),
    # Workers.
    "register_worker": Rule("workspace", tenant_in="options"),
    "exchange": Rule("workspace", ids="held", listed_in="finished"),
    **_each("unregister_worker unfinished", Rule("workspace")),
    # For operators of the whole installation.
    **_each(
        "register_resource pause resume drain drop_resource set_host set_tenant recover set_rate"
        " set_tree_budget drain_release set_schedule drop_schedule"
        " pause_schedule resume_schedule run_schedule open_batch batch_progress batch_summary"
        " change_batch read_batch_output is_batch_line prune_batches set_retention"
        " unload_model pin_model extend_model register_model_host"
        " sync_model_host drop_model_host drop_runtime set_workspace clear_hold",
        Rule("operator"),
    ),
    **_each(
        "set_budget drop_budget clear_debt apply set_model set_runtime",
        Rule("operator", lifts_budgets=True),
    ),
    "erase": Rule("workspace", erases=True),
    "batch_outcomes": Rule("operator", unbounded=True),
    **_each("plan_model settings_of_model", Rule("operator", reads=True)),
    **_each("vitals queue_head runner_waits", Rule("operator", reads=True, slow=True)),
    **_each(
        "load_over_time replay_demand replay_settings",
        Rule("operator", reads=True, slow=True, unbounded=True),
    ),
}

MAKING_REQUESTS = frozenset(
    {"acquire", "enqueue", "enqueue_many", "submit", "spawn", "spawn_many", "set_schedule"}
)

View = Literal["tenant", "tenant_or_all", "itself", "by_id", "shared", "none"]
"""What a workspace sees: its tenant's rows; those, and the rows that apply to everyone; the row
with its name; the rows of one of its jobs; the columns below; or no rows."""

VIEWS: dict[str, View] = {
    **_each(
        "queue waiting backlog leases history model_calls tenants receipts progress budgets"
        " charges holds promises hourly_use daily_use hourly_failures usage",
        "tenant",
    ),
    "rates": "tenant_or_all",
    "workspaces": "itself",
    **_each("steps signals", "by_id"),
    **_each("resources totals", "shared"),
    **_each(
        "hourly_idle hourly_percentiles changes diagnoses retention agents hosts workers"
        " runner_events batches schedules releases models model_hosts model_events"
        " model_settings runtimes",
        "none",
    ),
}

# A read by this column is quick, and so waits behind no report.
LOOKUP_COLUMN = {
    **_each("history model_calls leases waiting steps signals progress", "id"),
    **_each("resources schedules batches workspaces", "name"),
}

# How a resource is set up and how busy it is now, which anyone who waits for it can tell anyway.
SHARED_COLUMNS = frozenset(
    {
        *("name", "state", "capacity", "per_host", "unlimited", "busy", "idle", "queued"),
        *("resources", "backend", "model", "tenant_limit", "fair_share", "lease_ttl", "aging"),
        *("strict_priority", "interactive_bonus", "verification_bonus", "unblock_bonus"),
        *("unblock_cap", "max_depth", "queue_timeout", "key_ttl", "notify", "rate", "burst"),
        *("backfill", "slots_per_device", "default_time_limit", "max_time_limit"),
        *("declared_hosts_only", "declared_tenants_only", "budget"),
    }
)
