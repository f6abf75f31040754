"""`coordinator models`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli import spending
from coordinator.cli.output import (
    Row,
    print_json,
    print_json_array,
    print_rows,
    print_table,
    shorten,
)
from coordinator.cli.queries import call
from coordinator.durations import keep_alive_text
from coordinator.errors import InvalidArgument
from coordinator.logs import printable
from coordinator.money import describe_price

app = typer.Typer(
    help="List, load, pin and price models; show their calls. With no command, list them."
)
app.add_typer(spending.app)

Model = Annotated[str, typer.Argument(metavar="MODEL")]
OnHost = Annotated[str | None, o.text_option(help="Only on this host.")]

_MODEL_COLUMNS = (
    *("model", "host", "runtime", "state", "size", "running", "parallel", "queued", "kept"),
    *("expires_at:expires", "price:price per million", "fallbacks", "held_until", "error"),
)
_REMOTE_CELLS = {"host": None, "size": None, "parallel": None, "state": "remote"}
_HOST_COLUMNS = ("host", "state", "budget", "models", "plain", "free", "loaded", "max_loaded")
_VERDICTS = {
    "evict": "evict: the first by priority, then by last use",
    "spare": "stays, though it could be evicted",
    "needed": "stays: it is asked for, pinned or reserved",
    "pinned": "stays: it is pinned",
    "advisory": "stays: its memory is not ours to free",
    "dwell": "stays: it was used within min_dwell",
    "in_use": "stays: it is in use",
    "wanted": "stays: requests wait for it",
    "unreachable": "stays: its agent or runtime does not answer",
}
_WHY_REFUSED = {
    "anti-thrash": "it was itself evicted too recently",
    "insufficient-evictable-memory": "too little can be evicted",
}


def size(count: float) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= factor:
            return f"{round(count / factor, 1):g} {unit}"
    return f"{count:g} B"


_parse_keep_alive = o.parser_of(keep_alive_text)


@o.by_default(app)
@app.command("list")
def list_models(host: OnHost = None, as_json: o.Json = False) -> None:
    """List each host's models and its memory, and the remote runtimes."""
    with Coordinator() as coordinator:
        rows = coordinator.models(host=host)
        if as_json:
            print_json_array(rows)
            return
        hosts = [row for row in coordinator.model_hosts() if host in (None, row["host"])]
        remote = [row for row in coordinator.runtimes() if host in (None, row["resource"])]
        unserved = [row for row in coordinator.model_settings() if not (row["served"] or host)]
    shown = [
        {
            **row,
            "size": size(row["bytes"]),
            "state": row["state"] if row["available"] else f"{row['state']}, unavailable",
            "kept": "pinned" if row["pinned"] else "reserved" if row["reserved"] else None,
            "error": row["error"] and shorten(row["error"], 80),
            "price": describe_price(row),
        }
        | (_REMOTE_CELLS if row["kind"] == "remote" else {})
        for row in rows
    ]
    print_table(
        shown, _MODEL_COLUMNS, empty="no models: `coordinator host` and `apply` declare them"
    )
    _print_hosts(hosts, "Memory")
    spending.print_runtimes(remote, "Remote runtimes")
    spending.print_settings(unserved, "Other names")


@contextlib.contextmanager
def _about_memory(model: str | None, host: str | None) -> Iterator[Coordinator]:
    """A client for a command that does not apply to a remote model."""
    with Coordinator() as coordinator:
        remote = {row["resource"]: row["name"] for row in coordinator.runtimes()}
        for copy in coordinator.plan_model(model, host=host) if model and remote else ():
            if runtime := remote.get(copy["on_host"]):
                raise InvalidArgument(
                    f"{model} is served by the remote runtime {runtime}:"
                    " it is always ready, and takes no memory here"
                )
        yield coordinator


@app.command("hosts")
def list_hosts(as_json: o.Json = False) -> None:
    """List each host's memory, and what takes it."""
    with Coordinator() as coordinator:
        (print_json_array if as_json else _print_hosts)(coordinator.model_hosts())


def _print_hosts(rows: Sequence[Row], title: str = "") -> None:
    parts = {"budget": "budget", "models": "model", "plain": "plain", "free": "free"}
    shown = [
        {**row, **{name: size(row[f"{part}_bytes"]) for name, part in parts.items()}}
        for row in rows
    ]
    print_table(shown, _HOST_COLUMNS, title=title, empty="" if title else "no hosts")


@app.command()
def load(
    model: Model,
    host: OnHost = None,
    keep_alive: Annotated[
        str | None,
        o.text_option(
            metavar="TIME",
            parser=_parse_keep_alive,
            help="How long it stays once idle; -1: for ever.",
        ),
    ] = None,
    timeout: Annotated[float | None, o.duration_option(help="Give up waiting after this.")] = None,
    as_json: o.Json = False,
) -> None:
    """Wait in the queue until a model is loaded, as a call to it would."""
    with (
        _about_memory(model, host) as coordinator,
        coordinator.acquire(
            "default", model=model, model_host=host, keep_alive=keep_alive, timeout=timeout
        ) as lease,
    ):
        placement = lease.placement
    assert placement
    if as_json:
        print_json(placement)
    else:
        print(printable(f"{model} on {placement.host}: loaded"))


