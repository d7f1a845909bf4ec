"""Pictures through every dialect, over a scripted engine; and through `ascua.Engine`."""

import base64
import contextlib
import http.server
import json
import threading
import time
from unittest import mock

import anthropic
import cloudflare
import numpy as np
import openai
import pytest

import ascua
from ascua.checkpoints.convert import convert
from ascua.cli import parse_arguments
from ascua.server.api import intake
from ascua.server.chat.images import fetching
from ascua.server.chat.images.fetching import Fetcher
from support import seeing, towers
from support.live import wait_for
from support.pictures import PLACEHOLDER, data_url, drawn, part, saved, write_front, write_processor
from support.scripted import scripted_server
from support.tiny import END

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
RUN = "/client/v4/accounts/a/ai/run/tiny"
FILE, TOKENS = saved(drawn(84, 56)), 6
TEXT, OK = {"type": "text", "text": "What?"}, [*b"ok", END]


class Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, kind, rest = self.path.split("/", 2)
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(kind, 200))
        self.send_header("location", self.path if kind == "loop" else rest)
        if kind in ("declared", "short"):
            self.send_header("content-length", 2**30 if kind == "declared" else 2 * len(FILE))
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(FILE)
            while kind in ("endless", "slow"):
                self.wfile.write(bytes(2**18 if kind == "endless" else 1))
                time.sleep(0.01 * (kind == "slow"))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """Only the first is allowed."""
    with contextlib.ExitStack() as stack:
        pair = [stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host)) for _ in range(2)]
        for host in pair:
            host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
            threading.Thread(target=host.serve_forever, args=[0.05], daemon=True).start()
            stack.callback(host.shutdown)
        yield pair


@pytest.fixture(scope="module")
def server(tmp_path_factory, hosts):
    folder = write_front(tmp_path_factory.mktemp("model"), "kimi-k2.5")
    options = {"queue": f"sqlite:///{folder}/queue.db", "max_patches": 1000, "media_hosts": [hosts[0].name]}
    with scripted_server(folder, vocab=300, script=OK, **options) as server:
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key="-", max_retries=0)
        yield server


def user(*parts):
    return [{"role": "user", "content": [*parts]}]


def block(file=FILE):
    source = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


def item(file=FILE):
    return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}


def results(file):
    """A tool's picture in each dialect, and its place there."""
    result = {"type": "tool_result", "tool_use_id": "a", "content": [TEXT, block(file)]}
    output = {"type": "function_call_output", "call_id": "a", "output": [TEXT, item(file)]}
    return [
        (CHAT, {"messages": [{"role": "tool", "content": [TEXT, part(file)]}]}, "messages[0].content[1]"),
        (MESSAGES, {"system": "", "messages": user(result)}, "messages[0].content[0].content[1]"),
        (RESPONSES, {"input": [output]}, "input[0].output[1]"),
    ]


def seen(server):
    """The last prompt, which must have had the picture."""
    request = server.engine.requests.pop()
    (image,) = request.images
    assert (image.width, image.height, image.pixels) == (84, 56, np.asarray(drawn(84, 56)).tobytes())
    assert list(request.prompt[image.start :][: image.tokens]) == [PLACEHOLDER] * TOKENS
    return list(request.prompt)


def refusal(server, path, **fields):
    response = server.post(path, json=fields)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def test_the_official_clients_send_one_prompt_and_count_its_tokens(server):
    usage = server.openai.chat.completions.create(model="tiny", messages=user(part(FILE), TEXT)).usage
    prompt = seen(server)
    assert usage.prompt_tokens == len(prompt) == 2 + TOKENS + len("What?")
    assert server.post("/tokenize", json={"messages": user(part(FILE), TEXT)}).json()["tokens"] == prompt

    usage = server.openai.responses.create(model="tiny", input=user(item(), TEXT | {"type": "input_text"})).usage
    assert (usage.input_tokens, seen(server)) == (len(prompt), prompt)
    fields = {"model": "tiny", "messages": user(block(), TEXT)}
    usage = server.anthropic.messages.create(max_tokens=9, **fields).usage
    assert (usage.input_tokens, seen(server)) == (len(prompt), prompt)
    assert server.anthropic.messages.count_tokens(**fields).input_tokens == len(prompt)

    workers = cloudflare.Cloudflare(base_url=f"{server.url}/client/v4", api_token="-", max_retries=0)
    for fields in (
        {"image": [*FILE], "prompt": "What?"},
        {"image": base64.b64encode(FILE).decode(), "messages": user(TEXT)},
        {"messages": user(part(FILE), TEXT)},
    ):
        workers.ai.run("tiny", account_id="a", **fields)
        assert seen(server) == prompt


def test_a_tools_picture_is_seen(server):
    prompts = [server.post(path, json=fields).raise_for_status() and seen(server) for path, fields, _ in results(FILE)]
    assert prompts == prompts[:1] * 3


