"""Explorers in a real JupyterLab, with ipywidgets 7 (as in Colab) and 8: browser, server, kernel and back."""

import json
import os
import re
import secrets
import subprocess
import sys
import time

import nbformat
import numpy as np
import pytest
from browsing import DRAWN, EYES, SCREENS, SMALLEST_TEXT, chromium, drag, middle, watched_page

from geolip.viz.gates import explore_gate

pytestmark = pytest.mark.slow

WIDGETS_7 = ["ipywidgets==7.7.1", "jupyterlab_widgets==1.1.11", "ipython_genutils"]
CELLS = [
    "import ipywidgets, geolip\nprint('ipywidgets', ipywidgets.__version__)\ngeolip.explore_gate()",
    "geolip.explore_constellation()",
    "geolip.plot_sphere()",
]


@pytest.fixture(scope="module")
def widgets_7(tmp_path_factory):
    "The environment variables that put ipywidgets 7, installed in a folder of its own, before the one that we have."
    folder = tmp_path_factory.mktemp("ipywidgets7")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, *WIDGETS_7], check=True
    )
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "JUPYTER_PATH": str(folder / "share/jupyter")}


@pytest.fixture
def lab(tmp_path, version, request):
    "The address and token of a JupyterLab on loopback, with its own settings and one notebook."
    cells = [nbformat.v4.new_code_cell(source) for source in CELLS]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "gate.ipynb")
    token, log = secrets.token_hex(16), tmp_path / "lab.log"
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    env = os.environ | {name: str(tmp_path / name) for name in folders} | {"JUPYTER_TOKEN": token}
    env |= request.getfixturevalue("widgets_7") if version == 7 else {}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
        # JupyterLab would otherwise ask other hosts for news, updates and extensions.
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    with log.open("w") as output:
        command = [sys.executable, "-m", "jupyterlab", *options]
        server = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while "is running at" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        (info,) = (tmp_path / "JUPYTER_RUNTIME_DIR").glob("jpserver-*.json")
        yield f"http://127.0.0.1:{json.loads(info.read_text())['port']}", token
    finally:
        server.terminate()
        server.wait(60)


def command(page, name):
    page.evaluate("async name => void await jupyterapp.commands.execute(name)", name)


def expect_drawn(plot, figure):
    "Wait until `plot` has the title of `figure`, and compare their data."
    titled = "([plot, title]) => (plot._fullLayout && plot.layout.title?.text || '').replaceAll('<br>', ' ') === title"
    plot.page.wait_for_function(titled, arg=[plot.element_handle(), figure.layout.title.text or ""])
    for drawn, trace in zip(plot.evaluate(DRAWN), figure.data, strict=True):
        assert drawn["y"] == pytest.approx(list(trace.y), abs=1e-3, nan_ok=True), trace.name


@pytest.mark.parametrize(("version", "screen"), [(8, "desktop"), (7, "desktop"), (8, "phone")])
def test_explorers_redraw_without_errors_and_survive_a_reload(lab, version, screen):
    origin, token = lab
    twin = explore_gate()
    with chromium() as browser, watched_page(browser, origin, **SCREENS[screen]) as (page, faults):
        page.set_default_timeout(180_000)
        errors = []  # what the kernel reports, and JupyterLab would put in its log console

        def listen(frame):
            text = frame.decode(errors="ignore") if isinstance(frame, bytes) else frame
            errors.extend(re.findall(r'"(?:evalue|name": "stderr)".{0,400}', text))

        page.on("websocket", lambda socket: socket.on("framereceived", listen))
        page.goto(f"/{'lab' if screen == 'desktop' else 'doc'}/tree/gate.ipynb?token={token}")
        page.get_by_text(re.compile(r"\| Idle")).wait_for(state="attached")
        if page.evaluate("!jupyterapp.shell.leftCollapsed"):
            command(page, "application:toggle-left-area")
        command(page, "notebook:run-cell")
        page.get_by_text(f"ipywidgets {version}.").wait_for()
        gate, constellation, sphere = (page.locator(".jp-CodeCell").nth(i) for i in range(3))
        plot = gate.locator(".js-plotly-plot")
        expect_drawn(plot, twin.figure)
        fills = "plot => Math.abs(plot._fullLayout.width - plot.closest('.widget-vbox').clientWidth) < 20"
        page.wait_for_function(fills, arg=plot.element_handle())
        assert plot.evaluate(SMALLEST_TEXT) >= 11

        gate.get_by_role("button", name="collapse").click()
        twin.preset.value = "collapse"
        expect_drawn(plot, twin.figure)
        command(page, "docmanager:save")
        page.reload()
        expect_drawn(plot, twin.figure)

        handle = ".noUi-handle, .ui-slider-handle"
        gate.locator(handle).first.press("ArrowRight")
        twin.controls["wd"].index = 1
        expect_drawn(plot, twin.figure)
        assert gate.locator(".widget-readout").first.text_content() == "0.5"

        page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 1")
        command(page, "notebook:run-cell")
        plot = constellation.locator(".js-plotly-plot")
        start, before = middle(plot.locator(".gl-container canvas").first), plot.evaluate(EYES)
        drag(page, start, 100, 0)
        point = plot.evaluate(DRAWN)[1]["x"][0]
        constellation.locator(handle).first.press("ArrowRight")
        page.wait_for_function("([plot, x]) => plot._fullData[1].x[0] !== x", arg=[plot.element_handle(), point])
        (x, y, _), (x0, y0, _) = plot.evaluate(EYES)[0], before[0]
        assert np.arctan2(y0, x0) - np.arctan2(y, x) == pytest.approx(100 / 130, abs=0.02)

        # A figure without controls, which plotly's own renderer draws.
        page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 2")
        command(page, "notebook:run-cell")
        sphere.locator(".jp-RenderedHTML").wait_for(state="attached")
        plot, globe = sphere.locator(".js-plotly-plot"), sphere.locator(".gl-container canvas").first
        start, top, before = middle(globe), globe.bounding_box()["y"], plot.evaluate(EYES)
        if screen == "desktop":
            page.mouse.move(*start)
            page.mouse.wheel(0, -200)
        else:
            drag(page, start, 15, 200)
        scrolled = "([globe, top]) => globe.getBoundingClientRect().y > top + 150"
        page.wait_for_function(scrolled, arg=[globe.element_handle(), top])
        np.testing.assert_allclose(plot.evaluate(EYES), before, atol=1e-6)
        drag(page, middle(globe), 100, 0)
        # A mouse is left to plotly, which decides how far the globe turns.
        turned = f"([plot, eye]) => Math.hypot(...({EYES})(plot)[0].map((x, i) => x - eye[i])) > 0.2"
        page.wait_for_function(turned, arg=[plot.element_handle(), before[0]])
    # JupyterLab opens a control channel before ipywidgets is imported, and the kernel complains of it by name or by its
    # id. Those ids have dashes; ours do not.
    theirs = r"No such comm(: \w{8}-| target registered: jupyter\.widget\.control)"
    assert [error for error in errors if not re.search(theirs, error)] == []
    assert [fault for fault in faults if fault.startswith(("outside", "exception"))] == []
