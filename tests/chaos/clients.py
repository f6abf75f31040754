"""The programs that make the load. Each is some loops, which run until the file `stop` appears."""

import contextlib
import itertools
import os
import random
import threading
import time
import traceback
from pathlib import Path

import psycopg

import coordinator
from coordinator import Coordinator
from tests.chaos import holding, journal, limits

# What the manual says that a caller may meet while things break.
FORESEEN = (
    coordinator.AlreadyEnded,
    coordinator.DatabaseUnavailable,
    coordinator.LeaseLost,
    coordinator.QueueTimeout,
    coordinator.QueueFull,
    coordinator.RequestEnded,
    coordinator.ResourceLocked,
    coordinator.RuntimeUnavailable,
    coordinator.ModelLoadFailed,
    psycopg.OperationalError,
    psycopg.errors.IdleInTransactionSessionTimeout,
)
BULK_PAGE = 500

_serial = itertools.count()


def new_key():
    return f"{os.environ['CHAOS_SEED']}-{next(_serial)}"


def run_loops(*loops):
    """A loop is a function of a random generator, and its mean pause at a load of 1."""
    stop, load = Path(os.environ[journal.FOLDER], "stop"), float(os.environ["CHAOS_LOAD"])

    def repeat(number, step, pause):
        rng = random.Random(f"{os.environ['CHAOS_SEED']}/{number}")
        while not stop.exists():
            try:
                if not stop.with_name("lull").exists():
                    step(rng)
            except FORESEEN as error:
                journal.note("refused", error=type(error).__name__)
            except Exception:
                journal.note("surprise", error=traceback.format_exc())
            time.sleep(rng.uniform(0, 2 * pause / load))

    for number, loop in enumerate(loops):
        threading.Thread(target=repeat, args=[number, *loop], daemon=True).start()
    threading.Event().wait()


def new_client(**settings):
    return Coordinator(lease_ttl=limits.LEASE_TTL, call_timeout=limits.CALL_TIMEOUT, **settings)


def options_for(resource, rng):
    options = {"tenant": rng.choice(limits.TENANTS), "priority": rng.choice([0, 0, 0, 1])}
    if resource in ("cpu", "mixed"):
        options["weight"] = rng.choice([1, 1, 2, 3])
    if resource in ("gpu", "licence", "mixed") and rng.random() < 0.3:
        options["also"] = {"gpu" if resource == "licence" else "licence": 1}
    if resource == "render" and rng.random() < 0.2:
        options["queue_timeout"] = 0.3
    cost = {"tokens": rng.randint(1, 120)} if resource in limits.RATES else {}
    if resource == "paid" or (resource == "mixed" and rng.random() < 0.3):
        options["budget"], cost["usd"] = limits.BUDGET, rng.randint(2, 5)
    if resource == "paid" and rng.random() < 0.5:
        del options["budget"]  # it is the resource's too
    if resource == "paid" and rng.random() < 0.3:
        options |= limits.WITHOUT_COST
    elif cost:
        options["cost"] = options["metadata"] = cost  # the checker reads only the views
    return options


def work_time(rng):
    """Mostly short, and now and then long enough to need renewal."""
    return rng.uniform(0.5, 2.5) if rng.random() < 0.005 else rng.expovariate(1 / 0.02)


def tickets(resources):
    co, on_model_host = new_client(), os.environ["COORDINATOR_HOST"] == limits.MODEL_HOST

    def take(rng):
        resource = rng.choice(resources)
        options, facts = options_for(resource, rng), {}
        if resource == "inference" and not (on_model_host and rng.random() < 0.7):
            options["model"] = rng.choice(list(limits.MODELS))
        elif resource == "inference":
            options["metadata"] = facts = {"memory": rng.randint(500, 3000)}
            options |= facts
        with co.acquire(resource, timeout=rng.choice([0.05, 3, 3, 3]), **options) as lease:
            holding.use(lease, work_time(rng), **facts)
        journal.note("released", id=lease.id, token=lease.token)

    def lock(rng):
        name = rng.choice(limits.LOCK_NAMES)
        with co.lock(name, timeout=rng.choice([0.05, 3, 3, 3])) as lease:
            holding.count(lease, 3 * work_time(rng), name)
        journal.note("released", id=lease.id, token=lease.token)

    run_loops(*[(take, 0.15)] * 4, (lock, 0.15))


def producer(*more_loops):
    co, latest = new_client(), {}  # each tenant's latest job

    def enqueue_page(rng):
        if co.resource("bulk").queued < 4 * BULK_PAGE:
            keys = [new_key() for _ in range(BULK_PAGE)]
            jobs = co.enqueue_many("tick", [{"key": key} for key in keys], resource="bulk")
            journal.note("enqueued", ids=list(jobs.ids), keys=keys)

    def enqueue_one(rng):
        resource, key = rng.choice([*limits.WORKED, "builds"]), new_key()
        if co.resource(resource).queued > 10:
            return
        task, args, options = _some_job(resource, key, rng)
        if options["tenant"] in latest and rng.random() < 0.05:
            options["depends_on"] = [latest[options["tenant"]].id]
        if rng.random() < 0.1:
            job = _enqueue_in_transaction(co, rng, task, args, resource=resource, **options)
        else:
            job = co.enqueue(task, args, resource=resource, **options)
        if job:
            journal.note("enqueued", ids=[job.id], keys=[key])
            latest[options["tenant"]] = job
        if job and "idempotency_key" in options:
            again = co.enqueue(task, args, resource=resource, **options)
            journal.note("enqueued", ids=[again.id], keys=[key])

    def follow_up(rng):
        job = latest.get(rng.choice(limits.TENANTS))
        if job and rng.random() < 0.2:
            journal.note("cancelled", id=job.id, status=job.cancel().status)
        elif job:
            with contextlib.suppress(TimeoutError):
                outcome = job.wait(timeout=2)
                journal.note("outcome", id=job.id, state=outcome.state, result=outcome.result)

    loops = [(enqueue_page, 0.2), (enqueue_one, 0.08), (enqueue_one, 0.08), (follow_up, 0.1)]
    run_loops(*loops, *(loop for more in more_loops for loop in more(co)))


def _some_job(resource, key, rng):
    options, draw = options_for(resource, rng), rng.random()
    if rng.random() < 0.1:
        options["idempotency_key"] = key
    if rng.random() < 0.1:
        options["delay"] = rng.uniform(0, 0.5)
    if resource == "builds":
        options |= {"labels": ["linux"], "tenant": limits.TENANTS[0]}
    elif resource == "render" and draw < 0.3:
        return "parent", {"key": key}, options
    elif resource == "gpu" and draw < 0.5:
        return "pay", {"key": key}, options
    trouble = "backpressure" if resource in limits.RATES else "fail"
    first = trouble if rng.random() < 0.1 else "succeed"
    return "work", {"key": key, "seconds": work_time(rng), "first": first}, options


def _enqueue_in_transaction(co, rng, task, args, **options):
    commit = rng.random() < 0.7
    with holding.own_connection() as conn, conn.transaction(force_rollback=not commit):
        job = co.enqueue(task, args, conn=conn, **options)
        time.sleep(rng.uniform(0, 0.05))
    if not commit:
        journal.note("rolled_back", key=args["key"])
    return job if commit else None
