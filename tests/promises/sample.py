"""Data of every feature, made through the public SQL, and the proof that work goes on from it.

`carry_on` is also given the samples of past releases, so it may ask only for what they all hold.
"""

import hashlib
import uuid
from datetime import timedelta

from psycopg.types.json import Jsonb

from tests.erasure.marked import maintain_until
from tests.kernel.calls import Kernel
from tests.residency.fleet import Host
from tests.support import wait_until
from tests.support.clock import Clock

DAY = timedelta(days=1)
TEXT = 'naïve "quoted" \\ 100% \t 漢字 🙂'
CAPABILITIES = ["receipt.read", "receipt.write", "run.progress", "secret.resolve"]
ATTEMPT_SECRET = hashlib.sha256(b"sample").digest()
# What these show belongs to the server, and not to the data.
NOT_DATA = ["diagnoses"]


def take(kernel, task, resource="default"):
    """Run the next job of a task under a long lease, and return its id and token."""
    worker = kernel.worker(f"worker-{uuid.uuid4().hex}", [resource], [task], lease_ttl=DAY)
    [job] = worker.exchange(want=1)
    worker.exchange()
    return job["id"], job["token"]


def fill(dsn):
    """Leaves the database's clock stopped, as `Clock` does."""
    kernel = Kernel(dsn)
    with kernel.conn:
        clock = Clock(kernel.conn)
        kernel.set_retention(history=400 * DAY, payloads=30 * DAY)
        _expired_payloads(kernel, clock)
        _finished_work(kernel, clock)
        for _ in range(3):  # the totals follow history in steps
            clock.advance(12 * 3600)
            kernel.maintain()
        wait_until(lambda: _has_totals(kernel, clock), timeout=100)
        for feature in (_slots, _gates, _trees, _steps, _keys, _batches, _runners, _models):
            feature(kernel)
        _erasures(kernel)
        kernel.set_schedule("nightly", "30 2 * * *", "report", timezone="Europe/Paris")
        kernel.run("select coordinator.record_load()")
        kernel.enqueue("embed", {"path": TEXT}, idempotency_key="late", call_id=uuid.UUID(int=1))
        return clock.now


def _has_totals(kernel, clock):
    """Totals wait for open transactions, in every database of the server."""
    if kernel.rows("select from coordinator._hourly where task = 'old'"):
        return True
    clock.advance(3600)
    kernel.maintain()
    return False


def _expired_payloads(kernel, clock):
    """One job's have gone, and a child's are kept for its parent."""
    kernel.enqueue("expired", {"text": TEXT})
    kernel.release(*take(kernel, "expired"))
    kernel.enqueue("patient")
    job = take(kernel, "patient")
    kernel.spawn(*job, "child", "kept")
    kernel.release(*take(kernel, "kept"), result=Jsonb(TEXT))
    kernel.sleep(*job, "nap", 34 * DAY)
    kernel.release(*job, "suspended")
    clock.advance(31 * DAY.total_seconds())
    maintain_until(kernel, lambda: _erased_by(kernel, "expired") == ["retention"])


def _erased_by(kernel, task):
    return kernel.column("select erased_by from coordinator.history where task = %s", task)


def _finished_work(kernel, clock):
    kernel.register_resource("gpu", capacity=4, fair_share=True, metadata={"note": TEXT})
    for state in ("completed", "failed"):
        kernel.enqueue("old", {"text": TEXT}, "gpu", tenant="acme", max_attempts=1)
        job = take(kernel, "old", "gpu")
        clock.advance(90)  # usage keeps holds of over a minute apart
        kernel.release(*job, state, 812, 64, error=TEXT, result={"big": 2**60, "text": TEXT})
    kernel.cancel(kernel.enqueue("unwanted", resource="gpu"))


def _erasures(kernel):
    """One that has finished, one that waits for a job to stop, and one that was broken off."""
    for tenant in ("erased", "stopping", "halfway"):
        kernel.enqueue(tenant, {"text": TEXT}, tenant=tenant)
    kernel.release(*take(kernel, "erased"), result={"text": TEXT})
    take(kernel, "stopping")
    for tenant in ("erased", "stopping"):
        kernel.run("call coordinator.run_erasure(%s)", tenant)
    kernel.erase("halfway")


def _slots(kernel):
    kernel.register_resource("licence", capacity=1)
    kernel.register_resource("disk", per_host=2)
    kernel.set_host("disk", "big-box", 8)
    kernel.set_tenant("gpu", "acme", slot_limit=3, share=2)
    long = {"lease_ttl": DAY, "owner": "holder"}
    kernel.acquire("disk", host="big-box", **long)
    kernel.acquire("gpu", tenant="acme", weight=2, options={"also": {"licence": 1}}, **long)
    waiter = kernel.acquire("gpu", priority=5, options={"also": {"licence": 1}}, **long)
    kernel.watch("holder", [waiter.id])
    kernel.enqueue("later", options={"delay": 3600})


