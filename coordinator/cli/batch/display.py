"""What a running batch shows: lines' output, a progress bar, notes, and the summary."""

import sys
import time
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.progress_bar import ProgressBar

from coordinator.cli.output import Row, plural, say, shorten
from coordinator.durations import duration
from coordinator.logs import printable

_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 10.0
_BAR_WIDTH = 30


class Display:
    """Keeps the bar on the terminal's last line, below output that passes through untouched.

    Rich's own live display would have to render that output, and so decode and wrap it.
    """

    def __init__(self, lines: int, ended: int, failed: int, *, progress: bool) -> None:
        self.ended = ended
        self.failed = failed
        self._lines = lines
        self._ended_before = ended
        self._started = self._logged_at = time.monotonic()
        self._drawn_at = 0.0
        self._console = Console(stderr=True)
        terminal = sys.stderr.isatty() and not self._console.is_dumb_terminal
        self._bar = terminal and progress
        self._log = not terminal and progress
        self._visible = False
        self._mid_line = False

    def write(self, stream: str, parts: Iterable[bytes]) -> None:
        target = sys.stdout if stream == "stdout" else sys.stderr
        for part in parts:
            self.clear()
            target.buffer.write(part)
            target.buffer.flush()
            if target is sys.stderr or target.isatty():
                self._mid_line = not part.endswith(b"\n")

    def note(self, message: str) -> None:
        self.finish()
        say(message)

    def refresh(self, running: int) -> None:
        now = time.monotonic()
        if self._log and now - self._logged_at > _LOG_SECONDS:
            self._logged_at = now
            self.note(self._counts(running))
        elif self._bar and (not self._visible or now - self._drawn_at > _REDRAW_SECONDS):
            self._end_line()
            self._draw(self._counts(running))
            self._drawn_at = now

    def clear(self) -> None:
        if self._visible:
            self._visible = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def finish(self) -> None:
        self.clear()
        self._end_line()

    def _end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            print(file=sys.stderr)

    def _draw(self, counts: str) -> None:
        columns = self._console.width - 1  # a line that wrapped could not be cleared
        width = max(min(_BAR_WIDTH, columns - len(counts) - 1), 0)
        with self._console.capture() as bar:
            if width:
                self._console.print(ProgressBar(self._lines, self.ended, width), end=" ")
        text = f"\r{bar.get().rstrip(' ')} {counts[: columns - width - 1]}\x1b[K"
        self._visible = True
        print(text, end="", file=sys.stderr, flush=True)

    def _counts(self, running: int) -> str:
        elapsed = time.monotonic() - self._started
        parts = [f"{self.ended:,}/{self._lines:,} done", f"{running:,} running"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        parts.append(f"{duration(int(elapsed))} elapsed")
        if (done := self.ended - self._ended_before) and elapsed > 2:
            left = (self._lines - self.ended) * elapsed / done
            parts.append(f"about {duration(int(left) + 1)} left")
        return ", ".join(parts)


def describe_failure(outcome: Row) -> str:
    error = shorten((outcome["error"] or "").partition("\n")[0], 200)
    command = shorten(outcome["command"] or "", 100)
    return f"line {outcome['line']} (job {outcome['id']}): {error}: {command}"


def print_summary(summary: dict[str, Any], resume: str, *, stopped: bool) -> None:
    name = summary["batch"]
    states = ("completed", "failed", "cancelled", "unfinished", "forgotten")
    counts = [f"{summary[s]:,} {s}" for s in states if summary[s] or s == "completed"]
    lines = [f"Batch {name}: {plural(summary['lines'], 'line')}, {', '.join(counts)}"]
    if elapsed := summary["elapsed"]:
        lines[0] += f", in {duration(elapsed)}"
        average, capacity = summary["slot_seconds"] / elapsed, summary["capacity"]
        use = f"{average:.1f} busy on average, {summary['peak_slots']} at most"
        if capacity:
            use = f"{average / capacity:.0%} of {capacity} ({use})"
        lines.append(f"  slot use     {use}")
        for label, key in (("waits", "wait"), ("run times", "run")):
            median, longest = duration(summary[f"{key}_median"]), duration(summary[f"{key}_max"])
            lines.append(f"  {label:<11}  median {median}, longest {longest}")
    if interrupted := summary["interrupted_attempts"]:
        query = f"coordinator history --batch {name} --state interrupted"
        lines.append(f"  interrupted  {plural(interrupted, 'attempt')}: {query}")
    lines.extend(f"  failed       {describe_failure(failure)}" for failure in summary["failures"])
    if more := summary["failed"] - len(summary["failures"]):
        query = f"coordinator history --batch {name} --state failed"
        lines.append(f"  failed       {more:,} more: {query}")
    if stopped or summary["unfinished"]:
        lines.append(f"To continue: {resume}")
    elif summary["failed"] or summary["cancelled"]:
        lines.append(f"To run those again: {resume} --retry-failed")
    print(*map(printable, lines), sep="\n", file=sys.stderr)
