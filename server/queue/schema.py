"""The tables, version 1. Times are seconds since 1970, by the database's clock.

Users' text is only ever in binary columns, as PostgreSQL's text cannot hold a NUL. Accounts are stored as hashes.
Releases share a database during an upgrade, and leave alone one of another version. So tables are added, never changed.
"""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, LargeBinary, MetaData, Table, Text

VERSION = 1
metadata = MetaData()


def _required(**kinds: type) -> list[Column]:
    return [Column(name, kind, nullable=False) for name, kind in kinds.items()]


def _counters(*names: str) -> list[Column]:
    return [Column(name, BigInteger, nullable=False, server_default="0") for name in names]


version = Table("ascua_version", metadata, *_required(version=Integer))

models = Table("ascua_models", metadata, Column("name", Text, primary_key=True))  # that any replica has served

files = Table(
    "ascua_files",
    metadata,
    Column("id", Text, primary_key=True),
    *_required(account=Text, name=LargeBinary, purpose=Text, size=BigInteger, created=Double),
    Column("content", LargeBinary),  # of an upload
    Column("batch", Text),  # or else whose results it is
    Index("ascua_files_by_account", "account", "created"),
    Index("ascua_files_by_age", "created"),
)

batches = Table(
    "ascua_batches",
    metadata,
    Column("id", Text, primary_key=True),
    *_required(account=Text, endpoint=Text, details=LargeBinary, total=Integer, created=Double),
    *_counters("completed", "failed", "prompt_tokens", "cached_tokens", "completion_tokens"),
    *(Column(name, Double) for name in ("started", "cancelled", "finished")),
    Index("ascua_batches_by_account", "account", "created"),
    Index("ascua_batches_by_end", "finished"),
)

# The first release does not know these two. Rows that it leaves behind in them do no harm.
lifetimes = Table(  # of the files that are to expire sooner than others
    "ascua_lifetimes", metadata, Column("file", Text, primary_key=True), *_required(seconds=Integer)
)
reasoning = Table("ascua_reasoning", metadata, Column("batch", Text, primary_key=True), *_counters("tokens"))

# One for each model of each unfinished batch. Turns are taken among these, so a claim never looks at many items.
lanes = Table(
    "ascua_lanes",
    metadata,
    Column("batch", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    *_required(account=Text, served=Double),
)

# An item is waiting, then leased (it has a worker), then finished (it has a result).
items = Table(
    "ascua_items",
    metadata,
    Column("batch", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    *_required(model=Text, reference=LargeBinary, body=LargeBinary),
    *_counters("tries"),
    Column("worker", Text),
    Column("expiry", Double),
    Column("status", Integer),  # as HTTP would give it
    Column("result", LargeBinary),
)
IS_WAITING, IS_LEASED = items.c.status.is_(None) & items.c.worker.is_(None), items.c.worker.is_not(None)
for name, columns, condition in [
    ("waiting", ("batch", "model", "position"), IS_WAITING),
    ("leased", ("expiry",), IS_LEASED),
]:
    Index(f"ascua_items_{name}", *items.c[columns], sqlite_where=condition, postgresql_where=condition)

# Stored responses, of which the first release knows nothing.
responses = Table(
    "ascua_responses",
    metadata,
    Column("account", Text, primary_key=True),
    Column("id", Text, primary_key=True),
    *_required(last=Text, outputs=Integer, attempt=Integer, created=Double, body=LargeBinary),
    Index("ascua_responses_by_last", "last"),
    Index("ascua_responses_by_account", "account", "created"),
    Index("ascua_responses_by_age", "created"),
)
response_items = Table(
    "ascua_response_items",
    metadata,
    Column("digest", Text, primary_key=True),
    *_required(parent=Text, account=Text, id=Text, body=LargeBinary),  # a first item's parent is its account
    Index("ascua_response_items_by_parent", "parent"),
    Index("ascua_response_items_by_id", "id"),
)
response_bytes = Table("ascua_response_bytes", metadata, Column("account", Text, primary_key=True), *_counters("bytes"))
