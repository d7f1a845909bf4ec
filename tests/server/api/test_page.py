"""The page, in a real browser."""

import dataclasses
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from ascua.server.engine.messages import Stats
from support.agents import agent_server
from support.pictures import data_url, drawn, saved, write_front
from support.scripted import scripted_server
from support.tiny import END

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
LINK = '<a href="{0}" title="{0}" target="_blank" rel="noreferrer">{1}</a>'.format
RENDERINGS = {
    "# A *b*\n\none\ntwo\n\n---": "<h2>A <em>b</em></h2><p>one\ntwo</p><hr>",
    "**a *b*** *c **d** e* ~~f~~": "<p><strong>a <em>b</em></strong> <em>c <strong>d</strong> e</em> <del>f</del></p>",
    r"a_b_c _é_ __d__ 2 * 3 * 4 \*e\*": "<p>a_b_c <em>é</em> <strong>d</strong> 2 * 3 * 4 *e*</p>",
    "`*a*` `` `b` `` **open": "<p><code>*a*</code> <code>`b`</code> **open</p>",
    "````md\n```\n# <b>\n```\n````\nafter": "<pre>```\n# &lt;b&gt;\n```</pre><p>after</p>",
    "text\r\n```py\r\nif a:\r\n\r\n  unfinished": "<p>text</p><pre>if a:\n\n  unfinished</pre>",
    "3. a\n   - b\n\n4. c\n   ```\n   d\n   ```\ne": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p><pre>d</pre></li></ol><p>e</p>'
    ),
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "t\n| a | b |\n|:-:|--:|\n| `c\\|` | d |": (
        '<p>t</p><table><tr><th class="center">a</th><th class="right">b</th></tr>'
        '<tr><td class="center"><code>c|</code></td><td class="right">d</td></tr></table>'
    ),
    "[a](http://a.test/(b)) (https://c.test/d_e_f).": (
        f"<p>{LINK('http://a.test/(b)', 'a')} ({LINK('https://c.test/d_e_f', 'https://c.test/d_e_f')}).</p>"
    ),
    "![a](http://a.test/b.png)": f"<p>{LINK('http://a.test/b.png', 'a')}</p>",
    '[a](http://a.test/"onclick=b)': f"<p>{LINK('http://a.test/&quot;onclick=b', 'a')}</p>",
    "[a](javascript:b()) [c](data:text/html,d) [e](/f)": "<p>[a](javascript:b()) [c](data:text/html,d) [e](/f)</p>",
    "<script>a()</script> &lt;": "<p>&lt;script&gt;a()&lt;/script&gt; &amp;lt;</p>",
}


@pytest.fixture(scope="module")
def browser():
    if not BROWSER:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


def test_markdown_becomes_only_its_own_elements(glm_server, browser):
    page = browser.new_page()
    page.goto(glm_server.url)
    render = "text => element('div', markdown(text)).innerHTML"
    assert {text: page.evaluate(render, text) for text in RENDERINGS} == RENDERINGS
    # A stream may stop anywhere, and a model may repeat itself for ever.
    texts = [text[:end] for text in RENDERINGS for end in range(len(text))]
    texts += [each * 5000 for each in ("> ", "- ", "*a ", "[", "`a``", "_", "|", "| a\n|-\n")]
    assert page.evaluate("texts => texts.every(text => markdown(text + '.').length)", texts)


def test_it_asks_for_a_key_chats_and_plots(tmp_path, browser):
    with agent_server(tmp_path, "glm", keys=["key"]) as server:
        page, urls = browser.new_page(), []
        page.on("request", lambda request: urls.append(request.url))
        assert page.goto(server.url).status == 401
        expect(page.get_by_role("status")).to_have_text("This server needs a key.", timeout=30_000)
        page.get_by_label("API key").fill("key")
        page.get_by_role("button", name="Use key").click()
        expect(page.locator("figure b").first).to_have_text("0", timeout=30_000)

        server.play(f"hm</think>**{MARKUP}**")
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Temperature").fill("0.25")
        for turn, question in enumerate(["first", "<i>second</i>"]):
            page.get_by_label("Message").fill(question)
            page.keyboard.press("Enter")
            expect(page.locator(".assistant").nth(turn)).to_have_text(MARKUP, timeout=30_000)
            expect(page.locator("#send")).to_have_text("Send")
        assert page.locator(".reasoning").first.inner_text() == "hm" and f"**{MARKUP}**" in server.prompt()
        assert server.prompt().count("Be brief.") == 1 and server.engine.requests[-1].temperature == 0.25
        assert [page.locator(each).count() for each in (".assistant strong", "#log strong *", ".user *")] == [2, 0, 0]
        assert page.title() == "Ascua"
        expect(page.locator("figure b").nth(1)).to_contain_text("ms", timeout=30_000)

        metrics, counts = server.service.metrics, {"prompt_tokens": 80, "cached_tokens": 60, "draft_tokens": 10}
        metrics.capacity = dataclasses.replace(metrics.capacity, mesh="dp=2,tp=4,ep=8")
        metrics.stats = Stats(running=2, queued_running=1, accepted_runs=[1, 2, 1], **counts)
        expect(page.locator("#mesh")).to_have_text("Mesh: dp=2,tp=4,ep=8", timeout=30_000)
        for title, value in {"Running requests": "3", "Cache hits": "75%", "Draft acceptance": "40%"}.items():
            expect(page.locator("figure", has_text=title).locator("b")).to_have_text(value, timeout=30_000)
        assert page.locator("polyline[points]").count() == 7
        assert all(url.startswith(server.url) for url in urls)


def test_a_pasted_picture_is_shown_and_sent_with_every_turn(tmp_path, browser):
    def paste(image):
        copy = """text => navigator.clipboard.write([new ClipboardItem({
            "image/png": new Blob([Uint8Array.from(atob(text), each => each.charCodeAt())], { type: "image/png" })
        })])"""
        before = pasted.count()
        page.evaluate(copy, data_url(saved(image)).partition(",")[2])
        page.get_by_label("Message").press("ControlOrMeta+V")
        expect(pasted).to_have_count(before + 1, timeout=30_000)

    options = {"vocab": 300, "script": [*b"ok", END], "max_patches": 1000}
    with scripted_server(write_front(tmp_path, "kimi-k2.5"), **options) as server:
        page = browser.new_page(permissions=["clipboard-write"])
        page.goto(server.url)
        pasted = page.locator("#pasted img")
        paste(drawn(28, 28))
        paste(drawn(84, 56))
        pasted.first.click()  # takes it back
        for turn, question in enumerate(["", "And?"]):
            page.get_by_label("Message").fill(question)
            page.keyboard.press("Enter")
            expect(page.locator(".assistant").nth(turn)).to_have_text("ok", timeout=60_000)
            expect(page.locator("#send")).to_have_text("Send")
            assert [image.pixels for image in server.engine.requests[turn].images] == [drawn(84, 56).tobytes()]
        assert pasted.count() == 0 and page.locator(".user img").evaluate("image => image.naturalWidth") == 84
