"""Downloads, from a hub on loopback that fails when told to."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from ascua.checkpoints import hub
from ascua.checkpoints.folder import fetch_weights, find_model, read_config
from ascua.checkpoints.opening import open_checkpoint
from support import releases, tiny

COMMIT, SHARD, INFO = "a" * 40, "model-2-of-3.safetensors", "main"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": hashes[name]} for name in files]
        body = files.get(name) or json.dumps(tree if "/tree/" in self.path else {"id": "a/b", "sha": COMMIT}).encode()
        self.server.asked.append((self.command, name))
        status = (self.server.faults.get((self.command, name)) or [200]).pop(0)
        body = body if status == 200 else b"No."
        if not status:
            return  # and the connection is dropped
        self.send_response(status)
        for header, value in {"content-length": len(body), "etag": hashes.get(name), "x-repo-commit": COMMIT}.items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.faults, server.asked = releases.write_release(tmp_path / "hub", "moonlight"), {}, []
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "WAITS", (0, 0))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def fetch():
    fetch_weights("a/b", folder := find_model("a/b"))
    return open_checkpoint(folder, read_config(folder))


def test_a_revision_is_asked_for_by_name(server):
    fetch_weights("a/b", folder := find_model("a/b", "v2"))
    assert folder.name == COMMIT and ("GET", "v2") in server.asked and ("GET", INFO) not in server.asked
    server.faults = {("GET", "v3"): [404]}
    with pytest.raises(ValueError, match="did not provide its revision v3"):
        find_model("a/b", "v3")


def test_each_file_is_tried_again_and_what_has_arrived_is_kept(server):
    server.faults = {("GET", INFO): [0, 502, 429], ("GET", SHARD): [503, 503], ("GET", "config.json"): [500]}
    assert "lm_head.weight" in fetch()
    assert [server.asked.count(("GET", name)) for name in (SHARD, "model-1-of-3.safetensors")] == [3, 1]


@pytest.mark.parametrize(
    ("step", "status", "tries", "message"),
    [
        (("GET", SHARD), 503, 3, "weights of a/b could not be downloaded: .*503"),
        (("HEAD", SHARD), 403, 1, "403 Forbidden.*Access was refused"),
        (("GET", INFO), 403, 1, "did not provide it: .*403 Forbidden.*Access was refused"),
        (("GET", INFO), 401, 1, "401.*set HF_TOKEN"),
    ],
)
def test_a_lasting_failure_gives_its_true_cause(server, step, status, tries, message):
    server.faults = {step: [status] * 9}
    with pytest.raises(ValueError, match=message) as error:
        fetch()
    assert server.asked.count(step) == tries and "connection" not in str(error.value)


@pytest.mark.parametrize(("name", "has_index"), [("model.safetensors", True), ("weights.safetensors", False)])
def test_weights_are_found_without_a_true_index(server, name, has_index):
    for path in server.folder.glob("*.safetensors" if has_index else "model*"):
        path.unlink()
    (tiny.write_model(server.folder) / "model.safetensors").rename(server.folder / name)
    assert "lm_head.weight" in fetch()
