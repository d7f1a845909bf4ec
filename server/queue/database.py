"""Connections and transactions. The other modules need not know whether it is SQLite or PostgreSQL."""

import asyncio
import contextlib
import gc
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

from ..helpers import Helpers
from . import schema, sqlite_file

log = logging.getLogger(__name__)

CALL_SECONDS = 60.0
THREADS, HELPERS = 4, 2  # that read, and as many that write
LARGE_BYTES = 2**14  # which may be 8,000 items
POSTGRESQL = {"connect_timeout": 5, "tcp_user_timeout": 15_000}
# A replica that freezes within a transaction must not keep its locks.
SETTINGS = {"idle_in_transaction_session_timeout": "60000", "synchronous_commit": "on"}
STATES = {"SQLITE_FULL": "full", "53100": "full", "SQLITE_READONLY": "read-only", "25006": "read-only"}


class Unavailable(RuntimeError):
    """Its message is for the log. Clients may be told its `state`."""

    def __init__(self, message: str, state: str = "unavailable") -> None:
        super().__init__(message)
        self.state = state


def default_url() -> str:
    return f"sqlite:///{Path(os.environ.get('XDG_DATA_HOME') or Path.home() / '.local/share', 'ascua/queue.db')}"


class Database:
    """It connects on first use, and again after any failure."""

    def __init__(self, url: str) -> None:
        parsed = _parse(url)
        self._url, self._is_sqlite = url, parsed.drivername == "sqlite"
        if self._is_sqlite:
            path = Path(parsed.database or "").expanduser()
            self._engine = sql.create_engine(parsed, creator=partial(sqlite_file.connect, path))
        else:
            self._engine = _postgresql_engine(parsed)
        self._is_prepared, self.fault, self._helpers = False, "", Helpers()
        # Its own, so that a database that hangs holds up no live request. Nor does a poll wait behind an upload.
        self._threads = {
            (reads, is_large): ThreadPoolExecutor(HELPERS if is_large else THREADS)
            for reads in (False, True)
            for is_large in (False, True)
        }

    def run[**P, T](
        self, function: Callable[Concatenate[sql.Connection, P], T], *arguments: P.args, **options: P.kwargs
    ) -> T:
        """As one transaction, which is on disk when this returns."""
        try:
            if not self._is_prepared and not self._transact(_has_schema):
                self._transact(_prepare)
            self._is_prepared = True
            result = self._transact(function, *arguments, **options)
        except (SQLAlchemyError, OSError, Unavailable) as error:
            if self._is_sqlite:
                self._engine.dispose()  # a connection to a file that was read-only stays so
            raise self._failure(_explain(error)) from None
        if self.fault and not _only_reads(function):
            with contextlib.suppress(SQLAlchemyError, OSError):
                self._transact(_write_something)  # that one may have found nothing to write
                self.fault = ""
                log.info("The queue's database is back")
        return result

    async def call[**P, T](
        self, function: Callable[Concatenate[sql.Connection, P], T], *arguments: P.args, **options: P.kwargs
    ) -> T:
        threads = self._threads[_only_reads(function), False]
        return await self._wait(threads, lambda: self.run(function, *arguments, **options))

    async def work[T](self, size: int, job: Callable[..., T], *arguments: Any) -> T:
        """Calls `job(database, *arguments)`, which handles `size` bytes: in a helper process, if they are many."""
        is_large = size > LARGE_BYTES
        work = partial(self._in_helper, job, *arguments) if is_large else partial(job, self, *arguments)
        return await self._wait(self._threads[_only_reads(job), is_large], work)

    def close(self) -> None:
        self._helpers.close()
        self._engine.dispose()

    async def _wait[T](self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        try:
            async with asyncio.timeout(CALL_SECONDS):
                return await asyncio.wrap_future(threads.submit(work))
        except TimeoutError:
            raise self._failure(Unavailable(f"it did not answer within {CALL_SECONDS:.0f} seconds")) from None

    def _in_helper[T](self, job: Callable[..., T], *arguments: Any) -> T:
        try:
            return self._helpers.run(CALL_SECONDS, _work_on, self._url, job, *arguments)
        except (OSError, Unavailable) as error:
            raise self._failure(_explain(error)) from None

    def _transact[T](self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        with self._engine.begin() as connection:
            if self._is_sqlite:  # a reader that later wrote would fail at once if another had written meanwhile
                connection.exec_driver_sql("BEGIN" if _only_reads(function) else "BEGIN IMMEDIATE")
            elif settings := _settings(self._engine.url):
                connection.exec_driver_sql(settings)
            return function(connection, *arguments, **options)

    def _failure(self, error: Unavailable) -> Unavailable:
        if not self.fault:
            log.warning("The queue's database is %s, and will be tried again: %s", error.state, error)
        self.fault = str(error)
        return error


def only_reads[F: Callable](function: F) -> F:
    """Such a transaction need not wait for SQLite's one writer."""
    vars(function)["only_reads"] = True
    return function


def now(connection: sql.Connection) -> float:
    """The database's, so that replicas' clocks need not agree."""
    is_sqlite = connection.dialect.name == "sqlite"
    seconds = "(julianday('now') - 2440587.5) * 86400" if is_sqlite else "extract(epoch from clock_timestamp())"
    return float(connection.exec_driver_sql(f"SELECT {seconds}").scalar_one())


def inserting(connection: sql.Connection, table: sql.Table) -> sqlite.Insert | postgresql.Insert:
    """A statement that can say what to do on a conflict."""
    return (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)


def insert_if_absent(connection: sql.Connection, table: sql.Table, rows: list[dict[str, Any]]) -> None:
    connection.execute(inserting(connection, table).on_conflict_do_nothing(), rows)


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


def _postgresql_engine(url: sql.URL) -> sql.Engine:
    """A session keeps nothing, not even a prepared statement: behind PgBouncer each transaction may get another."""

    def ask_for_binary(connection: sql.Connection, cursor: Any, statement: str, *_: Any) -> None:
        cursor.format = 1  # as text, bytes come in hexadecimal, and decoding a long request would hold the GIL

    arguments = {name: value for name, value in POSTGRESQL.items() if name not in url.query}
    engine = sql.create_engine(
        url.set(drivername="postgresql+psycopg"),
        connect_args=arguments | {"prepare_threshold": None},
        pool_pre_ping=True,
    )
    listen(engine, "before_cursor_execute", ask_for_binary)
    return engine


def _settings(url: sql.URL) -> str:
    """A statement that makes them for one transaction, but for those that the URL makes."""
    own = str(url.query.get("options"))
    calls = [f"set_config('{name}', '{value}', true)" for name, value in SETTINGS.items() if name not in own]
    return f"SELECT {', '.join(calls)}" if calls else ""


def _only_reads(function: Callable[..., Any]) -> bool:
    return getattr(function, "only_reads", False)


def _explain(error: Exception) -> Unavailable:
    if isinstance(error, Unavailable):
        return error
    cause = getattr(error, "orig", error)
    code = getattr(cause, "sqlite_errorname", None) or getattr(cause, "sqlstate", None) or ""
    state = next((state for start, state in STATES.items() if code.startswith(start)), "unavailable")
    return Unavailable(str(cause).partition("\n")[0], state)  # the rest quotes users


def _work_on[T](url: str, job: Callable[..., T], *arguments: Any) -> T:
    """A connection's buffers never shrink, so an idle helper keeps none."""
    try:
        with contextlib.closing(Database(url)) as database:
            return job(database, *arguments)
    finally:
        gc.collect()  # statements hold their values in reference cycles


@only_reads
def _has_schema(connection: sql.Connection) -> bool:
    """An earlier release made only some of the tables."""
    inspector = sql.inspect(connection)
    found = (
        connection.scalar(sql.select(schema.version)) if inspector.has_table(schema.version.name) else schema.VERSION
    )
    if found != schema.VERSION:
        raise Unavailable(f"its schema has version {found}, which this version of Ascua does not know")
    return all(map(inspector.has_table, schema.metadata.tables))


def _prepare(connection: sql.Connection) -> None:
    if connection.dialect.name == "postgresql":  # replicas start together
        connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('ascua'))")
    if not _has_schema(connection):
        schema.metadata.create_all(connection)
        if connection.scalar(sql.select(schema.version)) is None:
            connection.execute(schema.version.insert().values(version=schema.VERSION))


def _write_something(connection: sql.Connection) -> None:
    """SQLite would skip a write that changed nothing."""
    for _ in range(2):
        connection.execute(schema.version.update().values(version=-schema.version.c.version))
