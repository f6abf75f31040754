"""Each check passes a small sound record, and fails it once one fact is changed."""

from collections import namedtuple

import pytest

from tests.chaos import checker, soak
from tests.chaos.limits import FAREWELL, LAB, LOCKS, PROVIDER
from tests.chaos.record import Attempt, Hold, Record, first_traceback

Backfill = namedtuple("Backfill", "token promised starts_by")
Change = namedtuple("Change", "name value began ended")
Account = namedtuple("Account", "budget used")
Charge = namedtuple(
    "Charge", "budget resource request_id attempt reserved used reserved_at settled_at"
)
Counter = namedtuple("Counter", "name value")
Edit = namedtuple("Edit", "document key given seen_by")
Kept = namedtuple("Kept", "id key waits_for")
Increment = namedtuple("Increment", "counter value id token")
Move = namedtuple("Move", "model event at")
Leftover = namedtuple("Leftover", "what")
Missed = namedtuple("Missed", "resource condition")
Step = namedtuple("Step", "id result")

JOB = {"task": "work", "key": "a"}
API = {"tenant": "acme", "metadata": {"tokens": 100}}
ORDER, CRAWL = ({"serial_key": key, "tenant": "acme"} for key in ("order", "crawl"))
RANK_0, RANK_1 = {"host": "worker-1", "rank": 0}, {"host": "worker-2", "rank": 1}
PREEMPTED = {"state": "interrupted", "cause": "preempted", "preemptible": True, "task": "train"}
CALL = {"model": "hosted", "metadata": {"route": "/v1/completions"}}
LOST = {"state": "interrupted", "cause": "lease_expired", "estimated": True}
SOUND = {
    "died": Attempt(1, "solo", 10, 0.0, 1.0, [0], state="interrupted", final=False, **JOB),
    "retried": Attempt(1, "solo", 11, 1.0, 2.0, [0], attempt=2, result=11, **JOB),
    "ticket": Attempt(2, "solo", 12, 2.0, 3.0, [0]),
    "heavy": Attempt(3, "cpu", 20, 0.0, 9.0, [0, 1, 2], weight=3),
    "light": Attempt(4, "cpu", 21, 1.0, 2.0, [3]),
    "held back": Attempt(5, "cpu", 22, 9.0, 9.5, [0, 1], weight=2),
    "both": Attempt(6, "gpu", 30, 0.0, 2.0, [0], host="a", also={"licence": [0]}),
    "other host": Attempt(7, "gpu", 31, 1.0, 2.0, [0], host="b"),
    "licensed": Attempt(8, "licence", 32, 1.0, 2.0, [1]),
    "share": Attempt(9, "render", 40, 0.0, 2.0, [0, 1], weight=2, tenant="acme"),
    "other tenant": Attempt(10, "render", 41, 1.0, 2.0, [2], tenant="globex"),
    "call 1": Attempt(11, "api", 50, 0.0, 0.5, [0], **API),
    "call 2": Attempt(12, "api", 51, 0.0, 0.5, [1], **API),
    "call 3": Attempt(13, "api", 52, 0.2, 0.5, [2], **API),
    "paid 1": Attempt(14, "paid", 60, 0.0, 1.0, [0], metadata={"usd": 8}),
    "paid 2": Attempt(15, "paid", 61, 1.0, 2.0, [0], metadata={"usd": 8}),
    "answered": Attempt(17, PROVIDER, 65, 0.0, 1.0, cost=18, **CALL),
    "lost": Attempt(18, PROVIDER, 66, 2.0, 4.0, cost=10, **CALL, **LOST),
    "bytes": Attempt(16, "inference", 70, 2.0, 3.0, metadata={"memory": 4000}),
    "first": Attempt(30, "keyed", 80, 0.0, 1.0, [0], state="suspended", final=False, **ORDER),
    "resumed": Attempt(30, "keyed", 86, 2.0, 3.0, [0], attempt=2, **ORDER),
    "second": Attempt(31, "keyed", 87, 3.0, 4.0, [0], **ORDER),
    "crawl 1": Attempt(32, "keyed", 82, 0.2, 1.0, [1], **CRAWL),
    "crawl 2": Attempt(33, "keyed", 81, 0.1, 1.0, [2], **CRAWL),
    "crawl 3": Attempt(34, "keyed", 83, 0.3, 1.0, [3], **CRAWL),
    "crawl 4": Attempt(35, "keyed", 84, 1.0, 2.0, [1], **CRAWL),
    "locked": Attempt(40, LOCKS, 90, 0.0, 1.0, serial_key="ledger"),
    "locked next": Attempt(41, LOCKS, 91, 1.0, 2.0, serial_key="ledger"),
    "doomed": Attempt(50, "keyed", 85, 1.5, 2.0, [2], state="failed", cause="error", task="risk"),
    "alert": Attempt(51, "bulk", 95, 2.0, 7.0, [0], task="alert", result=95, failure_of=50),
    "victim": Attempt(80, LAB, 100, 0.0, 1.0, [0], host="worker-1", final=False, **PREEMPTED),
    "urgent": Attempt(81, LAB, 101, 1.0, 2.0, [0], host="worker-1"),
    "backfilled": Attempt(82, LAB, 102, 1.0, 2.0, [0], host="worker-2", time_limit=1.5),
    "rank 0": Attempt(84, LAB, 103, 3.0, 4.0, [0], gang=83, **RANK_0),
    "rank 1": Attempt(85, LAB, 104, 3.0, 5.0, [0], gang=83, **RANK_1),
    "gang": Attempt(83, LAB, 105, 3.0, 5.0, weight=0, hosts=2, task="train", result=103),
}


