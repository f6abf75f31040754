"""coordinator as a tree: `fanout N` runs a parent of N children, and `work` runs the children."""

import asyncio
from collections.abc import Iterator

from benchmarks.common import Tuning, serve
from benchmarks.peer_coordinator import CoordinatorPeer
from coordinator import current_job

TUNING: Tuning = {"drain": {"concurrency": 2000}}


class FanOutPeer(CoordinatorPeer):
    tuning = TUNING

    async def fan_out(self, count: int) -> None:
        def items() -> Iterator[dict[str, object]]:
            return ({"n": n, "path": f"/data/{n:064x}.json"} for n in range(count))

        @self.co.task(tree_budget={"children": count}, max_attempts=1)
        async def parent() -> int:
            children = await current_job().afan_out("all", "child", items())
            total = 0
            async for result in children.aresults():
                total += result
            return total

        job = await parent.aenqueue()
        working = asyncio.create_task(self.co.work(1))
        total = await job.result()
        self.co.stop_work()
        await working
        if total != count * (count - 1) // 2:
            raise SystemExit(f"the children's results add up to {total}")

    async def work(self) -> None:
        @self.co.task
        async def child(n: int, path: str) -> int:
            return n

        await self.co.work(int(self.options["concurrency"]))


if __name__ == "__main__":
    serve(FanOutPeer())
