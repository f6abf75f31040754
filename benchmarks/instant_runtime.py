"""A runtime that streams each answer at once, so that only what stands before it is measured."""

import asyncio
import json
import re
import sys

TOKENS = 8


def event(choices: list[object], **more: object) -> bytes:
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "toy"}
    return b"data: %s\n\n" % json.dumps(chunk | {"choices": choices} | more).encode()


WORDS = event([{"index": 0, "delta": {"content": " word"}, "finish_reason": None}]) * TOKENS
STOP = event([{"index": 0, "delta": {}, "finish_reason": "stop"}])
USAGE = event([], usage={"prompt_tokens": 12, "completion_tokens": 8, "total_tokens": 20})
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            length = re.search(rb"(?i)content-length: *(\d+)", await reader.readuntil(b"\r\n\r\n"))
            asked = await reader.readexactly(int(length[1])) if length else b""
            body = WORDS + STOP + USAGE * (b"include_usage" in asked) + b"data: [DONE]\n\n"
            writer.write(b"%s%x\r\n%s\r\n0\r\n\r\n" % (HEAD, len(body), body))
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main(port: int) -> None:
    await (await asyncio.start_server(answer, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