WAITING = {"task": None, "tenant": "acme", "weight": 1, "host": "a", "also": None, "metadata": None}
# The first is held by its host, and may hold back the second.
SNAPSHOT = {
    "queue": [
        WAITING | {"id": 20, "resource": "gpu", "position": 1, "weight": 2},
        WAITING | {"id": 21, "resource": "gpu", "position": 2},
        WAITING | {"id": 22, "resource": "paid", "position": 1, "metadata": {"usd": 3}},
        WAITING | {"id": 23, "resource": "api", "position": 1},
        WAITING | {"id": 24, "resource": "solo", "position": 1, "task": "work"},
    ],
    "leases": [WAITING | {"resource": "licence", "also": {"gpu": [0]}}],
    "resources": [{"name": n, "capacity": 4, "busy": 1} for n in ("gpu", "paid", "api", "solo")],
    "workers": [{"host": "a", "resources": ["solo"], "idle": 0}],
    "rates": [
        {
            "resource": "api",
            "tenant": "acme",
            "unit": "requests",
            "available": 0.5,
            "blocked": False,
        }
    ],
    "budgets": [{"remaining": 2}],
}


def sound():
    record = Record(attempts=list(SOUND.values()), calm=(0.0, 10.0))
    for a in record.attempts:
        hold = Hold(a.id, a.resource, a.token, a.admitted, a.finished, a.slots or [], a.also)
        record.holds[a.id, a.token] = hold
    record.tables |= {
        "limit_changes": [
            Change("cpu", 4, -1, -1),
            Change("spend", 10, -1, -1),
            Change("calls", 28, -1, -1),
            Change("cpu", 3, 1.5, 1.6),
        ],
        "charges": [
            Charge("spend", "paid", 14, 1, 8, 2, 0.0, 1.0),
            Charge("spend", "paid", 15, 1, 8, 8, 1.0, 2.0),
            Charge("calls", PROVIDER, 17, 1, 5, 18, 0.0, 1.0),
            Charge("calls", PROVIDER, 18, 1, 10, 10, 2.0, 4.0),
        ],
        "budgets": [Account("spend", 10), Account("calls", 28)],
        "counters": [Counter("solo/0", 2)],
        "increments": [Increment("solo/0", 1, 1, 11), Increment("solo/0", 2, 2, 12)],
        "model_events": [Move("large", "load_started", 0.0), Move("large", "unloaded", 5.0)],
        "missed_wakeups": [Missed("paid", "budget/1//usd/3"), Missed("solo", "owner/a/")],
        "backfills": [Backfill(102, 83, 3.0)],
        "steps": [Step(1, 10)],
        "edits": [Edit("page", "e1", 60, 61)],
        "kept_signals": [Kept(71, "too late", None)],
    }
    for kind, facts in {
        "enqueued": {"ids": [1], "keys": ["a"]},
        "released": {"id": 2, "token": 12},
        "outcome": {"id": 1, "state": "completed", "result": 11},
        "stepped": {"id": 1, "value": 10},
        "signal_rolled_back": {"id": 70, "key": "undone"},
        "alerted": {"id": 51, "of": 50, "state": "failed", "cause": "error"},
        "promised": {"id": 83, "attempt": 1, "seconds": 2.5},
        "gang": {"id": 83, "hosts": 2},
        "fault": {"fault": "freeze", "process": "worker-1"},
    }.items():
        note(kind, **facts)(record)
    for id in range(30, 36):
        note("lined_up", id=id, since=id - 40, at=id - 39.5)(record)
    for id, key in [(70, "yes"), (71, "too late")]:
        note("signalled", id=id, key=key)(record)
    for id, wait, key in [(70, 0, None), (70, 1, "yes"), (70, 1, "yes"), (71, 0, FAREWELL)]:
        note("heard", id=id, wait=wait, key=key)(record)
    for _ in range(2):
        note("received", model="hosted")(record)
    for token in (103, 104):
        note("finished", token=token)(record)
    see()(record)
    return record


