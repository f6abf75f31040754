"""The shapes of the load charts, in a box of 1000 by 100."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from coordinator.db.operations import Call
from coordinator.durations import duration
from coordinator.service.backend import Queries
from coordinator.service.dashboard.rendering import number

_POINTS = 120
_SAMPLED_EVERY = timedelta(seconds=10)
ROUND_NUMBERS = [digit * 10**power for power in range(19) for digit in (2, 4, 6, 10)]
ROUND_SECONDS = (
    [0.01, 0.1, 0.5, 1, 2, 4, 10, 20, 40]
    + [unit * count for unit in (60, 3600) for count in (1, 2, 4, 6, 10, 20, 40)]
    + [86400 * count for count in ROUND_NUMBERS]
)


@dataclass(frozen=True, slots=True)
class Series:
    name: str
    line: str
    area: str
    latest: str
    peak: str


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    top: str
    middle: str
    series: list[Series]


async def load_charts(
    db: Queries, resource: str | None, now: datetime, span: timedelta
) -> list[Chart]:
    """Empty until the first sample."""
    step = _SAMPLED_EVERY * -(-span // (_POINTS * _SAMPLED_EVERY))
    rows = await db.run(Call("load_over_time", {"resource": resource, "span": span, "step": step}))
    if not rows:
        return []

    def chart(
        title: str, show: Callable[[float], str], tops: Sequence[float], **columns: str
    ) -> Chart:
        peak = max(row[column] or 0 for row in rows for column in columns)
        top = next(top for top in tops if top >= peak)
        series = []
        for column, name in columns.items():
            known = [(row["at"], row[column]) for row in rows if row[column] is not None]
            runs = [
                [((at - now) / span * 1000 + 1000, 100 - value / top * 100) for at, value in run]
                for run in _split_at_gaps(known, step)
            ]
            latest, highest = rows[-1][column], max((value for _, value in known), default=0)
            shown = "none" if latest is None else show(latest)
            series.append(Series(name, *_paths(runs, step / span * 1000), shown, show(highest)))
        return Chart(title, show(top), show(top / 2), series)

    return [
        chart("Queue depth", number, ROUND_NUMBERS, queued="waiting"),
        chart("Wait", duration, ROUND_SECONDS, oldest_wait="longest", mean_wait="mean"),
        chart("Slots in use", number, ROUND_NUMBERS, busy="busy"),
    ]


def _split_at_gaps(
    points: list[tuple[datetime, float]], step: timedelta
) -> list[list[tuple[datetime, float]]]:
    """A line does not cross the steps that have no value."""
    runs = itertools.groupby(enumerate(points), lambda each: each[1][0] - each[0] * step)
    return [[point for _, point in run] for _, run in runs]


def _paths(runs: list[list[tuple[float, float]]], step: float) -> tuple[str, str]:
    line = area = ""
    for run in runs:
        # A lone value would be invisible, so each run lasts to the end of its last step.
        points = [*run, (min(run[-1][0] + step, 1000), run[-1][1])]
        through = "L".join(f"{max(x, 0):.0f} {y:.1f}" for x, y in points)
        line += f"M{through}"
        area += f"M{max(run[0][0], 0):.0f} 100L{through}V100Z"
    return line, area
