"""`coordinator doctor` and `recover`. The database's own checks are the view `diagnoses`."""

import json
import time
from collections.abc import Iterator

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import Row, print_json, print_json_array, print_record
from coordinator.cli.queries import call, read
from coordinator.db.schema.sources import BUNDLED
from coordinator.errors import DatabaseUnavailable, PermissionDenied, SchemaError
from coordinator.logs import printable

_LISTEN_SECONDS = 15  # the listener gives its own verdict sooner
_PASSING = ("claiming", "starting", "limits")
_CHECKED = (
    "schema, notifications, snapshots, bloat, durability, workers, runners, slots, ledgers, locks,"
    " grants, prices and budgets"
)


def doctor(as_json: o.Json = False) -> None:
    """Say what is wrong with the installation, and how to cure it.

    The status is 1 if there is an error or a warning.
    """
    with Coordinator() as coordinator:
        try:
            found = [*_diagnose(coordinator)]
        except SchemaError as error:
            problem, _, cure = str(error).rpartition(": ")
            found = [_finding("schema", "error", problem, cure)]
        except DatabaseUnavailable as error:
            found = [_finding("connection", "error", str(error), "check the DSN and the server")]
    if as_json:
        print_json_array(found)
    else:
        for each in found:
            print(f"{each['severity']}: {printable(each['problem'])}")
            print(f"  cure: {printable(each['cure'])}")
    has_problems = any(each["severity"] != "note" for each in found)
    if not (has_problems or as_json):
        print(f"All is well: {_CHECKED}.")
    raise typer.Exit(int(has_problems))


def recover(resource: o.OptionalResource = None, as_json: o.Json = False) -> None:
    """Take back expired leases, admit what can run, and check the ledgers.

    Live clients do this by themselves. The status is 1 if a ledger is inconsistent.
    """
    with Coordinator() as coordinator:
        report = coordinator.recover(resource)
    if as_json:
        print_json(report)
    else:
        print_record({key: value for key, value in report.items() if key != "actions"})
        for action in report.actions or ():
            print_record({"action": action})
    raise typer.Exit(1 if report.inconsistent else 0)


def _diagnose(coordinator: Coordinator) -> Iterator[Row]:
    [answer] = call(coordinator, "schema_version")
    if (version := answer["schema_version"]) > BUNDLED.version:
        problem = f"the schema is at version {version}, and this client knows {BUNDLED.version}"
        yield _finding("schema", "note", problem, "upgrade the client to use what is new")
    yield from read(coordinator, "diagnoses", "severity", "code", "subject")
    for row in call(coordinator, "runner_waits"):
        if not row["stuck"] and row["cause"] not in _PASSING:
            yield _note_on_wait(row)
    try:
        call(coordinator, "channel", owner="doctor")
    except PermissionDenied:
        problem = "notifications were not tested, since this role may not listen"
        yield _finding("listen", "note", problem, "run doctor as the workers' role, with their DSN")
    else:
        yield from _test_notifications(coordinator)


def _note_on_wait(row: Row) -> Row:
    """For runner jobs that wait for a good reason. The others are in `diagnoses`."""
    workspace, labels = json.dumps(row["workspace"]), json.dumps(row["labels"])
    problem = f"{row['jobs']} waiting in workspace {workspace} for the labels {labels}"
    note = _finding(row["cause"], "note", f"{problem}: {row['reason']}", row["cure"] or "wait")
    return {**note, "subject": row["workspace"]}


def _test_notifications(coordinator: Coordinator) -> Iterator[Row]:
    client = coordinator._core.client_state
    client.start_listening()
    listener, deadline = client.listener, time.monotonic() + _LISTEN_SECONDS
    while not (listener.listening or listener.problem) and time.monotonic() < deadline:
        time.sleep(0.02)
    if not listener.listening:
        yield _finding(
            "listen",
            "warning",
            f"LISTEN does not deliver, so waiters poll: {listener.problem or 'no answer'}",
            "set COORDINATOR_LISTEN_DSN to a direct connection to the primary",
        )


def _finding(code: str, severity: str, problem: str, cure: str) -> Row:
    return {"code": code, "severity": severity, "subject": None, "problem": problem, "cure": cure}
