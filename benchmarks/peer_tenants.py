"""coordinator with tenants: many of them, one that is saturated, or three with unequal shares."""

import asyncio

import psycopg

from benchmarks.common import LIMIT, Tuning, handle, serve, settings
from benchmarks.peer_coordinator import CoordinatorPeer

# tenants = how many have a backlog; ahead = jobs of a tenant that is at its limit
TUNING: Tuning = {"slots": {"concurrency": 8, "tenants": 0, "fair": 0, "ahead": 0, "shares": 0}}
SHARES = {"one": 1, "two": 2, "four": 4}
EXTRA_SECONDS = {"one": 0.035, "two": 0.0, "four": 0.015}


class TenantPeer(CoordinatorPeer):
    tuning = TUNING

    async def install(self) -> None:
        await super().install()
        co, options = self.co, self.options
        if options["fair"] or options["shares"]:
            await co.register_resource("slots", fair_share=True)
        else:
            await co.register_resource("slots", tenant_limit=LIMIT)
        if options["shares"]:
            for tenant, share in SHARES.items():
                await co.set_tenant("slots", tenant, share=share)
        if ahead := int(options["ahead"]):
            await co.register_resource("slots", capacity=LIMIT + 1)
            await co.set_tenant("slots", "hog", slot_limit=1)
            with psycopg.connect(settings().dsn, autocommit=True) as conn:
                conn.execute(
                    "SELECT coordinator.acquire('slots', tenant => 'hog', lease_ttl => '1d')"
                )
            await co.enqueue_many("job", [{"sent": 0}] * ahead, resource="slots", tenant="hog")
        for tenant in range(int(options["tenants"])):
            await co.enqueue_many("job", [{"sent": 0}] * 3, resource="slots", tenant=f"t{tenant}")
        await co.recover()

    async def enqueue_many(self, count: int) -> None:
        for tenant in SHARES if self.options["shares"] else ["two"]:
            jobs = [{"sent": 0, "extra": EXTRA_SECONDS[tenant]}] * count
            await self.co.enqueue_many("job", jobs, resource="slots", tenant=tenant)

    async def work(self) -> None:
        @self.co.task(resource="slots")
        async def job(sent: int, extra: float = 0) -> None:
            if extra:
                await asyncio.sleep(extra)
            await handle(sent)

        await self.co.work(int(self.options["concurrency"]), resources=["slots"])


if __name__ == "__main__":
    serve(TenantPeer())