def alter(name, **facts):
    def change(record):
        record.attempts[list(SOUND).index(name)] = SOUND[name]._replace(**facts)

    return change


def believe(name, **facts):
    def change(record):
        key = SOUND[name].id, SOUND[name].token
        record.holds[key] = record.holds[key]._replace(**facts)

    return change


def note(kind, **facts):
    return lambda record: record.events[kind].append({"at": 0.5, "actor": "someone", **facts})


def see(**views):
    def change(record):
        record.events["snapshot"] = [SNAPSHOT | views | {"at": at} for at in (1.0, 2.0, 3.0)]

    return change


def late_write(record):
    """The first attempt writes while the second runs, and the second never does."""
    record.tables["increments"][0] = Increment("solo/0", 1, 1, 10)
    note("counted", counter="solo/0", value=1, id=1, token=10, since=1.5)(record)


def add(table, row):
    return lambda record: record.tables[table].append(row)


def recharge(place, **facts):
    def change(record):
        record.tables["charges"][place] = record.tables["charges"][place]._replace(**facts)

    return change


def lost_together(record):
    for name in ("heavy", "light"):
        alter(name, task="work", state="interrupted", cause="lease_expired", owner="w")(record)


def late_start(record):
    record.events["fault"].clear()
    note("promised", id=83, attempt=1, seconds=-1.0)(record)


