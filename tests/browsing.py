"""Headless Chromium that can reach one server on loopback, and keeps a list of whatever goes wrong."""

import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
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
SCREENS = {"desktop": {"width": 1280}, "phone": {"width": 390, "touch": True}}

# What a plot draws: typed arrays come back as lists.
DRAWN = """plot => plot._fullData.map(trace => Object.fromEntries(
    ["name", "x", "y", "z"].map(key => [key, key === "name" ? trace.name : Array.from(trace[key] ?? [])])))"""
# Where the camera of each of its globes stands.
EYES = """plot => Object.keys(plot.layout).filter(key => key.startsWith("scene"))
    .map(key => Object.values(plot._fullLayout[key]._scene.getCamera().eye))"""
# The size, as it appears on the screen, of its smallest text.
SMALLEST_TEXT = """plot => Math.min(...[...plot.querySelectorAll("text, tspan")].filter(text => text.textContent.trim())
    .map(text => [parseFloat(getComputedStyle(text).fontSize), text.getScreenCTM()])
    .map(([size, matrix]) => size * Math.hypot(matrix.a, matrix.b)))"""


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@contextmanager
def served(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def drawn(figure):
    "Scroll to an explorer, wait until it has drawn itself, and return its plot."
    figure.locator(".plot").wait_for(state="attached")
    middle(figure)
    figure.and_(figure.page.locator("[data-row]")).wait_for()
    return figure.locator(".plot")


def change(figure, action):
    "Do `action`, and wait until `figure` has drawn another setting."
    row = figure.get_attribute("data-row")
    action()
    figure.page.wait_for_function("([root, row]) => root.dataset.row !== row", arg=[figure.element_handle(), row])


def middle(locator):
    "Scroll `locator` to the middle of the screen, and say where its own middle then is."
    locator.evaluate("node => node.scrollIntoView({block: 'center', behavior: 'instant'})")
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def drag(page, start, right, down):
    "Drag with a finger if the page has touch, and otherwise with the mouse."
    path = [{"x": start[0] + right * i / 6, "y": start[1] + down * i / 6} for i in range(7)]
    if page.evaluate("navigator.maxTouchPoints"):
        send = partial(page.context.new_cdp_session(page).send, "Input.dispatchTouchEvent")
        for i, point in enumerate(path):
            send({"type": "touchMove" if i else "touchStart", "touchPoints": [point]})
        page.wait_for_timeout(200)  # a finger that has come to rest flings nothing
        send({"type": "touchEnd", "touchPoints": []})
    else:
        page.mouse.move(**path[0])
        page.mouse.down()
        page.mouse.move(**path[-1], steps=6)
        page.mouse.up()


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
