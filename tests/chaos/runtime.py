"""A model server for the gateway, which notes how long it lives. Arguments: model, port."""

import json
import os
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import journal

MODEL, PORT = sys.argv[1:]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.answer({})

    def do_POST(self):
        since = time.monotonic()
        call = json.loads(self.rfile.read(int(self.headers["content-length"])))
        time.sleep(call["seconds"])
        journal.note("served", model=MODEL, since=since)
        usage = {"prompt_tokens": 12, "completion_tokens": 3}
        self.answer({"model": MODEL, "echo": call["prompt"], "usage": usage})

    def answer(self, body):
        data = json.dumps(body).encode()
        self.send_response(200)
        self.send_header("content-length", len(data))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    started = time.monotonic()
    server = ThreadingHTTPServer(("127.0.0.1", int(PORT)), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while True:
        journal.note("resident", model=MODEL, pid=os.getpid(), since=started)
        time.sleep(0.1)
