"""Absurd's async SDK. No global limit: slots can only cap each worker process."""

import asyncio
import subprocess
import sys
from pathlib import Path

from absurd_sdk import AsyncAbsurd, AsyncTaskContext
from psycopg import AsyncConnection

from benchmarks.common import STEPS, Tuning, handle, serve, settings, step

# local = concurrency and claim batch; poll = poll_interval (the library's default is 0.25 s).
TUNING: Tuning = {
    "drain": {"local": 200, "poll": 0.01},
    "steps": {"local": 1000, "poll": 0.01},
    "latency": {"local": 4, "poll": 0.01},
    "slots": {"local": 1, "poll": 0.01},
}


class AbsurdPeer:
    package = "absurd-sdk"
    unfinished = "SELECT EXISTS (SELECT FROM absurd.t_bench WHERE state <> 'completed')"

    def __init__(self) -> None:
        self.options = settings().options(TUNING)

    async def install(self) -> None:
        command = [str(Path(sys.executable).with_name("absurdctl")), "init", "-d", settings().dsn]
        await asyncio.to_thread(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        await self.connect()
        await self.app.create_queue()

    async def connect(self) -> None:
        self.conn = await AsyncConnection.connect(settings().dsn, autocommit=True)
        self.app = AsyncAbsurd(self.conn, queue_name="bench")

        steps = STEPS if settings().workload == "steps" else ()

        @self.app.register_task("job")
        async def run(sent: int, ctx: AsyncTaskContext) -> None:
            for name in steps:
                await ctx.step(name, step)
            await handle(sent)

    async def enqueue(self, sent: int) -> None:
        await self.app.spawn("job", sent)

    async def enqueue_many(self, count: int) -> None:
        # The SDK has no bulk call; its SQL function is public.
        await self.conn.execute(
            "SELECT absurd.spawn_task('bench', 'job', '0') FROM generate_series(1, %s)",
            (count,),
        )

    async def work(self) -> None:
        await self.app.start_worker(
            concurrency=int(self.options["local"]), poll_interval=self.options["poll"]
        )


if __name__ == "__main__":
    serve(AbsurdPeer())
