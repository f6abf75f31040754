"""DBOS queues, one workflow per job. Global limit: `global_concurrency`."""

import asyncio
import os

import sqlalchemy
from dbos import DBOS, DBOSClient, EnqueueOptions

from benchmarks.common import LIMIT, STEPS, Tuning, handle, serve, settings, step

# local = worker_concurrency; poll = polling_interval_sec (the library's default is 1 s).
TUNING: Tuning = {
    "drain": {"local": 200, "poll": 0.01},
    "steps": {"local": 200, "poll": 0.01},
    "latency": {"local": 4, "poll": 0.01},
    "slots": {"local": 4, "poll": 0.02},
}
JOB: EnqueueOptions = {"queue_name": "bench", "workflow_name": "job", "app_version": "1"}


durable_step = DBOS.step(name="step")(step)


@DBOS.workflow(name="job")
async def job(sent: int) -> None:
    for _ in STEPS if settings().workload == "steps" else ():
        await durable_step()
    await handle(sent)


class DbosPeer:
    package = "dbos"
    unfinished = "SELECT EXISTS (SELECT FROM dbos.workflow_status WHERE status <> 'SUCCESS')"

    def __init__(self) -> None:
        self.options = settings().options(TUNING)

    def launch(self) -> None:
        DBOS(
            config={
                "name": "bench",
                "system_database_url": settings().dsn,
                "application_version": "1",
                "executor_id": str(os.getpid()),
                "enable_otlp": False,
                "log_level": "ERROR",
            }
        )
        DBOS.launch()

    async def install(self) -> None:
        await asyncio.to_thread(self.launch)
        await asyncio.to_thread(
            DBOS.register_queue,
            "bench",
            global_concurrency=LIMIT if settings().workload == "slots" else None,
            worker_concurrency=int(self.options["local"]),
            polling_interval_sec=self.options["poll"],
        )
        await asyncio.to_thread(DBOS.destroy)  # or this process would run the jobs

    async def connect(self) -> None:
        url = sqlalchemy.make_url(settings().dsn).set(drivername="postgresql+psycopg")
        self.engine = sqlalchemy.create_engine(url)
        self.client = await asyncio.to_thread(
            DBOSClient, system_database_url=settings().dsn, application_name="bench"
        )

    async def enqueue(self, sent: int) -> None:
        await self.client.enqueue_async(JOB, sent)

    async def enqueue_many(self, count: int) -> None:
        def one_transaction() -> None:  # there is no bulk call
            with self.engine.begin() as conn:
                for _ in range(count):
                    self.client.enqueue_in_transaction(conn, JOB, 0)

        await asyncio.to_thread(one_transaction)

    async def work(self) -> None:
        self.launch()
        await asyncio.Event().wait()


if __name__ == "__main__":
    serve(DbosPeer())
