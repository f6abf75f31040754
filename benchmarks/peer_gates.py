"""coordinator with gates that charge every job, and are wide enough to keep a worker busy."""

import psycopg
from psycopg.types.json import Jsonb

from benchmarks.common import Tuning, serve, settings
from benchmarks.peer_coordinator import TUNING as PLAIN
from benchmarks.peer_coordinator import CoordinatorPeer

BATCH, TENANTS, RATE = 200, 20, "1000000/s"
# limit = each tenant's slots; varied = jobs differ in cost; the others are on at 1
GATES = dict.fromkeys(("fair", "limit", "rate", "tenant_rate", "token_rate", "budget", "varied"), 0)
TUNING: Tuning = {
    "drain": PLAIN["drain"] | GATES,
    # The driver is the worker here. usage = it reports tokens for each job
    "batches": {"capacity": BATCH, "per_host": 0, "weight": 1, "usage": 0} | GATES,
}
ENQUEUE = """
    SELECT coordinator.enqueue_many('job', jsonb_agg('{"sent": 0}'::jsonb), options => options)
    FROM unnest(%s::jsonb[]) WITH ORDINALITY jobs (options, n) GROUP BY options ORDER BY min(n)
"""


class GatedPeer(CoordinatorPeer):
    tuning = TUNING
    enqueued = 0

    async def install(self) -> None:
        await super().install()
        on = {name: int(value) for name, value in self.options.items() if value}
        rules = [RATE] * ("rate" in on) + ["1000000000 tokens/s"] * ("token_rate" in on)
        await self.co.register_resource(
            self.resource,
            capacity=on.get("capacity"),
            per_host=on.get("per_host"),
            fair_share="fair" in on,
            tenant_limit=on.get("limit"),
            rate=", ".join(rules) or None,
        )
        if "tenant_rate" in on:
            await self.co.set_rate(self.resource, RATE, per_tenant=True)
        if "budget" in on:
            await self.co.set_budget("spend", {"tokens": 10**12}, per_tenant=True)

    def job_options(self, number: int) -> Jsonb:
        on = self.options
        options: dict[str, object] = {"weight": int(on.get("weight", 1))}
        if on["fair"] or on["limit"] or on["tenant_rate"] or on["budget"]:
            # A batch in a row for each, so that a tenant's limit changes the order.
            options["tenant"] = f"t{number // BATCH % TENANTS}"
        if on["budget"]:
            options["budget"] = "spend"
        if on["budget"] or on["token_rate"]:
            options["cost"] = {"tokens": 1 + number if on["varied"] else 1}
        return Jsonb(options)

    async def enqueue_many(self, count: int) -> None:
        jobs = [self.job_options(self.enqueued + n) for n in range(count)]
        self.enqueued += count
        with psycopg.connect(settings().dsn, autocommit=True) as conn:
            conn.execute(ENQUEUE, [jobs])
        await self.co.recover()  # takes in the arrivals, which are many if costs vary


if __name__ == "__main__":
    serve(GatedPeer())