def _gates(kernel):
    kernel.register_resource("api", capacity=9, rate="2/min, 90k tokens/min", adaptive=True)
    kernel.set_rate("api", "1/min", per_tenant=True)
    kernel.set_budget("spend", {"usd": 50}, per_tenant=True, period="month")
    options = {"budget": "spend", "cost": {"usd": 2, "tokens": 100}}
    lease = kernel.acquire("api", tenant="acme", lease_ttl=DAY, options=options)
    kernel.take_permit(lease.id, lease.token)
    kernel.reserve("spend", "invoice", {"usd": 40}, "acme")
    kernel.enqueue("dear", {}, "default", tenant="acme", options=options | {"cost": {"usd": 30}})
    assert not kernel.worker("runs dear", ["default"], ["dear"], lease_ttl=DAY).exchange(want=1)
    kernel.unregister_worker("runs dear")
    kernel.release(*_admitted(kernel, "default", tenant="zed", options=options), usage={"usd": 1})


def _admitted(kernel, resource, **named):
    lease = kernel.acquire(resource, **named)
    return lease.id, lease.token


def _trees(kernel):
    root = kernel.enqueue("root", options={"tree_budget": {"calls": 10}})
    job = take(kernel, "root")
    kernel.charge_tree(*job, "first", {"calls": 3})
    kernel.spawn_many(*job, "parts", "part", Jsonb([{"n": 0}, {"n": 1}]))
    kernel.release(*take(kernel, "part"), result=Jsonb(0))
    kernel.await_children(*job)
    kernel.release(*job, "suspended")
    kernel.enqueue("after", options={"depends_on": [root]})
    kernel.enqueue("sleeper")
    job = take(kernel, "sleeper")
    kernel.sleep(*job, "nap", timedelta(hours=1))
    kernel.release(*job, "suspended")
    kernel.enqueue("pinned", options={"release": "v1"})
    kernel.drain_release("v1")


def _steps(kernel):
    kernel.enqueue("stepper", options={"capabilities": CAPABILITIES, "secrets": ["key"]})
    job = take(kernel, "stepper")
    kernel.record_step(*job, "count", {"pages": 12})
    kernel.report_progress(*job, 1, 3, TEXT)
    claim = kernel.claim_receipt(*job, "fetch", {"url": "a"})
    kernel.complete_receipt(*job, claim.receipt, claim.lease, '"fetched"')
    kernel.issue_attempt_token(*job, ATTEMPT_SECRET)


def _keys(kernel):
    for _ in range(2):
        kernel.enqueue("in turn", serial_key=TEXT, options={"on_failure": "alert"})
    job = take(kernel, "in turn")
    kernel.signal(job[0], "early", Jsonb(TEXT))
    kernel.wait_for_signal(*job, "approval", 30 * DAY)
    kernel.release(*job, "suspended")
    kernel.lock("lock", lease_ttl=DAY)
    for version in (1, 2):
        kernel.enqueue("index", {"version": version}, unique_key="doc", options={"debounce": 60})


def _batches(kernel):
    kernel.create_batch("lines", "default", "/srv")
    kernel.add_batch_lines("lines", Jsonb([{"line": n, "command": "date"} for n in (1, 2)]))
    job = take(kernel, "shell:lines")
    kernel.write_batch_output(*job, "stdout", 0, b"\0\xff")
    kernel.release(*job)
    kernel.submit("default", ["make", TEXT], "/srv", {"CC": "gcc"}, "build")


def _runners(kernel):
    labels = Jsonb(["linux"])
    kernel.configure_runners(["*"], ["trusted"])
    operator = kernel.create_token("operator", name=TEXT)
    kernel.create_installation_token(operator.id, "key", "a reason", "ab" * 32, "co_pt_", "salt")
    provisioner = kernel.create_token("provisioner", "acme").id
    kernel.rotate_token(provisioner)
    kernel.set_workspace("acme", max_machines=8)
    kernel.enqueue_copies(2, "default", "build", labels=["linux"], tenant="acme", lease_ttl=86400)
    session = kernel.register_runner(kernel.create_token("runner", "acme").id, labels)
    claimed = kernel.claim_job(session["session_id"])
    lease = kernel.authenticate(hashlib.sha256(claimed["lease_token"].encode()).hexdigest())
    kernel.write_output(lease.subject, 0, "stdout", TEXT)
    template = {"template_key": "small", "labels": ["linux"], "available_slots": 2}
    [reservation] = kernel.poll_demand(provisioner, Jsonb([template]), 5)["reservations"]
    kernel.create_instances(provisioner, Jsonb([{"reservation_id": reservation["reservation_id"]}]))
    kernel.read_events()


