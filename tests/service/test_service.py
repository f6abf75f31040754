"""The server itself: health, tokens, and long polls' hints."""

from tests.support import wait_until


def test_health_needs_no_token_and_the_description_does(service):
    anyone = service.client()
    wait_until(lambda: anyone.get("/healthz").json() == {"status": "ok", "listening": True})
    assert anyone.get("/openapi.json").json() == {"code": "unauthorized"}
    assert anyone.post("/healthz").json() == anyone.get("/nowhere").json() == {"code": "not-found"}
    described = service.client(service.token("client")).get("/openapi.json").json()
    assert "/healthz" in described["paths"]
