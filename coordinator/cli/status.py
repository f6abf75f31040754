"""`coordinator status`, `queue` and `why`: the present."""

import itertools
import shlex
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import (
    Row,
    plural,
    print_json,
    print_json_array,
    print_record,
    print_table,
    say,
    shorten,
    to_json,
)
from coordinator.cli.queries import read
from coordinator.cli.resource import HOST_COLUMNS, TENANT_COLUMNS, describe_hosts, print_resources
from coordinator.client import reports
from coordinator.durations import duration
from coordinator.money import describe_cost

TABLE_ROWS = 50


def describe_work(request: Row) -> str:
    """What a row of queue, leases or history asked for, in a few words."""
    task, args = request["task"], request["args"]
    if task is None:
        return shorten(str((request["metadata"] or {}).get("program", "(ticket)")), 60)
    if task == "shell":
        name, command = (request["metadata"] or {}).get("name"), (args or {}).get("command")
        command = shlex.join(map(str, command)) if isinstance(command, list) else command
        return shorten(": ".join(str(part) for part in (name, command) if part) or task, 60)
    if task.startswith("shell:") and args and "command" in args:
        return shorten(f"line {args.get('line')}: {args['command']}", 60)
    return shorten(f"{task} {to_json(args, ensure_ascii=False)}" if args else task, 60)


def describe_stop(lease: Row) -> str | None:
    """Why a row of leases must stop."""
    stopped_for, reason = lease["stopped_for"], lease["stop_reason"]
    return f"preempted for {stopped_for}" if stopped_for and reason == "preempted" else reason


def describe_gang(request: Row) -> str | None:
    if request.get("gang"):
        return f"rank {request['rank']} of job {request['gang']}"
    return plural(request["hosts"], "host") if request["hosts"] else None


def describe_slots(slots: Sequence[int] | None) -> str:
    """Such as 0-15,20,21."""
    parts = []
    for _, places in itertools.groupby(enumerate(slots or ()), lambda place: place[1] - place[0]):
        run = [str(slot) for _, slot in places]
        parts += run if len(run) < 4 else [f"{run[0]}-{run[-1]}"]
    return ",".join(parts)


def _brief(request: Row) -> dict[str, Any]:
    shown = {"work": describe_work(request), "gang": describe_gang(request)}
    shown["slots"] = describe_slots(request.get("slots"))
    shown["preemptible"] = "yes" if request["preemptible"] else None
    return {**request, **shown, "args": None, "metadata": None}


def status(resource: o.OptionalResource = None, as_json: o.Json = False) -> None:
    """Show resources, who holds their slots, and workers, hosts, tenants and agents."""
    with Coordinator() as coordinator:
        resources = (
            coordinator.resources() if resource is None else [coordinator.resource(resource)]
        )
        workers = read(coordinator, "workers", "started_at")
        workers = [row for row in workers if resource is None or resource in row["resources"]]
        hosts = read(coordinator, "hosts", "resource", "host", resource=resource)
        tenants = read(coordinator, "tenants", "resource", "tenant", resource=resource)
        promises = read(coordinator, "promises", "resource", "id", "host", resource=resource)
        agents = read(coordinator, "agents", "agent") if resource is None else []
        totals = read(coordinator, "totals")[0] if resource is None else None
        leases = coordinator._core.iterate(reports.each_running(resource))
        if as_json:
            parts = {"totals": totals, "resources": resources, "workers": workers, "hosts": hosts}
            parts |= {"tenants": tenants, "agents": agents, "promises": promises}
            opening = to_json(parts).removesuffix("}")
            print(f'{opening}, "leases": [', end="")
            for n, row in enumerate(leases):  # one at a time: each has its job's arguments
                print(", " if n else "", to_json(row), sep="", end="")
            print("]}")
            return
        running = [_brief(row) | {"stopping": describe_stop(row)} for row in leases]

    print_resources(resources)
    promises = [{**row, "slots": describe_slots(row["slots"])} for row in promises]
    holder = (
        *("id", "resource", "slots", "tenant", "submitted_by:by", "host"),
        *("admitted_at:since", "time_limit:limit", "preemptible", "gang", "stopping", "work"),
    )
    for title, rows, columns in (
        ("Running", running, holder),
        ("Held back", promises, ("id:for", "resource", "host", "slots", "tenant", "starts_by")),
        ("Workers", workers, ("host", "running", "idle", "started_at:since", "resources", "tasks")),
        ("Hosts", describe_hosts(hosts, resources), HOST_COLUMNS),
        ("Tenants", tenants, TENANT_COLUMNS),
        ("Agents", agents, ("agent", "running", "waiting")),
    ):
        print_table(rows[:TABLE_ROWS], columns, title=title)
        if len(rows) > TABLE_ROWS:
            print(f"and {len(rows) - TABLE_ROWS:,} more, which --json shows")
    total = totals or resources[0]
    if total["total_run"] is None:
        return  # a workspace's token is not told
    print(
        f"\nIn all: ran {duration(total['total_run'])}, waited {duration(total['total_wait'])}, "
        f"avoidably idle {duration(total['avoidable_idle'])}"
    )


