"""The first release and this one share a database, as during an upgrade and a rollback."""

import json
import os
import subprocess
from pathlib import Path

import openai
import pytest
import sqlalchemy as sql

from ascua.server.queue import schema
from support.live import wait_for
from support.scripted import scripted_server
from support.scripted_process import scripted_processes
from support.tiny import END

FIRST_RELEASE, ENDPOINT = "ac08e39", "/v1/responses"


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """The variables with which a process imports it."""
    folder, command = tmp_path_factory.mktemp("release"), ["git", "archive", "--prefix=ascua/", FIRST_RELEASE]
    archive = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True)
    if archive.returncode:
        pytest.skip("This checkout lacks the first release's commit")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(folder / "ascua/tests")])}


def official(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)


def submit(client, count):
    lines = "\n".join(json.dumps({"custom_id": str(id), "body": {"input": "hi"}}) for id in range(count))
    file = client.files.create(file=("lines.jsonl", lines.encode()), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=ENDPOINT, completion_window="24h").id


def texts(client, id):
    wait_for(lambda: client.batches.retrieve(id).status == "completed")
    lines = client.files.content(client.batches.retrieve(id).output_file_id).text.splitlines()
    return [json.loads(line)["response"]["body"]["output"][0]["content"][0]["text"] for line in lines]


@pytest.mark.slow
def test_batches_and_responses_outlast_an_upgrade_and_a_rollback(tiny_model, first_release, queue_url, database):
    options = {"queue": queue_url, "lease": 3}
    with scripted_processes(tiny_model, 1, [*b"old", END], env=first_release, **options) as (old,):
        client = official(old)
        assert texts(client, finished := submit(client, 2)) == ["old"] * 2
        old.engine(script=[None])
        unfinished = submit(client, 8)
        wait_for(lambda: old.engine() > 2)
        with scripted_server(tiny_model, script=[*b"new", END], store_responses=True, **options) as new:
            stored = official(new).responses.create(model="tiny", input="hi")
            assert texts(official(new), finished) == ["old"] * 2
            wait_for(
                lambda: client.batches.retrieve(unfinished).request_counts.completed
            )  # but for those that it holds
            assert client.batches.retrieve(unfinished).status == "in_progress"
            old.process.kill()
            client = official(new)
            assert texts(client, unfinished) == ["new"] * 8
            new.engine.script = [None]
            left = submit(client, 3)
            wait_for(lambda: new.engine.playing)
    with scripted_processes(tiny_model, 1, [*b"old", END], env=first_release, **options) as (old,):
        assert (texts(official(old), left), texts(official(old), unfinished)) == (["old"] * 3, ["new"] * 8)
        with pytest.raises(openai.BadRequestError, match="previous_response_id is not supported"):
            official(old).responses.create(model="tiny", input="hi", previous_response_id=stored.id)
        with scripted_server(tiny_model, store_responses=True, **options) as new:
            assert official(new).responses.retrieve(stored.id) == stored
    assert database.run(lambda connection: connection.scalars(sql.select(schema.version)).all()) == [1]
