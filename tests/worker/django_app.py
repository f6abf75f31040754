"""Jobs that use Django's connection in every place where a handler can run."""

import asyncio
import os
import sys

import django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection, transaction
from psycopg.conninfo import conninfo_to_dict

from coordinator import Coordinator

co = Coordinator()
parts = conninfo_to_dict(co.dsn)
database = {
    "ENGINE": "django.db.backends.postgresql",
    "NAME": parts.pop("dbname"),
    "OPTIONS": parts | {"application_name": "shop"},
    "CONN_MAX_AGE": int(os.environ["CONN_MAX_AGE"]),
}
settings.configure(DATABASES={"default": database})
django.setup()


def backend():
    with connection.cursor() as cursor:
        cursor.execute("select pg_backend_pid()")
        return cursor.fetchone()[0]


async def through_asgiref():
    return await sync_to_async(backend)()


async def through_asyncio():
    return await asyncio.to_thread(backend)


thread = co.task(backend, name="thread")
child = co.task(backend, name="child", process=True)
asgiref = co.task(through_asgiref, name="asgiref")
asgiref_in_child = co.task(through_asgiref, name="asgiref_in_child", process=True)
to_thread = co.task(through_asyncio, name="to_thread")


@co.task
def leaves_a_transaction_open():
    transaction.atomic().__enter__()


@co.task
def in_transaction():
    return backend() and connection.in_atomic_block


@co.task
async def outlasts_a_neighbour():
    before = await through_asgiref()
    await (await asgiref.aenqueue()).result()
    return before == await through_asgiref()


if __name__ == "__main__":
    co.work(int(sys.argv[1]))
