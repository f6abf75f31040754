"""The client for asyncio. `sync_client` has the same methods."""

from collections.abc import Callable, Iterable
from typing import Any, Self, Unpack

from coordinator.client import bulk, jobs, reports, resources, tickets
from coordinator.client.base import BaseClient, withdraw_all
from coordinator.client.core import Core
from coordinator.client.features import (
    budgets,
    commands,
    erasure,
    feed,
    locks,
    rates,
    residency,
    schedules,
    signals,
    spending,
    trees,
    usage,
    workspaces,
)
from coordinator.client.features.attempt_tokens import authority
from coordinator.client.features.budgets import AsyncAllowance
from coordinator.client.features.locks import LockOptions
from coordinator.client.handles import AsyncJob, AsyncJobs, BaseJob, id_of, ids_of
from coordinator.client.leases import AsyncLease
from coordinator.client.methods import aiterating, awaitable, returning
from coordinator.client.options import Duration, TicketOptions
from coordinator.client.tickets import AsyncTicket, AwaitableContext
from coordinator.db.waiting import in_own_thread

_job: Callable[[Core, int], AsyncJob[Any]] = AsyncJob
_jobs: Callable[[Core, list[int]], AsyncJobs[Any]] = AsyncJobs


class AsyncClient(BaseClient):
    register_resource = awaitable(resources.register_resource)
    pause = awaitable(resources.pause)
    resume = awaitable(resources.resume)
    drain = awaitable(resources.drain)
    drop_resource = awaitable(resources.drop_resource)
    set_host = awaitable(resources.set_host)
    set_tenant = awaitable(resources.set_tenant)
    apply = awaitable(resources.apply)
    resource_for = awaitable(resources.resource_for)
    resource = awaitable(resources.resource)
    resources = awaitable(resources.resources)

    set_rate = awaitable(rates.set_rate)
    suggested_parallelism = awaitable(rates.suggested_parallelism)
    rates = awaitable(rates.rates)
    set_budget = awaitable(budgets.set_budget)
    drop_budget = awaitable(budgets.drop_budget)
    reserve = awaitable(budgets.reserve)
    settle = awaitable(budgets.settle)
    budgets = awaitable(budgets.budgets)

    holds = awaitable(workspaces.holds)
    clear_hold = awaitable(workspaces.clear_hold)
    clear_debt = awaitable(workspaces.clear_debt)
    set_workspace = awaitable(workspaces.set_workspace)
    workspaces = awaitable(workspaces.workspaces)

    enqueue = awaitable(returning(_job, jobs.enqueue))
    enqueue_many = awaitable(returning(_jobs, jobs.enqueue_many))
    submit = awaitable(returning(_job, commands.submit))
    authority = awaitable(authority)
    inspect = awaitable(jobs.inspect)
    why = awaitable(jobs.why)
    cancel = awaitable(jobs.cancel)
    retry = awaitable(jobs.retry)
    update = awaitable(jobs.update)
    signal = awaitable(signals.signal)
    cancel_where = awaitable(bulk.cancel_where)
    retry_where = awaitable(bulk.retry_where)
    update_where = awaitable(bulk.update_where)
    erase = awaitable(erasure.erase)
    tree = awaitable(trees.tree)
    set_tree_budget = awaitable(trees.set_tree_budget)
    releases = awaitable(trees.releases)
    drain_release = awaitable(trees.drain_release)

    set_schedule = awaitable(schedules.set_schedule)
    drop_schedule = awaitable(schedules.drop_schedule)
    pause_schedule = awaitable(schedules.pause_schedule)
    resume_schedule = awaitable(schedules.resume_schedule)
    run_schedule = awaitable(returning(_job, schedules.run_schedule))
    schedule = awaitable(schedules.schedule)
    schedules = awaitable(schedules.schedules)

    plan_residency = awaitable(residency.plan_residency)
    plan_model = awaitable(residency.plan_model)
    models = awaitable(residency.models)
    model_hosts = awaitable(residency.model_hosts)
    model_events = awaitable(residency.model_events)
    unload_model = awaitable(residency.unload_model)
    pin_model = awaitable(residency.pin_model)
    extend_model = awaitable(residency.extend_model)
    set_model = awaitable(spending.set_model)
    model_settings = awaitable(spending.model_settings)
    set_runtime = awaitable(spending.set_runtime)
    drop_runtime = awaitable(spending.drop_runtime)
    runtimes = awaitable(spending.runtimes)
    model_calls = aiterating(spending.model_calls)
    report_runtime_failure = awaitable(residency.report_runtime_failure)

    status = awaitable(reports.status)
    queue = awaitable(reports.queue)
    leases = awaitable(reports.leases)
    history = aiterating(reports.history)
    feed = aiterating(feed.feed)
    usage = awaitable(usage.usage)
    recover = awaitable(reports.recover)
    health = awaitable(reports.health)

    def acquire(
        self, resource: str, *, timeout: Duration | None = None, **options: Unpack[TicketOptions]
    ) -> AwaitableContext[AsyncLease]:
        """Wait for slots and return their lease. Use it with `async with`, or await it.

        Raises QueueTimeout after `timeout`. That, or cancelling the caller, withdraws the request.
        """
        plan = tickets.acquire(self._core, AsyncTicket, resource, timeout, options)
        return AwaitableContext(self._core.adrive(plan))

    def request(
        self, resource: str, **options: Unpack[TicketOptions]
    ) -> AwaitableContext[AsyncTicket]:
        """Join the queue without waiting, and return a ticket to poll."""
        plan = tickets.request(self._core, AsyncTicket, resource, options)
        return AwaitableContext(self._core.adrive(plan))

    def lock(
        self, name: str, *, timeout: Duration | None = None, **options: Unpack[LockOptions]
    ) -> AwaitableContext[AsyncLease]:
        """Wait for the lock of this name, first come first served, and return its lease.

        It is not re-entrant. Raises QueueTimeout after `timeout`.
        """
        plan = locks.lock(self._core, AsyncTicket, name, timeout, options)
        return AwaitableContext(self._core.adrive(plan))

    def allowance(
        self, budget: str, kind: str, *, block: int = 16, tenant: str | None = None
    ) -> AsyncAllowance:
        """Spend a budget's units of one kind with one call to the database for each block."""
        return AsyncAllowance(self._core, budget, kind, block, tenant)

    def job(self, id: int) -> AsyncJob[Any]:
        """A handle on the job with this id. Makes no call to the database."""
        return AsyncJob(self._core, id_of(id))

    def jobs(self, jobs: Iterable[int | BaseJob]) -> AsyncJobs[Any]:
        """A handle on many jobs, given as ids or handles, to wait for them together."""
        return AsyncJobs(self._core, ids_of(jobs))

    async def close(self) -> None:
        """Withdraw waiting tickets, stop renewing and disconnect. A later call connects again."""
        try:
            await self._core.adrive(withdraw_all(self._core))
        finally:
            await in_own_thread(self._core.close, lambda _: None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
