"""Store a still picture as the output of each interactive cell, so that its notebook can be read on GitHub.

    python scripts/draw_stills.py                                  # every notebook
    python scripts/draw_stills.py nbs/tutorial/03_anchors.ipynb    # or just these

Each notebook runs as it does for the site, and Chromium photographs what its `#| exec_doc` cells show.
"""

import argparse
import base64
import io
import os
import shutil
import sys
from pathlib import Path

import nbformat
from build_docs import EXEC_DOC, NBS, html_of, notebooks, process
from execnb.nbio import read_nb
from PIL import Image
from playwright.sync_api import Browser, sync_playwright

from geolip.viz.interactive import page_script

FLAGS = ["--disable-background-networking", "--enable-unsafe-swiftshader"]  # the second gives WebGL without a GPU
WIDTH = 760


def photograph(browser: Browser, markup: str) -> str:
    "A small PNG, in base64, of a figure as it opens, or of the top of a page in a frame."
    page = browser.new_page(viewport={"width": WIDTH, "height": 900}, offline=True)
    page.set_default_timeout(120_000)
    page.set_content(f'<!doctype html><body style="margin: 0">{markup}')
    if page.locator("iframe").count():
        page.frame_locator("iframe").locator(".main-svg").first.wait_for(state="attached")
        subject = page.locator("iframe")
    else:
        page.add_script_tag(content=page_script())
        page.add_script_tag(path=NBS / "site/explorer.js")
        subject = page.locator("figure[data-row] .plot")
    picture = Image.open(io.BytesIO(subject.screenshot())).convert("RGB")
    page.close()
    # An octree keeps rare colours, and a median cut tells common ones apart, such as a pale globe and the page.
    rare, common = picture.quantize(128, Image.Quantize.FASTOCTREE), picture.quantize(32, Image.Quantize.MEDIANCUT)
    rare.putpalette((common.getpalette() or [])[: 3 * 32] + (rare.getpalette() or [])[: 3 * 128])
    picture.quantize(palette=rare, dither=Image.Dither.NONE).save(png := io.BytesIO(), "PNG", optimize=True)
    return base64.b64encode(png.getvalue()).decode()


def refresh(browser: Browser, path: Path) -> None:
    stored, ran = nbformat.read(path, 4), read_nb(path)
    results = list(ran.cells)
    process(ran, path.parent, [])
    for cell, result in zip(stored.cells, results, strict=True):
        if cell.cell_type == "code" and EXEC_DOC.search(cell.source):
            figures = [markup for output in result.outputs if (markup := html_of(output))]
            stills = [nbformat.v4.new_output("display_data", {"image/png": photograph(browser, m)}) for m in figures]
            if stills:
                cell.outputs = [output for output in cell.outputs if output.get("name") == "stdout"] + stills
    stored.metadata.pop("widgets", None)
    nbformat.write(stored, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("notebooks", nargs="*", type=lambda name: Path(name).resolve())
    paths = parser.parse_args().notebooks or notebooks()
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        sys.exit("Drawing the stills needs chromium on PATH; .ci/install-docs-tools installs it.")
    os.environ["GEOLIP_STATIC_FIGURES"] = "still"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        for path in paths:
            if any(EXEC_DOC.search(cell.source) for cell in read_nb(path).cells):
                refresh(browser, path)
                print(path.name, f"{path.stat().st_size // 1024} KB", flush=True)


if __name__ == "__main__":
    main()
