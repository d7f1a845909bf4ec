"""Connections and transactions. All that differs between SQLite and PostgreSQL is here."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Concatenate

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.event import listen
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from . import schema

log = logging.getLogger(__name__)

CALL_SECONDS = 60.0
THREADS = 4
POSTGRESQL = {
    "connect_timeout": 5,
    "tcp_user_timeout": 15_000,
    # A replica that freezes within a transaction must not keep its locks.
    "options": "-c idle_in_transaction_session_timeout=60000 -c synchronous_commit=on",
}


class Unavailable(RuntimeError):
    pass


def default_url() -> str:
    return f"sqlite:///{Path(os.environ.get('XDG_DATA_HOME') or Path.home() / '.local/share', 'ascua/queue.db')}"


class Database:
    """It connects on first use, and again after any failure."""

    def __init__(self, url: str) -> None:
        parsed = _parse(url)
        self._path = Path(parsed.database or "").expanduser() if parsed.drivername == "sqlite" else None
        if self._path:
            self._engine = sql.create_engine(parsed.set(database=str(self._path)), connect_args={"timeout": 30})
            listen(self._engine, "connect", _set_up_sqlite)
        else:
            arguments = {name: value for name, value in POSTGRESQL.items() if name not in parsed.query}
            self._engine = sql.create_engine(
                parsed.set(drivername="postgresql+psycopg"), connect_args=arguments, pool_pre_ping=True
            )
        self._is_prepared, self.fault = False, ""
        self._threads = ThreadPoolExecutor(THREADS)  # its own, so that a database that hangs holds up no live request

    def run[**P, T](
        self, function: Callable[Concatenate[sql.Connection, P], T], *arguments: P.args, **options: P.kwargs
    ) -> T:
        """As one transaction, which is on disk when this returns."""
        try:
            if not self._is_prepared:
                if self._path:
                    self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    with contextlib.suppress(FileExistsError):
                        self._path.touch(0o600, exist_ok=False)  # it holds prompts
                self._transact(_prepare)
                self._is_prepared = True
            result = self._transact(function, *arguments, **options)
        except (SQLAlchemyError, OSError, Unavailable) as error:
            raise self._failure(
                str(getattr(error, "orig", error)).partition("\n")[0]
            ) from None  # the rest quotes users
        if self.fault:
            log.info("The queue's database is back")
        self.fault = ""
        return result

    async def call[**P, T](
        self, function: Callable[Concatenate[sql.Connection, P], T], *arguments: P.args, **options: P.kwargs
    ) -> T:
        try:
            async with asyncio.timeout(CALL_SECONDS):
                return await asyncio.wrap_future(
                    self._threads.submit(partial(self.run, function, *arguments, **options))
                )
        except TimeoutError:
            raise self._failure(f"it did not answer within {CALL_SECONDS:.0f} seconds") from None

    def close(self) -> None:
        self._engine.dispose()

    def _transact[T](self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        with self._engine.begin() as connection:
            if self._path:  # a reader that later wrote would fail at once if another had written meanwhile
                connection.exec_driver_sql("BEGIN" if getattr(function, "only_reads", False) else "BEGIN IMMEDIATE")
            return function(connection, *arguments, **options)

    def _failure(self, reason: str) -> Unavailable:
        if not self.fault:
            log.warning("The queue's database is unavailable, and will be tried again: %s", reason)
        self.fault = reason
        return Unavailable(reason)


def only_reads[F: Callable](function: F) -> F:
    """Such a transaction need not wait for SQLite's one writer."""
    vars(function)["only_reads"] = True
    return function


def now(connection: sql.Connection) -> float:
    """The database's, so that replicas' clocks need not agree."""
    is_sqlite = connection.dialect.name == "sqlite"
    seconds = "(julianday('now') - 2440587.5) * 86400" if is_sqlite else "extract(epoch from clock_timestamp())"
    return float(connection.exec_driver_sql(f"SELECT {seconds}").scalar_one())


def insert_if_absent(connection: sql.Connection, table: sql.Table, rows: list[dict[str, Any]]) -> None:
    dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
    connection.execute(dialect.insert(table).on_conflict_do_nothing(), rows)


def page_of(
    connection: sql.Connection, query: sql.Select, after: Any, limit: int, newest_first: bool = True
) -> Sequence[sql.Row]:
    keys = query.selected_columns.created, query.selected_columns.id
    if after:
        place, start = sql.tuple_(*keys), (after.created, after.id)
        query = query.where(place < start if newest_first else place > start)
    return connection.execute(query.order_by(*(key.desc() if newest_first else key for key in keys)).limit(limit)).all()


def _parse(url: str) -> sql.URL:
    try:
        parsed = sql.make_url(url)
        is_file = parsed.drivername == "sqlite" and parsed.database not in (None, "", ":memory:") and not parsed.host
        if is_file or parsed.drivername in ("postgresql", "postgres", "postgresql+psycopg"):
            return parsed
    except (ArgumentError, ValueError):
        pass
    raise ValueError("--queue must be sqlite:///PATH, postgresql://USER:PASSWORD@HOST/DATABASE or off")


def _set_up_sqlite(connection: Any, _: Any) -> None:
    connection.isolation_level = None  # transactions are begun by hand
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")


def _prepare(connection: sql.Connection) -> None:
    if connection.dialect.name == "postgresql":  # replicas start together
        connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('ascua'))")
    if not sql.inspect(connection).has_table(schema.version.name):
        schema.metadata.create_all(connection)
        connection.execute(schema.version.insert().values(version=schema.VERSION))
    if (found := connection.scalar(sql.select(schema.version))) != schema.VERSION:
        raise Unavailable(f"its schema has version {found}, which this version of Ascua does not know")
