"""Rates, permits, `map` and budgets, through both clients."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, timedelta

import pytest

from coordinator import (
    AsyncCoordinator,
    Backpressure,
    BudgetExhausted,
    InvalidArgument,
    LeaseLost,
    QueueTimeout,
    ReservationConflict,
    UnknownBudget,
)


def level(co, rule):
    return next(float(row.available) for row in co.rates("api") if row.rule == rule)


def test_permits_are_charged_settled_and_refused_when_not_due_in_time(co, clock):
    co.register_resource("api", rate="3/hour, 1000 tokens/hour", lease_ttl=600)
    lease = co.acquire("api", cost={"tokens": 100})
    assert lease.take_permit({"tokens": 500}) == clock.now
    with pytest.raises(QueueTimeout, match="tokens"):
        lease.take_permit({"tokens": 500}, timeout=1)
    with pytest.raises(InvalidArgument, match="never"):
        lease.take_permit({"tokens": 5000})
    lease.record_usage(tokens=250)
    lease.release()
    assert (level(co, "3/hour"), level(co, "1000 tokens/hour")) == (1, 750)
    with pytest.raises(LeaseLost):
        lease.take_permit()


def test_waiters_wake_when_their_permit_is_due(co, no_safety_poll):
    co.register_resource("api", rate="20/s", burst=1)
    first = co.acquire("api")
    times = [first.take_permit() for _ in range(3)]
    assert times[2] - times[0] >= timedelta(milliseconds=99)
    assert co.acquire("api", timeout=60).token > first.token


@pytest.mark.parametrize("form", [str, float, "delta", "time", "date"])
def test_backpressure_halves_the_rate_and_holds_it_until_retry_after(other, clock, form):
    other.register_resource("api", adaptive=True, lease_ttl=600)
    until = (clock.now + timedelta(seconds=90)).astimezone(UTC)
    spelled = {"delta": timedelta(seconds=90), "time": until}
    spelled["date"] = f"{until:%a, %d %b %Y %H:%M:%S} GMT"
    with pytest.raises(Backpressure), other.acquire("api"):
        raise Backpressure(spelled.get(form) or form(90))
    [rate] = other.rates("api")
    assert (rate.amount, rate.backpressures) == (2.5, 1)
    assert timedelta(0) <= until - rate.retry_at < timedelta(seconds=1)
    assert other.why(other.request("api").id).gate == "backpressure"


class Provider:
    """Refuses item 3 once and fails item 5. The first calls wait until three run at once."""

    def __init__(self):
        self.running, self.widest, self.refused = set(), 0, False

    def enter(self, item):
        self.running.add(item)
        self.widest = max(self.widest, len(self.running))

    def leave(self, item):
        self.running.discard(item)
        if item == 3 and not self.refused:
            self.refused = True
            raise Backpressure(0.01)
        if item == 5:
            raise KeyError(item)
        return item * 2

    def __call__(self, item):
        self.enter(item)
        while self.widest < 3:
            time.sleep(0.001)
        return self.leave(item)

    async def acall(self, item):
        self.enter(item)
        while self.widest < 3:
            await asyncio.sleep(0.001)
        return self.leave(item)


def test_map_keeps_the_order_the_width_and_the_rate(co, front):
    co.register_resource("api", capacity=3)
    co.set_rate("api", "1000 tokens/day", adaptive=True, initial_rate=1000, max_rate=1000)
    provider = Provider()
    call = provider.acall if front == "async" else provider
    with co.acquire("api") as lease:
        outcomes = lease.map(
            call, iter(range(12)), cost=lambda item: {"tokens": item}, return_exceptions=True
        )
        assert isinstance(outcomes.pop(5), KeyError)
        assert outcomes == [item * 2 for item in range(12) if item != 5]
        assert provider.widest == 3
        assert level(co, "1000 tokens/day") == pytest.approx(1000 - sum(range(12)) - 3, abs=0.9)
        assert {(row.successes, row.backpressures) for row in co.rates("api")} == {(11, 1)}
        with pytest.raises(KeyError):
            lease.map(call, [5, 6])
        assert co.rates("api")[0].successes == 12
        with pytest.raises(InvalidArgument, match="width"):
            lease.map(call, [], width=2)


def test_map_gives_an_item_up_after_its_patience_even_without_a_rate(other):
    tries = []

    def refuse(item):
        tries.append(item)
        raise Backpressure("0.05")

    with other.acquire("gpu") as lease:
        lease.map(str, [1])  # a connection's first calls are slow
        began = time.monotonic()
        [outcome] = lease.map(refuse, [1], patience=0.12, return_exceptions=True)
        assert time.monotonic() - began >= 0.12
    assert isinstance(outcome, Backpressure)
    assert 0 < len(tries) < 5


async def test_cancelling_a_map_stops_its_calls(dsn):
    started, stopped = asyncio.Event(), []

    async def hang(item):
        started.set()
        try:
            await asyncio.sleep(600)
        finally:
            stopped.append(item)

    async with AsyncCoordinator(dsn) as co:
        await co.register_resource("api", rate="2/hour")
        async with co.acquire("api") as lease:
            mapping = asyncio.create_task(lease.map(hang, range(100)))
            await started.wait()
            mapping.cancel()
            with pytest.raises(asyncio.CancelledError):
                await mapping
    assert stopped == [0]


def test_a_budget_is_reserved_settled_and_gates_admission(co):
    co.set_budget("llm", {"usd": 1, "tokens": None})
    assert co.reserve("llm", "a", {"usd": 0.25}, up_to={"usd": 0.75}) == {"usd": 0.75}
    with pytest.raises(ReservationConflict, match="other charges"):
        co.reserve("llm", "a", {"usd": 0.5})
    with pytest.raises(BudgetExhausted, match=r"0\.75 of 1 used"):
        co.reserve("llm", "b", {"usd": 0.5})
    ticket = co.request("gpu", budget="llm", cost={"usd": 0.5})
    assert co.why(ticket.id).gate == "budget"

    co.settle("llm", "a", {"usd": 0.25})
    with ticket.wait(60) as lease:
        lease.record_usage(usd=1, tokens=7)
    rows = [(row.kind, float(row.used), float(row.debt)) for row in co.budgets("llm")]
    assert rows == [("tokens", 7, 0), ("usd", 1.25, 0.25)]
    co.drop_budget("llm")
    with pytest.raises(UnknownBudget):
        co.reserve("llm", "c", {"usd": 1})


def test_an_allowance_spends_in_blocks_to_the_last_unit_and_gives_back_the_rest(other, sql):
    other.set_budget("calls", {"call": 100})
    with other.allowance("calls", "call") as allowance:
        allowance.spend(3)
        assert other.budgets()[0].used == 16
    assert other.budgets()[0].used == 3

    together = threading.Barrier(8)

    def spend_all(_):
        together.wait()
        for spent in range(1000):
            try:
                allowance.spend()
            except BudgetExhausted:
                return spent
        return None

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(spend_all, range(8))) == 97
    assert sql.execute("select count(*) from coordinator.charges").fetchone().count == 1 + 6 + 1


async def test_an_async_allowance_refills_once_for_many_spenders(dsn):
    async with AsyncCoordinator(dsn) as co:
        await co.set_budget("calls", {"call": 100}, per_tenant=True)
        async with co.allowance("calls", "call", block=50, tenant="acme") as allowance:
            await asyncio.gather(*(allowance.spend() for _ in range(20)))
            assert (await co.budgets(tenant="acme"))[0].used == 50
        assert (await co.budgets(tenant="acme"))[0].used == 20
