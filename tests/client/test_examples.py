"""The Django and FastAPI examples, each with its web requests and a worker."""

import runpy
from pathlib import Path

import httpx
import pytest

pytestmark = pytest.mark.slow


EXAMPLES = Path(__file__).parents[2] / "examples"


def test_django(program, dsn, other):
    # In a process of its own, because Django's settings can be made only once.
    shop = program(f"""
        os.environ["COORDINATOR_DSN"] = {dsn!r}
        sys.path.insert(0, {str(EXAMPLES)!r})
        import django_app as shop
        from django.test import Client

        with shop.connection.schema_editor() as editor:
            editor.create_model(shop.Order)
        web = Client(SERVER_NAME="localhost")
        refused = web.post("/orders", dict(item="piano", quantity=11))
        placed = web.post("/orders", dict(item="lamp", quantity=2)).json()
        shop.co.work(until_empty=True)
        say([refused.status_code, placed, web.get(f"/orders/{{placed['order']}}").json()])
    """)
    refusal, placed, order = shop.hear()
    assert (refusal, order) == (409, {"item": "lamp", "invoiced": True})
    assert [(row.id, row.state) for row in other.history()] == [(placed["job"], "completed")]


async def test_fastapi(dsn, other, monkeypatch):
    monkeypatch.setenv("COORDINATOR_DSN", dsn)
    example = runpy.run_path(str(EXAMPLES / "fastapi_app.py"))
    app, document = example["app"], {"name": "a", "text": "one two three"}
    web = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
    async with app.router.lifespan_context(app), web:
        job = (await web.post("/documents", json=document)).json()["job"]
        assert (await web.post("/documents", json=document)).status_code == 409
        waiting = (await web.get("/documents/a")).json()
        await example["co"].work(until_empty=True, handle_signals=False)
        done = (await web.get("/documents/a")).json()
    assert waiting == {"words": None, "state": "queued", "position": 1}
    assert done == {"words": 3, "state": "completed", "position": None}
    assert [row.id for row in other.history()] == [job]
