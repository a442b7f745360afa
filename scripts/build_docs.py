"""Build the site into `_docs/`: nbdev prepares the notebooks, and Quarto renders them.

    python scripts/build_docs.py                       # everything
    python scripts/build_docs.py tutorial/01 api       # a quick look at the pages whose paths in nbs/ start like this

This stands in for `nbdev_docs`, which hides exported source, drops the prose under a notebook's title, and links every
name to a repository URL. Only notebooks with an `#| exec_doc` cell are run; the rest show their stored outputs.
"""

import argparse
import ast
import html
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import yaml
from api_reference import describe, public_names
from execnb.nbio import mk_cell, read_nb, write_nb
from nbdev import processors
from nbdev.frontmatter import FrontmatterProc
from nbdev.process import NBProcessor

from geolip.viz.interactive import page_script

ROOT = Path(__file__).resolve().parent.parent
NBS = ROOT / "nbs"
FOLDERS = ["tutorial", "guides", "evidence", "internals"]  # in the sidebar's order
HEADINGS = {"viz": "Figures", "train": "Training"}  # where a folder's name would not do
NO_QUARTO = """Building the site needs Quarto, and there is no `quarto` on PATH. Install it in one of these ways:
  - from https://quarto.org/docs/get-started/
  - conda install -c conda-forge quarto   (and keep that environment activated)
  - .ci/install-docs-tools                (Debian, with micromamba)"""

TITLE = re.compile(r"\A(# (.+)\n*(?:>.*\n?)*)")
EXEC_DOC = re.compile(r"^#\| *exec_doc", re.MULTILINE)
IMAGE = re.compile(r'!\[([^]"]+)\]\([^)]*\)(?!\{)')  # Quarto makes its text a caption, and leaves no alt text
SRCDOC = re.compile(r'\A<iframe ([^>]*) srcdoc="([^"]*)"></iframe>\Z')
# Fenced code, headings and links are matched first, so that a name inside one of them is passed over.
MENTION = re.compile(r"^```(?s:.*?)^```|^#.*|\[[^\]]*\]\([^)]*\)|`(?:geolip\.)?(\w+)(?:\(\))?`", re.MULTILINE)


@dataclass(frozen=True)
class Page:
    "A notebook, as the rest of the site refers to it."

    file: str  # Its path in nbs/
    title: str
    module: str | None

    @classmethod
    def read(cls, path: Path) -> "Page":
        cells = read_nb(path).cells
        if not (title := TITLE.match(cells[0].source)):
            raise ValueError(f"{path.name} must start with a `# Title` cell")
        modules = [m[1] for cell in cells if (m := re.match(r"#\| *default_exp +(\S+)", cell.source))]
        return cls(path.relative_to(NBS).as_posix(), title[2], modules[0] if modules else None)

    @property
    def html(self) -> str:
        return re.sub(r"(^|/)\d+_", r"\1", self.file).removesuffix(".ipynb").lower() + ".html"

    @property
    def label(self) -> str:
        "Its name in the sidebar, where the lessons are numbered."
        number = re.match(r"tutorial/0?(\d+)", self.file)
        return "Start here" if self.file == "index.ipynb" else f"{number[1]} · {self.title}" if number else self.title

    @property
    def folders(self) -> tuple[str, ...]:
        return Path(self.file).parent.parts

    @property
    def order(self) -> tuple[int, tuple[str, ...], str]:
        return FOLDERS.index(self.folders[0]) if self.folders else -1, self.folders, self.file


def heading(folder: str) -> str:
    return HEADINGS.get(folder, folder.capitalize())


def notebooks() -> list[Path]:
    return sorted(path for path in NBS.rglob("[!_.]*.ipynb") if ".ipynb_checkpoints" not in path.parts)


def html_of(output: dict[str, Any]) -> str:
    "The HTML that a cell's output shows, if any."
    return "".join(output.get("data", {}).get("text/html", ""))


def process(nb: Any, folder: Path, steps: list[Any]) -> None:
    "Run the imports, exports and `#| exec_doc` cells of `nb`, if it has any of the last, and then apply `steps`."
    os.chdir(folder)
    nb.has_docs_ = any(EXEC_DOC.search(cell.source) for cell in nb.cells)
    this = sys.modules["__main__"]
    try:
        NBProcessor(
            nb=nb, procs=[processors.populate_language, *[processors.exec_show_docs] * nb.has_docs_, *steps]
        ).process()
    finally:
        sys.modules["__main__"] = this  # IPython puts its own there, where the worker could not find its next job
    nb.metadata.pop("widgets", None)


