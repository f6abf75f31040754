"""Four worker processes learn a provider's rate limit together, and follow it when it changes.

The provider is a local HTTP server. It answers 429 past a limit that it does not disclose, and
halves that limit midway. The status is 1 unless, once settled, the workers get 70% of what it
allows with under 5% of their calls refused.

    python examples/adaptive_rate.py [--seconds N]
"""

import argparse
import secrets
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from coordinator import Backpressure, Coordinator

WORKERS, LIMITS = 4, (24, 12)

co = Coordinator()


@co.task
def call_provider(url: str) -> None:
    try:
        urllib.request.urlopen(url, timeout=30).close()
    except urllib.error.HTTPError as answer:
        if answer.code == 429:
            raise Backpressure(answer.headers["Retry-After"]) from None
        raise


class Provider(ThreadingHTTPServer):
    """A token bucket that holds half a second's worth of calls."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Answer)
        self.limit = self.served = self.refused = 0
        self.tokens, self.filled_at = 0.0, 0.0
        self.lock = threading.Lock()

    def allows(self) -> bool:
        with self.lock:
            now = time.monotonic()
            self.tokens = min(self.tokens + (now - self.filled_at) * self.limit, self.limit / 2)
            self.filled_at = now
            allowed = self.tokens >= 1
            self.tokens -= allowed
            self.served += allowed
            self.refused += not allowed
            return allowed


class Answer(BaseHTTPRequestHandler):
    server: Provider

    def do_GET(self) -> None:
        self.send_response(200 if self.server.allows() else 429)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def watch(provider: Provider, resource: str, seconds: float) -> bool:
    """The first third of the time is for settling, and the rest is judged."""
    time.sleep(seconds / 3)
    began, provider.served, provider.refused = time.monotonic(), 0, 0
    while time.monotonic() - began < seconds * 2 / 3:
        print(f"  learned rate: {co.rates(resource)[0].amount:.1f}/s", flush=True)
        time.sleep(2)
    use = provider.served / (provider.limit * (time.monotonic() - began))
    refused = provider.refused / (provider.served + provider.refused)
    print(f"The limit was {provider.limit}/s: {use:.0%} of it used, {refused:.1%} refused.")
    return use >= 0.7 and refused < 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="at each limit (default: 30)")
    seconds = parser.parse_args().seconds

    provider = Provider()
    threading.Thread(target=provider.serve_forever, daemon=True).start()
    resource = f"provider-{secrets.token_hex(3)}"
    co.register_resource(resource, adaptive=True)
    calls = [{"url": f"http://127.0.0.1:{provider.server_port}/"}] * int(sum(LIMITS) * seconds * 2)
    co.enqueue_many("call_provider", calls, resource=resource, max_attempts=1)

    command = [sys.executable, "-m", "coordinator", "worker", "adaptive_rate:co", "-r", resource]
    workers = [
        subprocess.Popen([*command, "--log-level", "warning"], cwd=Path(__file__).parent)
        for _ in range(WORKERS)
    ]
    try:
        settled, provider.limit = [], LIMITS[0]
        while not provider.served and all(worker.poll() is None for worker in workers):
            time.sleep(0.1)  # starting them is no part of settling
        for provider.limit in LIMITS:
            settled.append(watch(provider, resource, seconds))
    finally:
        co.pause(resource)
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.wait()
        co.cancel_where(resource=resource)
    sys.exit(0 if all(settled) and not co.resource(resource).failed else 1)


if __name__ == "__main__":
    main()
