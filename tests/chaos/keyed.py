"""The producer's loops for serial keys, unique keys, signals and on_failure."""

import time

from tests.chaos import holding, journal, limits
from tests.chaos.clients import new_key, work_time

_BACKLOG = 40
# A document is soon left alone, so that no later run makes up for one that was lost.
_DOCUMENT_LIFE = 0.3


def loops(co):
    def unless_full(step):
        def careful(rng):
            resource = co.resource(limits.KEYED)
            if resource.queued + resource.delayed < _BACKLOG:
                step(co, rng)

        return careful

    pauses = [(_line_up, 0.6), (_line_up, 0.6), (_converse, 0.2), (_edit, 0.3), (_doom, 0.3)]
    return [(unless_full(step), pause) for step, pause in pauses]


def enqueue(co, task, args, **options):
    key, since = new_key(), time.monotonic()
    job = co.enqueue(task, {"key": key, **args}, resource=limits.KEYED, **options)
    journal.note("enqueued", ids=[job.id], keys=[key])
    if "serial_key" in options:
        journal.note("lined_up", id=job.id, since=since)
    return job


def _line_up(co, rng):
    """Jobs that fail, suspend or are delayed, and whose priorities tempt a change of order."""
    name, tenant = rng.choice(list(limits.SERIAL)), rng.choice(limits.TENANTS[:2])
    options = {"serial_key": name, "serial_limit": limits.SERIAL[name], "tenant": tenant}
    for _ in range(rng.randint(2, 3) + limits.SERIAL[name]):
        work = {"seconds": work_time(rng), "first": rng.choice(["fail", *["succeed"] * 3])}
        task, args = ("parent", {}) if rng.random() < 0.1 else ("work", work)
        more = {"priority": rng.choice([0, 50]), "delay": rng.choice([0, 0, 0, 0.05])}
        enqueue(co, task, args, **options, **more)


def _converse(co, rng):
    """Signals that come before the job, during its waits, and as its first wait times out."""
    args = {"timeout": rng.choice([None, 0.05, 0.1]), "first": rng.choice(["fail", "succeed"])}
    job = enqueue(co, "listen", args, delay=rng.choice([0, 0, 0.1]))
    for last in [*[False] * rng.randint(0, 2), True]:
        time.sleep(rng.choice([0, rng.uniform(0.05, 0.3)]))
        if rng.random() < 0.2:
            _signal_in_transaction(co, rng, job, {"key": new_key(), "last": False}, commit=False)
        payload = {"key": new_key(), "last": last}
        if rng.random() < 0.3:
            _signal_in_transaction(co, rng, job, payload, commit=True)
        else:
            co.signal(job, "go", payload)
            journal.note("signalled", id=job.id, key=payload["key"])
        if rng.random() < 0.4:
            co.signal(job, "go", payload)


def _signal_in_transaction(co, rng, job, payload, commit):
    with holding.own_connection() as conn, conn.transaction(force_rollback=not commit):
        co.signal(job, "go", payload, conn=conn)
        time.sleep(rng.uniform(0, 0.05))
    journal.note("signalled" if commit else "signal_rolled_back", id=job.id, key=payload["key"])


def _edit(co, rng):
    """Later enqueues are mostly merged into the first, which may start before they commit."""
    document = f"document-{time.monotonic() // _DOCUMENT_LIFE:.0f}"
    options = {"unique_key": document, "resource": limits.KEYED}
    options[rng.choice(["delay", "debounce"])] = 0.1
    for seconds in (0, 0, rng.uniform(0, 0.3)):
        key, commit = new_key(), rng.random() < 0.8
        with holding.own_connection() as conn, conn.transaction(force_rollback=not commit):
            job = co.enqueue("index", {"key": key, "document": document}, conn=conn, **options)
            conn.execute("insert into edit values (%s, %s, %s)", [document, key, job.id])
            time.sleep(seconds)
        if not commit:
            journal.note("rolled_back", key=key)


def _doom(co, rng):
    """A job that times out in the queue has met no worker, so the enqueue names its handler."""
    handler = {"task": "alert", "resource": "bulk"}
    options = rng.choice([{}, {}, {"on_failure": handler, "queue_timeout": 0.01}])
    enqueue(co, "risk", {"seconds": 3 * work_time(rng), "fails": rng.random() < 0.7}, **options)
