"""Traces: how they are read, and what a replay makes of them."""

import os
import random

import pytest

from coordinator import InvalidArgument, TooLarge, UnknownResource
from coordinator.simulation import halves
from coordinator.simulation import trace as reading
from coordinator.simulation.replay import Replay
from tests.support import wait_until

CLEAN = """\
submitted,duration,weight,tenant
2031-05-17 13:00:00,1500,1,a
2031-05-17 13:10:00,90.5,2,b
2031-05-18 00:30:00,30,1,a
"""
JOBS = [(0, 1500, 1, "a"), (600, 90.5, 2, "b"), (41400, 30, 1, "a")]


def with_times(*times):
    lines = CLEAN.splitlines()
    return "\n".join([lines[0], *(t + line[19:] for t, line in zip(times, lines[1:], strict=True))])


SAVED = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(".5", ",5"),
    "tabs": CLEAN.replace(",", "\t"),
    "a title and empty rows": "Jobs of May,,,\n,,,\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "a header as typed": CLEAN.replace("submitted,duration,weight", " Submit Time , RUN-TIME,GPUs"),
    "a total": CLEAN + "Total,1620.5,4,\n",
    "a header twice": CLEAN + CLEAN.splitlines()[0],
    "quotes and a last comma": "".join(
        '"' + line.replace(",", '", "') + '",\n' for line in CLEAN.splitlines()
    ),
    "thousands": CLEAN.replace("1500", '"1,500"'),
    "thousands with points": CLEAN.replace(",", ";").replace(".5", ",5").replace("1500", "1.500"),
    "whole numbers with decimals": CLEAN.replace(",2,", ",2.00,"),
    "durations": CLEAN.replace("1500", "0-00:25:00").replace("90.5", "1m30.5s"),
    "out of order": "\n".join(CLEAN.splitlines()[n] for n in (0, 3, 1, 2)),
    "month first": with_times("5/17/31 1:00 PM", "5/17/31 1:10 PM", "5/18/31 12:30 AM"),
    "day first": with_times("17/05/2031 13:00", "17/05/2031 13:10", "18/05/2031 0:30"),
    "points": with_times("17.05.2031 13:00", "17.05.2031 13:10", "18.05.2031 00:30"),
    "names": with_times("17-May-31 13:00", "17-May-31 13:10", "18-May-31 00:30"),
    "offsets": with_times("2031-05-17T13:00Z", "2031-05-17T15:10+02:00", "2031-05-18 00:30 UTC"),
    "seconds": with_times("0", "600", "4.14E+04"),
}


@pytest.fixture
def file(tmp_path):
    def file(text):
        (path := tmp_path / "jobs.csv").write_bytes(
            text if isinstance(text, bytes) else text.encode()
        )
        return path

    return file


@pytest.fixture
def read(file):
    return lambda text, **columns: reading.read_trace(
        file(text), columns, "gpu", None, None, None, []
    )


def jobs_of(demand):
    return [
        (
            job.came - demand.start,
            job.work[0].seconds,
            job.slots_of("gpu"),
            job.options.get("tenant"),
        )
        for job in demand.requests
    ]


