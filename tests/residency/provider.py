"""A provider on loopback whose answers a test scripts, and a gateway in front of it."""

import asyncio
import itertools
import json
import threading
from contextlib import contextmanager
from types import SimpleNamespace

from aiohttp import web
from psycopg.rows import namedtuple_row
from psycopg.types.json import Jsonb

from coordinator import Coordinator
from tests.support import pooling
from tests.support.service import run_service
from tests.support.waiting import wait_until

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
USAGE = {"prompt_tokens": 12, "completion_tokens": 3}
DONE = b"data: [DONE]\n\n"


def sse(event):
    return b"data: %s\n\n" % json.dumps(event).encode()


def typed(kind, **fields):
    return b"event: %s\n%s" % (kind.encode(), sse({"type": kind, **fields}))


def delta(text=None, finish=None, **fields):
    return sse({"choices": [{"delta": {"content": text}, "finish_reason": finish}], **fields})


def whole(status=200, headers=None, **fields):
    async def answer(request):
        return web.json_response(fields or {"usage": USAGE}, status=status, headers=headers)

    return answer


def stream(*steps):
    """Each step is bytes to send, seconds to pause, or a threading.Event to wait for."""

    async def answer(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for step in steps:
            if isinstance(step, bytes):
                await response.write(step)
            else:
                await until(step) if isinstance(step, threading.Event) else await asyncio.sleep(
                    step
                )
        return response

    return answer


async def until(event):
    while not event.is_set():
        await asyncio.sleep(0.005)


class Provider:
    def __init__(self):
        self.url = None
        self.scripts = {}
        """For each model, what answers its calls."""
        self.received = []
        self.hung_up = []

    async def handle(self, request):
        body = await request.json()
        self.received.append(SimpleNamespace(path=request.path, headers=request.headers, body=body))
        try:
            return await self.scripts[body["model"]](request)
        except asyncio.CancelledError:
            self.hung_up.append(body["model"])
            raise


@contextmanager
def run_provider():
    provider, loop = Provider(), asyncio.new_event_loop()

    async def start():
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/{route:.*}", provider.handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    runner = loop.run_until_complete(start())
    provider.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield provider
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


class Gateway:
    def __init__(self, service, co, sql, provider):
        self.service, self.co, self.sql, self.provider = service, co, sql, provider
        self.secret = service.token("client", "acme")
        self.http = service.client(self.secret)
        self._numbers = itertools.count()

    def remote(self, script=None, url=None, key_header=None, **settings):
        """A new remote runtime, whose one model has the same name."""
        name = f"m{next(self._numbers)}"
        self.provider.scripts[name] = script
        self.sql.execute(
            "select coordinator.set_runtime(%s, %s, %s, %s)",
            [name, url or f"{self.provider.url}/v1", Jsonb({name: {}}), key_header],
        )
        if settings:
            self.set_model(name, **settings)
        return name

    def set_model(self, name, **settings):
        self.apply(models={name: settings})

    def apply(self, **sections):
        self.sql.execute("select coordinator.apply(%s)", [Jsonb(sections)])

    def post(self, model, route=CHAT, headers=None, **fields):
        body = {"model": model, "messages": HI, **fields}
        return self.http.post(f"/inference{route}", json=body, headers=headers)

    @contextmanager
    def streaming(self, model, **fields):
        """A call whose first event has arrived. Gives the answer and its further lines."""
        body = {"model": model, "messages": HI, "stream": True, **fields}
        with self.http.stream("POST", f"/inference{CHAT}", json=body) as answer:
            lines = answer.iter_lines()
            next(lines)
            yield answer, lines

    def received(self, model):
        return [call for call in self.provider.received if call.body["model"] == model]

    def records(self, model):
        query = "select * from coordinator.model_calls where model = %s order by id"
        return wait_until(lambda: self.sql.execute(query, [model]).fetchall())

    def outcome(self, model):
        [call] = self.records(model)
        return call.state, call.input_tokens, call.output_tokens, call.estimated

    def is_held(self, model):
        query = "select held_until > now() from coordinator.models where model = %s"
        return bool(self.sql.execute(query, [model]).fetchone()[0])


@contextmanager
def run_gateway(dsn):
    with (
        run_provider() as provider,
        run_service(dsn) as service,
        Coordinator(dsn) as co,
        pooling.connect(dsn, autocommit=True, row_factory=namedtuple_row) as sql,
    ):
        yield Gateway(service, co, sql, provider)
