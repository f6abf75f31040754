"""Count the words of Python's own modules through a rate-limited service: fan out, then fan in.

    python examples/pipeline.py

Kill it at any point and start it again with the same --name. It goes on where it was, repeats no
call whose answer it has recorded, and makes no more calls in all than --calls allows.
"""

import argparse
import json
import os
import sysconfig
import threading
import time
from collections import Counter, deque
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from coordinator import Backpressure, Coordinator, JobFailed, current_job

co = Coordinator(lease_ttl=5)
direct = build_opener(ProxyHandler({}))


def ask(question: str, body: bytes) -> Any:
    """One paid call, as a step: once its answer is recorded, no attempt makes it again."""
    job = current_job()

    def call() -> Any:
        job.charge(calls=1)  # before the call, so that a crash cannot leave one unpaid for
        url = f"{os.environ['WORDS_URL']}/{question}"
        request = Request(url, body, {"Idempotency-Key": f"{job.id}/{question}"})
        try:
            with direct.open(request, timeout=30) as response:
                return json.load(response)
        except HTTPError as error:
            if error.code == HTTPStatus.TOO_MANY_REQUESTS:
                raise Backpressure(error.headers["Retry-After"]) from None
            raise

    return job.step(question, call)


@co.task(resource="words", max_attempts=100)
def read_file(path: str) -> dict[str, int]:
    text = Path(path).read_bytes()
    words = ask("words", text)
    current_job().take_permit()  # admission was the permit for the first call
    return {"files": 1, "words": words, "lines": ask("lines", text)}


@co.task(resource="words", max_attempts=100)
def publish(totals: dict[str, int]) -> str:
    return str(ask("report", json.dumps(totals).encode()))


@co.task(max_attempts=100)
def read_folder(folder: str) -> str:
    job = current_job()
    # A step, since the folder may have changed by the time of a replay.
    paths = job.step("list", lambda: sorted(map(str, Path(folder).glob("*.py"))))
    files = job.fan_out("files", read_file, ({"path": path} for path in paths))
    totals = Counter(files=0, words=0, lines=0)
    for counts in files.results():  # gives up its worker until every file is read
        totals.update(counts)
    return str(job.spawn("publish", publish, {"totals": totals}).result())


class WordService(HTTPServer):
    """Stands in for a provider, and answers 429 above `rate` calls a second."""

    request_queue_size = 64

    def __init__(self, rate: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._recent = deque([-1.0] * rate, maxlen=rate)

    def admits(self, key: str) -> bool:
        if (now := time.monotonic()) - self._recent[0] < 1:
            return False
        self._recent.append(now)
        return True

    def answer(self, question: str, body: bytes) -> object:
        if question == "report":
            return "{files:,} files, {lines:,} lines, {words:,} words".format_map(json.loads(body))
        return len(body.split() if question == "words" else body.splitlines())


class _Handler(BaseHTTPRequestHandler):
    server: WordService

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.admits(self.headers["Idempotency-Key"]):
            self.send_response(HTTPStatus.OK)
            self.end_headers()
            self.wfile.write(json.dumps(self.server.answer(self.path[1:], body)).encode())
        else:
            self.send_response(HTTPStatus.TOO_MANY_REQUESTS)
            self.send_header("Retry-After", "1")
            self.end_headers()

    def log_message(self, *arguments: object) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=sysconfig.get_path("stdlib"))
    parser.add_argument("--name", default="first", help="the run to start or to go on with")
    parser.add_argument("--calls", type=int, default=1000, help="the budget of a new run")
    arguments = parser.parse_args()
    if not (folder := arguments.folder.resolve()).is_dir():
        parser.error(f"{folder} is not a folder")

    service = WordService(rate=120)
    threading.Thread(target=service.serve_forever, daemon=True).start()
    os.environ["WORDS_URL"] = service.url
    co.register_resource("words", capacity=4, rate="100/s", burst=10)
    job = read_folder.options(
        idempotency_key=f"{arguments.name}:{folder}"[-255:], tree_budget={"calls": arguments.calls}
    ).enqueue(str(folder))
    print(f"Follow it with: coordinator tree {job.id}", flush=True)
    co.work(until_empty=True)
    try:
        print(job.result(timeout=0))
    except (JobFailed, TimeoutError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
