"""Nothing is lost, and nothing counts twice. Each check yields (what, when, evidence)."""

import collections
import itertools


def _by_request(record):
    attempts = collections.defaultdict(list)
    for attempt in record.attempts:
        attempts[attempt.id].append(attempt)
    for found in attempts.values():
        found.sort(key=lambda a: a.attempt)
    return attempts


def acknowledged(record):
    """Whatever a client was told has happened is in the record."""
    requests, events = _by_request(record), record.events
    for event in events["enqueued"]:
        for id, key in zip(event["ids"], event["keys"], strict=True):
            attempts = requests.get(id, [])
            if not (attempts and attempts[-1].final and attempts[-1].key == key):
                told = f"{event['actor']} enqueued {key} as job {id} at {event['at']:.6f}"
                yield f"job {id} was acknowledged and did not end", event["at"], [told, *attempts]
    for (id, token), hold in record.holds.items():
        attempts = requests.get(id, [])
        if not any(a.token == token and (a.slots or []) == hold.slots for a in attempts):
            yield "a client held a lease that the record lacks", hold.since, [hold, *attempts]
    for event in events["released"]:
        attempts = requests.get(event["id"], [])
        if [(a.token, a.state) for a in attempts] != [(event["token"], "completed")]:
            yield "a release was acknowledged and not recorded", event["at"], [event, *attempts]
    for event in events["cancelled"]:
        attempts = requests.get(event["id"], [])
        if event["status"] == "cancelled" and [a.state for a in attempts[-1:]] != ["cancelled"]:
            yield "a cancelled job went on", event["at"], [event, *attempts]
    steps = {step.id: step.result for step in record.tables["steps"]}
    for event in events["stepped"]:
        if steps.get(event["id"]) != event["value"]:
            stored = f"recorded: {steps.get(event['id'])}"
            yield "a step gave a result that is not the stored one", event["at"], [event, stored]
    for event in events["called"]:
        if event["status"] == 200:
            attempts, answer = requests.get(event["id"], []), event["answer"]
            if (answer.get("model"), answer.get("echo")) != (event["model"], event["prompt"]):
                yield "a gateway call got another's answer", event["at"], [event]
            if not any(a.token and a.model == event["model"] for a in attempts):
                yield "a gateway call ran without a lease", event["at"], [event, *attempts]


def results(record):
    """A job exists once, runs one attempt at a time, ends once, and has its holder's result."""
    requests, by_key = _by_request(record), {}
    for id, attempts in requests.items():
        *earlier, last = attempts
        if last.gang:  # a member ends with each attempt of its job
            continue
        if [a.attempt for a in attempts] != list(range(1, len(attempts) + 1)):
            yield f"the attempts of {id} do not count up from 1", last.finished, attempts
        if any(a.final or a.state == "completed" for a in earlier):
            yield f"request {id} went on after its end", last.finished, attempts
        if any(b.token and b.admitted < a.finished for a, b in itertools.pairwise(attempts)):
            yield f"two attempts of {id} held leases at once", last.finished, attempts
        genuine = last.hosts or (last.result == last.token and (id, last.token) in record.holds)
        if last.task and last.state == "completed" and not genuine:
            what = f"job {id} has the result {last.result}, which its holder did not make"
            yield what, last.finished, attempts
        if last.key and (twin := by_key.setdefault(last.key, last)) is not last:
            yield f"one enqueue of {last.key} made two jobs", last.ready, [twin, last]
    for event in record.events["rolled_back"]:
        if job := by_key.get(event["key"]):
            yield "a job outlived the rollback of its enqueue", event["at"], [event, job]
    for event in record.events["outcome"]:
        attempts = requests.get(event["id"], [])
        if [(a.state, a.result) for a in attempts[-1:]] != [(event["state"], event["result"])]:
            yield "a client read an outcome that is not the last", event["at"], [event, *attempts]
    paid = collections.Counter(map(tuple, record.tables["payments"]))
    due = collections.Counter(
        (a.id, a.token) for a in record.attempts if a.task == "pay" and a.state == "completed"
    )
    for id, token in (paid - due) + (due - paid):
        what = f"job {id} made {paid[id, token]} payments under token {token}"
        yield what, None, requests.get(id, [])


def neighbours(record):
    """No job ends for good with a worker that any of several jobs could have killed."""
    lost = collections.defaultdict(list)
    for a in record.attempts:
        if a.task and a.cause == "lease_expired" and (a.id, a.token) in record.holds:
            lost[a.owner].append(a)
    excused = {event["id"] for event in record.events["cancelled"]}
    excused |= {a.id for a in record.attempts if a.task == "risk"}  # it must never start twice
    excused |= {a.id for a in record.attempts if a.gang}  # its job is tried again
    for attempts in lost.values():
        for a, b in itertools.permutations(attempts, 2):
            together = max(record.holds[x.id, x.token].since for x in (a, b)) < a.finished
            if a.final and a.id not in excused and together and a.finished <= b.finished:
                yield f"job {a.id} was given up, and job {b.id} ran beside it", a.finished, [a, b]


def counters(record):
    """Each fenced write adds one to the write before it."""
    written = collections.defaultdict(list)
    for increment in record.tables["increments"]:
        written[increment.counter].append(increment)
    for counter in record.tables["counters"]:
        increments = sorted(written[counter.name], key=lambda i: (i.value, i.token))
        for first, second in itertools.pairwise(increments):
            if second.value == first.value or second.token <= first.token:
                holds = [record.holds.get((i.id, i.token)) for i in (first, second)]
                at = max((hold.since for hold in holds if hold), default=None)
                yield f"counter {counter.name} lost an update", at, [first, second, *holds]
        if counter.value != len(increments):
            what = f"counter {counter.name} is {counter.value} after {len(increments)} increments"
            yield what, None, []
    stored = set(map(tuple, record.tables["increments"]))
    holds_of = collections.defaultdict(list)
    for hold in record.holds.values():
        holds_of[hold.id].append(hold)
    for event in record.events["counted"]:
        if (event["counter"], event["value"], event["id"], event["token"]) not in stored:
            yield "a fenced write committed and is gone", event["at"], [event]
        for hold in holds_of[event["id"]]:
            if hold.token > event["token"] and hold.since < event["since"]:
                yield "a write was let through beside a successor", event["at"], [event, hold]


def leftovers(record):
    """Use returns to zero, and nothing is left waiting, holding a key or to be merged."""
    if found := [row.what for row in record.tables["leftovers"]]:
        yield "use did not return to zero", None, found[:6]


def surprises(record):
    """Clients meet only the errors that the manual names."""
    for event in record.events["surprise"]:
        yield f"{event['actor']} met an unforeseen error", event["at"], event["error"].splitlines()
    for event in record.events["called"]:
        if event["status"] not in (200, 402, 429, 502, 503):
            yield f"the gateway answered {event['status']}", event["at"], [event]
