"""What a team sets when it moves in: TLS, CORS, a template, sampling and a drain's time. The device is a stand-in."""

import asyncio
import contextlib
import json
import re
import socket
import ssl
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import httpx
import openai
import pytest

from ascua import Engine, __version__
from ascua.server.chat.prompts import Prompter
from ascua.server.engine.options import Options
from ascua.server.router.serve import RouterOptions, route
from support import tiny, xtml
from support.live import wait_for
from support.network import started
from support.routing import MockReplica, routing
from support.scripted import scripted_server

SITE, KEY = "https://chat.example.com", {"authorization": "Bearer key"}
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
CHAT, LIMIT = {"messages": [{"role": "user", "content": "Hi"}]}, 40
SERVE = """
import functools
from ascua import cli
from ascua.server import serve
serve.serve = functools.partial(serve.serve, worker=("ascua.bench.support.stand_in_engine", "0.02", ""))
cli.main()
"""


def certify(folder, name):
    """A certificate for localhost that is its own authority, and its key."""
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    request = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
    request += f" -addext subjectAltName=DNS:localhost -out {certificate} -keyout {key}"
    subprocess.run(request.split(), check=True, capture_output=True)
    return certificate, key


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    (server, server_key), (client, client_key) = certify(folder, "server"), certify(folder, "client")
    return SimpleNamespace(server=server, server_key=server_key, client=client, client_key=client_key, folder=folder)


def trusting(authority, *identity):
    context = ssl.create_default_context(cafile=authority)
    if identity:
        context.load_cert_chain(*identity)
    return context


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("recommending"))
    (folder / "generation_config.json").write_text('{"temperature": 5, "top_k": 1, "do_sample": true}')
    return folder


@pytest.fixture(scope="module")
def server(files, model):
    log = files.folder / "log"
    (template := files.folder / "own.jinja").write_text(TEMPLATE, "utf-8-sig")
    settings = {"model": model, "port": 0, "api-key": "key", "queue": "off", "speculate": "off"}
    settings |= {"ssl-certfile": files.server, "ssl-keyfile": files.server_key, "ssl-ca-certs": files.client}
    settings |= {"ssl-cert-reqs": 2, "allowed-origins": [f"{SITE}/"], "chat-template": template}
    settings |= {"generation-config": "auto", "override-generation-config": {"max_new_tokens": LIMIT}}
    (config := files.folder / "config.yaml").write_text("".join(f"{key}: {each}\n" for key, each in settings.items()))
    command = [sys.executable, "-P", "-c", SERVE, "serve", "--config", config, "--shutdown-timeout", "0.2"]
    with log.open("w") as errors, started(command, stdout=subprocess.PIPE, stderr=errors) as process:
        curl = next((line for line in process.stdout if line.startswith("curl")), "")
        found = re.search(r"https://127.0.0.1:(\d+)", curl)
        assert found, log.read_text()
        context = trusting(files.server, files.client, files.client_key)
        with httpx.Client(base_url=f"https://localhost:{found[1]}", verify=context, headers=KEY, timeout=60) as client:
            client.process, client.port, client.context, client.log = process, int(found[1]), context, log
            yield client


@contextlib.contextmanager
def streaming(server):
    """A connection on which many long replies have begun, of which no more is read."""
    body = json.dumps({"prompt": "a", "n": 128, "max_tokens": LIMIT, "ignore_eos": True, "stream": True})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer key\r\nContent-Length: {len(body)}"
    plain = socket.create_connection(("127.0.0.1", server.port))
    server.context.set_alpn_protocols(["http/1.1"])
    with server.context.wrap_socket(plain, server_hostname="localhost") as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        assert connection.recv(12) == b"HTTP/1.1 200"
        yield connection


@pytest.mark.parametrize("http2", [False, True])
def test_an_official_client_streams_over_tls(server, http2):
    with httpx.Client(verify=server.context, http2=http2) as http:
        client = openai.OpenAI(base_url=f"{server.base_url}/v1", api_key="key", http_client=http)
        chunks = client.chat.completions.create(
            model=client.models.list().data[0].id, **CHAT, max_tokens=3, stream=True
        )
        assert chunks.response.http_version == ("HTTP/2" if http2 else "HTTP/1.1")
        assert [*chunks][-1].choices[0].finish_reason == "length"
        assert http.get(f"{server.base_url}/version").json() == {"version": __version__}


