"""`coordinator simulate`."""

import json
import re
import sys
import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import cell, plural, print_json, print_table, say
from coordinator.durations import check_decimal_point, duration, parse_seconds
from coordinator.logs import printable
from coordinator.simulation import chart
from coordinator.simulation.changes import label_of
from coordinator.simulation.figures import Figures

_BAR = 20
_MOST_GROUPS = 12
_WAITS = ["started", "mean_wait:mean", "median_wait:median", "p95_wait:p95", "max_wait:max"]


def _parse_when(text: str) -> datetime | timedelta:
    try:
        return timedelta(seconds=parse_seconds(text))
    except ValueError:
        return o.parse_time_or_age(text)


def _when(description: str) -> Any:
    return typer.Option(parser=_parse_when, metavar="WHEN", help=description)


def _pairs(flag: str, metavar: str, description: str) -> Any:
    return o.text_option(flag, metavar=metavar, help=f"{description} Repeatable.")


def simulate(
    resource: Annotated[str, typer.Argument(metavar="RESOURCE")],
    since: Annotated[
        Any, _when("From this time or age, such as 30d. A trace's ages count from its last job.")
    ] = None,
    until: Annotated[Any, _when("Leave out what was submitted later.")] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Replay this, in place of history.")
    ] = None,
    columns: Annotated[
        list[str] | None, _pairs("--column", "FIELD=COLUMN", "Where a trace has a field.")
    ] = None,
    settings: Annotated[
        list[str] | None,
        _pairs("--set", "KEY=VALUE", "Such as capacity=12, or capacity=8,12,16 for a curve."),
    ] = None,
    picture: Annotated[
        Path | None, typer.Option("--chart", metavar="FILE.svg", help="Also draw the waits.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Replay a resource's history, or a trace, and show its waits under other settings.

    It runs the real admission rules in a scratch database, and only reads yours.

    KEY is a setting of the resource: capacity, per_host, tenant_limit, fair_share, aging, backfill,
    rate and so on. Or it is hosts, concurrency, preemptible or time_limit; or it is written as in
    tenants.NAME.share, hosts.NAME.capacity, budgets.NAME.tokens or resources.NAME.capacity.

    FIELD is submitted, duration, started, ended, weight, tenant, priority, time_limit, preemptible,
    requires, hosts, resource or cause.
    """
    if since is None and trace is None:
        raise typer.BadParameter("say what to replay: --since 30d, or --trace FILE")
    if picture and (picture.suffix.lower() != ".svg" or not picture.parent.is_dir()):
        raise typer.BadParameter("name an .svg file in a folder that exists", param_hint="--chart")
    asked = {key: _values(text) for key, text in _split(settings, "--set").items()}
    with Coordinator() as coordinator:
        study = coordinator.simulate(
            resource,
            since=since,
            until=until,
            trace=trace,
            columns=_split(columns, "--column"),
            settings=asked,
            progress=_Progress(),
        )
    if as_json:
        print_json(study)
    else:
        _print(study, trace)
    if picture:
        picture.write_text(chart.draw(study), encoding="utf-8")


def _split(texts: list[str] | None, flag: str) -> dict[str, str]:
    return o.unique_keys([o.split_assignment(text, flag) for text in texts or ()], flag)


def _values(text: str) -> list[Any]:
    """Commas part values. One rate of several rules has a semicolon."""
    if re.search(r"[0-9],0[0-9]|[0-9],[0-9]{3} ?[a-z/]", text):
        raise typer.BadParameter(
            f"{text!r} is ambiguous: commas part values, so write numbers without",
            param_hint="--set",
        )
    parts = re.split(r",(?![^\[]*\])", text)  # but not those in a JSON list
    return [_value(o.parser_of(check_decimal_point)(part.strip())) for part in parts]


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.isalpha() else text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


class _Progress:
    """On standard error: one line that is rewritten on a terminal, and a few lines elsewhere."""

    def __init__(self) -> None:
        self._next = 0.0
        self._is_terminal = sys.stderr.isatty()

    def __call__(self, what: str, done: int, total: int | None) -> None:
        if time.monotonic() < self._next and done != total:
            return
        self._next = time.monotonic() + (0.1 if self._is_terminal else 5)
        line = f"{what}: {done / total:.0%}" if total else f"{what}: {plural(done, 'attempt')}"
        if self._is_terminal:
            print(f"\x1b[K{line * (done != total)}", end="\r", file=sys.stderr, flush=True)
        elif done != total:
            say(line)


def _print(study: Mapping[str, Any], trace: Path | None) -> None:
    source = f"in {trace.name}" if trace else f"from {cell(study['since'])}"
    span = duration(study["until"] - study["since"])
    print(
        printable(
            f"{study['resource']}: {plural(study['requests'], 'request')} {source}, over {span}"
        )
    )
    if study["curve"]:
        varied = chart.varied_keys(study)
        if same := {k: v for k, v in study["curve"][0]["settings"].items() if k not in varied}:
            print(printable(f"Asked: {label_of(same)}"))
    runs = chart.runs_of(study)
    longest = max(figures["mean_wait"] or 0 for _, figures in runs) or 1
    rows = [
        _shown(figures)
        | {"run": name, "bar": "█" * round(_BAR * (figures["mean_wait"] or 0) / longest)}
        for name, figures in runs
    ]
    print_table(rows, ["run: ", *_WAITS, "never_started", "bar:mean wait"], title="Waits")
    for group, column in (("tenants", "tenant"), ("sizes", "slots")):
        _print_groups(runs, group, column)
    slots = ["slot_use:in use", "peak_slots:peak", "slot_seconds:slot time", "span:over"]
    lost = ["lost_attempts", "lost_slot_seconds:lost slot time"]
    print_table(rows, ["run: ", *slots, *lost], title="Slots")
    print("\nWhat it cannot know, or assumes")
    for caveat in study["caveats"]:
        print(f"- {printable(caveat)}")


def _print_groups(runs: list[tuple[str, Figures]], group: str, column: str) -> None:
    held = {row[column]: row["slot_seconds"] for _, figures in runs for row in figures[group]}
    if len(held) < 2:
        return
    shown = sorted(held, key=lambda name: -held[name])[:_MOST_GROUPS]
    rows = [
        _shown(row) | {"run": run, column: "(none)" if name is None else name}
        for name in sorted(shown, key=lambda name: (name is None, name))
        for run, figures in runs
        for row in figures[group]
        if row[column] == name
    ]
    title = f"Waits by {group[:-1]}"
    if len(held) > len(shown):
        title += f", for the {len(shown)} of {len(held):,} with most slot time; --json has all"
    print_table(rows, [column, "run: ", *_WAITS], title=title)


def _shown(figures: Figures) -> dict[str, Any]:
    shown = dict(figures)
    for key, value in figures.items():
        if key.endswith(("_wait", "_seconds", "span")) and value is not None:
            shown[key] = timedelta(seconds=value)
    if figures.get("slot_use") is not None:
        shown["slot_use"] = f"{figures['slot_use']:.0%}"
    return shown
