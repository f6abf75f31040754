"""Demand from a CSV file, with a row for each job."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from coordinator.errors import InvalidArgument, TooLarge
from coordinator.simulation import cells
from coordinator.simulation.demand import (
    MAX_REQUESTS,
    Attempt,
    Declared,
    Demand,
    Period,
    Request,
    Work,
)

# Each field, and what our own history, Slurm's sacct and Alibaba's traces call it.
FIELDS = {
    "submitted": "ready_at enqueued_at submit submit_time submitted_at creation_time arrival",
    "started": "admitted_at start start_time started_at scheduled_time",
    "ended": "finished_at end end_time ended_at finished deletion_time",
    "duration": "ran elapsed elapsedraw runtime run_time seconds",
    "weight": "slots gpus num_gpu num_gpus gpu_num",
    "tenant": "account user",
    "priority": "",
    "time_limit": "timelimit timeout",
    "preemptible": "",
    "requires": "",
    "hosts": "",
    "resource": "",
    "cause": "state",
}
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50
_BLANK = {"", "-", "none", "null", "unknown", "n/a", "na", "nan", "unlimited", "partition_limit"}
_TRUTHS = dict.fromkeys(["true", "t", "yes", "y", "1"], True)
_TRUTHS |= dict.fromkeys(["false", "f", "no", "n", "0"], False)
_YEAR_2000, _YEAR_2100 = 36526, 73051
_LATEST = 200_000_000_000  # in the year 8307


class _Source(NamedTuple):
    """Where a field comes from."""

    column: str
    place: int
    convert: Callable[[str], str] = str
    factor: float | None = None


def read_trace(
    path: Path,
    columns: Mapping[str, str],
    resource: str,
    since: datetime | timedelta | None,
    until: datetime | timedelta | None,
    declared: Declared | None,
    hosts: list[str],
) -> Demand:
    """`since` and `until`, as timedeltas, count back from the last job."""
    trace = _Trace(path, columns)
    left_out: Counter[str] = Counter()
    jobs = []
    for job in trace.jobs():
        if job.pop("resource", resource) != resource:
            left_out["are of other resources"] += 1
        elif job.pop("cause", "").lower() == "preempted":  # the replay preempts for itself
            left_out["were preempted"] += 1
        elif job.get("weight") == 0:
            left_out["take no slots"] += 1
        elif "duration" not in job:
            left_out["never started or never ended"] += 1
        else:
            jobs.append(job)
    latest = max((job["submitted"] for job in jobs), default=0)
    first, last = _bound(since, latest, 0), _bound(until, latest, _LATEST)
    jobs = sorted((j for j in jobs if first <= j["submitted"] < last), key=lambda j: j["submitted"])
    notes = [f"Rows that {why} ({count:,}) are left out." for why, count in left_out.items()]
    if not jobs:
        raise InvalidArgument(" ".join([f"{path} has no job to replay in that time.", *notes]))

    settings = declared or {"resources": {resource: {}}, "budgets": {}}
    demand = Demand(resource, [], [Period(jobs[0]["submitted"], settings)], hosts, [])
    for job in jobs:
        came, seconds, started = job.pop("submitted"), job.pop("duration"), job.pop("started", None)
        demand.requests.append(request := Request(resource, "job", job, came, [Work(seconds)]))
        request.had_limit = job.get("timeout")
        if started is not None:
            slots = request.slots_of(resource)
            demand.attempts.append(Attempt(request, came, started, started + seconds, slots))
    used = ", ".join(
        field if _plain(source.column) == field else f"{field} from {source.column}"
        for field, source in trace.sources.items()
    )
    unweighted = "" if "weight" in trace.sources else " Every job takes one slot."
    demand.caveats = [f"It reads {used}, and no other column.{unweighted}", *notes]
    return demand


def _bound(when: datetime | timedelta | None, latest: float, otherwise: float) -> float:
    if isinstance(when, timedelta):
        return latest - when.total_seconds()
    return when.timestamp() if when else otherwise


def _plain(name: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", name.casefold()))


class _Trace:
    def __init__(self, path: Path, columns: Mapping[str, str]) -> None:
        self._path = path
        self._mapped = {_plain(field): spec for field, spec in columns.items()}
        for field in self._mapped.keys() - FIELDS.keys():
            raise InvalidArgument(f"a trace has no field {field!r}; these are: {', '.join(FIELDS)}")
        self._lines: list[int] = []
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                self._read(file)
        except UnicodeDecodeError:
            raise InvalidArgument(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None

    def jobs(self) -> Iterator[dict[str, Any]]:
        """Their times, and their options."""
        values: dict[str, Mapping[str, Any]] = {}
        for fields, read in (
            (("submitted", "started", "ended"), cells.times),  # together, to settle their spelling
            (("duration",), cells.durations),
            (("time_limit",), cells.durations),
            *(((field,), cells.numbers) for field in ("weight", "priority", "hosts")),
        ):
            present = [field for field in fields if field in self._texts]
            texts = dict.fromkeys(text for field in present for text in self._texts[field])
            try:
                found = read((t for t in texts if t.lower() not in _BLANK), self._separator == ",")
            except cells.BadCell as error:
                field = next(field for field in present if error.text in self._texts[field])
                self._refuse(self._texts[field].index(error.text), field, str(error))
            values |= dict.fromkeys(present, found)
        self._refuse_day_numbers(list(values["submitted"].values()))
        for row, texts_of_row in enumerate(zip(*self._texts.values(), strict=True)):
            job: dict[str, Any] = {}
            for field, text in zip(self._texts, texts_of_row, strict=True):
                if field not in values:
                    job |= {field: text} if text else {}
                elif text in values[field]:
                    job[field] = values[field][text] * (self.sources[field].factor or 1)
            yield self._checked(row, job)

    def _refuse_day_numbers(self, times: list[float]) -> None:
        """A spreadsheet's date, in a cell that has lost its format."""
        source = self.sources["submitted"]
        is_near = all(_YEAR_2000 < time < _YEAR_2100 for time in times)
        if is_near and source.factor is None and any(time % 1 for time in times):
            cure = f"format them as dates, or map submitted={source.column}*86400; for seconds, *1"
            self._refuse(0, "submitted", f"these may be a spreadsheet's days: {cure}")

    def _checked(self, row: int, job: dict[str, Any]) -> dict[str, Any]:
        if "submitted" not in job:
            self._refuse(row, "submitted", "the time is missing")
        for field in job.keys() & {"submitted", "started", "ended", "duration", "time_limit"}:
            if not 0 <= job[field] < _LATEST:
                hint = f"; for milliseconds, map it as {field}={self.sources[field].column}*0.001"
                self._refuse(
                    row, field, f"{job[field]:g} s is out of range{hint * (job[field] > 0)}"
                )
        for field, least in (("weight", 0), ("hosts", 1), ("priority", -(2**31))):
            if field in job:
                if not job[field].is_integer() or not least <= job[field] < 2**31:
                    self._refuse(
                        row, field, f"{job[field]:g} is not a whole number from {least} up"
                    )
                job[field] = int(job[field])
        if job.get("started", _LATEST) < job["submitted"]:
            self._refuse(row, "started", "it starts before it is submitted")
        if (ended := job.pop("ended", None)) is not None and "started" in job:
            if ended < job["started"]:
                self._refuse(row, "ended", "it ends before it starts")
            if "duration" not in job or "duration" not in self._mapped:  # which may be rounded
                job["duration"] = ended - job["started"]
        if "started" in self.sources and "started" not in job and not job.get("duration"):
            job.pop("duration", None)

        if "preemptible" in job:
            if job["preemptible"].lower() not in _TRUTHS:
                self._refuse(
                    row, "preemptible", f"{job['preemptible'][:80]!r} is not true or false"
                )
            job["preemptible"] = _TRUTHS[job["preemptible"].lower()]
        if "requires" in job:
            job["requires"] = job["requires"].replace(",", " ").split()
        if limit := job.pop("time_limit", None):
            job["timeout"] = limit
        if job.get("hosts") == 1:
            del job["hosts"]
        return job

    def _refuse(self, row: int, field: str, fault: str) -> NoReturn:
        where = f"row {self._lines[row]}, column {self.sources[field].column}"
        raise InvalidArgument(f"{self._path}, {where}: {fault}")

    def _read(self, file: Iterable[str]) -> None:
        top = list(itertools.islice(file, _MOST_TITLE_LINES))
        skipped, self._separator, header = self._find_header(top)
        self.sources = self._find_sources(header)
        self._texts: dict[str, list[str]] = {field: [] for field in self.sources}
        reader = csv.reader(
            itertools.chain(top[skipped:], file), delimiter=self._separator, skipinitialspace=True
        )
        line = skipped
        try:
            for line, padded in enumerate(reader, skipped + 1):
                row = [text.strip() for text in padded]
                if not any(row) or row == header or self._is_total(row):
                    continue
                if "\0" in "".join(row):
                    raise csv.Error("it has a NUL character")
                if any(self._swallows_rows(text, len(header)) for text in padded):
                    raise csv.Error("a quotation mark is not closed")
                if any(row[len(header) :]):
                    raise csv.Error(f"it has {len(row)} cells, and the header has {len(header)}")
                if len(self._lines) == MAX_REQUESTS:
                    raise TooLarge(f"{self._path} has over the limit of {MAX_REQUESTS:,} rows")
                self._lines.append(line)
                for field, source in self.sources.items():
                    try:
                        text = row[source.place] if source.place < len(row) else ""
                        self._texts[field].append(source.convert(text))
                    except KeyError:
                        self._refuse(-1, field, f"{text[:80]!r} is not mapped: add it, or *=VALUE")
        except csv.Error as error:
            raise InvalidArgument(f"{self._path}, row {line}: {error}") from None

    def _is_total(self, row: list[str]) -> bool:
        submitted = "".join(row[self.sources["submitted"].place :][:1])
        return row[0].lower().rstrip(":") in ("total", "sum") and submitted in ("", row[0])

    def _swallows_rows(self, text: str, width: int) -> bool:
        return "\n" in text and text.count(self._separator) >= width - 1

    def _find_header(self, top: list[str]) -> tuple[int, str, list[str]]:
        """The first line that names two fields, or else the first of the widest."""
        named = {_plain(re.split("[:*]", spec)[0]) for spec in self._mapped.values()}
        named.update(*(f"{field} {others}".split() for field, others in FIELDS.items()))
        readings = [
            (number, separator, [text.strip() for text in row])
            for number, line in enumerate(top, 1)
            for separator in _SEPARATORS
            for row in csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True)
            if any(row)
        ]
        if not readings:
            raise InvalidArgument(f"{self._path} is empty")
        for reading in readings:
            if len(named.intersection(map(_plain, reading[2]))) >= 2:
                return reading
        return max(readings, key=lambda reading: sum(map(bool, reading[2])))

    def _find_sources(self, header: list[str]) -> dict[str, _Source]:
        plain = [_plain(name) for name in header]
        there = f"its columns are {', '.join(filter(None, header))[:400]}"

        def source(name: str, *how: Any) -> _Source:
            if (count := plain.count(_plain(name))) != 1:
                many = "several columns" if count else "no column"
                raise InvalidArgument(f"{self._path} has {many} {name!r}; {there}")
            return _Source(header[place := plain.index(_plain(name))], place, *how)

        sources: dict[str, _Source] = {}
        for field, others in FIELDS.items():
            spec = self._mapped.get(field)
            if spec is None:
                if names := [name for name in (field, *others.split()) if name in plain]:
                    sources[field] = source(names[0])
            elif spec.strip() in header:
                sources[field] = source(spec)
            elif scaled := re.fullmatch(r"([^:]+)\*\s*([0-9]*\.?[0-9]*[1-9][0-9]*)", spec):
                if field in ("tenant", "preemptible", "requires", "resource", "cause"):
                    raise InvalidArgument(f"{field} is no number, so it cannot be multiplied")
                sources[field] = source(scaled[1], str, float(scaled[2]))
            elif spec.strip().lower() != "none":
                name, _, how = spec.partition(":")
                sources[field] = source(name, _converter(how))
        if "submitted" not in sources:
            lacks = "when each job was submitted: map one as submitted=COLUMN"
        elif "duration" not in sources and not sources.keys() >= {"started", "ended"}:
            lacks = "how long each job ran: map duration=COLUMN, or started and ended"
        else:
            return sources
        raise InvalidArgument(f"no column of {self._path} says {lacks}; {there}")


def _converter(how: str) -> Callable[[str], str]:
    """For `BE=0,*=24`, a value for each text. For `b`, that entry of a cell like `a=1,b=2`."""
    if not how:
        return str
    if "=" not in how:
        return lambda text: _pairs(text).get(how.strip().casefold(), "0")
    values = _pairs(how)
    return lambda text: values[text.casefold() if text.casefold() in values else "*"]


def _pairs(text: str) -> dict[str, str]:
    entries = (entry.partition("=") for entry in text.split(","))
    return {name.strip().casefold(): value.strip() for name, _, value in entries}
