"""The FastAPI example, with its web requests and a worker."""

import runpy
from pathlib import Path

import httpx
import pytest

pytestmark = pytest.mark.slow


EXAMPLES = Path(__file__).parents[2] / "examples"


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
