"""A model server for the gateway, which notes how long it lives. Arguments: model, port.

The hosted model is a provider's: it takes none of our memory, and lives until its input closes.
"""

import contextlib
import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import journal
import limits

MODEL, PORT = sys.argv[1:]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # the gateway has gone
            super().handle()

    def do_GET(self):
        self.answer({})

    def do_POST(self):
        since = time.monotonic()
        call = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if call.get("refuse"):
            return self.answer({"error": {"message": "slow down"}}, 429)
        journal.note("received", model=MODEL, prompt=call["prompt"])
        time.sleep(call.get("seconds", 0))
        journal.note("served", model=MODEL, since=since)
        usage = dict(zip(("prompt_tokens", "completion_tokens"), limits.USAGE, strict=True))
        return self.answer({"model": MODEL, "echo": call["prompt"], "usage": usage})

    def answer(self, body, status=200):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("content-length", len(data))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    started = time.monotonic()
    server = ThreadingHTTPServer(("127.0.0.1", int(PORT)), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    if MODEL == limits.HOSTED:
        sys.stdin.read()
    while MODEL in limits.MODELS:
        journal.note("resident", model=MODEL, pid=os.getpid(), since=started)
        time.sleep(0.1)