def test_only_a_client_with_a_certificate_gets_in(server, files):
    for url, context in (server.base_url, trusting(files.server)), (f"http://127.0.0.1:{server.port}", False):
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{url}/health", verify=context)


def test_a_client_that_drops_its_tls_frees_its_request(server):
    with streaming(server):
        pass
    wait_for(lambda: re.search(r"vllm:request_success_total{.*abort.*} 128", server.get("/metrics").text))
    assert "Traceback" not in server.log.read_text()


def test_a_long_response_arrives_whole_before_its_connection_closes(server):
    tokens = server.post("/tokenize", json={"prompt": "a" * 30_000}, headers={"connection": "close"}).json()["tokens"]
    assert len(tokens) == 30_000


def test_only_the_allowed_site_may_call(server):
    for origin, status in (SITE, 200), ("https://other.example.com", 400):
        asked = server.options("/v1/chat/completions", headers=PREFLIGHT | {"origin": origin, "authorization": ""})
        refused = server.get("/v1/models", headers={"origin": origin, "authorization": ""})
        assert (asked.status_code, refused.status_code) == (status, 401)
        assert refused.headers.get("access-control-allow-origin") == (SITE if status == 200 else None)


@pytest.mark.parametrize("padding", ["", " " * 2**16], ids=["in a thread", "in a helper"])
def test_the_template_and_the_limit_are_used(server, padding):
    def post(path, **fields):
        return server.post(path, content=json.dumps(CHAT | fields) + padding).json()

    assert bytes(post("/tokenize")["tokens"]) == b"[Hi]"
    asked = LIMIT + 9 if padding else None
    assert post("/v1/chat/completions", max_tokens=asked, ignore_eos=True)["usage"]["completion_tokens"] == LIMIT


def test_every_dialect_has_the_defaults_unless_a_request_says_otherwise(model):
    bodies = {"chat/completions": CHAT, "completions": {"prompt": "a"}, "responses": {"input": "a"}}
    with scripted_server(model, script=[tiny.END]) as server:
        prompter = Prompter.of(model, Options(generation_config="auto", override_generation_config={"top_p": 0.5}))
        server.service.loaded = replace(server.service.loaded, prompter=prompter)
        for path, body in (bodies | {"messages": CHAT | {"max_tokens": 9}}).items():
            for own, temperature in ({"temperature": None}, 5), ({"temperature": 1}, 1), ({"do_sample": False}, 0):
                assert server.post(f"/v1/{path}", json=body | own).status_code == 200
                request = server.engine.requests[-1]
                assert (request.temperature, request.top_k, request.top_p) == (temperature, 1, 0.5)


@pytest.mark.exhaustive
def test_an_engine_takes_the_same(model):
    sizes, limit = {"max_running": 1, "max_step_tokens": 4, "kv_tokens": 64}, {"max_new_tokens": 12}
    engine = Engine(model, chat_template=TEMPLATE, generation_config="auto", override_generation_config=limit, **sizes)

    def said(prompt, **settings):
        return engine.generate(prompt, seed=1, ignore_eos=True, **settings)[0].token_ids

    assert said(CHAT["messages"]) == said("[Hi]", temperature=0, max_tokens=12) != said("[Hi]", top_k=0)


@pytest.mark.parametrize("scheme", ["https", "dns+https"])
def test_a_router_has_tls_on_both_sides(server, files, scheme):
    identity = {"ssl_certfile": files.client, "ssl_keyfile": files.client_key}
    with routing(f"{scheme}://localhost:{server.port}", replica_ca_certs=files.server, **identity) as router:
        url, headers = router.url.replace("127.0.0.1", "localhost"), KEY | {"origin": SITE}
        with httpx.Client(base_url=url, verify=trusting(files.client), headers=headers) as client:
            response = client.post("/v1/chat/completions", json=CHAT | {"max_tokens": 2, "stream": True})
            assert response.text.endswith("[DONE]\n\n") and "access-control-allow-origin" not in response.headers
            assert client.get("/version").json() == {"version": __version__}


