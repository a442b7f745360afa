"""Headless Chromium that can reach one server on loopback, and keeps a list of whatever goes wrong."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--enable-unsafe-swiftshader",  # WebGL without a GPU
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.fail("these tests need chromium on PATH; .ci/install-docs-tools installs it")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
        yield browser
        browser.close()


@contextmanager
def watched_page(browser, origin, width=1280, touch=False):
    "A page, and its growing list of faults. A request to anywhere but `origin` is stopped and counts as one."
    faults = []

    def outside(url):
        return urlsplit(url).scheme not in ("data", "blob") and urlsplit(url).netloc != urlsplit(origin).netloc

    def stop(route):
        faults.append(f"outside request: {route.request.url}")
        route.abort()

    screen = {"viewport": {"width": width, "height": 900}, "has_touch": touch, "is_mobile": touch}
    context = browser.new_context(base_url=origin, service_workers="block", **screen)
    context.route(outside, stop)
    context.set_default_timeout(60_000)
    page = context.new_page()
    page.on("console", lambda message: message.type == "error" and faults.append(f"console: {message.text}"))
    page.on("pageerror", lambda error: faults.append(f"exception: {error.message}"))
    page.on("response", lambda reply: reply.status >= 400 and faults.append(f"{reply.status}: {reply.url}"))
    try:
        yield page, faults
    finally:
        context.close()
