"""Each test runs on SQLite and on PostgreSQL."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ascua.server.queue import batches, files, leases, schema
from ascua.server.queue.batches import NewItem, Result
from ascua.server.queue.database import Database, Unavailable

DONE = Result(200, b'{"text":"done"}', {"prompt_tokens": 3, "completion_tokens": 2, "reasoning_tokens": 1})


def submit(database, count, account="a", model="m"):
    items = [NewItem(b"%d" % index, model, b"{}") for index in range(count)]
    return database.run(batches.submit, account, "/v1/completions", b"{}", items)


def claim(database, worker="w", seconds=60, models=("m",)):
    return database.run(leases.claim, worker, models, seconds)


def test_workers_that_claim_together_get_each_item_once(database, queue_url):
    def work(worker):
        own, keys = Database(queue_url), []
        while item := claim(own, worker):
            assert own.run(leases.finish, item.key, DONE)
            keys.append(item.key[1])
        own.close()
        return keys

    batch = submit(database, 100)
    with ThreadPoolExecutor(4) as threads:
        assert sorted(key for keys in threads.map(work, "wxyz") for key in keys) == list(range(100))
    batch = database.run(batches.find, "a", batch.id)
    assert (batch.completed, batch.prompt_tokens) == (100, 300) and batch.created <= batch.started <= batch.finished


def test_accounts_take_turns_and_so_do_their_batches(database):
    huge, second = submit(database, 50).id, submit(database, 50).id
    claim(database)
    small = submit(database, 3, account="b").id
    order = [claim(database).key[0] for _ in range(8)]
    assert order[0:6:2] == [small] * 3 and {order[1], order[3]} == {order[6], order[7]} == {huge, second}


def test_a_worker_takes_only_its_own_models(database):
    submit(database, 1, model="other")
    assert claim(database) is None and claim(database, models=["m", "other"]).model == "other"


def test_a_lease_lasts_while_it_is_renewed_and_the_first_result_stands(database):
    batch = submit(database, 1)
    key = claim(database, "slow", seconds=-1).key
    assert database.run(leases.renew, "slow", [key], 60) == {key}
    database.run(leases.reclaim_expired)
    assert claim(database) is None
    database.run(leases.renew, "slow", [key], -1)
    database.run(leases.reclaim_expired)
    assert claim(database, "quick").key == key and not database.run(leases.renew, "slow", [key], 60)
    database.run(leases.hand_back, "slow", key, False)
    assert claim(database) is None
    assert [database.run(leases.finish, key, result) for result in (DONE, Result(200, b"{}", DONE.usage))] == [
        True,
        False,
    ]
    assert [row.result for row in database.run(batches.results, batch.id, 0)] == [DONE.body]
    assert database.run(batches.find, "a", batch.id).completion_tokens == 2


def test_an_item_that_keeps_losing_its_worker_fails_but_a_drain_is_no_try(database):
    batch = submit(database, 1)
    for _ in range(10):
        database.run(leases.hand_back, "w", claim(database).key, False)
    for tries in range(1, leases.MOST_TRIES + 1):
        assert claim(database, seconds=-1).tries == tries
        database.run(leases.reclaim_expired)
    assert claim(database) is None
    ((_, _, status, result),) = database.run(batches.results, batch.id, 0)
    assert status == 500 and b"tried 5 times" in result and database.run(batches.find, "a", batch.id).finished


def test_only_what_has_finished_is_ever_forgotten(database, monkeypatch):
    finished = submit(database, 1)
    database.run(leases.finish, claim(database).key, DONE)
    waiting, upload = submit(database, 1), database.run(files.upload, "a", b"name", b"text")

    def kept():
        database.run(batches.forget_old)
        found = [
            (batches, waiting.id),
            (batches, finished.id),
            (files, upload.id),
            (files, files.output_id(finished.id, True)),
        ]
        return [bool(database.run(module.find, "a", id)) for module, id in found]

    assert kept() == [True] * 4
    monkeypatch.setattr(files, "RETENTION_SECONDS", -1)
    assert kept() == [True, False, False, False] and not database.run(batches.results, finished.id, 0)


def test_files_are_gone_when_their_own_time_is_up(database, monkeypatch):
    batch = database.run(batches.submit, "a", "/v1/completions", b"{}", [NewItem(b"0", "m", b"{}")], 7200)
    database.run(leases.finish, claim(database).key, DONE)
    brief, lasting = (database.run(files.upload, "a", b"name", b"text", lifetime).id for lifetime in (3600, None))
    output, start = files.output_id(batch.id, True), database.run(files.now)

    def kept_after(seconds):
        monkeypatch.setattr(files, "now", lambda _: start + seconds)
        found = {id for id in (brief, output, lasting) if database.run(files.find, "a", id)}
        assert {row.id for row in database.run(files.listed, "a", ["batch", "batch_output"], None, 9, True)} == found
        database.run(batches.forget_old)
        return found, bool(database.run(files.content, brief)), database.run(batches.results, batch.id, 0)[0].result

    assert kept_after(3500) == ({brief, output, lasting}, True, DONE.body)
    assert kept_after(3700) == ({output, lasting}, False, DONE.body)
    assert kept_after(7300) == ({lasting}, False, b"")


def test_a_page_of_results_has_a_limit_in_bytes(database, monkeypatch):
    batch = submit(database, 4)
    for size in (4, 4, 20, 4):
        database.run(leases.finish, claim(database).key, Result(200, bytes(size)))
    monkeypatch.setattr(batches, "PAGE_BYTES", 10)
    assert [len(database.run(batches.results, batch.id, start)) for start in (0, 2, 3, 4)] == [2, 1, 1, 0]


def test_unfinished_batches_have_a_limit(database, monkeypatch):
    monkeypatch.setattr(batches, "MOST_OPEN_BATCHES", 1)
    submit(database, 1), submit(database, 1, account="b")
    with pytest.raises(batches.TooManyBatches):
        submit(database, 1)


def test_a_later_schema_is_left_alone(database, queue_url):
    database.run(lambda connection: connection.execute(schema.version.update().values(version=99)))
    with pytest.raises(Unavailable, match="version 99"):
        submit(again := Database(queue_url), 1)
    again.close()


def test_version_1_still_opens(tmp_path):
    """Written by the first release. It must never be regenerated."""
    with sqlite3.connect(tmp_path / "old.db") as connection:
        connection.executescript((Path(__file__).parent / "version-1.sql").read_text())
    connection.close()
    database = Database(f"sqlite:///{tmp_path}/old.db")
    item = claim(database)
    assert (item.key[1], item.body) == (1, b'{"prompt":"hi"}') and database.run(leases.finish, item.key, DONE)
    assert database.run(batches.find, "a", item.key[0]).reasoning_tokens == 1
    assert [row.status for row in database.run(batches.results, item.key[0], 0)] == [200, 200, 400]
    assert len(database.run(files.listed, "a", ["batch", "batch_output"], None, 9, False)) == 3


@pytest.mark.parametrize("url", ["queue.db", "sqlite://", "sqlite://queue.db", "mysql://user:secret@host/db"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(ValueError, match="--queue must be") as error:
        Database(url)
    assert "secret" not in str(error.value)
