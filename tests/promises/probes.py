"""For each row of docs/limits.md, a way to try a size. It returns whether that was taken whole."""

import io
import json
import random
import tempfile
import uuid
from datetime import timedelta

from psycopg.types.json import Jsonb

from coordinator.cli.batch.lines import spool_lines
from coordinator.db.target import resolve_schema
from coordinator.durations import parse_seconds
from coordinator.runners.provisioner import config as provisioner_config
from coordinator.simulation.changes import points_of, variants_of
from coordinator.simulation.demand import MAX_REQUESTS, Demand, Period
from coordinator.tomlfile import read_toml
from tests.promises.sample import take
from tests.protocol.world import template

INSTANCES = "/provisioners/runner-instances"


def sized(size):
    """A JSON object of this many bytes."""
    return {"k": "x" * (size - len('{"k": ""}'))}


def nested(levels):
    return json.loads('{"k": ' * levels + "0" + "}" * levels)


def names(count):
    return [f"n{number}" for number in range(count)]


class Rig:
    def __init__(self, kernel, co, service, folder):
        self.kernel, self.co, self.folder = kernel, co, folder
        self.service = service
        self.operator = service.client(service.token("operator"))
        self.provisioner = service.client(service.token("provisioner", "acme"))

    def enqueue(self, **options):
        return self.kernel.enqueue("idle", options=options)

    def running(self, **options):
        self.kernel.enqueue(task := uuid.uuid4().hex, options=options)
        return take(self.kernel, task)

    def ends(self, **report):
        self.kernel.release(*(job := self.running(max_attempts=1)), **report)
        return self.kernel.rows("select * from coordinator.history where id = %s", job[0])[0]

    def posts(self, path, body, size, client=None):
        padded = json.dumps(body).ljust(size).encode()
        headers = {"Content-Type": "application/json"}
        return (client or self.operator).post(path, content=padded, headers=headers)

    def file(self, text):
        (path := self.folder / "file").write_text(text)
        return path


def served(response):
    assert response.status_code in (200, 201, 400, 413), response.text
    return response.is_success


def on_hosts(rig, tags=None, **options):
    rig.kernel.register_resource(resource := uuid.uuid4().hex, per_host=1)
    if tags:
        rig.kernel.set_host(resource, "h1", tags=tags)
    return rig.kernel.enqueue("idle", resource=resource, options=options)


def devices_of_a_host(rig, count):
    rig.kernel.register_resource("cards", per_host=2 * count, slots_per_device=2)
    lease = rig.kernel.acquire("cards", host="h1", options={"devices": count})
    return len(lease.details["device_indexes"]) == count


def a_name(rig, length):
    """Four bytes a character that do not compress, since an index entry holds 2,704 bytes."""
    rng, kernel = random.Random(length), rig.kernel
    name, other = (
        "".join(chr(rng.randrange(0x20000, 0x2A000)) for _ in range(length)) for _ in "ab"
    )
    rig.co.register_resource(name, per_host=2, fair_share=True, tenant_rate="9/s")
    rig.co.set_budget(name, {"usd": 1}, per_tenant=True)
    rig.co.reserve(name, name, {"usd": 1}, tenant=other)
    rig.co.set_schedule(name, "@yearly", name, resource=name)
    rig.co.enqueue(name, resource=name, tenant=other, idempotency_key=name, budget=name)
    rig.co.signal(rig.enqueue(tenant=other, serial_key=name, unique_key=name), name)
    [job] = kernel.worker(name, [name], [name], host=name).exchange(want=1)
    kernel.record_step(job["id"], job["token"], name)
    kernel.spawn(job["id"], job["token"], other, other)
    return kernel.release(job["id"], job["token"]).status == "released"


def a_jobs_arguments(rig, size):
    """The library and the database must agree to the byte."""
    accepted = []
    for enqueue in (rig.co.enqueue, rig.kernel.enqueue):
        try:
            accepted.append(bool(enqueue("idle", sized(size))))
        except Exception as error:
            assert error.sqlstate == "CO009"  # noqa: PT017
    assert len(accepted) != 1
    return bool(accepted)


def a_progress_message(rig, length):
    rig.kernel.report_progress(*(job := rig.running()), message="é" * length)
    return len(rig.kernel.inspect(job[0]).details["progress"]["message"]) == length


def signals_kept(rig, count):
    """Copies stand for all but the first and the last, which saves seconds."""
    rig.co.signal(job := rig.enqueue(), "go")
    rig.kernel.run(
        """insert into coordinator._signal (id, name, key, sent_at, check_at)
        select id, name, int4send(n), sent_at, check_at
        from coordinator._signal, generate_series(3, %s) n where id = %s""",
        count,
        job,
    )
    return rig.co.signal(job, "go", "last")