@pytest.mark.parametrize(
    ("file", "reason"), [(b"text", "is not a PNG"), (FILE[:-200], "is damaged")], ids=["no", "cut"]
)
def test_a_broken_file_is_named_in_its_own_dialect(server, file, reason):
    for path, fields, place in [
        *results(file),
        (MESSAGES, {"system": "Hi", "messages": user(TEXT, TEXT, block(file))}, "messages[0].content[2]"),
        (RESPONSES, {"instructions": "Hi", "input": user(item(file))}, "input[0].content[0]"),
        (RUN, {"prompt": "What?", "image": [*file]}, "image"),
    ]:
        assert refusal(server, path, stream=True, **fields).startswith(f"The image at {place} {reason}")
    assert server.service.image_bytes == 0


def test_what_is_no_picture_is_refused(server):
    for kind in "video_url", "audio_url", "input_audio", "file":
        assert "Video, audio" in refusal(server, CHAT, messages=user({"type": kind, kind: {"url": "data:,"}}))
    assert "Video, audio" in refusal(server, RESPONSES, input=user({"type": "input_video"}))
    assert "Video, audio" in refusal(server, MESSAGES, messages=user(block() | {"type": "video"}))
    assert "file id" in refusal(server, RESPONSES, input=user({"type": "input_image", "file_id": "a"}))
    assert "0 to 255" in refusal(server, RUN, prompt="What?", image=[256])
    assert "raw must be false" in refusal(server, RUN, prompt="What?", image=[*FILE], raw=True)
    assert "all text" in refusal(server, CHAT, messages=user(part(FILE)), continue_final_message=True)


def test_batches(server, hosts):
    sources = [FILE, f"http://{hosts[0].name}/file/", FILE[:-200]]
    lines = [
        json.dumps({"custom_id": str(at), "method": "POST", "url": CHAT, "body": {"messages": user(part(source))}})
        for at, source in enumerate(sources)
    ]
    file = server.openai.files.create(file=("in.jsonl", "\n".join(lines).encode()), purpose="batch")
    batch = server.openai.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    wait_for(lambda: server.openai.batches.retrieve(batch.id).status == "completed")
    assert "is damaged" in server.openai.files.content(server.openai.batches.retrieve(batch.id).error_file_id).text
    assert seen(server) == seen(server)
    queued = server.post(RUN, json={"queueRequest": True, "requests": [{"prompt": "What?", "image": [*FILE]}]})
    wait_for(lambda: server.post(RUN, json={"request_id": queued.json()["result"]["request_id"]}).status_code == 200)
    seen(server)


def test_a_later_turn_unpacks_nothing_and_the_oldest_pictures_go(server, monkeypatch):
    def unpacked(*seeds, **fields):
        run.reset_mock()
        parts = [part(saved(drawn(seed=seed))) for seed in seeds]
        server.post(CHAT, json={"messages": user(*parts)} | fields).raise_for_status()
        return run.call_count

    cache = server.service.pictures
    monkeypatch.setattr(cache._helpers, "run", run := mock.Mock(wraps=cache._helpers.run))
    monkeypatch.setattr(cache, "most_bytes", 60_000)  # two of these
    assert [unpacked(1, 1), unpacked(1, 2), unpacked(2, 1, unknown="x" * intake.SMALL_BYTES)] == [1, 1, 0]
    assert [unpacked(3), unpacked(1), unpacked(2), unpacked(2, cache_salt="another")] == [1, 0, 1, 1]
    assert cache.used_bytes <= cache.most_bytes


def test_open_requests_hold_only_so_many_pixels(server, monkeypatch):
    monkeypatch.setattr(server.service, "most_image_bytes", 84 * 56 * 3 + 1)
    monkeypatch.setattr(server.engine, "script", [None])
    with server.begin(CHAT, messages=user(part(FILE))):
        wait_for(lambda: server.engine.playing)
        server.engine.script = OK
        assert server.post(CHAT, json={"messages": user(part(FILE))}).status_code == 429
        assert server.post(CHAT, json={"messages": user(TEXT)}).status_code == 200
    wait_for(lambda: not server.service.image_bytes)
    assert server.post(CHAT, json={"messages": user(part(FILE), part(FILE))}).status_code == 200


def test_the_servers_own_process_opens_no_file(server, monkeypatch):
    body = {"messages": user(part(saved(drawn(28, 28))))}
    monkeypatch.setattr("PIL.Image.open", None)
    assert len(json.dumps(body)) < intake.SMALL_BYTES and server.post(CHAT, json=body).status_code == 200


def test_run_sends_a_large_body_to_a_helper_once(server, monkeypatch):
    monkeypatch.setattr(intake._helpers, "run", run := mock.Mock(wraps=intake._helpers.run))
    assert server.post(RUN, json={"prompt": "x" * intake.SMALL_BYTES}).status_code == 200
    assert run.call_count == 1