BROKEN = [
    ("capacity", alter("light", admitted=1.7)),  # once the capacity had been lowered
    ("capacity", alter("other tenant", tenant="acme")),
    ("capacity", alter("other host", host="a", slots=[1, 2], weight=2)),
    ("capacity", believe("died", until=1.1)),
    ("slots", alter("licensed", slots=[0])),
    ("slots", alter("other host", host="a")),
    ("slots", alter("ticket", slots=[1])),
    ("slots", believe("light", slots=[2])),
    ("tokens", alter("ticket", token=11)),
    ("tokens", believe("died", since=5.0, until=6.0)),
    ("rates", alter("call 3", admitted=0.1)),
    ("rates", alter("call 3", metadata={"tokens": 101})),
    ("rates", note("permit", id=11, since=0.19, at=0.2)),
    ("budget", add("charges", Charge("spend", "paid", 99, 1, 3, 0, 0.5, 0.6))),
    ("budget", recharge(3, reserved=11)),  # after use above an estimate
    ("budget", recharge(1, used=7)),
    ("budget", alter("lost", attempt=2)),
    ("calls", alter("answered", cost=17)),
    ("calls", recharge(3, settled_at=None)),
    ("calls", alter("lost", estimated=False)),
    ("calls", note("called", id=17, status=429)),
    ("calls", note("received", model="hosted")),
    ("budget", alter("paid 2", attempt=2)),
    ("memory", alter("bytes", metadata={"memory": 4001})),
    ("memory", add("model_events", Move("small", "load_started", 2.5))),
    ("memory", believe("bytes", memory=10_001)),
    ("idle", alter("ticket", admitted=6.0, finished=7.0)),
    ("sleepers", see(leases=[])),
    ("sleepers", see(queue=SNAPSHOT["queue"][1:])),
    ("sleepers", see(budgets=[{"remaining": 3}])),
    ("sleepers", see(rates=[])),
    ("sleepers", see(workers=[{"host": "a", "resources": ["solo"], "idle": 2}])),
    ("wakeups", add("missed_wakeups", Missed("render", "tenant/acme/"))),
    ("acknowledged", note("enqueued", ids=[99], keys=["b"])),
    ("acknowledged", alter("retried", final=False)),
    ("acknowledged", alter("ticket", state="interrupted")),
    ("acknowledged", alter("light", token=23)),
    ("acknowledged", note("cancelled", id=1, status="cancelled")),
    ("acknowledged", note("stepped", id=1, value=11)),
    ("acknowledged", note("called", id=99, status=200, model="small", prompt="", answer={})),
    ("results", alter("retried", result=10)),
    ("results", alter("died", state="completed")),
    ("results", alter("ticket", key="a")),
    ("results", note("rolled_back", key="a")),
    ("results", note("outcome", id=1, state="completed", result=10)),
    ("results", add("payments", (1, 10))),
    ("neighbours", lost_together),
    ("counters", add("increments", Increment("solo/0", 1, 1, 10))),
    ("counters", note("counted", counter="solo/0", value=3, id=9, token=13, since=0.4)),
    ("counters", late_write),
    ("serial_limit", alter("second", admitted=1.2, finished=1.8)),  # between two attempts
    ("serial_limit", believe("resumed", until=3.1)),
    ("serial_limit", alter("crawl 4", admitted=0.9)),
    ("serial_order", alter("second", admitted=-2.0, finished=-1.0)),
    ("serial_order", believe("second", since=-2.0, until=-1.0)),
    ("serial_order", alter("crawl 4", admitted=-2.0, finished=-1.0)),
    ("locks", alter("locked next", admitted=0.9)),
    ("locks", believe("locked", until=1.1)),
    ("locks", believe("locked", since=3.0, until=4.0)),
    ("signals", note("heard", id=70, wait=0, key="other")),
    ("signals", note("heard", id=70, wait=2, key="yes")),
    ("signals", note("heard", id=70, wait=2, key="undone")),
    ("signals", note("signalled", id=70, key="lost")),
    ("signals", note("signalled", id=71, key="lost")),
    ("listeners", add("kept_signals", Kept(72, "unheard", "signal"))),
    ("unique", add("edits", Edit("page", "e2", 61, None))),
    ("on_failure", alter("doomed", state="completed")),
    ("on_failure", alter("heavy", task="risk", state="interrupted")),
    ("on_failure", alter("bytes", task="alert", failure_of=50)),
    ("on_failure", note("alerted", id=51, of=50, state="interrupted", cause="lease_expired")),
    ("promises", alter("backfilled", time_limit=2.1)),
    ("promises", alter("backfilled", time_limit=None)),
    ("promises", believe("backfilled", until=3.1)),
    ("promises", late_start),
    ("preemption", believe("victim", until=1.1)),
    ("preemption", alter("victim", preemptible=False)),
    ("preemption", alter("victim", final=True)),
    ("preemption", note("stopped", token=102, reason="preempted")),
    ("gangs", note("gang", id=83, hosts=3)),
    ("gangs", alter("rank 1", host="worker-1", slots=[1])),
    ("gangs", alter("rank 1", admitted=3.1)),
    ("gangs", alter("rank 1", token=106)),
    ("gangs", alter("gang", finished=4.0)),
    ("gangs", alter("gang", result=104)),
    ("gangs", note("began", id=83, attempt=1, rank=0, peers=["worker-1"])),
    ("leftovers", add("leftovers", Leftover("solo counts 1 busy"))),
    ("surprises", note("surprise", error="KeyError")),
]


def test_a_sound_record_passes():
    assert checker.violations(sound()) == []
    assert {check for check, _ in BROKEN} == set(checker.CHECKS)


@pytest.mark.parametrize(("check", "change"), BROKEN)
def test_one_wrong_fact_is_found(check, change):
    change(record := sound())
    assert check in {violation.check for violation in checker.violations(record)}


def test_a_violation_shows_the_holders_and_the_faults_before_it():
    believe("died", until=1.1, actor="worker-1")(record := sound())
    [violation] = [found for found in checker.violations(record) if found.check == "slots"]
    assert checker.explain(violation, record).splitlines() == [
        "VIOLATION of slots: slot 0 of solo has two holders",
        "    worker-1 held request 1 token 10 on solo slots [0], 0.000000 to 1.100000",
        "    ? held request 1 token 11 on solo slots [0], 1.000000 to 2.000000",
        "    fault at 0.500: freeze {'process': 'worker-1'}",
    ]


def test_only_a_failure_that_the_load_meant_may_log_a_traceback():
    def logged(error):
        start = "2031-03-01 ERROR job 1 (risk), attempt 1, failed for good: no"
        return f"{start}\n    Traceback (most recent call last):\n      raise\n    {error}: no\n"

    meant = logged("coordinator.errors.JobError")
    assert not first_traceback(meant * 2)
    assert first_traceback(meant + logged("KeyError") + meant).endswith("KeyError: no")


def test_a_soak_tells_growth_from_warming_up():
    samples = [{("leaky", "MB"): 50 + n / 2, ("warm", "MB"): 50 + min(n, 50)} for n in range(100)]
    assert soak.growing(soak.peaks(samples)) == [("leaky", "MB")]
