"""Retry-After in the forms that providers send, which Python and SQL must read alike."""

import logging
from datetime import UTC, datetime, timedelta
from email.message import Message

import httpx
import pytest

from coordinator import Backpressure


def forms(now):
    soon = now.astimezone(UTC) + timedelta(seconds=90)
    date = f"{soon:%a, %d %b %Y %H:%M:%S} GMT"
    return {
        "90": 90,
        " 1.5\r\n": 1.5,
        '"7"': 7,
        "2.": 2,
        "1e-05": 0.00001,
        "30,120": 120,
        "120, 30, 30": 120,
        "6s": 6,
        "20ms": 0.02,
        "1m30s": 90,
        "1h2m3.5s": 3723.5,
        "2 Minutes": 120,
        "1 min 30 sec, 5": 90,
        date: 90,
        date.upper(): 90,
        f"{date}, 5": 90,
        f"100, {date}": 100,
        f"{date},{date}": 90,
        f"{soon:%A, %d-%b-%y %H:%M:%S} GMT": 90,
        f"{soon:%a %b %e %H:%M:%S %Y}": 90,
        f"{soon + timedelta(hours=2):%a, %d %b %Y %H:%M:%S} +0200": 90,
        f"{soon:%Y-%m-%dT%H:%M:%S}Z": 90,
        soon.isoformat(): 90,
        f"{soon.timestamp():.0f}": 90,
        f"{soon.timestamp() + 0.5}": 90.5,
        f"{soon.timestamp() * 1000:.0f}": 90,
        f"{soon.timestamp() - 1000:.0f}": 0,
        "Sun, 06 Nov 1994 08:49:37 GMT": 0,
        "86401": 86400,
        "999999999": 86400,
        "3d": 86400,
    }


UNREADABLE = ["soon", "-5", "1,000", "5 parsecs", "1m30", "12:30", "NaN", "1 2", "1s" * 501]
UNREADABLE += ["Sun, 06 Nob 1994 08:49:37 GMT", "2031-13-01T00:00:00Z", "1" * 999 + "x"]


def test_every_form_is_obeyed_and_any_other_is_logged(db, clock, caplog):
    clock.advance(1 - clock.now.microsecond / 1e6)
    db.register_resource("api")
    lease = db.ask()
    for text, wait in forms(clock.now).items():
        for sent in (text, Backpressure(text).retry_after):
            details = db.report_backpressure(lease.id, lease.token, sent).details
            assert details == {"wait": pytest.approx(wait)}, text
    assert caplog.messages == []

    for text in UNREADABLE:
        assert "left out" in db.report_backpressure(lease.id, lease.token, text).details["warning"]
        with caplog.at_level(logging.WARNING):
            assert Backpressure(text).retry_after is None
        assert repr(text[:100]) in caplog.messages[-1]


def test_values_are_taken_as_http_libraries_give_them():
    message = Message()
    message["Retry-After"], message["retry-after"] = "3", "4"
    for value, text in [
        (b"30", "30"),
        (["30", b"120"], "30, 120"),
        (timedelta(minutes=2), "120.0"),
        (-0.2, "0"),
        (httpx.Headers({"Retry-After": "2", "retry-after-ms": "1500"}), "1500ms"),
        ({"X-RateLimit-Reset": 1893456000}, "1893456000"),
        (message, "3, 4"),
        ({"server": "nginx"}, None),
        ("", None),
    ]:
        assert Backpressure(value).retry_after == text
    moment = datetime(2031, 1, 1, tzinfo=UTC)
    assert datetime.fromisoformat(Backpressure(moment).retry_after) == moment
