"""`coordinator run`: like flock(1), but across hosts."""

import contextlib
import math
import os
import select
import shutil
import signal
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn, Unpack

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import describe_error, say
from coordinator.cli.request_flags import (
    STOP_GRACE_HELP,
    IdempotencyKey,
    RequestFlags,
    request_options,
)
from coordinator.cli.signals import handling_signals
from coordinator.client.features.commands import submitter
from coordinator.client.features.locks import LOCKS
from coordinator.client.leases import Lease
from coordinator.client.renewal import StopReason
from coordinator.client.tickets import Ticket
from coordinator.durations import duration
from coordinator.errors import (
    CoordinatorError,
    QueueTimeout,
    RequestEnded,
    ResourceLocked,
    TicketLapsed,
)
from coordinator.logs import printable
from coordinator.process.supervision import STOP_GRACE, Launcher, grant_environment

# The statuses of timeout(1) and env(1).
TIMED_OUT, OUR_FAILURE, NOT_EXECUTABLE, NOT_FOUND = 124, 125, 126, 127

_FORWARDED_SIGNALS = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
)
_EXPLAIN_AFTER = 1.0


class RunFlags(RequestFlags):
    memory: Annotated[
        str | None,
        o.text_option(metavar="SIZE", help="Also hold this much of the host's memory, as 20GB."),
    ]
    model: Annotated[
        str | None, o.text_option(help="Also hold this model loaded, at $COORDINATOR_MODEL_URL.")
    ]
    stop_grace: Annotated[
        float | None, o.duration_option("--stop-grace", "--grace", help=STOP_GRACE_HELP)
    ]
    time_limit: Annotated[
        float | None, o.duration_option(help="Stop the command when it has run this long.")
    ]
    idempotency_key: IdempotencyKey
    estimated_input_tokens: Annotated[int | None, o.number_option(help="Summed in status.")]
    max_output_tokens: Annotated[int | None, o.number_option(help="Kept with it.")]


@o.expand_flags
def run(
    words: Annotated[list[str], typer.Argument(metavar="RESOURCE -- COMMAND...")],
    lock: Annotated[
        str | None, o.text_option(metavar="NAME", help="Hold this lock, in place of a RESOURCE.")
    ] = None,
    capacity: o.Capacity = None,
    timeout: Annotated[
        float | None, o.duration_option(help="Give up waiting after this; 0 does not wait.")
    ] = None,
    slots_variable: o.SlotsVariable = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Do not say why it waits.")] = False,
    host: o.Host = None,
    **flags: Unpack[RunFlags],
) -> None:
    """Wait for a slot of RESOURCE, run COMMAND in it, and exit with COMMAND's status.

    COMMAND finds its lease in COORDINATOR_SLOT, COORDINATOR_SLOTS, COORDINATOR_TOKEN and
    COORDINATOR_ID. It and its children are stopped if the lease is lost, cancelled or preempted,
    or if this process dies. Status 124 means that no slot came in time or that the time limit was
    reached, and 125 that coordinator failed, or stopped the command or what it left running for
    another reason. With --memory or --model, RESOURCE may be left out.
    """
    resource_is_optional = (flags["memory"] or flags["model"]) and capacity is None
    names_none = sys.argv[-len(words) - 1 :] == ["--", *words]
    if lock is not None:
        if not lock or not names_none or capacity is not None or flags["serial_key"] is not None:
            raise typer.BadParameter(
                "write `run --lock NAME -- COMMAND`; with a resource, use --serial-key NAME"
            )
        words, flags["serial_key"] = [LOCKS, *words], lock
    elif resource_is_optional and names_none:
        words = ["default", *words]
    resource, *command = words
    if not command:
        raise typer.BadParameter("give a resource, then --, then the command")
    if sys.argv[-len(command) :] != command:
        raise typer.BadParameter("put -- before the command, and coordinator's options before that")
    _require_program(command[0])
    options = request_options(flags)
    grace = o.parse_duration(options.get("stop_grace", STOP_GRACE))
    if "stop_grace" in options:
        options["stop_grace"] = grace
    if "resource" in options or (host is not None and "host" in options):
        raise typer.BadParameter("the resource or the host is given twice", param_hint="--option")
    # For `status` and `history`. The arguments stay out of the database: they may be secret.
    options.setdefault("metadata", {"program": printable(command[0])})
    try:
        # The launcher starts up while we connect and wait, so that no slot idles for it.
        with (
            handling_signals(_FORWARDED_SIGNALS, _raise_signalled),
            contextlib.closing(Launcher()) as launcher,
            Coordinator(host=host) as coordinator,
        ):
            if capacity is not None:
                coordinator.register_resource(resource, capacity, create_only=True)
            options.setdefault("submitted_by", submitter(coordinator._core))
            with _acquire(coordinator, resource, options, timeout, quiet) as held:
                status = _Supervisor(launcher, held, grace).run(command, slots_variable)
    except _Signalled as signalled:
        _exit_for_signal(signalled.number)
    except (CoordinatorError, OSError) as error:
        say(describe_error(error))
        done_before = isinstance(error, RequestEnded) and error.state == "completed"
        status = 0 if done_before else TIMED_OUT if isinstance(error, QueueTimeout) else OUR_FAILURE
    raise typer.Exit(status)


def _require_program(name: str) -> None:
    """A typing mistake should not wait in the queue before it is noticed."""
    if not shutil.which(name):
        exists = os.sep in name and os.access(name, os.F_OK)
        hint = "; for a shell line, use sh -c" if " " in name else ""
        say(f"{name}: {'not executable' if exists else 'command not found'}{hint}")
        raise typer.Exit(NOT_EXECUTABLE if exists else NOT_FOUND)