@app.command()
def unload(model: Model, host: OnHost = None, as_json: o.Json = False) -> None:
    """Unload a model once its running calls have ended. A pinned or advisory one stays."""
    with _about_memory(model, host) as coordinator:
        _report(model, coordinator.unload_model(model, host=host), as_json, "pinned", "advisory")


@app.command()
def pin(model: Model, host: OnHost = None, as_json: o.Json = False) -> None:
    """Have a model loaded, and never evicted or expired."""
    with _about_memory(model, host) as coordinator:
        _report(model, coordinator.pin_model(model, host=host), as_json)


@app.command()
def unpin(model: Model, host: OnHost = None, as_json: o.Json = False) -> None:
    """Let a pinned model go again."""
    with _about_memory(model, host) as coordinator:
        _report(model, coordinator.pin_model(model, host=host, pinned=False), as_json)


@app.command(context_settings={"ignore_unknown_options": True})  # so that -1 is a time
def extend(
    model: Model,
    keep_alive: Annotated[
        str,
        typer.Argument(metavar="TIME", parser=_parse_keep_alive, help="From now; -1: for ever."),
    ],
    host: OnHost = None,
    as_json: o.Json = False,
) -> None:
    """Set when a loaded model expires, which may be sooner than before."""
    with _about_memory(model, host) as coordinator:
        _report(
            model, coordinator.extend_model(model, keep_alive, host=host), as_json, "not_loaded"
        )


def _report(model: str, copies: Sequence[Row], as_json: bool, *no_ops: str) -> None:
    """Exits with 1 if the status on every host is among `no_ops`."""
    if as_json:
        print_json_array(copies)
    else:
        for copy in copies:
            status = copy["status"].replace("_", " ")
            suffix = ", so nothing changed" if copy["status"] in no_ops else ""
            print(printable(f"{model} on {copy['on_host']}: {status}{suffix}"))
    if all(copy["status"] in no_ops for copy in copies):
        raise typer.Exit(1)


@app.command()
def plan(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]")] = None,
    host: OnHost = None,
    memory: Annotated[str | None, o.text_option(metavar="SIZE", help="Plain bytes.")] = None,
    file: Annotated[
        typer.FileBinaryRead | None,
        typer.Option(
            "--input", metavar="FILE", help="Plan for this input of plan_residency; - for stdin."
        ),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Show what would be evicted for a model or for plain bytes, and why. Changes nothing."""
    if file and (model or host or memory):
        raise typer.BadParameter("it describes the host and the request", param_hint="--input")
    plans: Sequence[Row]
    with _about_memory(model, host) as coordinator:
        if file:
            given = o.parse_object(file.read(), "--input")
            [row] = call(coordinator, "explain_residency", input=given)
            plans = [{"on_host": None, "plan": row["explain_residency"], "details": {}}]
        else:
            plans = coordinator.plan_model(model, host=host, memory=memory)
    if as_json and file:
        print_json(plans[0]["plan"])
    elif as_json:
        print_json_array(plans)
    else:
        for each in plans:
            _print_plan(each["on_host"], each["plan"], each["details"])


def _print_plan(host: str | None, plan: dict[str, Any], details: Row) -> None:
    if plan["status"] == "refuse":
        outcome = f"does not fit now: {_WHY_REFUSED[plan['reason']]}"
    elif plan["evict"]:
        outcome = f"fits after evicting {', '.join(victim['model'] for victim in plan['evict'])}"
    else:
        outcome = "fits"
    limit = ", and max_loaded is reached" if "limit" in plan else ""
    sizes = f"{size(plan['required_bytes'])} needed of {size(plan['budget_bytes'])}{limit}"
    print(printable(f"{host + ': ' if host else ''}{outcome} ({sizes})"))
    if "fault" in details:
        print(printable(details["fault"]))
    residents = [
        {
            "resident": resident["model"],
            "runtime": resident.get("adapter_id"),
            "size": size(resident["bytes"]),
            "priority": None if resident.get("standing") == "leaving" else resident.get("priority"),
            "verdict": _verdict(resident),
        }
        for resident in plan["residents"]
    ]
    print_table(residents, ("resident", "runtime", "size", "priority", "verdict"))


def _verdict(resident: Row) -> str:
    if resident.get("standing") == "leaving":
        return "it is being unloaded already"
    return _VERDICTS.get(resident["verdict"], f"stays: it is {resident['verdict']}")


@app.command()
def events(
    model: Annotated[str | None, typer.Argument(metavar="[MODEL]")] = None,
    host: OnHost = None,
    limit: Annotated[
        int, o.number_option("--limit", "-n", min=1, max=10**9, help="How many.")
    ] = 50,
    as_json: o.Json = False,
) -> None:
    """Show the latest loads, evictions and failures, oldest first."""
    with Coordinator() as coordinator:
        rows = coordinator.model_events(model=model, host=host, limit=limit)[::-1]
    columns = ("at", "host", "runtime", "model", "event", "reason", "request_id:request", "details")
    print_rows(rows, columns, as_json, empty="no events")


@app.command()
def forget(host: Annotated[str, typer.Argument(metavar="HOST")]) -> None:
    """Forget a host that is gone for good, and its models."""
    with Coordinator() as coordinator:
        for runtime in coordinator.runtimes():
            if host == runtime["resource"]:
                raise InvalidArgument(
                    "that is a remote runtime:"
                    f" `coordinator models drop-runtime {runtime['name']}` removes it"
                )
        call(coordinator, "drop_model_host", host=host)
