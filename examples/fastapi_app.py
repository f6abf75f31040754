"""A FastAPI service that saves a document and its job in one SQLAlchemy transaction.

pip install 'sqlalchemy[asyncio]'
uvicorn --app-dir examples fastapi_app:app &
coordinator worker examples/fastapi_app.py &
curl localhost:8000/documents --json '{"name": "a", "text": "one two three"}'
curl localhost:8000/documents/a
"""

from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException
from psycopg.conninfo import conninfo_to_dict
from pydantic import BaseModel
from sqlalchemy import BigInteger, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from coordinator import AsyncCoordinator, current_job

co = AsyncCoordinator()

# The application's tables and the coordinator schema must be in one database.
engine = create_async_engine("postgresql+psycopg://", connect_args=conninfo_to_dict(co.dsn))
sessions = async_sessionmaker(engine)


class Base(DeclarativeBase):
    pass


class Document(Base):
    __tablename__ = "documents"

    name: Mapped[str] = mapped_column(primary_key=True)
    text: Mapped[str]
    job_id: Mapped[int] = mapped_column(BigInteger)
    words: Mapped[int | None]


class Upload(BaseModel):
    name: str
    text: str


@co.task(resource="indexer")
async def count_words(name: str) -> None:
    async with sessions.begin() as session:
        await current_job().aassert_fence(session)  # a worker that lost the job writes nothing
        document = (await session.scalars(select(Document).filter_by(name=name))).one()
        document.words = len(document.text.split())


co.on_shutdown(engine.dispose)


@asynccontextmanager
async def lifespan(app):
    async with co:
        await co.register_resource("indexer", capacity=2)
        async with engine.begin() as conn:
            await conn.run_sync(Base.metadata.create_all)
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)


@app.post("/documents", status_code=202)
async def upload(upload: Upload):
    try:
        async with sessions.begin() as session:
            job = await count_words.options(conn=session).aenqueue(upload.name)
            session.add(Document(name=upload.name, text=upload.text, job_id=job.id))
    except IntegrityError:
        raise HTTPException(409, "that name is taken") from None  # and the job was rolled back
    return {"job": job.id}


@app.get("/documents/{name}")
async def show(name: str):
    async with sessions() as session:
        document = await session.get(Document, name)
    if document is None:
        raise HTTPException(404, "no such document")
    job = await co.inspect(document.job_id)
    return {"words": document.words, "state": job.state or job.status, "position": job.position}
