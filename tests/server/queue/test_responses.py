"""Stored responses in SQLite and in PostgreSQL."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sql

from ascua.server.queue import responses, schema
from ascua.server.queue.responses import Turn


def save(database, id, *input, output=(), account="a", attempt=0):
    outputs = {f"item_{body.decode()}": body for body in output}
    database.run(responses.save, Turn(account, id, id.encode(), list(input), outputs, attempt))


def history(database, id, account="a", with_output=True):
    rows = database.run(responses.conversation, account, id, with_output)
    return rows and [row.body for row in rows]


def held(database):
    """The items' bodies. What the accounts are charged must be what the tables hold."""

    def read(connection):
        columns = schema.response_items.c.body, schema.responses.c.body, schema.response_bytes.c.bytes
        items, bodies, counts = (connection.scalars(sql.select(column)).all() for column in columns)
        assert sum(counts) == sum(len(body) + responses.ROW_BYTES for body in [*items, *bodies])
        return sorted(items)

    return database.run(read)


def test_turns_share_their_history_and_an_item_goes_with_its_last_response(database, monkeypatch):
    monkeypatch.setattr(responses, "AT_ONCE", 2)
    save(database, "first", b"1", output=[b"2"])
    save(database, "second", b"1", b"2", b"3", output=[b"4", b"5"])
    save(database, "branch", b"1", b"2", b"3", b"6")
    save(database, "empty")
    assert held(database) == [b"1", b"2", b"3", b"4", b"5", b"6"]
    assert [history(database, id) for id in ("first", "empty", "never")] == [[b"1", b"2"], [], None]
    assert history(database, "second", with_output=False) == [b"1", b"2", b"3"]
    for id, left in [("second", b"1236"), ("first", b"1236"), ("empty", b"1236"), ("branch", b"")]:
        assert history(database, "branch") == [b"1", b"2", b"3", b"6"]
        assert database.run(responses.delete, "a", id) and not database.run(responses.delete, "a", id)
        assert b"".join(held(database)) == left


def test_accounts_share_nothing(database):
    save(database, "same", b"1", output=[b"2"])
    assert history(database, "same", "b") is None and not database.run(responses.find, "b", "same")
    assert not database.run(responses.find_items, "b", ["item_2"], 99)
    save(database, "same", b"1", account="b")
    assert database.run(responses.delete, "b", "same") and held(database) == [b"1", b"2"]
    assert database.run(responses.find_items, "a", ["item_2", "item_3"], 1) == {"item_2": b"2"}
    with pytest.raises(OverflowError):
        database.run(responses.find_items, "a", ["item_2"], 0)


def test_of_several_replicas_replies_the_last_attempt_stands(database):
    for attempt, output in [(0, b"lost"), (9, b"heard"), (9, b"heard"), (5, b"late")]:
        save(database, "moved", b"1", output=[output], attempt=attempt)
    assert history(database, "moved") == held(database) == [b"1", b"heard"]


def test_an_expired_response_is_gone_at_once_and_later_turns_keep_their_history(database, monkeypatch):
    start = database.run(responses.now)
    for day, id, input in [(0, "old", [b"1"]), (0, "other", [b"0"]), (20, "new", [b"1", b"2"]), (31, "last", [])]:
        monkeypatch.setattr(responses, "now", lambda _, day=day: start + day * 86400)
        save(database, id, *input)
    assert history(database, "old") is None and not database.run(responses.find, "a", "old")
    assert [database.run(responses.forget_old) for _ in range(2)] == [True, False]
    assert history(database, "new") == held(database) == [b"1", b"2"]


def test_an_account_over_its_limit_loses_its_oldest(database, monkeypatch):
    monkeypatch.setattr(responses, "MOST_ACCOUNT_BYTES", 5 * responses.ROW_BYTES)
    save(database, "theirs", b"0", account="b")
    for text in "1234":
        save(database, text, text.encode())
    assert [database.run(responses.forget_old) for _ in range(2)] == [True, False]
    assert held(database) == [b"0", b"3", b"4"]


def test_a_deletion_takes_nothing_that_a_save_builds_on(database):
    def work(seed):
        rng = random.Random(seed)
        for turn in range(15):
            input = [rng.choice([b"x", b"y"]) for _ in range(rng.randint(1, 3))]
            save(database, id := f"{seed} {turn}", b"start", *input)
            assert history(database, id) == [b"start", *input]
            database.run(responses.delete, "a", id)

    held(database)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert held(database) == []