def a_requests_weight(rig, weight):
    rig.kernel.register_resource("wide", capacity=10**6)
    return rig.kernel.acquire("wide", weight=weight).status == "admitted"


def resources_in_also(rig, count):
    for name in names(count):
        rig.kernel.register_resource(name, capacity=1)
    return rig.enqueue(also=dict.fromkeys(names(count), 1))


def fallbacks(rig, count):
    rig.co.set_model("large", fallbacks=names(count))
    return len(rig.co.model_settings()[0].fallbacks) == count


def remote_models(rig, count):
    rig.co.set_runtime("cloud", "http://127.0.0.1:9", {name: {} for name in names(count)})
    return len(rig.co.models(host="runtime:cloud")) == count


def budgets_of_a_token(rig, count):
    for name in names(count):
        rig.kernel.set_budget(name, {"usd": 1})
    return rig.kernel.create_token("client", settings={"budget": names(count)})


def budgets_of_a_request(rig, count):
    for name in names(count):
        rig.kernel.set_budget(name, {"usd": 1})
    return rig.enqueue(budget=names(count))


def depth_of_a_tree(rig, depth):
    job = rig.running(max_tree_depth=min(depth, 100), recursive=True)
    for level in range(depth):
        rig.kernel.spawn(*job, "child", task := f"level {level} of {depth}")
        job = take(rig.kernel, task)
    return True


