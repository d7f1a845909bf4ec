"""OpenAI's files: uploads, and the results of its batches, which are written out as they are read."""

import uuid
from collections.abc import Sequence

import sqlalchemy as sql
from sqlalchemy import Connection, Row

from .database import now, only_reads, page_of
from .schema import files, items

HEAD = [column for column in files.c if column.name != "content"]


def upload(connection: Connection, account: str, name: bytes, content: bytes) -> Row:
    head = {"id": f"file-{uuid.uuid4()}", "account": account, "name": name, "purpose": "batch", "size": len(content)}
    return connection.execute(
        files.insert().values(**head, created=now(connection), content=content).returning(*HEAD)
    ).one()


@only_reads
def find(connection: Connection, account: str, id: str) -> Row | None:
    return connection.execute(sql.select(*HEAD).where(files.c.id == id, files.c.account == account)).first()


@only_reads
def content(connection: Connection, id: str) -> bytes:
    return connection.scalar(sql.select(files.c.content).where(files.c.id == id)) or b""


@only_reads
def listed(
    connection: Connection, account: str, purposes: list[str], after: Row | None, limit: int, newest_first: bool
) -> Sequence[Row]:
    query = sql.select(*HEAD).where(files.c.account == account, files.c.purpose.in_(purposes))
    return page_of(connection, query, after, limit, newest_first)


def delete(connection: Connection, file: Row) -> None:
    connection.execute(files.delete().where(files.c.id == file.id))
    if file.batch:
        connection.execute(items.update().where(_results_in(file.batch, holds_successes(file))).values(result=b""))


def output_id(batch: str, succeeded: bool) -> str:
    return f"file-{batch}-{'output' if succeeded else 'errors'}"


def holds_successes(file: Row) -> bool:
    return file.id == output_id(file.batch, True)


def output_line(batch: str, position: int, reference: bytes, status: int, result: bytes) -> bytes:
    """But for the reference and the result, every line of a file is equally long."""
    id = f"batch_req_{batch}-{position:05}".encode()
    error = b"null" if status == 200 else result.removeprefix(b'{"error":')[:-1]
    response = b'{"status_code":%d,"request_id":"%s","body":%s}' % (status, id, result)
    return b'{"id":"%s","custom_id":%s,"response":%s,"error":%s}\n' % (id, reference, response, error)


def add_outputs(connection: Connection, batch: Row) -> None:
    empty = b'{"error":}'
    for succeeded, count in [(True, batch.completed), (False, batch.failed)]:
        if count:
            results = (sql.func.length(items.c.result) - len(empty)) * (1 if succeeded else 2)
            own = sql.select(sql.func.sum(sql.func.length(items.c.reference) + results)).where(
                _results_in(batch.id, succeeded)
            )
            size = connection.execute(own).scalar_one() + count * len(
                output_line(batch.id, 0, b"", 200 if succeeded else 400, empty)
            )
            id = output_id(batch.id, succeeded)
            head = {"id": id, "account": batch.account, "name": f"{id}.jsonl".encode(), "purpose": "batch_output"}
            connection.execute(files.insert().values(**head, size=size, created=now(connection), batch=batch.id))


def _results_in(batch: str, succeeded: bool) -> sql.ColumnElement[bool]:
    return (items.c.batch == batch) & (items.c.status == 200 if succeeded else items.c.status != 200)