def _acquire(
    coordinator: Coordinator,
    resource: str,
    options: dict[str, Any],
    timeout: float | None,
    quiet: bool,
) -> Lease:
    """`Coordinator.acquire`, but it says why it waits, and never shares another process's lease."""
    started = time.monotonic()
    deadline = started + (math.inf if timeout is None else timeout)
    while True:
        try:
            ticket = coordinator.request(resource, **options)
            with contextlib.ExitStack() as withdrawal:
                withdrawal.push(ticket)
                if lease := _wait(coordinator, ticket, deadline, quiet):
                    withdrawal.pop_all()
                    return lease
        except ResourceLocked:
            if time.monotonic() >= deadline:
                raise
        except TicketLapsed:  # as after Ctrl-Z: join the queue again
            if "idempotency_key" in options:
                raise
        if time.monotonic() >= deadline:
            what = "the lock was not free" if resource == LOCKS else f"no slot of {resource} came"
            raise QueueTimeout(f"{what} within {duration(deadline - started)}")


def _wait(coordinator: Coordinator, ticket: Ticket, deadline: float, quiet: bool) -> Lease | None:
    if not ticket._waiter.ours and ticket.status().status != "terminal":
        raise CoordinatorError(f"request {ticket.id} has that idempotency key, and has not ended")
    if lease := ticket.wait(min(_EXPLAIN_AFTER, deadline - time.monotonic())):
        return lease
    if not quiet and time.monotonic() < deadline:
        with contextlib.suppress(CoordinatorError):
            why = coordinator.why(ticket.id)
            if why.status == "queued":
                place = f" at position {why.position}" if why.position else ""
                say(f"request {ticket.id} waits{place}: {why.reason}")
    return ticket.wait(deadline - time.monotonic())


def _model_environment(lease: Lease) -> dict[str, str]:
    if not (placement := lease.placement):
        return {}
    return {
        "COORDINATOR_MODEL": placement.runtime_model,
        "COORDINATOR_MODEL_URL": placement.get("url") or "",
    }


@dataclass
class _Supervisor:
    launcher: Launcher
    lease: Lease
    grace: float

    def run(self, argv: list[str], slots_variable: str | None) -> int:
        """Run the command, release the lease, and return the status to exit with."""
        lease, stopped_for, interrupted = self.lease, None, False
        asked: StopReason | None = None
        with (
            _signal_pipe(lease) as signals,
            contextlib.closing(
                self.launcher.start(
                    argv,
                    os.environ
                    | grant_environment(lease, slots_variable)
                    | _model_environment(lease),
                    streams=(0, 1, 2),
                    deadline=lease.deadline,
                    grace=self.grace,
                    foreground=True,
                )
            ) as command,
        ):
            while True:
                if lease.lost:
                    stopped_for = "the lease was lost"
                    command.stop_for_lost_lease()
                elif lease.stop_reason and not stopped_for:
                    asked = lease.stop_reason
                    stopped_for = _describe_stop(lease)
                    command.stop(self.grace)
                timeout = 1.0 if lease.lost else command.extend(lease.deadline)
                sources: list[Any] = [signals, command]
                ready, _, _ = select.select(sources, [], [], timeout)
                for number in filter(None, signals.recv(64) if signals in ready else b""):
                    sent_to_group = self.launcher.received(number)
                    interrupted |= sent_to_group and number == signal.SIGINT
                    command.forward(number, sent_to_group=sent_to_group)
                if command in ready:
                    break
            ending = command.wait()

        # A lease ends soon after its time limit's grace, and the watchdog sees that coming.
        interruption = None if asked == "timeout" else ending.interruption
        stopped_for = interruption or stopped_for
        if stopped_for:
            say(f"request {lease.id}: stopped the command, because {stopped_for}")
        elif ending.leftovers:
            say(str(ending))
        try:
            if interruption:
                lease.release("interrupted", error=interruption)
            elif stopped_for:
                lease.release()  # as stopped, or as lost
            elif not ending.succeeded:
                lease.release("failed", error=str(ending), result={"status": ending.status})
            else:
                lease.release("completed")
        except CoordinatorError as error:
            if not stopped_for:
                say(f"the command ended, but that was not recorded: {describe_error(error)}")
        if interrupted and ending.returncode == -signal.SIGINT:
            raise _Signalled(signal.SIGINT)
        if stopped_for:
            return TIMED_OUT if asked == "timeout" else OUR_FAILURE
        return 0 if ending.succeeded else ending.status or OUR_FAILURE


def _describe_stop(lease: Lease) -> str:
    if lease.stop_reason == "timeout":
        return f"it reached its time limit of {duration(lease.time_limit or 0)}"
    if lease.stop_reason == "preempted":
        return "it was preempted by more urgent work"
    return "it was cancelled"


class _Signalled(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def _raise_signalled(number: int, _: object) -> NoReturn:
    raise _Signalled(number)


def _exit_for_signal(number: int) -> NoReturn:
    if number == signal.SIGINT:
        # A shell leaves its loop on Ctrl-C only if the child really died of it.
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    raise typer.Exit(128 + number)


@contextlib.contextmanager
def _signal_pipe(lease: Lease) -> Iterator[socket.socket]:
    """Gives each signal's number as a byte, and a 0 if the lease is lost or must stop."""

    def wake() -> None:
        with contextlib.suppress(OSError):
            writer.send(b"\0")

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    lease.on_lost(wake)
    lease.on_cancel(wake)
    with reader, writer:
        signal.set_wakeup_fd(writer.fileno())
        try:
            with handling_signals(_FORWARDED_SIGNALS, lambda *_: None):
                yield reader
        finally:
            signal.set_wakeup_fd(-1)