def test_a_url_is_fetched_once_through_its_redirects(server, hosts):
    host, url = hosts[0], f"http://{hosts[0].name}/to//file/"
    host.asked.clear()
    assert server.post("/tokenize", json={"messages": user(part(url), part(url))}).json()["count"] == 2 + 2 * TOKENS
    assert host.asked == ["/to//file/", "/file/"]
    server.anthropic.messages.create(
        model="tiny", max_tokens=9, messages=user({"type": "image", "source": {"type": "url", "url": url}})
    )
    seen(server)


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("http://{other}/file/", "not in --allowed-media-domains"),
        ("http://{own}@{other}/file/", "not in --allowed-media-domains"),
        ("http://{other}/file/#@{own}", "not in --allowed-media-domains"),
        ("http://{own}/to/http://{other}/file/", "is redirected to '127.0.0.1:"),
        ("http://{own}/to///{other}/file/", "is redirected to '127.0.0.1:"),
        ("http://{own}/to/file://{folder}/picture.png", "is redirected to a URL that is not HTTP"),
        ("http://{own}:x/", "a URL that is not valid"),
        ("http://{own}/loop/", "redirected more than 5 times"),
        ("http://{own}/missing/", "status 404"),
        ("http://{own}/short/", "could not be fetched"),
        ("http://{own}/declared/", "over the limit of 20 MiB"),
        ("http://{own}/endless/", "over the limit of 20 MiB"),
    ],
)
def test_a_url_that_gives_no_picture_within_the_rules_is_refused(server, hosts, tmp_path, url, reason):
    (tmp_path / "picture.png").write_bytes(FILE)
    url = url.format(own=hosts[0].name, other=hosts[1].name, folder=tmp_path)
    message = refusal(server, CHAT, messages=user(TEXT, part(url)))
    assert message.startswith("The image at messages[0].content[1] ") and reason in message and not hosts[1].asked


def test_a_requests_urls_share_a_deadline_and_a_size(server, hosts, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_FETCHED_BYTES", 2 * len(FILE))
    parts = [part(f"http://{hosts[0].name}/file/{name}") for name in "abc"]
    assert "MiB in all" in refusal(server, CHAT, messages=user(*parts))
    monkeypatch.setattr(fetching, "DEADLINE_SECONDS", 0.2)
    assert "within 0.2 seconds" in refusal(server, CHAT, messages=user(part(f"http://{hosts[0].name}/slow/")))


def test_hosts_come_from_the_flag_or_its_variable_and_by_default_there_are_none(server, hosts, monkeypatch):
    def status(*flags):
        monkeypatch.setattr(
            server.service, "fetcher", Fetcher(parse_arguments(["serve", *flags]).allowed_media_domains)
        )
        return server.post(CHAT, json={"messages": user(part(f"http://{hosts[0].name}/file/"))}).status_code

    flag = "--allowed-media-domains"
    assert [status(), status(flag, "a.test"), status(flag, "a.test", "127.0.0.1", flag, "[::1]:9")] == [400, 400, 200]
    monkeypatch.setenv("ASCUA_ALLOWED_MEDIA_DOMAINS", f"a.test, {hosts[0].name}")
    assert [status(), status(flag, "a.test")] == [200, 400]
    for entry in "*", "https://a.test", "a.test/pictures", "a.test:99999":
        with pytest.raises(ValueError, match=f"{flag} takes hosts"):
            Fetcher([entry])


@pytest.mark.slow
def test_an_engine_takes_a_picture_in_every_form_and_keeps_its_processor_when_converted(tmp_path, hosts):
    source = write_processor(towers.write_seeing(tmp_path / "published", "kimi-k2.5"), "kimi-k2.5")
    convert(source, tmp_path / "converted", {}, lambda share: None)
    engine = ascua.Engine(tmp_path / "converted", allowed_media_domains=[hosts[0].name], **seeing.SIZES)
    forms = [part(FILE), part(f"http://{hosts[0].name}/file/")]
    forms += [
        {"type": "image", "image": each} for each in (FILE, drawn(84, 56), drawn(84, 56, seed=1), drawn(999, 999))
    ]
    replies = engine.generate([user(each, TEXT) for each in forms], max_tokens=1, prompt_logprobs=True)
    first, *same, other, _ = [reply.prompt_logprobs[-1].logprob for reply in replies]
    assert same == pytest.approx([first] * 3, abs=0.002) and other != pytest.approx(first, abs=0.01)
    assert [len(reply.prompt_logprobs) - len("What?") - 1 for reply in replies] == [TOKENS] * 5 + [16]
    with pytest.raises(ValueError, match="not in --allowed-media-domains"):
        engine.generate(user(part(f"http://{hosts[1].name}/file/")))
