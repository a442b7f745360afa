"""The gate explorer in a real JupyterLab: browser, server, kernel and back."""

import json
import os
import re
import secrets
import subprocess
import sys
import time

import nbformat
import pytest
from browsing import chromium, watched_page

from geolip.viz.gates import explore_gate

pytestmark = pytest.mark.slow

CURVES = "plot => plot._fullData.map(trace => Array.from(trace.y ?? []))"


@pytest.fixture
def lab(tmp_path):
    "The address and token of a JupyterLab on loopback, with its own settings and one notebook."
    cell = nbformat.v4.new_code_cell("from geolip.viz.gates import explore_gate\nexplore_gate()")
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata=kernel), tmp_path / "gate.ipynb")
    token, log = secrets.token_hex(16), tmp_path / "lab.log"
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    env = os.environ | {name: str(tmp_path / name) for name in folders} | {"JUPYTER_TOKEN": token}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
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


def test_a_slider_redraws_the_gate_explorer(lab):
    origin, token = lab
    twin = explore_gate()
    slider = twin.controls["wd"]
    slider.index = 0

    with chromium() as browser, watched_page(browser, origin) as (page, faults):
        page.goto(f"/lab/tree/gate.ipynb?token={token}")
        page.get_by_text(re.compile(r"\| Idle")).wait_for()
        page.locator(".jp-CodeCell .cm-content").first.press("Control+Enter")
        plot = page.locator(".js-plotly-plot")
        plot.locator(".scatterlayer .trace").first.wait_for()
        before = plot.evaluate(CURVES)
        fills = "plot => Math.abs(plot._fullLayout.width - plot.closest('.widget-vbox').clientWidth) < 20"
        page.wait_for_function(fills, arg=plot.element_handle(), timeout=20_000)

        control = page.locator(".widget-slider", has_text=slider.description)
        handle = control.locator(".noUi-handle")
        handle.drag_to(control.locator(".widget-label"))  # past the left end
        changed = f"([plot, before]) => JSON.stringify(({CURVES})(plot)) !== JSON.stringify(before)"
        page.wait_for_function(changed, arg=[plot.element_handle(), before])

        assert control.locator(".widget-readout").text_content() == slider.label
        for drawn, trace in zip(plot.evaluate(CURVES), twin.figure.data, strict=True):
            if trace.visible is not False and trace.y is not None:
                assert drawn == pytest.approx(list(trace.y), abs=1e-3, nan_ok=True), trace.name
    assert [fault for fault in faults if fault.startswith(("outside", "exception"))] == []