def queue(
    resource: o.OptionalResource = None,
    task: o.Filter = None,
    batch: o.BatchFilter = None,
    tenant: o.Filter = None,
    agent: o.Filter = None,
    limit: o.Limit = None,
    as_json: o.Json = False,
) -> None:
    """Show what waits, in admission order. Under fair share, positions are within a tenant."""
    if limit is None and not as_json:
        limit = TABLE_ROWS
    with Coordinator() as coordinator:
        if resource is not None:
            coordinator.resource(resource)
        waiting = reports.each_waiting(
            resource,
            limit + (not as_json) if limit else None,
            task=o.task_filter(task, batch),
            tenant=tenant,
            agent=agent,
        )
        if as_json:
            print_json_array(coordinator._core.iterate(waiting))
            return
        rows = [_brief(row) for row in coordinator._core.iterate(waiting)]
    shown = rows[: limit or None]
    columns = ("resource", "position", "id", "effective_priority:priority", "tenant", "weight")
    asks = ("gang", "requires", "time_limit:limit", "preemptible")
    waits = ("delayed_until", "waits_for", "promised_start:planned_start")
    print_table(
        [
            {
                **row,
                "weight": row["weight"] if row["weight"] > 1 else None,
                "delayed_until": row["ready_at"] if row["waits_for"] == "time" else None,
                "waits_for": row["waits_for"] if row["waits_for"] != "time" else None,
            }
            for row in shown
        ],
        (*columns, "submitted_by:by", "enqueued_at:enqueued", *asks, *waits, "work"),
        empty="Nothing waits.",
    )
    if len(rows) > len(shown):
        say(f"these are the first {limit}; --limit 0 shows all")


def why(request: Annotated[int, typer.Argument(metavar="ID")], as_json: o.Json = False) -> None:
    """Name the gate that holds a request, its position, its priority and its estimated start."""
    with Coordinator() as coordinator:
        answer = coordinator.why(request)
    if as_json:
        print_json(answer)
        return
    details = {**answer.details, "slots": describe_slots(answer.details.get("slots"))}
    print_record(
        {
            "request": answer.id,
            "status": details.get("state", answer.status),
            "reason": answer.reason,
            "gate": answer.gate,
            "cause": details.get("runner_cause"),
            "position": answer.position,
            "priority": answer.priority and _as_sum(answer.priority),
            "estimated start": answer.estimated_start and _with_time_left(answer.estimated_start),
            **{key: details.get(key) for key in ("resource", "slots", "task", "tenant", "attempt")},
            "cost": describe_cost(_charge(details)),
            "error": shorten(details.get("error", "").partition("\n")[0], 200),
        }
    )


def _charge(details: Row) -> Row:
    cost = Decimal(str(details["cost"])) if "cost" in details else None
    estimated = details.get("usage", {}).get("estimated")
    return {"cost": cost, "currency": details.get("currency"), "estimated": estimated}


def _as_sum(priority: Row) -> str:
    order = ["priority", "interactive", "verification", "unblocks"]
    order += sorted(priority.keys() - {*order, "static", "effective"})
    terms = [f"{priority[key]} {key}" for key in order if priority.get(key) or key == "priority"]
    return f"{priority['effective']} = {' + '.join(terms)}".replace("+ -", "- ")


def _with_time_left(moment: datetime) -> str:
    seconds = (moment - datetime.now(moment.tzinfo)).total_seconds()
    distance = f"in {duration(round(seconds))}" if seconds >= 1 else "about now"
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S} ({distance})"
