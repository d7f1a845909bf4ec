"""Stored responses. Each points at the last item of its conversation, and each item at the one before it.

An item's digest covers its account and all that precedes it, as a page's hash does. So turns share their history,
whether a client names it or sends it again, and an item is deleted with the last response that leads through it.
"""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import sqlalchemy as sql
from sqlalchemy import Connection, Row

from .database import inserting, now, only_reads
from .schema import response_bytes, responses
from .schema import response_items as items

RETENTION_SECONDS = 30 * 86400
MOST_ACCOUNT_BYTES = 16 * 2**30
ROW_BYTES = 400  # about what a row's keys and their indexes take
AT_ONCE = 1000  # rows or values in a statement
FORGOTTEN_AT_ONCE = 50


@dataclass(frozen=True)
class Turn:
    account: str
    id: str
    body: bytes  # as its client got it
    input: list[bytes]  # from the conversation's start
    output: dict[str, bytes]  # by id
    attempt: int = 0  # a router may have several replicas make one response. Its client hears the last to be asked

    @cached_property
    def size(self) -> int:
        return len(self.body) + sum(map(len, [*self.input, *self.output.values()]))


def save(connection: Connection, turn: Turn) -> None:
    _lock(connection, turn.id)
    earlier = connection.scalar(sql.select(responses.c.attempt).where(_is(turn.account, turn.id)))
    if earlier is None:
        _lock(connection, turn.account, shared=True)
    elif earlier > turn.attempt:
        return
    else:
        delete(connection, turn.account, turn.id)
    last, rows = turn.account, []
    for id, body in [*((None, body) for body in turn.input), *turn.output.items()]:
        parent, last = last, hashlib.blake2b(last.encode() + body, digest_size=16).hexdigest()
        rows.append(
            {"digest": last, "parent": parent, "account": turn.account, "id": id or f"item_{last}", "body": body}
        )
    sizes = [len(turn.body)]
    for some in itertools.batched(_lacking(connection, rows), AT_ONCE):
        sizes += connection.scalars(inserting(connection, items).on_conflict_do_nothing().returning(_size(items)), some)
    head = {"account": turn.account, "id": turn.id, "last": last, "outputs": len(turn.output), "attempt": turn.attempt}
    connection.execute(responses.insert(), head | {"created": now(connection), "body": turn.body})
    _count(connection, turn.account, _bytes(sizes))  # last, as all the account's writers then wait for the commit


@only_reads
def find(connection: Connection, account: str, id: str) -> bytes | None:
    return connection.scalar(sql.select(responses.c.body).where(_is_live(connection, account, id)))


@only_reads
def conversation(connection: Connection, account: str, id: str, with_output: bool = True) -> Sequence[Row] | None:
    """Its items' ids and bodies, from the first. One statement, so that no deletion can take away a part."""
    end = sql.select(responses.c.last.label("digest"), responses.c.outputs.label("place"))  # input's are 0 and less
    chain = end.where(_is_live(connection, account, id)).cte(recursive=True)
    chain = chain.union_all(sql.select(items.c.parent, chain.c.place - 1).where(items.c.digest == chain.c.digest))
    query = sql.select(items.c.id, items.c.body, chain.c.place).outerjoin_from(
        chain, items, items.c.digest == chain.c.digest
    )
    rows = sorted(connection.execute(query), key=lambda row: row.place)  # the first stands for the account
    return [row for row in rows[1:] if with_output or row.place <= 0] if rows else None


@only_reads
def find_items(connection: Connection, account: str, ids: Iterable[str], most_bytes: int) -> dict[str, bytes]:
    """Those that there are. Raises OverflowError rather than read more than `most_bytes`."""
    found: dict[str, bytes] = {}
    for some in itertools.batched(ids, AT_ONCE):
        wanted = (items.c.account == account) & items.c.id.in_(some)
        most_bytes -= connection.scalar(sql.select(sql.func.sum(_size(items))).where(wanted)) or 0
        if most_bytes < 0:
            raise OverflowError
        found |= {row.id: row.body for row in connection.execute(sql.select(items.c.id, items.c.body).where(wanted))}
    return found