def dependencies_in_a_call(rig, count):
    targets, jobs = (1000, count // 1000) if count % 1000 == 0 else (11, count // 11)
    assert targets * jobs == count
    awaited = rig.kernel.enqueue_copies(targets, "default", "idle")
    return rig.kernel.enqueue_copies(jobs, "default", "idle", depends_on=awaited)


def jobs_finished(rig, count):
    rig.kernel.register_resource(name := uuid.uuid4().hex, unlimited=True)
    rig.kernel.enqueue_copies(count, name)
    worker, jobs = rig.kernel.worker(name, [name]), []
    while len(jobs) < count:
        jobs += worker.exchange(want=count)
    worker.exchange(jobs)
    return rig.kernel.resource(name).completed == count


def steps_recorded(rig, count):
    id, token = rig.running()
    steps = [{"id": id, "token": token, "name": name, "result": 0} for name in names(count)]
    return not rig.kernel.record_steps(json.dumps(steps)).refused


def keys_awaited(rig, count):
    rig.kernel.spawn(*(job := rig.running()), "n0", "idle")
    return rig.kernel.await_children(*job, ["n0"] * count).status == "suspend"


def a_page_of_the_feed(rig, count):
    while (ended := rig.kernel.value("select count(*) from coordinator.history")) < count:
        jobs_finished(rig, count - ended)
    return len(next(rig.co.feed(page_size=count)).attempts) == count


def periods_of_usage(rig, count):
    """One lease has been held through all of them."""
    rig.kernel.register_resource(name := f"held {count}", capacity=1)
    held = rig.kernel.acquire(name)
    until = rig.kernel.value("select date_trunc('hour', coordinator._now(), 'UTC')")
    since = until - timedelta(hours=count)
    rig.kernel.run("update coordinator._lease set admitted_at = %s where id = %s", since, held.id)
    return len(rig.co.usage(since=since, until=until, per="hour", resource=name)) == count


def ids_in_an_erasure(rig, count):
    """Erasure goes in bounded steps, of which only the first takes the ids."""
    rig.kernel.register_resource(name := f"erased {count}", capacity=1)
    rig.kernel.enqueue_copies(count, name)
    ids = rig.kernel.column("select id from coordinator.waiting where resource = %s", name)
    assert len(ids) == count
    return rig.kernel.erase(ids=ids, dry_run=True).erasure


def retry_after(rig, seconds):
    rig.kernel.register_resource(name := f"refusing {seconds}", rate="9/s")
    lease = rig.kernel.acquire(name)
    retry_at = rig.kernel.report_backpressure(lease.id, lease.token, str(seconds)).retry_at
    return retry_at - rig.kernel.value("select coordinator._now()") == timedelta(seconds=seconds)


def an_inference_body(rig, size):
    answer = rig.posts("/inference/v1/completions", {"model": "absent"}, size)
    assert answer.status_code in (404, 413)
    return answer.status_code == 404


def rows_of_a_view(rig, count):
    rig.kernel.register_resource("crowded", capacity=1)
    rig.kernel.enqueue_copies(count - rig.kernel.resource("crowded").queued, "crowded")
    query = {"where": [{"column": "resource", "value": "crowded"}], "columns": ["id"]}
    return served(rig.operator.post("/v1/sql/views/waiting", json=query))


def a_long_poll(rig, seconds):
    return served(rig.operator.get(f"/v1/jobs/{rig.ends().id}", params={"wait_seconds": seconds}))


def templates(rig, count):
    body = {"templates": [template([name], key=name) for name in names(count)], "wait_seconds": 0}
    return served(
        rig.provisioner.post("/provisioners/demand/poll", json=body | {"max_reservations": 1})
    )


def a_report(rig, count):
    now = rig.kernel.value("select to_json(coordinator._now() at time zone 'UTC')") + "Z"
    event = {"state": "running", "labels": ["linux"], "reported_at": now}
    events = [event | {"provider_runner_id": name} for name in names(count)]
    return served(rig.provisioner.post(f"{INSTANCES}/report", json={"events": events}))


def a_jobs_output(rig, size):
    kernel, labels = rig.kernel, Jsonb(["printing"])
    rig.enqueue(labels=["printing"])
    session = kernel.register_runner(kernel.create_token("runner").id, labels)["session_id"]
    kernel.claim_job(session)
    execution = kernel.value("select id from coordinator._execution where session_id = %s", session)
    return not kernel.write_output(execution, 0, "stdout", "x" * (size - 64))["truncated"]


def a_lines_output(rig, size):
    name = f"printing-{size}"
    rig.kernel.create_batch(name, "default", "/")
    rig.kernel.add_batch_lines(name, Jsonb([{"line": 1, "command": "yes"}]))
    with rig.kernel.conn.transaction():
        rig.kernel.run("set local search_path = coordinator")
        return size <= rig.kernel.value("select _output_limit(max(job_id)) from _batch_line")


def a_batch_line(rig, size):
    with tempfile.TemporaryFile("w+") as spool:
        spool_lines(str(rig.file("é" * (size // 2) + "x" * (size % 2) + "\r\n")), spool)
        return len(json.load(spool)[0]["command"].encode()) == size


def a_provisioners_machines(rig, count):
    table = '[templates.{}]\nlabels = "linux"\nrunner = "app:co"\nmaximum = {}\n'
    return provisioner_config.load(rig.file(table.format("a", count - 1) + table.format("b", 1)))


def a_machines_boot(rig, days):
    table = (
        '[templates.a]\nlabels = "linux"\nrunner = "app:co"\nmaximum = 1\nboot_timeout = "{}d"\n'
    )
    return provisioner_config.load(rig.file(table.format(days)))


def a_workers_concurrency(rig, count):
    rig.co.task(name=f"one of {count}")(lambda: None)
    return rig.co.worker(count)


def a_workspace_asks(rig, **options):
    client = rig.service.client(rig.service.token("client", "acme"))
    answer = client.post("/v1/jobs", json={"task": "idle", "options": options})
    assert answer.status_code in (201, 403), answer.text
    return answer.is_success


def toml(text):
    return read_toml(io.BytesIO(text.encode()), "the file")


def simulated_hosts(rig, n):
    demand = Demand("gpu", [], [Period(0, {"resources": {"gpu": {}}, "budgets": {}})], [], [])
    [variant] = variants_of(demand, points_of({"per_host": 8, "hosts": n}))
    return len(variant.hosts) == n


PROBES = {
    "A name": a_name,
    "A job's arguments": a_jobs_arguments,
    "A job's result": lambda rig, n: rig.ends(result=sized(n)).state == "completed",
    "A job's output": a_jobs_output,
    "A step's result": lambda rig, n: rig.kernel.record_step(*rig.running(), "step", sized(n)),
    "A signal's payload": lambda rig, n: rig.co.signal(rig.enqueue(), "go", sized(n)),
    "Signals that a job has yet to take": signals_kept,
    "Nesting of JSON": lambda rig, n: rig.co.enqueue("idle", nested(n)),
    "A request's options": lambda rig, n: rig.enqueue(metadata=sized(n - len('{"metadata": }'))),
    "Reported usage": lambda rig, n: rig.ends(usage=sized(n)).state == "completed",
    "An error's text": lambda rig, n: len(rig.ends(state="failed", error="é" * n).error) == n,
    "A progress message": a_progress_message,
    "A request's weight": a_requests_weight,
    "Hosts of a gang": lambda rig, n: on_hosts(rig, hosts=n),
    "Tags of a host": lambda rig, n: on_hosts(rig, tags=names(n), requires=names(n)),
    "A tag": lambda rig, n: on_hosts(rig, tags=["x" * n], requires=["x" * n]),
    "Devices of a host": devices_of_a_host,
    "A `serial_limit`": lambda rig, n: rig.enqueue(serial_key="k", serial_limit=n),
    "Resources in `also`": resources_in_also,
    "Budgets of a request": budgets_of_a_request,
    "Budgets of a token": budgets_of_a_token,
    "Units in a cost": lambda rig, n: rig.enqueue(cost=dict.fromkeys(names(n), 1)),
    "Models in `reserve_models`": lambda rig, n: rig.enqueue(reserve_models=names(n)),
    "Fallbacks of a model": fallbacks,
    "Models of a remote runtime": remote_models,
    "Capabilities of a job": lambda rig, n: rig.enqueue(capabilities=names(n), secrets=names(n)),
    "Labels of a job": lambda rig, n: rig.enqueue(labels=names(n)),
    "A label": lambda rig, n: rig.enqueue(labels=["x" * n]),
    "Dependencies of a job": lambda rig, n: rig.enqueue(
        depends_on=rig.kernel.enqueue_copies(n, "default", "idle")
    ),
    "A job's `stop_grace`": lambda rig, n: rig.enqueue(stop_grace=n),
    "A workspace's priority": lambda rig, n: a_workspace_asks(rig, priority=n),
    "A workspace's lease time": lambda rig, n: a_workspace_asks(rig, lease_ttl=n),
    "Depth of a tree": depth_of_a_tree,
    "Jobs enqueued": lambda rig, n: rig.kernel.enqueue_many("idle", Jsonb([{}] * n)),
    "Dependencies of all its jobs": dependencies_in_a_call,
    "Jobs finished": jobs_finished,
    "Steps recorded": steps_recorded,
    "Keys awaited": keys_awaited,
    "Attempts in a page of the feed": a_page_of_the_feed,
    "Periods of usage": periods_of_usage,
    "Ids in an erasure": ids_in_an_erasure,
    "A rate's text": lambda rig, n: not rig.co.register_resource("paced", rate="1/s".ljust(n)),
    "Rules in a rate": lambda rig, n: (
        not rig.co.register_resource("paced", rate=", ".join(f"1/{s + 1}s" for s in range(n)))
    ),
    "A cron line": lambda rig, n: rig.kernel.cron_times("* * * * *".ljust(n)),
    "A duration's text": lambda rig, n: parse_seconds("1s".rjust(n, "0")) == 1,
    "A duration": lambda rig, n: parse_seconds(f"{n}d"),
    "A size": lambda rig, n: rig.kernel.register_model_host(f"has {n}", "agent", f"{n}TB"),
    "The wait after a Retry-After": retry_after,
    "A schema's name": lambda rig, n: resolve_schema("x" * n),
    "A worker's concurrency": a_workers_concurrency,
    "The overlap of a token's secrets": lambda rig, n: rig.kernel.rotate_token(
        rig.kernel.create_token("client").id, f"{n} days"
    ),
    "A body under `/v1`": lambda rig, n: served(rig.posts("/v1/jobs", {"task": "idle"}, n)),
    "A body for `/v1/jobs/batch`": lambda rig, n: served(
        rig.posts("/v1/jobs/batch", {"task": "idle", "args": [{}]}, n)
    ),
    "A body for `/v1/sql/functions`": lambda rig, n: served(
        rig.posts("/v1/sql/functions/enqueue", {"arguments": {"task": "idle"}}, n)
    ),
    "A body under `/inference`": an_inference_body,
    "Any other body": lambda rig, n: served(
        rig.posts(f"{INSTANCES}/batch", {"runner_instances": [{}]}, n, rig.provisioner)
    ),
    "Rows in a page of a list": lambda rig, n: served(rig.operator.get(f"/v1/history?limit={n}")),
    "Rows of a view in one answer": rows_of_a_view,
    "A long poll under `/v1`": a_long_poll,
    "Templates in a demand poll": templates,
    "Machines in a batch": lambda rig, n: served(
        rig.provisioner.post(f"{INSTANCES}/batch", json={"runner_instances": [{}] * n})
    ),
    "Machines in a report": a_report,
    "Machines in a reconcile": lambda rig, n: served(
        rig.provisioner.post(
            f"{INSTANCES}/reconcile", json={"observed_provider_runner_ids": names(n)}
        )
    ),
    "A line of a batch": a_batch_line,
    # Too large to print here. tests/cli/test_batch.py lowers this number, and passes it.
    "A line's output": a_lines_output,
    "A TOML file": lambda rig, n: toml("k = 1 #".ljust(n)),
    "Parts of a TOML key": lambda rig, n: toml(".".join(["k"] * n) + " = 1"),
    "Machines of a provisioner": a_provisioners_machines,
    "A machine's boot": a_machines_boot,
    # Too long to read here. tests/simulation/test_traces.py lowers this number, and passes it.
    "Rows of a trace": lambda rig, n: n == MAX_REQUESTS,
    "Combinations of values": lambda rig, n: len(points_of({"capacity": range(n)})) == n,
    "Simulated hosts": simulated_hosts,
}
