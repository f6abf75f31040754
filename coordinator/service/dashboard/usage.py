"""What each tenant used over time, for the Tenants page. Shapes are in a box of 1000 by 100."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

from coordinator.db.operations import Call, Row
from coordinator.durations import duration
from coordinator.service.backend import Queries
from coordinator.service.dashboard.charts import ROUND_NUMBERS, ROUND_SECONDS
from coordinator.service.dashboard.rendering import colour_key, number

Span = Literal["24h", "7d", "30d"]

_TENANTS = 8  # in the charts, which show the rest as one
_COST_CHARTS = 3
_SLOT_TIME, _WAIT_TIME, _WAITS, _TOKENS = range(4)  # a cost is known by its unit
_ROUND_AMOUNTS = [digit / 10**power for power in range(9, 0, -1) for digit in (2, 4, 6, 10)]

Amounts = defaultdict[int | str, Decimal]


class Who(NamedTuple):
    name: str
    colour: str | None


class Mark(NamedTuple):
    who: Who
    start: datetime
    shown: str
    x: float
    y: float
    height: float


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    total: str
    top: str
    middle: str
    is_stacked: bool
    marks: list[Mark]


@dataclass(frozen=True, slots=True)
class Usage:
    totals: list[Row]
    """By tenant and resource, largest users first."""
    starts: list[datetime]
    legend: list[Who]
    charts: list[Chart]


async def read_usage(
    db: Queries, span: Span, resource: str | None, now: datetime, zone: ZoneInfo
) -> Usage:
    starts = _period_starts(span, now, zone)
    asked: Row = {"since": starts[0], "resources": [resource] if resource else None}
    totals = await db.run(Call("usage", asked))
    ranked = _largest_first(totals)
    if not totals:
        return Usage([], starts, [], [])
    place = {tenant: nth for nth, tenant in enumerate(ranked)}
    totals.sort(key=lambda row: (place[row["tenant"]], row["resource"]))

    asked |= {"per": "hour"} if span == "24h" else {"per": "day", "time_zone": zone.key}
    named = sorted([tenant for tenant in ranked if tenant is not None][:_TENANTS])
    rows = await db.run(Call("usage", asked | {"tenants": named})) if named else []
    series = {
        Who(tenant, colour_key(tenant, True)): _by_period(
            (row for row in rows if row["tenant"] == tenant), starts
        )
        for tenant in named
    }
    if len(ranked) > len(named):
        rest = _by_period(await db.run(Call("usage", asked | {"group_by": []})), starts)
        for period, amounts in zip(rest, _by_period(rows, starts), strict=True):
            for measure, amount in amounts.items():
                period[measure] -= amount
        is_one = set(ranked) - set(named) == {None}
        series[Who("no tenant" if is_one else "all others", None)] = rest
    return Usage(totals, starts, list(series), _charts(series, starts, _sum(totals)))


def _period_starts(span: Span, now: datetime, zone: ZoneInfo) -> list[datetime]:
    if span == "24h":
        hour = now.astimezone(UTC).replace(minute=0, second=0, microsecond=0)
        return [hour - timedelta(hours=back) for back in range(23, -1, -1)]
    today = now.astimezone(zone).date()
    days = (today - timedelta(days=back) for back in range(int(span[:-1]) - 1, -1, -1))
    return [datetime.combine(day, time(), zone) for day in days]


def _sum(rows: Iterable[Row]) -> Amounts:
    amounts: Amounts = defaultdict(Decimal)
    for row in rows:
        added = {
            _SLOT_TIME: row["slot_time"].total_seconds(),
            _WAIT_TIME: row["wait_time"].total_seconds(),
            _WAITS: row["attempts"] + row["running"],
            _TOKENS: row["input_tokens"] + row["output_tokens"],
        }
        for measure, amount in (added | row["cost"]).items():
            amounts[measure] += Decimal(str(amount))
    return amounts


def _largest_first(totals: Sequence[Row]) -> list[str | None]:
    """By each tenant's greatest share of anything, so that the largest spender is never missed."""
    whole, theirs = _sum(totals), defaultdict(list)
    for row in totals:
        theirs[row["tenant"]].append(row)

    def share(tenant: str | None) -> Decimal:
        amounts = _sum(theirs[tenant]).items()
        return max((amount / whole[key] for key, amount in amounts if amount), default=Decimal())

    return sorted(theirs, key=lambda tenant: (-share(tenant), tenant or ""))


def _by_period(rows: Iterable[Row], starts: Sequence[datetime]) -> list[Amounts]:
    periods: list[list[Row]] = [[] for _ in starts]
    for row in rows:
        # By its middle, since the database moves an old edge to a whole hour.
        middle = row["period_start"] + (row["period_end"] - row["period_start"]) / 2
        periods[max(bisect_right(starts, middle) - 1, 0)].append(row)
    return list(map(_sum, periods))


def _charts(
    series: dict[Who, list[Amounts]], starts: list[datetime], whole: Amounts
) -> list[Chart]:
    def chart(title: str, value: Callable[[Amounts], Decimal], kind: str = "amount") -> Chart:
        is_stacked = kind != "mean time"
        show: Callable[[Decimal], str] = (
            number if kind == "amount" else lambda n: duration(float(n))
        )
        columns = [[value(periods[n]) for periods in series.values()] for n in range(len(starts))]
        peak = max(sum(column, Decimal()) if is_stacked else max(column) for column in columns)
        tops = [*_ROUND_AMOUNTS, *ROUND_NUMBERS] if kind == "amount" else ROUND_SECONDS
        top = Decimal(str(next((top for top in tops if top >= float(peak)), float(peak))))
        marks = []
        for nth, column in enumerate(columns):
            below = 0.0
            for who, amount in zip(series, column, strict=True):
                if amount > 0:
                    height = float(amount / top * 100)
                    x, y = nth * 1000 / len(starts), 100 - below - height
                    marks.append(Mark(who, starts[nth], show(amount), x, y, height))
                    below += height * is_stacked
        return Chart(title, show(value(whole)), show(top), show(top / 2), is_stacked, marks)

    def of(measure: int | str) -> Callable[[Amounts], Decimal]:
        return lambda amounts: amounts[measure]

    units = sorted((unit for unit in whole if isinstance(unit, str)), key=lambda u: (len(u), u))
    return [
        chart("Slot time", of(_SLOT_TIME), "time"),
        chart("Mean wait", lambda used: used[_WAIT_TIME] / (used[_WAITS] or 1), "mean time"),
        *([chart("Tokens", of(_TOKENS))] if whole[_TOKENS] else []),
        *(chart(f"Cost in {unit}", of(unit)) for unit in units[:_COST_CHARTS]),
    ]