def delete(connection: Connection, account: str, id: str) -> Row | None:
    """Its row, unless it had expired."""
    _lock(connection, account)
    deletion = responses.delete().where(_is(account, id))
    row = connection.execute(deletion.returning(responses.c.last, responses.c.created, _size(responses))).first()
    if row:
        unneeded = items.delete().where(items.c.digest.in_(_unneeded(row.last)))
        _count(connection, account, -_bytes([row.size, *connection.scalars(unneeded.returning(_size(items)))]))
    return row if row and row.created > now(connection) - RETENTION_SECONDS else None


def forget_old(connection: Connection) -> bool:
    """A few of one account that have expired, or else the oldest of one that is over its limit. Whether any went."""
    by_age = sql.select(responses.c.id).order_by(responses.c.created).limit(FORGOTTEN_AT_ONCE)
    has_expired = responses.c.created <= now(connection) - RETENTION_SECONDS
    is_over = response_bytes.c.bytes > MOST_ACCOUNT_BYTES
    if account := connection.scalar(by_age.with_only_columns(responses.c.account).where(has_expired)):
        for id in connection.scalars(by_age.where(responses.c.account == account, has_expired)).all():
            delete(connection, account, id)
    elif account := connection.scalar(over := sql.select(response_bytes.c.account).where(is_over).limit(1)):
        _lock(connection, account)
        for id in connection.scalars(by_age.where(responses.c.account == account)).all():
            if connection.scalar(over.where(response_bytes.c.account == account)):
                delete(connection, account, id)
    return bool(account)


def _lacking(connection: Connection, rows: list[dict]) -> list[dict]:
    """Where an item is stored, so are all before it."""
    recent = {row["digest"]: count for count, row in enumerate(rows, 1) if count > len(rows) - AT_ONCE}
    stored = connection.scalars(sql.select(items.c.digest).where(items.c.digest.in_(recent)))
    return rows[max(map(recent.__getitem__, stored), default=0) :]


def _unneeded(last: str) -> sql.Select:
    """The digests from there back to where a response ends or another conversation branches off."""

    def unless_needed(but_by: sql.ColumnElement | str) -> sql.Select:
        own, child = items.alias(), items.alias()
        has_child = sql.exists().where(child.c.parent == own.c.digest, child.c.digest != but_by).correlate_except(child)
        is_an_end = sql.exists().where(responses.c.last == own.c.digest)
        return sql.select(own.c.digest, own.c.parent).where(~has_child, ~is_an_end)

    first = unless_needed("")
    chain = first.where(first.selected_columns.digest == last).cte(recursive=True, nesting=True)
    before = unless_needed(chain.c.digest)
    return sql.select(chain.union_all(before.where(before.selected_columns.digest == chain.c.parent)).c.digest)


def _lock(connection: Connection, name: str, *, shared: bool = False) -> None:
    """Until the commit. An account's saves share its lock, so that no deletion takes items that they build on."""
    if connection.dialect.name == "postgresql":  # SQLite has one writer
        lock = sql.func.pg_advisory_xact_lock_shared if shared else sql.func.pg_advisory_xact_lock
        connection.execute(sql.select(lock(sql.func.hashtextextended(name, 0)).is_(None)))


def _count(connection: Connection, account: str, change: int) -> None:
    first = inserting(connection, response_bytes).values(account=account, bytes=change)
    connection.execute(
        first.on_conflict_do_update(index_elements=["account"], set_={"bytes": response_bytes.c.bytes + change})
    )


def _bytes(sizes: list[int]) -> int:
    return sum(sizes) + ROW_BYTES * len(sizes)


def _size(table: sql.Table) -> sql.Label:
    return sql.func.length(table.c.body).label("size")


def _is(account: str, id: str) -> sql.ColumnElement[bool]:
    return (responses.c.account == account) & (responses.c.id == id)


def _is_live(connection: Connection, account: str, id: str) -> sql.ColumnElement[bool]:
    return _is(account, id) & (responses.c.created > now(connection) - RETENTION_SECONDS)
