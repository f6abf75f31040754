"""A runtime that begins each answer at once, so that only what stands before it is measured."""

import asyncio
import json
import re
import sys

TOKENS = 8


def event(choices: list[object], **more: object) -> bytes:
    fields = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "toy"}
    return b"data: %s\n\n" % json.dumps(fields | {"choices": choices} | more).encode()


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


WORD = event([{"index": 0, "delta": {"content": " word"}, "finish_reason": None}])
STOP = event([{"index": 0, "delta": {}, "finish_reason": "stop"}])
USAGE = event([], usage={"prompt_tokens": 12, "completion_tokens": 8, "total_tokens": 20})
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while True:
            length = re.search(rb"(?i)content-length: *(\d+)", await reader.readuntil(b"\r\n\r\n"))
            asked = await reader.readexactly(int(length[1])) if length else b""
            writer.write(HEAD + chunk(WORD))
            await asyncio.sleep(0.002)  # as any runtime, it sends its first token alone
            rest = WORD * (TOKENS - 1) + STOP + USAGE * (b"include_usage" in asked)
            writer.write(chunk(rest + b"data: [DONE]\n\n") + chunk(b""))
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def main(port: int) -> None:
    await (await asyncio.start_server(answer, "127.0.0.1", port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
