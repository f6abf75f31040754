"""`coordinator logs`."""

import base64
import sys
from typing import Annotated

import typer

from coordinator import Coordinator, LogChunk
from coordinator.cli import options as o
from coordinator.cli.output import plural, say, to_json
from coordinator.client.features.commands import RankLabels
from coordinator.logs import printable_output


def logs(
    id: Annotated[int, typer.Argument(metavar="ID")],
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the job has ended.")
    ] = False,
    attempt: Annotated[int | None, o.number_option(min=1, help="Only this attempt.")] = None,
    rank: Annotated[int | None, o.number_option(min=0, help="Only this member of a gang.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Let a terminal obey its colours and other escapes.")
    ] = False,
    as_json: o.Json = False,
) -> None:
    """Print what a job has printed, in all its attempts, each stream on the same stream here.

    Lines of a gang start with their member's rank, unless --rank is given.
    """
    if raw and as_json:
        raise typer.BadParameter("it has no effect with --json", param_hint="--raw")
    printer = _Printer(raw, labelled=rank is None, attempt=attempt or 1)
    with Coordinator() as coordinator:
        job = coordinator.job(id)
        if (why := job.why()).status == "queued" and attempt is None:
            say(f"job {id} is waiting: {why.reason}")
        for chunk in job.logs(follow=follow, attempt=attempt, rank=rank):
            if as_json:
                print(to_json(_as_record(chunk)), flush=True)
            else:
                printer.print(chunk)
    printer.finish()


def _as_record(chunk: LogChunk) -> dict[str, object]:
    record = {name: getattr(chunk, name) for name in ("attempt", "rank", "stream", "dropped")}
    record["text"] = chunk
    if chunk.encode() != chunk.data:
        record["base64"] = base64.b64encode(chunk.data).decode()
    return record


class _Printer:
    def __init__(self, raw: bool, *, labelled: bool, attempt: int) -> None:
        self._raw = raw
        self._labelled = labelled
        self._labels = RankLabels()
        self._attempt = attempt
        self._mid_line = False  # where our own notes go

    def print(self, chunk: LogChunk) -> None:
        if chunk.attempt != self._attempt:
            self.finish()
            self._attempt = chunk.attempt
            self._note(f"attempt {chunk.attempt}")
        if chunk.dropped:
            whose = chunk.stream if chunk.rank is None else f"rank {chunk.rank}'s {chunk.stream}"
            self._note(f"{plural(chunk.dropped, 'byte')} of {whose} were dropped here")
        self._write(chunk.stream, self._labels.label(chunk) if self._labelled else chunk.data)

    def finish(self) -> None:
        for stream, line in self._labels.rest():
            self._write(stream, line)

    def _note(self, message: str) -> None:
        if self._mid_line:
            self._write("stderr", b"\n")
        say(message)

    def _write(self, stream: str, data: bytes) -> None:
        target = sys.stdout if stream == "stdout" else sys.stderr
        if (target.isatty() and not self._raw) or not hasattr(target, "buffer"):
            target.write(printable_output(data.decode(errors="backslashreplace")))
        else:
            target.buffer.write(data)
        target.flush()
        if data and (target is sys.stderr or target.isatty()):
            self._mid_line = not data.endswith(b"\n")
