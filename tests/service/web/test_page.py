"""The page, in a real Chromium."""

import http.server
import re
import threading
import zipfile
from contextlib import suppress

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from edgeexit.config.loader import load_config
from tests.service.live_service import require_program, write_relabelled_model
from tests.waiting import TIMEOUT_S, wait_until

BROWSER_LIFETIME_S = 300
MARKUP = "<img src=x onerror=alert(1)>"
GET_PREVIEW_RGB = """() => {
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    context.drawImage(document.getElementById("preview-image"), 0, 0, 1, 1);
    return [...context.getImageData(0, 0, 1, 1).data.slice(0, 3)];
}"""
HAS_PIXELS = """(canvas) =>
    canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.some(Boolean)"""


def kill_descendants(parents):
    for process in [child for parent in parents for child in parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
def browser():
    """A Chromium that is killed after `BROWSER_LIFETIME_S`, which fails any pending call.

    Playwright has no timeout for `evaluate`, `new_page`, `close` or a download's `path`.
    """
    chromium = require_program("chromium")
    expect.set_options(timeout=TIMEOUT_S * 1000)
    existing_children = set(psutil.Process().children())
    with sync_playwright() as playwright:
        drivers = set(psutil.Process().children()) - existing_children
        watchdog = threading.Timer(BROWSER_LIFETIME_S, kill_descendants, [drivers])
        watchdog.start()
        try:
            browser = playwright.chromium.launch(executable_path=chromium)
            yield browser
            browser.close()
        finally:
            watchdog.cancel()


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 360, "height": 740})
    context.set_default_timeout(TIMEOUT_S * 1000)
    yield context.new_page()
    context.close()


def wait_for_color(page, channel):
    wait_until(lambda: page.evaluate(GET_PREVIEW_RGB)[channel] > 150)


def is_within_viewport(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_page_workflow_from_login_to_model_upload_succeeds(live_service, page, tmp_path):
    live_service.sysfs.set_temperature(51)
    live_service.sysfs.set_battery(80)
    live_service.start(web='port = 0\npassword = "sésame ouvre"')
    errors, requested_urls = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Security Policy" in message.text and errors.append(message))
    page.on("dialog", lambda dialog: dialog.accept("moss"))
    page.on("request", lambda request: requested_urls.append(request.url))
    base_url = f"http://127.0.0.1:{live_service.port}/"
    page.goto(base_url)

    page.get_by_label("Password").fill("wrong")
    page.get_by_role("button", name="Log in").click()
    expect(page.locator("#login-error")).to_have_text("The password is incorrect.")
    page.get_by_label("Password").fill("sésame ouvre")
    page.get_by_role("button", name="Log in").click()

    wait_for_color(page, 1)
    live_service.show_scene("red")
    wait_for_color(page, 0)
    expect(page.locator("#predictions .state")).to_contain_text("red")
    expect(page.locator("#predictions .taken")).to_contain_text("Exit 1")
    expect(page.locator("#predictions .explanation")).to_contain_text("Exit 1 was 100% confident")
    expect(page.locator("#events li").first).to_contain_text("red")
    expect(page.locator("#charts")).to_contain_text("Steady at 51 °C")
    temperature_chart = page.locator(".chart", has_text="Temperature")
    wait_until(lambda: temperature_chart.locator("canvas").evaluate(HAS_PIXELS))

    def read_hovered_value():
        temperature_chart.locator(".plot").hover()  # Repeated, because a poll redraws the chart.
        return re.search(r"51°C.*\d:\d\d", temperature_chart.text_content(), re.DOTALL)

    wait_until(read_hovered_value)
    assert is_within_viewport(page)

    # `check` would fail if a poll showed the old mode between the click and the reload.
    page.get_by_role("radio", name="full").click()
    expect(page.locator("#reason")).to_have_text("Now full: the config says so.")
    expect(page.get_by_role("radio", name="full")).to_be_checked()
    assert load_config(live_service.path).mode == "full"

    page.get_by_role("link", name="Teach").click()
    page.get_by_label("What is in view?").fill("Brick wall")
    page.get_by_label("How many").fill("2")
    page.get_by_role("button", name="Collect").click()
    expect(page.get_by_role("radio", name="Brick wall · 2")).to_be_checked()
    live_service.show_scene("green")
    page.get_by_label("What is in view?").fill("")
    page.get_by_role("button", name="Collect").click()
    expect(page.get_by_role("radio", name="To label · 2")).to_be_checked()
    page.locator("#images li").first.get_by_role("button", name="green").click()
    expect(page.locator("#images li")).to_have_count(1)
    page.get_by_label("Choose a label").select_option("A new label…")
    expect(page.get_by_role("radio", name="moss · 1")).to_be_attached()
    page.get_by_role("switch").click()
    wait_until(lambda: load_config(live_service.path).teaching.keep_unsure == 200)
    expect(page.get_by_role("switch")).to_be_checked()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    with zipfile.ZipFile(download.value.path()) as archive:
        labels = [name.partition("/")[0] for name in archive.namelist()]
    assert labels == ["Brick wall", "Brick wall", "green", "moss"]

    model = write_relabelled_model(tmp_path / "new.edgeexit", ["sky", MARKUP * 3, "brick"])
    page.locator("#upload").set_input_files(model)
    expect(page.locator("#model-status")).to_contain_text("is live")
    expect(page.get_by_role("button", name="Go back to colours.edgeexit")).to_be_visible()
    assert is_within_viewport(page)
    page.get_by_role("link", name="Live").click()
    for selector in ("#overlay", "#predictions", "#events"):
        expect(page.locator(selector)).to_contain_text(MARKUP)
    assert is_within_viewport(page)

    page.get_by_role("button", name="Log out").click()
    expect(page.get_by_label("Password")).to_be_visible()
    assert errors == []
    assert all(
        url.startswith((base_url, "data:")) and not url.endswith("/x") for url in requested_urls
    )


def test_page_cross_origin_reads_and_writes_are_rejected(live_service, page):
    class BlankPageHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    send_requests = """async (baseUrl) => {
        const imageLoad = new Promise((onload, onerror) =>
            Object.assign(new Image(), {onload, onerror, src: baseUrl + "api/view.jpg"}));
        const captureRequest = {method: "POST", mode: "no-cors", body: '{"label": "x"}'};
        const modeRequest = {method: "PUT", body: '{"mode": "pause"}'};
        const results = Promise.allSettled([
            imageLoad, fetch(baseUrl + "api/view"),
            fetch(baseUrl + "api/capture", captureRequest),
            fetch(baseUrl + "api/mode", modeRequest),
        ]);
        // page.evaluate has no timeout of its own.
        const timeout = new Promise((_, reject) => setTimeout(reject, 60000, "timed out"));
        return (await Promise.race([results, timeout])).map((result) => result.status);
    }"""
    base_url = f"http://127.0.0.1:{live_service.start().port}/"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), BlankPageHandler) as other_server:
        threading.Thread(target=other_server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            page.goto(f"http://127.0.0.1:{other_server.server_port}/")
        finally:
            other_server.shutdown()
    assert page.evaluate(send_requests, base_url) == ["rejected"] * 4
    assert load_config(live_service.path).mode == "auto"
    assert not (live_service.state_dir / "capture.json").exists()
    page.goto(base_url)
    assert page.evaluate(send_requests, base_url) == ["fulfilled"] * 4
