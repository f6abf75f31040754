"""Print a batch's lines as they end, until all have or a signal says to stop."""

import base64
import contextlib
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass

from coordinator import Coordinator
from coordinator.cli.batch.display import Display, describe_failure
from coordinator.cli.batch.workers import LocalWorkers
from coordinator.cli.output import Row, plural, to_json
from coordinator.cli.queries import call
from coordinator.cli.signals import handling_signals
from coordinator.errors import UnknownRequest
from coordinator.worker.job.output import STREAMS

_FASTEST_POLL = 0.03
_SLOWEST_POLL = 0.5
_EXPLAIN_AFTER = 5.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass
class Follower:
    coordinator: Coordinator
    batch: str
    display: Display
    in_order: bool
    as_json: bool
    stopped_by: int | None = None  # a signal's number
    cut: bool = False  # some output was not printed whole

    def follow(self, workers: LocalWorkers, count: int) -> None:
        with self._noting_signals(), contextlib.closing(workers):
            try:
                workers.start(count)
                self._follow(workers)
            finally:
                if self.stopped_by and count:
                    self.display.note("stopping: running lines have their --stop-grace to end")
                workers.stop()
                self.display.write("stderr", workers.errors())
                self.display.finish()
            if self.stopped_by:
                self._print_ended()  # those that ended while the workers were stopping
                self.display.finish()

    def _follow(self, workers: LocalWorkers) -> None:
        changed_at = active_at = time.monotonic()
        explained = None
        while not self.stopped_by:
            printed, progress = self._print_ended()
            if progress["next_id"] is None:
                return
            now = time.monotonic()
            if printed:
                changed_at = now
                workers.note_progress()
            if printed or progress["running"]:
                active_at = now
            elif now - active_at > _EXPLAIN_AFTER:
                active_at = now
                explained = self._explain_wait(progress["next_id"], explained)
            self.display.write("stderr", workers.errors())
            for event in workers.replace_dead():
                self.display.note(event)
            self.display.refresh(progress["running"])
            if printed < 100:
                time.sleep(min(_FASTEST_POLL + (now - changed_at) / 10, _SLOWEST_POLL))

    def _print_ended(self) -> tuple[int, Row]:
        # A line is marked after it is printed, so a crash can repeat output but never lose it.
        outcomes = call(
            self.coordinator, "batch_outcomes", batch=self.batch, in_order=self.in_order
        )
        for outcome in outcomes:
            self._print(outcome)
        printed = [outcome["line"] for outcome in outcomes]
        (progress,) = call(self.coordinator, "batch_progress", batch=self.batch, printed=printed)
        return len(printed), progress

    def _print(self, outcome: Row) -> None:
        dropped: dict[str, int] = {}
        if self.as_json:
            self.display.write("stdout", self._json_line(outcome, dropped))
        else:
            for stream in STREAMS:
                self.display.write(stream, self._output(outcome, stream, dropped))
        for stream, count in dropped.items():
            self.cut = True
            line = f"line {outcome['line']} (job {outcome['id']})"
            self.display.note(f"{line}: {plural(count, 'byte')} of its {stream} were dropped")
        self.display.ended += 1
        if outcome["state"] != "completed":
            self.display.failed += 1
        if outcome["state"] in ("failed", "interrupted"):
            self.display.note(describe_failure(outcome))

    def _output(self, outcome: Row, stream: str, dropped: dict[str, int]) -> Iterator[bytes]:
        """What is stored of it. How much is not goes into `dropped`."""
        result, details = outcome["result"] or {}, outcome["details"]
        if stream in result:  # it is short, and this spares a call
            yield from filter(None, [result[stream].encode()])
            return
        missing = result.get(f"{stream}_bytes") or (details["printed"] or {}).get(stream)
        if not missing:
            return
        asked = {"id": outcome["id"], "attempt": details["attempt"]}
        page: Row = {"more": True, "cursor": None}
        while page["more"]:  # not `job.logs`, since making text of binary output is slow
            (page,) = call(self.coordinator, "poll_logs", **asked, after=page["cursor"])
            for chunk in page["chunks"]:
                if chunk["stream"] == stream:
                    yield (data := base64.b64decode(chunk["data"]))
                    missing -= len(data)
        if missing > 0:
            dropped[stream] = missing

    def _json_line(self, outcome: Row, dropped: dict[str, int]) -> Iterator[bytes]:
        record = {key: outcome[key] for key in ("line", "id", "command", "state", "error")}
        record["status"] = (outcome["result"] or {}).get("status")
        for stream in STREAMS:
            data = b"".join(self._output(outcome, stream, dropped))
            try:
                record[stream] = data.decode()
            except UnicodeDecodeError:
                record[f"{stream}_base64"] = base64.b64encode(data).decode()
        record |= {f"{stream}_dropped": count for stream, count in dropped.items()}
        yield f"{to_json(record)}\n".encode()

    def _explain_wait(self, job_id: int, explained: str | None) -> str | None:
        """Say why nothing runs, once for each gate."""
        with contextlib.suppress(UnknownRequest):
            (why,) = call(self.coordinator, "why", id=job_id)
            if why["status"] == "queued" and why["gate"] != explained:
                self.display.note(f"waiting: {why['reason']}")
                return str(why["gate"])
        return explained

    def _noting_signals(self) -> contextlib.AbstractContextManager[None]:
        """The first signal lets a line's output be printed whole. A second ends the process."""

        def note(number: int, _: object) -> None:
            self.stopped_by = number
            for each in _STOP_SIGNALS:
                if signal.getsignal(each) is note:
                    signal.signal(each, signal.SIG_DFL)

        return handling_signals(_STOP_SIGNALS, note)
