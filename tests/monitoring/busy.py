"""A system with something on every page: real workers, and limits, runners and models in SQL."""

import logging
import random
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import psycopg
from psycopg.rows import namedtuple_row

from coordinator import Coordinator, PermanentFailure, current_job
from coordinator.service.auth import hash_of
from tests.residency.fleet import Host, Ticket, call

MARKUP = """<img src=x onerror="window.hacked=1">'&amp;</svg>"""


def furnish(dsn, service, odd=MARKUP):
    """What stays put. `odd` is in every kind of name, and in an error, an argument and a result."""
    with (
        Coordinator(dsn) as co,
        psycopg.connect(dsn, autocommit=True, row_factory=namedtuple_row) as sql,
    ):
        co.register_resource(odd, capacity=2, tenant_limit=1, rate="600/min")
        co.register_resource("models", unlimited=True)
        co.set_budget(odd, {"tokens": 1000})
        co.reserve(odd, odd, {"tokens": 400})
        call(sql, "set_schedule", name=odd, cron="0 3 1 1 *", task=odd, resource=odd)

        @co.task(name=odd, resource=odd, tenant=odd)
        def parent(text: str):
            job = current_job()
            job.step(odd, lambda: text)
            job.gather([job.spawn(odd, child, {"text": text})], return_exceptions=True)
            return text

        @co.task(name=f"child {odd}", resource=odd)
        def child(text: str):
            raise PermanentFailure(text)

        tree = parent.enqueue(text=odd)
        co.work(until_empty=True)
        [failed] = [row.id for row in co.history(task=child.name)]
        held = Ticket(sql, odd, {"tenant": odd, "host": odd})
        waiting = co.enqueue(odd, {odd: odd}, resource=odd, tenant=odd)
        co.enqueue("later", resource=odd, delay=3600)

        host = Host(sql, odd, 24 << 30, {odd: 9 << 30, "small": 2 << 30})
        Ticket(sql, "models", {"model": odd, "host": odd})
        host.settle()
        co.set_runtime("cloud", "http://127.0.0.1:9/v1", {f"far {odd}": {}, "unpriced": {}})
        co.set_model(f"far {odd}", input_price=0.15, output_price=0.6, fallbacks=odd)
        co.set_model(f"no {odd}", fallbacks=odd)
        [[secret]] = sql.execute(
            "select secret from coordinator.create_token('client', name => %s)", [odd]
        )
        remote = Ticket.through_gateway(sql, hash_of(secret), f"far {odd}")
        reported = [remote.id, remote.row.token]
        sql.execute("select coordinator.report_inference_backpressure(%s, %s, '60')", reported)
        used = '{"input_tokens": 100, "output_tokens": 10, "estimated": 1}'
        sql.execute("select coordinator.release(%s, %s, usage => %s)", [*reported, used])

        co.enqueue_many("build", [{}] * 3, labels=["linux"], tenant=odd)
        provisioner = service.client(service.token("provisioner", odd))
        template = {"template_key": odd, "labels": ["linux"], "available_slots": 1}
        poll = {"templates": [template | {"starting": 0, "running": 0}], "max_reservations": 1}
        provisioner.post("/provisioners/demand/poll", json=poll).raise_for_status()
        event = {"provider_runner_id": odd, "state": "running", "labels": ["linux"]}
        event["reported_at"] = f"{sql.execute('select now()').fetchone()[0]:%Y-%m-%dT%H:%M:%SZ}"
        report = provisioner.post("/provisioners/runner-instances/report", json={"events": [event]})
        report.raise_for_status()
    return SimpleNamespace(
        call=remote.id, tree=tree.id, failed=failed, held=held.id, waiting=waiting.id
    )


@contextmanager
def traffic(dsn, pace=1.0):
    """Keeps `gpu` and `llm-api` busy with jobs of about `pace` seconds, some of which fail."""
    chance, stop = random.Random(7), threading.Event()
    with Coordinator(dsn) as co, ExitStack() as stack:
        co.register_resource("gpu", capacity=4, fair_share=True)
        co.register_resource("llm-api", capacity=3, rate="6000/min")

        def work(seconds: float):
            current_job().sleep(seconds)
            if chance.random() < 0.08:
                raise PermanentFailure("CUDA out of memory")

        lengths = {"finetune": 3, "embed": 0.8, "transcribe": 1.4, "summarise": 0.6}
        tasks = {
            name: co.task(name=name, resource="llm-api" if name == "summarise" else "gpu")(work)
            for name in lengths
        }

        def produce():
            while not stop.wait(pace * chance.uniform(1, 9)):
                for name in chance.choices(list(tasks), [1, 3, 2, 7], k=chance.randint(10, 38)):
                    tenant = chance.choice(["acme", "globex", "initech", "umbrella"])
                    seconds = pace * lengths[name] * chance.uniform(0.6, 1.4)
                    tasks[name].options(tenant=tenant).enqueue(seconds=seconds)

        logging.getLogger("coordinator.worker").disabled = True
        stack.callback(setattr, logging.getLogger("coordinator.worker"), "disabled", False)
        worker = co.worker(8, grace=0, host="gpu-1")
        for thread in (threading.Thread(target=worker.run), threading.Thread(target=produce)):
            thread.start()
            stack.callback(thread.join)
        stack.callback(worker.stop)
        stack.callback(stop.set)
        yield