def _models(kernel):
    kernel.register_resource("models", unlimited=True)
    host = Host(kernel.conn, "big-box", 100, {"small": 30, "large": 90})
    kernel.acquire("models", host="big-box", lease_ttl=DAY, options={"model": "small"})
    host.settle()
    kernel.acquire("models", host="big-box", lease_ttl=DAY, priority=9, options={"model": "large"})

    kernel.set_budget("calls", {"usd": 5}, period="month")
    kernel.set_runtime("cloud", "https://api.example.com/v1", {"hosted": {"aliases": ["far"]}})
    kernel.set_model("hosted", 1, 2, fallbacks=["small"])
    kernel.register_resource("runtime:cloud", budget="calls")
    caller = kernel.create_token("client", "acme", settings={"budget": "calls"})
    call = kernel.acquire_inference(hashlib.sha256(caller.secret.encode()).hexdigest(), "far")
    kernel.release(call.id, call.token, usage={"input_tokens": 9, "output_tokens": 4})


def views(conn):
    """The rows of every public view, as JSON."""
    names = conn.execute(
        """select viewname from pg_views
        where schemaname = 'coordinator' and viewname !~ '^_' and viewname <> all(%s) order by 1""",
        [NOT_DATA],
    )
    with conn.transaction():
        conn.execute("set local timezone = 'UTC'")
        query = "select to_jsonb(v) from coordinator.{} v order by 1"
        return {
            name: [row for (row,) in conn.execute(query.format(name))]
            for (name,) in names.fetchall()
        }


def carry_on(kernel):
    """Finish what `fill` began. The clock must be stopped where it left it."""
    held = {row.task: (row.id, row.token) for row in kernel.rows("table coordinator.leases")}
    late = kernel.value("select id from coordinator.queue where task = 'embed'")
    assert kernel.enqueue("embed", {"path": TEXT}, idempotency_key="late") == late
    assert kernel.worker("new", ["default"], ["embed"]).exchange(want=1)[0]["args"] == {
        "path": TEXT
    }

    stepper = held["stepper"]
    assert kernel.renew(*stepper).status == "renewed"
    assert kernel.recorded_steps(*stepper, "count").result == {"pages": 12}
    assert kernel.claim_receipt(*stepper, "fetch", {"url": "a"}).output == "fetched"
    assert kernel.attempt_authority(ATTEMPT_SECRET).secrets == ["key"]
    assert kernel.authenticate("ab" * 32).status == "active"
    assert kernel.read_output(held["build"][0])["chunks"][0]["text"] == TEXT
    line = kernel.batch_outcomes("lines")
    assert kernel.read_batch_output(line.id, line.token, "stdout", 0) == b"\0\xff"
    assert kernel.logs(line.id).text == r"\x00\xff"
    assert kernel.logs(held["build"][0]).text == TEXT

    kernel.release(*take(kernel, "part"), result=Jsonb(1))
    root = take(kernel, "root")
    outcomes = "select result from coordinator.child_outcomes(%s, %s, 'parts')"
    assert kernel.column(outcomes, *root) == [0, 1]
    assert kernel.charge_tree(*root, "first", {"calls": 3}).granted == {"calls": 3}
    kernel.release(*root)
    kernel.release(*take(kernel, "after"))

    kernel.settle("spend", "invoice", {"usd": 1}, "acme")
    kernel.release(*take(kernel, "dear"))
    on_gpu = "select id, token from coordinator.leases where resource = 'gpu'"
    [holder] = kernel.rows(on_gpu)
    kernel.release(*holder)
    [waiter] = kernel.rows(on_gpu)
    assert waiter.token > holder.token

    for row in kernel.rows("select id from coordinator.signals where state = 'awaited'"):
        kernel.signal(row.id, "approval")
        job = take(kernel, "in turn")
        assert kernel.wait_for_signal(*job, "early").details["payload"] == TEXT
        kernel.release(*job)
        kernel.release(*take(kernel, "in turn"))

    if "stopping" in held:  # since 0.2.0
        _carry_on_erasing(kernel, held["stopping"])

    kernel.advance(2 * DAY.total_seconds())
    kernel.maintain()
    for task in ("sleeper", "later", "report"):
        kernel.release(*take(kernel, task))
    if "stopping" in held:
        patient = take(kernel, "patient")
        assert kernel.child_outcomes(*patient, "child").result == TEXT
        kernel.release(*patient)
    kernel.run("update coordinator._uptime set since = '-infinity'")  # skips the grace of a restart
    assert kernel.recover().inconsistent == []
    assert kernel.running() == []
    assert kernel.attempts(stepper[0]) == [("interrupted", "lease_expired")]


def _carry_on_erasing(kernel, stopping):
    assert kernel.renew(*stopping).cancel_requested
    kernel.release(*stopping, "cancelled")
    halfway = kernel.value("select id from coordinator._erasure where tenant = 'halfway'")
    wait_until(lambda: kernel.erase(erasure=halfway).done, interval=0)
    maintain_until(kernel, lambda: _erased_by(kernel, "stopping") == ["erasure"])
    assert _erased_by(kernel, "erased") == _erased_by(kernel, "halfway") == ["erasure"]