def test_a_router_says_why_it_does_not_trust_a_replica(server, files, caplog):
    for host, authority, why in ("localhost", files.client, "self.signed"), ("127.0.0.1", files.server, "mismatch"):
        with routing(f"https://{host}:{server.port}", replica_ca_certs=authority) as router:
            assert router.get("/ready").status_code == 503 and re.search(why, caplog.text)


@pytest.mark.parametrize("origins", [None, ["*"]])
def test_a_router_has_cors_only_if_asked(origins):
    with MockReplica() as replica, routing(replica, keys=["key"], allowed_origins=origins) as router:
        asked = router.options("/v1/chat/completions", headers=PREFLIGHT | {"origin": SITE})
        answered = router.get("/v1/models", headers=KEY | {"origin": SITE})
        assert asked.status_code == (200 if origins else 401)
        assert answered.headers.get("access-control-allow-origin") == ("*" if origins else None)


def test_a_drain_ends_on_time(server):
    """The last that uses the server."""
    with streaming(server):
        server.process.terminate()
        assert server.process.wait(25) == 0  # before asyncio gives up on an idle client's goodbye
    assert "up to 0.2 seconds" in (log := server.log.read_text()) and "Traceback" not in log


def test_bad_settings_of_the_port_are_refused_by_name(files):
    locked = files.folder / "locked.key"
    subprocess.run(f"openssl pkey -in {files.server_key} -aes128 -passout pass:word -out {locked}".split(), check=True)
    tls = {"ssl_certfile": files.server, "ssl_keyfile": files.server_key}
    for settings, message in [
        ({"ssl_keyfile": files.server_key}, "does nothing without --ssl-certfile"),
        ({"ssl_certfile": files.server}, "without --ssl-keyfile: they are not a certificate and its key"),
        (tls | {"ssl_keyfile": files.client_key}, "key values mismatch"),
        (tls | {"ssl_keyfile": files.folder / "absent"}, "absent: No such file"),
        (tls | {"ssl_keyfile": locked}, "is encrypted"),
        (tls | {"ssl_cert_reqs": 2}, "without --ssl-ca-certs"),
        (tls | {"ssl_cert_reqs": 2, "ssl_ca_certs": files.server_key}, "--ssl-ca-certs .*no certificate"),
        (tls | {"ssl_ciphers": "nonsense"}, "--ssl-ciphers nonsense: No cipher"),
        ({"replica_ca_certs": files.server}, "without a replica at https"),
        ({"allowed_origins": ["chat.example.com"]}, "origins such as https://"),
        ({"allowed_origins": ["*"], "allow_credentials": True}, "name the --allowed-origins"),
    ]:
        with pytest.raises(ValueError, match=message):
            asyncio.run(route(RouterOptions("127.0.0.1", 0, [], False, ["http://127.0.0.1:1"], **settings)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template": "chatml"}, "chatml cannot be read: No such file"),
        ({"chat_template": "{% for m in messages %}"}, "--chat-template: the chat template is broken at its line 1"),
        ({"generation_config": "/no/folder"}, "generation_config.json: No such file"),
        ({"override_generation_config": "0.6"}, "must be a JSON object"),
        ({"override_generation_config": {"top_p": 2}}, "Invalid top_p"),
        ({"override_generation_config": {"num_beams": 2}}, "not num_beams"),
        ({"override_generation_config": {"max_new_tokens": 0}}, "at least 1"),
    ],
)
def test_a_bad_template_or_default_is_refused(tiny_model, options, message):
    with pytest.raises(ValueError, match=message):
        Prompter.of(tiny_model, Options(**options))


def test_a_recommendation_is_followed_only_if_asked(model, tiny_model, caplog):
    for choice in "off", "vllm":
        assert Prompter.of(model, Options(generation_config=choice)).defaults.fill({}) == {}
    assert Prompter.of(tiny_model, Options(generation_config=model)).defaults.fill({})["temperature"] == 5
    assert Prompter.of(tiny_model, Options(generation_config="auto")).defaults.fill({}) == {}
    assert "the model has no generation_config.json" in caplog.text


def test_a_template_is_refused_where_the_format_is_none(tmp_path):
    with pytest.raises(ValueError, match="whose format is not a template"):
        Prompter.of(xtml.write_bytes(tmp_path), Options(chat_template=TEMPLATE))
