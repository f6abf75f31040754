"""The feed from Python and the command line."""

import asyncio
import json
import signal

import pytest

from coordinator import AsyncCoordinator, Coordinator, CursorExpired
from tests.operations.test_feed import end
from tests.operations.test_totals import total_everything
from tests.support import wait_until


def ids(text):
    return [json.loads(line)["id"] for line in text.splitlines()]


def test_both_clients_page_and_follow(kernel, dsn):
    ended = [end(kernel) for _ in range(3)]
    with Coordinator(dsn) as co:
        pages = list(co.feed(page_size=2))
        assert [[row.id for row in page.attempts] for page in pages] == [ended[:2], ended[2:]]
        assert list(co.feed(pages[-1].cursor)) == []

    async def follow():
        async with AsyncCoordinator(dsn) as co:
            following = co.feed(pages[-1].cursor, follow=True)
            waiting = asyncio.ensure_future(anext(following))
            later = await asyncio.to_thread(end, kernel)
            assert [row.id for row in (await waiting).attempts] == [later]

    asyncio.run(follow())


@pytest.mark.slow
def test_the_command_goes_on_from_its_cursor(kernel, cli):
    def feed(*flags):
        return cli.finish(cli.start("feed", *flags))

    first = end(kernel)
    done = feed()
    assert ids(done.stdout) == ids(feed("--cursor-file", "c", "--since", "1h").stdout)
    assert ids(done.stdout) == [first]
    second = end(kernel)
    assert ids(feed("--cursor", done.stderr.split()[-1]).stdout) == [second]
    file = cli.folder / "c"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert ids(feed("--cursor-file", "c", "--since", "1h").stdout) == [second]
    assert feed("--cursor-file", "c").stdout == ""

    for text in ("some notes\n", "notes\n"):
        file.write_text(text)
        assert "is not a cursor" in cli.refuses("feed", "--cursor-file", "c")
        assert file.read_text() == text
    assert "--cursor-file" in cli.refuses("feed", "--output", "out", status=2)


def test_a_page_whose_cursor_was_not_saved_is_written_once(kernel, cli, monkeypatch):
    command, out = ("feed", "--cursor-file", "c", "--output", "out"), cli.folder / "out"
    ended = []
    for _ in ("the first page", "a later one"):
        ended.append(end(kernel))
        with monkeypatch.context() as patch:
            patch.setattr("coordinator.cli.cursor_file.CursorFile.save", lambda *_: None)
            cli(*command)
        with out.open("a") as file:
            file.write('{"id": 12')
        cli(*command)
        assert ids(out.read_text()) == ended


def test_an_output_may_be_named_after_the_cursor_file(kernel, cli):
    ended = end(kernel)
    cli("feed", "--cursor-file", "attempts", "--output", "attempts.new")
    assert ids(cli.read("attempts.new")) == [ended]


def test_an_expired_cursor_is_an_error_in_every_front(kernel, clock, cli, service):
    kernel.set_retention("1 day")
    cli("feed", "--cursor-file", "c", "--output", "out")
    cursor = cli.read("c")
    end(kernel)
    clock.advance(3 * 86400)
    total_everything(kernel, clock)
    assert "retention has passed" in cli.refuses("feed", "--cursor-file", "c")
    token = service.token("operator")
    assert service.client(token).get("/v1/feed", params={"cursor": cursor}).status_code == 410
    with Coordinator(service.url, token=token) as co, pytest.raises(CursorExpired):
        next(co.feed(cursor))


@pytest.mark.slow
def test_a_follower_that_is_stopped_or_killed_writes_each_attempt_once(kernel, cli):
    command, out = ("feed", "--cursor-file", "c", "--output", "out"), cli.folder / "out"
    ended = []
    for number in (signal.SIGKILL, signal.SIGTERM):
        follower = cli.start(*command, "--follow")
        for _ in range(2):
            ended.append(end(kernel))
            wait_until(lambda: out.exists() and out.read_text().count("\n") == len(ended))
        assert "another feed" in cli.refuses(*command)
        follower.send_signal(number)
        follower.wait()
    cli(*command)
    assert ids(out.read_text()) == ended
