"""The client for threads. `async_client` has the same methods."""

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
from coordinator.client.features.budgets import Allowance
from coordinator.client.features.locks import LockOptions
from coordinator.client.handles import BaseJob, Job, Jobs, id_of, ids_of
from coordinator.client.leases import Lease
from coordinator.client.methods import blocking, iterating, returning
from coordinator.client.options import Duration, TicketOptions
from coordinator.client.tickets import Ticket

_job: Callable[[Core, int], Job[Any]] = Job
_jobs: Callable[[Core, list[int]], Jobs[Any]] = Jobs


class SyncClient(BaseClient):
    register_resource = blocking(resources.register_resource)
    pause = blocking(resources.pause)
    resume = blocking(resources.resume)
    drain = blocking(resources.drain)
    drop_resource = blocking(resources.drop_resource)
    set_host = blocking(resources.set_host)
    set_tenant = blocking(resources.set_tenant)
    apply = blocking(resources.apply)
    resource_for = blocking(resources.resource_for)
    resource = blocking(resources.resource)
    resources = blocking(resources.resources)

    set_rate = blocking(rates.set_rate)
    suggested_parallelism = blocking(rates.suggested_parallelism)
    rates = blocking(rates.rates)
    set_budget = blocking(budgets.set_budget)
    drop_budget = blocking(budgets.drop_budget)
    reserve = blocking(budgets.reserve)
    settle = blocking(budgets.settle)
    budgets = blocking(budgets.budgets)

    holds = blocking(workspaces.holds)
    clear_hold = blocking(workspaces.clear_hold)
    clear_debt = blocking(workspaces.clear_debt)
    set_workspace = blocking(workspaces.set_workspace)
    workspaces = blocking(workspaces.workspaces)

    enqueue = blocking(returning(_job, jobs.enqueue))
    enqueue_many = blocking(returning(_jobs, jobs.enqueue_many))
    submit = blocking(returning(_job, commands.submit))
    authority = blocking(authority)
    inspect = blocking(jobs.inspect)
    why = blocking(jobs.why)
    cancel = blocking(jobs.cancel)
    retry = blocking(jobs.retry)
    update = blocking(jobs.update)
    signal = blocking(signals.signal)
    cancel_where = blocking(bulk.cancel_where)
    retry_where = blocking(bulk.retry_where)
    update_where = blocking(bulk.update_where)
    erase = blocking(erasure.erase)
    tree = blocking(trees.tree)
    set_tree_budget = blocking(trees.set_tree_budget)
    releases = blocking(trees.releases)
    drain_release = blocking(trees.drain_release)

    set_schedule = blocking(schedules.set_schedule)
    drop_schedule = blocking(schedules.drop_schedule)
    pause_schedule = blocking(schedules.pause_schedule)
    resume_schedule = blocking(schedules.resume_schedule)
    run_schedule = blocking(returning(_job, schedules.run_schedule))
    schedule = blocking(schedules.schedule)
    schedules = blocking(schedules.schedules)

    plan_residency = blocking(residency.plan_residency)
    plan_model = blocking(residency.plan_model)
    models = blocking(residency.models)
    model_hosts = blocking(residency.model_hosts)
    model_events = blocking(residency.model_events)
    unload_model = blocking(residency.unload_model)
    pin_model = blocking(residency.pin_model)
    extend_model = blocking(residency.extend_model)
    set_model = blocking(spending.set_model)
    model_settings = blocking(spending.model_settings)
    set_runtime = blocking(spending.set_runtime)
    drop_runtime = blocking(spending.drop_runtime)
    runtimes = blocking(spending.runtimes)
    model_calls = iterating(spending.model_calls)
    report_runtime_failure = blocking(residency.report_runtime_failure)

    status = blocking(reports.status)
    queue = blocking(reports.queue)
    leases = blocking(reports.leases)
    history = iterating(reports.history)
    feed = iterating(feed.feed)
    usage = blocking(usage.usage)
    recover = blocking(reports.recover)
    health = blocking(reports.health)

    def acquire(
        self, resource: str, *, timeout: Duration | None = None, **options: Unpack[TicketOptions]
    ) -> Lease:
        """Wait for slots and return their lease, which is a context manager.

        Raises QueueTimeout after `timeout`. That, or an interrupt, withdraws the request.
        """
        return self._core.drive(tickets.acquire(self._core, Ticket, resource, timeout, options))

    def request(self, resource: str, **options: Unpack[TicketOptions]) -> Ticket:
        """Join the queue without waiting, and return a ticket to poll."""
        return self._core.drive(tickets.request(self._core, Ticket, resource, options))

    def lock(
        self, name: str, *, timeout: Duration | None = None, **options: Unpack[LockOptions]
    ) -> Lease:
        """Wait for the lock of this name, first come first served, and return its lease.

        It is not re-entrant. Raises QueueTimeout after `timeout`.
        """
        return self._core.drive(locks.lock(self._core, Ticket, name, timeout, options))

    def allowance(
        self, budget: str, kind: str, *, block: int = 16, tenant: str | None = None
    ) -> Allowance:
        """Spend a budget's units of one kind with one call to the database for each block."""
        return Allowance(self._core, budget, kind, block, tenant)

    def job(self, id: int) -> Job[Any]:
        """A handle on the job with this id. Makes no call to the database."""
        return Job(self._core, id_of(id))

    def jobs(self, jobs: Iterable[int | BaseJob]) -> Jobs[Any]:
        """A handle on many jobs, given as ids or handles, to wait for them together."""
        return Jobs(self._core, ids_of(jobs))

    def close(self) -> None:
        """Withdraw waiting tickets, stop renewing and disconnect. A later call connects again."""
        try:
            self._core.drive(withdraw_all(self._core))
        finally:
            self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