def defined_in(cell: Any) -> list[str]:
    "The names that a code cell defines at its top level."
    names = []
    for node in cell.parsed_() or []:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            stored = [n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
            names += [n.id for n in stored]
    return list(dict.fromkeys(names))


class Presenter:
    "The last of the nbdev processors: it lays out each cell of `page` for reading."

    def __init__(self, page: Page, homes: dict[str, Page]) -> None:
        self.page, self.homes = page, homes
        self.held: list[str] = []

    def __call__(self, cell: Any) -> None:
        if cell.cell_type == "markdown":
            cell.source = MENTION.sub(self._link, cell.source)
            cell.source = IMAGE.sub(r'\g<0>{fig-alt="\1"}', cell.source)
        if cell.cell_type != "code":
            return
        nodes = cell.parsed_()
        if cell.directives_.keys() & {"hide", "default_exp"}:
            cell.source = None
        elif nodes and all(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes):
            whose = "module" if "export" in cell.directives_ else "examples"
            cell.source = f'#| code-fold: true\n#| code-summary: "Imports for the {whose}"\n{cell.source}'
        elif cell.directives_.keys() & {"export", "exports", "exporti"}:
            self._show_source(cell)
        if "outputs" in cell:
            cell.outputs = [output for output in cell.outputs if output.get("data", True)]
            for output in cell.outputs:
                self._hold_html(output, " ".join(cell.directives_.get("fig-alt:", [])).strip('"'))

    def _link(self, mention: re.Match[str]) -> str:
        home = self.homes.get(mention[1])
        return mention[0] if home in (None, self.page) else f"[{mention[0]}](/{home.file}#src-{mention[1]})"

    def _show_source(self, cell: Any) -> None:
        public = [name for name in defined_in(cell) if self.homes.get(name) == self.page]
        links = " ".join(f"[[{name}](/api.qmd#{name})]{{#src-{name}}}" for name in public)
        path = f"geolip/{self.page.module}".replace(".", "/")
        cell.source = f"::: {{.exported}}\n{path}.py {links}\n\n``````python\n{cell.source}\n``````\n:::"
        cell.cell_type = "markdown"
        del cell["outputs"], cell["execution_count"]

    def _hold_html(self, output: dict[str, Any], alt: str) -> None:
        "Keep HTML outputs from Quarto, which is slow on large ones and would load RequireJS from another host."
        if markup := html_of(output):
            output["data"] = {"text/markdown": [f"```{{=html}}\n<!--held {len(self.held)}-->\n```"]}
            self.held.append(markup.replace("<figure ", f'<figure aria-label="{html.escape(alt)}" ', 1))


def prepare(page: Page, homes: dict[str, Page], project: Path) -> list[str]:
    "Write `page` into `project` for Quarto, and return the HTML outputs that were held back from it."
    nb = read_nb(NBS / page.file)
    _, head, _, opening = TITLE.split(nb.cells[0].source)
    summary = " ".join(line.lstrip("> ") for line in head.splitlines()[1:]).strip()
    title = f"# {page.title}\n\n> {summary}" if summary else f"# {page.title}"
    nb.cells[:1] = [mk_cell(title, "markdown"), mk_cell(opening, "markdown")]
    presenter = Presenter(page, homes)
    steps = [FrontmatterProc, processors.strip_ansi, processors.hide_line, processors.clean_magics, presenter]
    process(nb, (NBS / page.file).parent, steps)
    write_nb(nb, project / page.file)
    return presenter.held


def unframe(markup: str, path: Path) -> str:
    "If `markup` is a frame that holds a whole page, move that page to `path`, to be linked to and loaded when seen."
    if not (frame := SRCDOC.match(markup)):
        return markup
    path.write_text(html.unescape(frame[2]), encoding="utf-8")
    link = f'<p><a href="{path.name}">Open this page on its own</a></p>'
    return f'{link}<iframe {frame[1]} loading="lazy" src="{path.name}"></iframe>'


def sidebar(pages: list[Page], depth: int = 0) -> list[Any]:
    "The contents of Quarto's sidebar: the notebooks in order, in a section for each folder."
    contents: list[Any] = []
    for folder, members in groupby(pages, lambda page: page.folders[depth : depth + 1]):
        if folder:
            contents.append({"section": heading(*folder), "contents": sidebar(list(members), depth + 1)})
        else:
            contents += [{"text": page.label, "href": page.file} for page in members]
    return contents


def api_page(homes: dict[str, Page]) -> str:
    "Every public name, with links to where it is explained and to the names that go with it."
    header = {
        "title": "API reference",
        "description": "Everything that geolip offers, in the order of the tutorial and then by subject.",
        "body-classes": "api",
        "toc-depth": 3,
    }
    texts = {name: describe(name, page.module) for name, page in homes.items()}
    # A lower-case name such as `angle` or `load` is often just a word, so it counts only where it is set as code.
    uses = {name: {a or b for a, b in re.findall(r"`(\w+)`(?!\n:)|\b([A-Z]\w+)", text)} for name, text in texts.items()}

    def link(mention: re.Match[str]) -> str:
        is_parameter = mention.string.startswith("\n:", mention.end())
        return f"[{mention[0]}](#{mention[1]})" if mention[1] in homes and not is_parameter else mention[0]

    parts, section = [f"---\n{yaml.safe_dump(header)}---"], None
    for name, page in sorted(homes.items(), key=lambda item: item[1].order):
        if heading(page.folders[-1]) != section:
            section = heading(page.folders[-1])
            parts.append(f"## {section}")
        verb = "Taught" if page.folders == ("tutorial",) else "Defined"
        taught = f"[{verb} in [{page.title}]({page.file}#src-{name}).]{{.taught}}"
        parts += [f"### {name} {{#{name}}}", taught, MENTION.sub(link, texts[name])]
        related = [n for n in homes if n != name and (homes[n] == page or n in uses[name] or name in uses[n])]
        if related:
            parts.append("[See also " + ", ".join(f"[{other}](#{other})" for other in related) + ".]{.related}")
    return "\n\n".join(parts) + "\n"


def index_api(site: Path) -> None:
    "Quarto's search knows only sections. Give it each API entry, titled with its name, so that it is found first."
    index, page = site / "search.json", (site / "api.html").read_text(encoding="utf-8")
    entries = [e for e in json.loads(index.read_text(encoding="utf-8")) if not e["href"].startswith("api.html")]
    for name, body in re.findall(r'<section id="(\w+)" class="level3">(.*?)</section>', page, re.DOTALL):
        text, href = " ".join(html.unescape(re.sub(r"<[^>]*>", "", body)).split()), f"api.html#{name}"
        entry = {"objectID": href, "href": href, "title": name, "section": name, "text": text}
        entries.insert(0, entry)  # of two exact matches, the earlier wins
    index.write_text(json.dumps(entries), encoding="utf-8")


def build(only: list[str], out: Path, workers: int) -> None:
    pages = sorted(map(Page.read, notebooks()), key=lambda page: page.order)
    if clashes := [name for name, count in Counter(page.html for page in pages).items() if count > 1]:
        raise ValueError(f"two notebooks would both become {clashes[0]}; rename one")
    by_module = {page.module: page for page in pages}
    homes = {name: by_module[module] for name, module in public_names().items()}
    pages = [page for page in pages if page.file.startswith(tuple(only or [""]))]

    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch) / "nbs"
        shutil.copytree(NBS, project, ignore=shutil.ignore_patterns("*.ipynb", ".*", "__pycache__"))
        shutil.copy(ROOT / "_quarto.yml", scratch)
        (project / "site/figures.js").write_text(page_script(), encoding="utf-8")
        navigation = {"website": {"sidebar": {"contents": [*sidebar(pages), "api.qmd"]}}}
        (project / "sidebar.yml").write_text(yaml.safe_dump(navigation), encoding="utf-8")
        (project / "api.qmd").write_text(api_page(homes if not only or "api" in only else {}), encoding="utf-8")

        os.environ["GEOLIP_STATIC_FIGURES"] = "1"
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores
        with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
            held = list(pool.map(partial(prepare, homes=homes, project=project), pages))
        subprocess.run(["quarto", "render", "--no-execute"], cwd=project, check=True)

        for page, outputs in zip(pages, held, strict=True):
            path = project / "_docs" / page.html
            pieces = re.split(r"<!--held (\d+)-->", path.read_text(encoding="utf-8"))
            pieces[1::2] = [unframe(outputs[int(n)], path.with_stem(f"{path.stem}-{n}")) for n in pieces[1::2]]
            path.write_text("".join(pieces), encoding="utf-8")
        index_api(project / "_docs")
        shutil.rmtree(out, ignore_errors=True)
        shutil.move(project / "_docs", out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help="build just the pages whose paths in nbs/ start with one of these")
    parser.add_argument("--workers", type=int, default=min(4, os.cpu_count() or 1), help="notebooks to run at once")
    args = parser.parse_args()
    if not shutil.which("quarto"):
        sys.exit(NO_QUARTO)
    build(args.only, ROOT / "_docs", args.workers)
    print("To read the site: python -m http.server --bind 127.0.0.1 --directory _docs")


if __name__ == "__main__":
    main()
