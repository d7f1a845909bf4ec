"""The page, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.agents import agent_server
from support.pictures import data_url, drawn, saved, write_front
from support.scripted import scripted_server
from support.tiny import END

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_it_asks_for_a_key_chats_and_plots(tmp_path):
    with agent_server(tmp_path, "glm", keys=["key"]) as server, sync_playwright() as playwright:
        page, urls = playwright.chromium.launch(executable_path=BROWSER).new_page(), []
        page.on("request", lambda request: urls.append(request.url))
        assert page.goto(server.url).status == 401
        expect(page.get_by_role("status")).to_have_text("This server needs a key.", timeout=30_000)
        page.get_by_label("API key").fill("key")
        page.get_by_role("button", name="Use key").click()
        expect(page.locator("figure b").first).to_have_text("0", timeout=30_000)

        server.play(f"hm</think>{MARKUP}")
        for turn, question in enumerate(["first", "<i>second</i>"]):
            page.get_by_label("Message").fill(question)
            page.keyboard.press("Enter")
            expect(page.locator(".assistant").nth(turn)).to_have_text(MARKUP, timeout=30_000)
            expect(page.locator("#send")).to_have_text("Send")
        assert page.locator(".reasoning").first.inner_text() == "hm" and MARKUP in server.prompt()
        assert (page.locator("#log p *").count(), page.title()) == (0, "Ascua")
        expect(page.locator("figure b").nth(1)).not_to_have_text("0 ms", timeout=30_000)
        assert page.locator("polyline[points]").count() == 5
        assert all(url.startswith(server.url) for url in urls)


@pytest.mark.skipif(not BROWSER, reason="Chromium is not installed")
def test_a_pasted_picture_is_shown_and_sent_with_every_turn(tmp_path):
    def paste(image):
        copy = """text => navigator.clipboard.write([new ClipboardItem({
            "image/png": new Blob([Uint8Array.from(atob(text), each => each.charCodeAt())], { type: "image/png" })
        })])"""
        before = pasted.count()
        page.evaluate(copy, data_url(saved(image)).partition(",")[2])
        page.get_by_label("Message").press("ControlOrMeta+V")
        expect(pasted).to_have_count(before + 1, timeout=30_000)

    options = {"vocab": 300, "script": [*b"ok", END], "max_patches": 1000}
    with scripted_server(write_front(tmp_path, "kimi-k2.5"), **options) as server, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER).new_page(permissions=["clipboard-write"])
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