@pytest.mark.parametrize("how", SAVED)
def test_a_trace_reads_the_same_however_it_was_saved(read, how):
    assert jobs_of(read(SAVED[how])) == JOBS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("90.5", "soon"), "row 3, column duration: 'soon' is not a duration"),
        ("Title\n\n" + CLEAN.replace(",2,", ",1.5,"), "row 5, column weight: 1.5 is not a whole"),
        (CLEAN.replace("90.5", "-9"), "row 3, column duration: -9 s is out of range"),
        (
            CLEAN.replace("05-18", "05-32"),
            "row 4, column submitted: '2031-05-32 00:30:00' is not a",
        ),
        (CLEAN.replace("2031-05-18 00:30:00", ""), "row 4, column submitted: the time is missing"),
        (CLEAN.replace("90.5", "90,5"), "row 3: it has 5 cells, and the header has 4"),
        (CLEAN.replace("90.5", '"90.5'), "row 3: .*quot"),
        (CLEAN.replace(",b", ',"b'), "row 3: .*quot"),
        (with_times("03/04/2031", "03/04/2031", "04/04/2031"), "row 2, .* read in two ways"),
        ("submitted;duration\n1;1.500\n2;30", "row 2, column duration: '1.500' can be read in two"),
        (with_times("1936000000000", "1", "2"), r"row 2, .* submitted=submitted\*0.001"),
        (with_times("47985.54", "47985.55", "47986"), r"row 2, .* submitted=submitted\*86400"),
        (CLEAN.replace(",b", ",b\0"), "row 3: it has a NUL"),
        ("submitted,started,ended\n5,4,9", "row 2, column started: it starts before it is"),
        ("submitted,started,ended\n5,6,5", "row 2, column ended: it ends before it starts"),
        ("submitted,duration,preemptible\n5,6,maybe", "row 2, column preemptible: 'maybe'"),
        (CLEAN.replace("submitted", "when"), "map one as submitted=COLUMN; its columns are when,"),
        (CLEAN.replace("duration", "end"), "map duration=COLUMN"),
        (CLEAN.replace("tenant", "Weight"), "several columns 'weight'"),
        (CLEAN.splitlines()[0], "has no job to replay"),
        ("\n", "is empty"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_an_error_names_the_row_or_the_cause(read, text, message):
    with pytest.raises(InvalidArgument, match=message):
        read(text)


def test_columns_are_mapped_by_name_by_value_by_factor_and_by_entry(read):
    sacct = """\
JobID|Account|QOS|Submit|Start|End|AllocTRES|TimelimitRaw
1|a|Low|2031-05-17T13:00:00|2031-05-17T13:00:10|2031-05-17T13:01:10|cpu=8,gres/gpu=2|5
2|b|high|2031-05-17T13:00:30|2031-05-17T13:01:10|2031-05-17T13:01:20|gres/gpu=1,mem=4G|UNLIMITED
3|b|high|2031-05-17T13:00:30|2031-05-17T13:01:10|2031-05-17T13:01:20|cpu=8|5
4|b|high|2031-05-17T13:00:30|None|2031-05-17T13:01:20|gres/gpu=1|5
"""
    columns = {"weight": "AllocTRES:gres/gpu", "time_limit": "timelimitraw*60"}
    demand = read(sacct, **columns, priority="qos:low=0,*=24", preemptible="QOS:low=yes,high=no")
    assert [job.options for job in demand.requests] == [
        {"weight": 2, "tenant": "a", "priority": 0, "preemptible": True, "timeout": 300},
        {"weight": 1, "tenant": "b", "priority": 24, "preemptible": False},
    ]
    assert [(each.started - each.ready, each.ended - each.started) for each in demand.attempts] == [
        (10, 60),
        (40, 10),
    ]
    assert demand.caveats[1:] == [
        "Rows that take no slots (1) are left out.",
        "Rows that never started or never ended (1) are left out.",
    ]
    assert "tenant" not in read(sacct, tenant="none").requests[0].options
    for wrong, message in [
        ({"priority": "qos:low=0"}, "row 3, column QOS: 'high' is not mapped"),
        ({"weight": "gpus"}, "no column 'gpus'; its columns are JobID, Account"),
        ({"colour": "qos"}, "no field 'colour'"),
        ({"tenant": "jobid*2"}, "cannot be multiplied"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            read(sacct, **wrong)


def test_an_export_of_history_gives_the_resources_attempts_that_were_not_preempted(read):
    demand = read("""\
resource,state,cause,ready_at,admitted_at,finished_at,ran
gpu,interrupted,preempted,0,0,5,5
gpu,completed,,5,6,16.4,16
cpu,completed,,5,6,7,1
""")
    assert jobs_of(demand) == [(0, pytest.approx(10.4), 1, None)]


def test_too_many_rows_are_refused(read, monkeypatch):
    monkeypatch.setattr(reading, "MAX_REQUESTS", 2)
    with pytest.raises(TooLarge, match="limit of 2 rows"):
        read(CLEAN)


def test_backfill_preemption_and_time_limits_do_what_they_do_live(co, file):
    trace = file("submitted,duration,weight,priority\n0,100,2,0\n10,100,4,5\n20,20,2,0\n")

    def replay(**settings):
        return co.simulate("gpu", trace=trace, settings={"capacity": 4, **settings})

    without, backfilled = replay(time_limit="2x", backfill=[False, True]).curve
    assert without["mean_wait"] == pytest.approx((90 + 180) / 3, abs=0.01)
    assert backfilled["mean_wait"] == pytest.approx(90 / 3, abs=0.01)
    assert backfilled["slot_use"] == pytest.approx(240 / 400, abs=0.001)
    assert [(size["slots"], round(size["max_wait"])) for size in backfilled["sizes"]] == [
        (2, 0),
        (4, 90),
    ]

    preempting = replay(preemptible=True)
    assert (preempting.lost_attempts, round(preempting.lost_slot_seconds)) == (1, 20)
    assert (preempting.started, round(preempting.slot_seconds)) == (4, 660)
    assert any("stops at once" in text for text in preempting.caveats)
    for limit in ("default_time_limit", "time_limit"):
        cut = replay(**{limit: "95s"})
        assert (cut.lost_attempts, round(cut.lost_slot_seconds)) == (2, 570)


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "meets"), [(12, True), (250, False)])
def test_a_replay_in_halves_is_the_whole_one(co, file, monkeypatch, seconds, meets):
    chance = random.Random(1)
    rows = [
        f"{chance.uniform(0, 800)},{chance.uniform(1, seconds)},{chance.choice('11249')},{n % 2}"
        for n in range(200)
    ]
    trace = file("\n".join(["submitted,duration,weight,priority", *rows]))
    asked = {"per_host": 4, "hosts": 2, "backfill": True, "time_limit": "2x", "preemptible": True}
    whole = co.simulate("gpu", trace=trace, settings=asked)

    stops = []
    run = Replay.run

    def one_after_the_other(self):  # so that the second half has been wherever the first looks
        if len(self._scenario.requests) == len(rows):
            wait_until(lambda: stops)
        replayed = run(self)
        stops.append(len(self._ids) + len(replayed.refusals))
        return replayed

    monkeypatch.setattr(Replay, "run", one_after_the_other)
    monkeypatch.setattr(halves, "LEAST_REQUESTS", 100)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    halved = co.simulate("gpu", trace=trace, settings=asked)
    assert (stops[0], stops[1] < len(rows)) == (len(rows) / 2, meets)
    assert halved.caveats == whole.caveats
    for key in ("started", "mean_wait", "p95_wait", "slot_seconds", "lost_slot_seconds"):
        assert halved[key] == pytest.approx(whole[key], rel=0.0001), key


def test_it_says_why_a_setting_falls_short(co, file):
    asked = {"per_host": 1, "hosts": 2, "capacity": 8, "backfill": True}
    study = co.simulate("gpu", trace=file(CLEAN), settings=asked)
    assert study.never_started == 1
    said = "\n".join(study.caveats)
    for text in (
        "1 refused: ",
        "the hosts have only 2 slots",
        "nothing has a time limit",
        "never submitted",
    ):
        assert text in said


def test_a_trace_is_replayed_under_a_resources_settings_which_stay_as_they_are(co, file, sql):
    with pytest.raises(UnknownResource, match="set its capacity"):
        co.simulate("gpu", trace=file(CLEAN))
    co.register_resource("gpu", capacity=2)
    before = sql.execute("select count(*) from coordinator.changes").fetchall()
    study = co.simulate("gpu", trace=file(CLEAN), settings={"capacity": 3})
    assert study.was is None
    assert (study.replayed["max_wait"], study.max_wait) == pytest.approx((900, 0), abs=0.01)
    assert sql.execute("select count(*) from coordinator.changes").fetchall() == before
    assert list(co.history()) == []
