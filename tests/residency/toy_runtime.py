"""A small model server that does what each call's `toy` field says. Arguments: port, [seconds].

It answers its health check with 503 for that many seconds, and appends each call to $TOY_LOG.
"""

import json
import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

EVENTS = [
    b'data: {"choices": [{"delta": {"content": "\\"eval_count\\": 99, caf\xc3\xa9"}}]}\n\n',
    b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n',
    b'data: {"choices":[],"usage":{"prompt_tokens":12,"completion_tokens":3}}\n\n',
    b"data: [DONE]\n\n",
]
LINES = [
    b'{"response":"a","done":false}\n',
    b'{"response":"","done":true,"prompt_eval_count":12,"eval_count":3}\n',
]
WHOLE = b'{"usage": {"prompt_tokens": 12, "completion_tokens": 3},   "choices": []}'


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.answer(200 if time.monotonic() >= READY_AT else 503, b"{}")

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["content-length"]))
        body = json.loads(raw)
        toy = body.get("toy", {})
        if log := os.environ.get("TOY_LOG"):
            seen = {"path": self.path, "body": raw.decode(), "headers": dict(self.headers)}
            with open(log, "a") as file:  # noqa: PTH123
                print(json.dumps(seen | {"pid": os.getpid(), "env": [*os.environ]}), file=file)
        if not body.get("stream"):
            return self.answer(toy.get("status", 200), WHOLE, toy.get("headers", {}))

        native = self.path.startswith("/api")
        first, *others = LINES if native else EVENTS
        self.send_response(200)
        self.send_header("content-type", "application/x-ndjson" if native else "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        self.chunk(first + others[0][:9])
        while "until" in toy and not os.path.exists(toy["until"]):  # noqa: PTH110
            time.sleep(0.005)
        if toy.get("die"):
            print("out of memory", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if not toy.get("stop_short"):
            self.chunk(b"".join(others)[9:])
        return self.chunk(b"")

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"content-length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    READY_AT = time.monotonic() + float([*sys.argv, 0][2])
    if os.environ.get("TOY_STUBBORN"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
