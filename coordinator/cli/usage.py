"""`coordinator usage`: who used what, and what it cost."""

import enum
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.export import write_csv
from coordinator.cli.output import Row, cell, print_json_array, print_table, say
from coordinator.db.schema.views import view_columns

_TIME = "timestamp with time zone"
_TOKENS = ("input_tokens:input", "output_tokens:output")


class By(enum.StrEnum):
    TENANT = "tenant"
    TASK = "task"
    USER = "user"
    RESOURCE = "resource"


class Per(enum.StrEnum):
    HOUR = "hour"
    DAY = "day"
    WEEK = "week"
    MONTH = "month"


_KEYS = {By.TENANT: "tenant", By.TASK: "task", By.USER: "submitted_by"}


def _parse_zone(text: str) -> ZoneInfo:
    names = {name.lower(): name for name in available_timezones()}
    if not (name := names.get(text.strip().lower().replace(" ", "_"))):
        raise typer.BadParameter(f"{text!r} is not a time zone such as Europe/Paris")
    return ZoneInfo(name)


def usage(
    by: Annotated[
        list[By] | None, typer.Option(case_sensitive=False, help="Repeatable. Default: tenant.")
    ] = None,
    since: Annotated[
        str | None,
        o.text_option(
            metavar="WHEN",
            help="An age such as 30d, or a time such as 2031-05-01. Default: 7 days.",
        ),
    ] = None,
    until: Annotated[
        str | None, o.text_option(metavar="WHEN", help="Likewise. Default: now.")
    ] = None,
    per: Annotated[Per | None, typer.Option(case_sensitive=False, help="A row for each.")] = None,
    time_zone: Annotated[
        ZoneInfo | None,
        typer.Option(
            parser=_parse_zone,
            metavar="NAME",
            help="Of the periods, which are else in UTC, and of --since and --until.",
        ),
    ] = None,
    resource: o.ResourceFilter = None,
    tenant: o.Filter = None,
    task: o.Filter = None,
    user: o.Filter = None,
    as_json: o.Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show slot time, waits, tokens and money on each resource, running work included."""
    if as_json and as_csv:
        raise typer.BadParameter("choose one of csv and json")
    by = list(dict.fromkeys(by or [By.TENANT]))
    start, end = (
        None if text is None else o.parse_time_or_age(text, time_zone) for text in (since, until)
    )
    asked: dict[str, Any] = {"by": by, "since": start, "until": end, "per": per}
    asked["time_zone"] = time_zone and time_zone.key
    with Coordinator() as coordinator:
        rows = coordinator.usage(**asked, resource=resource, tenant=tenant, task=task, user=user)
    keys = [_KEYS[each] for each in by if each in _KEYS]
    if rows:
        _say_if_widened(rows[0]["period_start"], start, rows[-1]["period_end"], end)
    if as_json:
        print_json_array(rows)
    elif as_csv:
        _write_csv(list(rows), keys)
    else:
        _print(list(rows), keys, per, start, time_zone)


def _say_if_widened(
    start: datetime, since: datetime | None, end: datetime, until: datetime | None
) -> None:
    if (since and start < since) or (until and end > until):
        say(f"history that old is kept by the hour, so this is from {cell(start)} to {cell(end)}")


def _write_csv(rows: list[Row], keys: list[str]) -> None:
    """Each currency has a column, which a spreadsheet can add up."""
    columns = view_columns()["usage"]
    types = {"period_start": _TIME, "period_end": _TIME}
    types |= {
        name: kind
        for name, kind in columns.items()
        if name in keys or name not in ("hour", "cost", *_KEYS.values())
    }
    costs = {f"cost_{unit}": unit for unit in _units(rows)}
    types |= {"mean_wait": "interval"} | dict.fromkeys(costs, "numeric")
    write_csv(
        ({**row, **{name: _spent(row, unit) for name, unit in costs.items()}} for row in rows),
        types,
    )


def _units(rows: list[Row]) -> list[str]:
    return sorted({unit for row in rows for unit in row["cost"]})


def _spent(row: Row, unit: str) -> Decimal:
    return Decimal(str(row["cost"].get(unit, 0)))


def _print(
    rows: list[Row], keys: list[str], per: Per | None, since: datetime | None, zone: ZoneInfo | None
) -> None:
    shown = [
        {
            **row,
            **{key: "(none)" for key in keys if row[key] is None},
            **{key: row[key] or None for key in ("running", "failed", "input_tokens")},
            "output_tokens": row["output_tokens"] or None,
            "period": per and _period(row["period_start"], since, per, zone),
            "slot_hours": _hours(row["slot_time"]),
            "device_hours": _hours(row["device_time"]),
            "cost": ", ".join(f"{_spent(row, unit):f} {unit}" for unit in sorted(row["cost"])),
        }
        for row in rows
    ]
    names = [key.replace("submitted_by", "submitted_by:user") for key in keys]
    counts = ("attempts", "failed", "running", "slot_hours", "device_hours", "mean_wait")
    columns = (f"period:{per} ({zone or UTC})", "resource", *names, *counts, *_TOKENS, "cost")
    print_table(shown, columns, empty="Nothing was used in that time.")


def _period(start: datetime, since: datetime | None, per: Per, zone: ZoneInfo | None) -> str:
    """A window that was widened to a whole hour may start on the day before."""
    form = "%Y-%m-%d %H:%M" if per is Per.HOUR else "%Y-%m-%d"
    return max(start, since or start).astimezone(zone or UTC).strftime(form)


def _hours(span: timedelta | None) -> float | None:
    return None if span is None else span / timedelta(hours=1)
