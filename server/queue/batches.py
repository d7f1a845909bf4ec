"""Batches and their results. Every function is one transaction, or part of one."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import sqlalchemy as sql
from sqlalchemy import Connection, Row

from .database import now, only_reads, page_of
from .files import add_outputs
from .schema import batches, files, items, lanes, models

MOST_OPEN_BATCHES = 1000  # of one account
RETENTION_SECONDS = 30 * 86400
PAGE = 500  # results


class TooManyBatches(RuntimeError):
    pass


@dataclass(frozen=True)
class Result:
    status: int
    body: bytes
    usage: Mapping[str, int] | None = None  # by the names of a batch's counters

    @staticmethod
    def failure(status: int, message: str, code: str) -> "Result":
        kind = "invalid_request_error" if status < 500 else "server_error"
        return Result(
            status, msgspec.json.encode({"error": {"message": message, "type": kind, "param": None, "code": code}})
        )


@dataclass(frozen=True)
class NewItem:
    reference: bytes  # JSON, which is given back with the result
    model: str = ""
    body: bytes = b""
    refusal: Result | None = None  # then it never runs


@only_reads
def known_models(connection: Connection) -> set[str]:
    return set(connection.scalars(sql.select(models)))


def submit(connection: Connection, account: str, endpoint: str, details: bytes, new: Sequence[NewItem]) -> Row:
    unfinished = sql.select(sql.func.count(lanes.c.batch.distinct())).where(lanes.c.account == account)
    if connection.execute(unfinished).scalar_one() >= MOST_OPEN_BATCHES:
        raise TooManyBatches(f"This account has {MOST_OPEN_BATCHES} unfinished batches, which is the limit.")
    id = str(uuid.uuid4())
    head = {"id": id, "account": account, "endpoint": endpoint, "details": details, "total": len(new)}
    connection.execute(batches.insert().values(**head, created=now(connection)))
    rows = [
        {"batch": id, "position": position, "model": item.model, "reference": item.reference, "body": item.body}
        | {"status": item.refusal and item.refusal.status, "result": item.refusal and item.refusal.body}
        for position, item in enumerate(new)
    ]
    connection.execute(items.insert(), rows)
    for model in {item.model for item in new if not item.refusal}:
        connection.execute(lanes.insert().values(batch=id, model=model, account=account, served=0))
    return _count(connection, id, {"failed": sum(bool(item.refusal) for item in new)})


@only_reads
def find(connection: Connection, account: str, id: str) -> Row | None:
    return connection.execute(batches.select().where(batches.c.id == id, batches.c.account == account)).first()


@only_reads
def newest(
    connection: Connection, account: str, endpoints: Sequence[str], after: Row | None, limit: int
) -> Sequence[Row]:
    query = batches.select().where(batches.c.account == account, batches.c.endpoint.in_(endpoints))
    return page_of(connection, query, after, limit)


@only_reads
def results(connection: Connection, id: str, start: int, succeeded: bool | None = None) -> Sequence[Row]:
    """The next page, in order of position."""
    query = sql.select(*items.c["position", "reference", "status", "result"]).where(
        items.c.batch == id, items.c.position >= start
    )
    if succeeded is not None:
        query = query.where(items.c.status == 200 if succeeded else items.c.status != 200)
    return connection.execute(query.order_by(items.c.position).limit(PAGE)).all()


def finish_items(connection: Connection, id: str, which: Any, result: Result, cancels: bool = False) -> Row | None:
    """The only way that an item gets a result, and only if it has none. Gives the batch, if any item did."""
    unfinished = items.update().where(items.c.batch == id, items.c.status.is_(None), which)
    ended = unfinished.values(status=result.status, result=result.body, body=b"", worker=None, expiry=None)
    if not (count := connection.execute(ended).rowcount):
        return None
    if cancels:
        connection.execute(batches.update().where(batches.c.id == id).values(cancelled=now(connection)))
    return _count(connection, id, {"completed" if result.status == 200 else "failed": count, **(result.usage or {})})


def cancel(connection: Connection, batch: Row) -> Row | None:
    result = Result.failure(400, "The batch was cancelled before this request had finished.", "batch_cancelled")
    return finish_items(connection, batch.id, sql.true(), result, cancels=True) or find(
        connection, batch.account, batch.id
    )


@only_reads
def count_unfinished(connection: Connection) -> int:
    left = sql.func.sum(batches.c.total - batches.c.completed - batches.c.failed)
    return int(connection.scalar(sql.select(left).where(batches.c.finished.is_(None))) or 0)


def forget_old(connection: Connection) -> None:
    """A few at a time, so that it holds no lock for long."""
    oldest = now(connection) - RETENTION_SECONDS
    old_files = sql.select(files.c.id).where(files.c.created < oldest).limit(10)
    connection.execute(files.delete().where(files.c.id.in_(old_files)))
    for id in connection.scalars(sql.select(batches.c.id).where(batches.c.finished < oldest).limit(10)).all():
        for column in (items.c.batch, files.c.batch, batches.c.id):
            connection.execute(column.table.delete().where(column == id))


def _count(connection: Connection, id: str, counts: Mapping[str, int]) -> Row:
    own = batches.update().where(batches.c.id == id).returning(batches)
    batch = connection.execute(own.values({name: batches.c[name] + count for name, count in counts.items()})).one()
    if batch.completed + batch.failed < batch.total:
        return batch
    connection.execute(lanes.delete().where(lanes.c.batch == id))
    if batch.endpoint.startswith("/v1/"):
        add_outputs(connection, batch)
    return connection.execute(own.values(finished=now(connection))).one()
