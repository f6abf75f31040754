"""The floor of any durable hand-off: one bare UPDATE and its commit between two handlers."""

import os

import psycopg

from benchmarks.common import handle, serve, settings


class BareCommit:
    package = "psycopg"
    unfinished = "SELECT false"

    async def install(self) -> None:
        await self.connect()
        self.conn.execute("CREATE TABLE counters (id integer PRIMARY KEY, n bigint NOT NULL)")

    async def connect(self) -> None:
        # Blocking, since that is the quickest way to make the call.
        self.conn = psycopg.connect(settings().dsn, autocommit=True, prepare_threshold=0)

    async def enqueue(self, sent: int) -> None:
        """There is no queue."""

    async def enqueue_many(self, count: int) -> None:
        """There is no queue."""

    async def work(self) -> None:
        row = [os.getpid()]
        self.conn.execute("INSERT INTO counters VALUES (%s, 0)", row)
        while True:
            await handle(0)
            self.conn.execute("UPDATE counters SET n = n + 1 WHERE id = %s", row)


if __name__ == "__main__":
    serve(BareCommit())
