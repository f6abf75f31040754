"""Fifty streaming callers share a budget, and a third of them hang up."""

import asyncio
import itertools
import os
import random
import re
import subprocess
from collections import Counter
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web

from tests.residency.provider import CHAT, DONE, delta, run_gateway, sse
from tests.support.waiting import wait_until

CALLERS = 50
PRICES = {"input_price": 10**6, "output_price": 2 * 10**6}  # 1 and 2 usd a token


@pytest.fixture
def gateway(dsn):
    with run_gateway(dsn) as gateway:
        yield gateway


def spend(gateway, model, budget, **fields):
    """Each caller calls until the budget refuses it. Returns the calls that were admitted."""
    gateway.co.set_budget("spend", {"usd": budget})
    headers = {"authorization": f"Bearer {gateway.service.token('client', 'acme', budget='spend')}"}

    async def caller(session, number):
        prompt = f"Write a very long story about a sheep{' and a dog' * (number % 3 == 1)}"
        body = {"model": model, "messages": [{"role": "user", "content": prompt}], "stream": True}
        for turn in itertools.count(number):
            async with session.post(f"/inference{CHAT}", json=body | fields) as answer:
                if answer.status == 402:
                    return
                assert answer.status == 200, await answer.text()
                if turn % 3:
                    assert (await answer.read()).endswith(DONE)
                else:
                    await answer.content.readuntil(b"\n\n")
                    answer.close()

    async def everyone():
        async with aiohttp.ClientSession(gateway.service.url, headers=headers) as session:
            await asyncio.gather(*(caller(session, number) for number in range(CALLERS)))

    asyncio.run(everyone())
    wait_until(lambda: not gateway.co.leases())
    return [call for call in gateway.records(model) if call.runtime]


def check(calls, budget, own_tokens, largest_cost):
    spent = sum(call.cost for call in calls)
    tokens = sum(call.input_tokens + call.output_tokens for call in calls)
    estimated = sum(call.estimated for call in calls)
    print(
        f"{len(calls)} calls, {estimated} estimated; spent {spent:.0f} of {budget}, a call", end=""
    )
    print(
        f" costs up to {largest_cost:.0f}; recorded {tokens} of the runtime's {own_tokens} tokens"
    )
    assert abs(spent - budget) <= largest_cost
    assert tokens == pytest.approx(own_tokens, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("bound", "per_event"), [({"max_tokens": 90}, 1), ({}, 3)], ids=str)
def test_on_a_toy(gateway, bound, per_event):
    own, rng = Counter(), random.Random(1)

    async def generate(request):
        body = await request.json()
        used = {"prompt_tokens": 25 + len(body["messages"][0]["content"]) // 3}
        own.update(used)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        with suppress(ConnectionError):
            for _ in range(events := rng.randint(60, 90) // per_event):
                own["completion_tokens"] += per_event
                words = rng.choices([" a", " the", " sheep", " meadow"], k=per_event)
                await response.write(delta("".join(words)))
                await asyncio.sleep(0.007 * per_event)
            used["completion_tokens"] = events * per_event
            await response.write(delta(finish="stop") + sse({"choices": [], "usage": used}) + DONE)
        return response

    calls = spend(gateway, gateway.remote(generate, **PRICES), 18_000, **bound)
    assert len(calls) > CALLERS and any(call.estimated for call in calls)
    check(calls, 18_000, own.total(), largest_cost=40 + 2 * 90)


@pytest.mark.inference
def test_on_a_llama_server_that_demands_a_key(gateway, setup, monkeypatch, tmp_path):
    port, key, log = setup.free_port(), "sk-llama-0123456789", tmp_path / "log"
    url = f"http://127.0.0.1:{port}"
    options = (
        f"--port {port} --api-key {key} --threads 1 --parallel 4 --ctx-size 1024 --cache-ram 0"
    )
    with log.open("w") as output:
        server = subprocess.Popen(
            [setup.LLAMA_SERVER, "-m", setup.GGUF, *options.split()],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=output,
            stderr=output,
        )
    try:
        wait_until(lambda: "server is listening" in log.read_text())
        model = gateway.remote(url=f"{url}/v1", **PRICES)
        monkeypatch.setenv(f"COORDINATOR_UPSTREAM_KEY_{model.upper()}", key)
        calls = spend(gateway, model, 2900, max_tokens=8, ignore_eos=True)

        def in_slots():
            """What each call left in its slot: its prompt, and all but its last token."""
            found = re.findall(r"stop processing: n_tokens = (\d+)", log.read_text())
            return len(found) >= len(calls) and [int(tokens) + 1 for tokens in found]

        check(calls, 2900, sum(wait_until(in_slots)), largest_cost=45 + 2 * 8)
    finally:
        server.kill()
        server.wait()
