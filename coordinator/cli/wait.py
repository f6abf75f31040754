"""`coordinator wait`."""

import signal
from typing import Annotated

import typer

from coordinator import Admission, Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import describe_error, print_json_array, say, shorten
from coordinator.errors import CoordinatorError, ResultTimeout

# The first two as for `run`.
_STILL_WAITING = 124
_NO_STATUS = 125
_CANCELLED = 128 + signal.SIGTERM
_OVER_TIME_LIMIT = 128 + signal.SIGXCPU


def wait(
    ids: Annotated[list[int], typer.Argument(metavar="ID...")],
    timeout: Annotated[
        float | None, o.duration_option(help="Give up after this; 0 does not wait.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Wait until the jobs have ended for good, and exit as the first that did not complete.

    That is a command's own status, or 1 for a handler that failed; 143 if it was cancelled; 152 if
    it passed its time limit; and 125 if it was lost, never ran or is unknown. Status 124 means that
    --timeout passed, and the jobs go on.
    """
    ended: dict[int, Admission] = {}
    status = None
    try:
        with Coordinator() as coordinator:
            for outcome in coordinator.jobs(ids).as_completed(timeout):
                ended[outcome.id] = outcome
                if outcome.state != "completed":
                    say(_describe(outcome))
    except (CoordinatorError, OSError) as error:
        say(describe_error(error))
        status = _STILL_WAITING if isinstance(error, ResultTimeout) else _NO_STATUS
    outcomes = [ended[id] for id in dict.fromkeys(ids) if id in ended]
    if as_json:
        fields = ("id", "state", "cause", "error")
        print_json_array(
            {name: getattr(each, name) for name in fields} | {"status": _exit_status(each)}
            for each in outcomes
        )
    raise typer.Exit(status or next(filter(None, map(_exit_status, outcomes)), 0))


def _describe(outcome: Admission) -> str:
    error = shorten((outcome.error or outcome.cause or "").partition("\n")[0], 200)
    return f"job {outcome.id} {outcome.state}: {error}".removesuffix(": ")


def _exit_status(outcome: Admission) -> int:
    if outcome.state == "completed":
        return 0
    if outcome.cause == "timeout":
        return _OVER_TIME_LIMIT
    if outcome.cause in ("deadline", "dependency") or outcome.state == "interrupted":
        return _NO_STATUS
    if outcome.state == "cancelled":
        return _CANCELLED
    if (outcome.task or "").partition(":")[0] != "shell":
        return 1
    status = outcome.result.get("status") if isinstance(outcome.result, dict) else None
    return status if isinstance(status, int) and 0 < status < 256 else _NO_STATUS
