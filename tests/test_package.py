import ast
import graphlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import geolip

ROOT = Path(__file__).parents[1]


PACKAGE = ROOT / "geolip"
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("[!_]*.py")}
BASE = {"checks", "precision", "layer", "messages"}
LEVELS = {"data": 2, "train": 3, "viz": 4, "report": 5, "cli": 6}  # the base is at 0, and the methods are at 1


def imports_in(source, module):
    """The package's modules that `source` imports, in whichever way it spells them."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = f"geolip.{module}".split(".")[: -node.level] if node.level else []
            stem = ".".join([*start, *filter(None, [node.module])])
            names += [stem, *(f"{stem}.{alias.name}" for alias in node.names)]
    inside = [name.removeprefix("geolip.") for name in names if name.startswith("geolip.")]
    homes = [getattr(geolip, name).__module__.removeprefix("geolip.") for name in inside if name in geolip.__all__]
    return {name for name in inside + homes if name in MODULES}


def imports_of(module):
    return imports_in(MODULES[module].read_text(encoding="utf-8"), module)


def level(module):
    return 0 if module in BASE else LEVELS.get(module.partition(".")[0], 1)


@pytest.mark.parametrize(
    "line",
    [
        "from ..sphere import slerp",
        "from .. import sphere",
        "from geolip.sphere import slerp",
        "from geolip import sphere",
        "from geolip import slerp",
        "import geolip.sphere",
    ],
)
def test_every_spelling_of_an_import_is_seen(line):
    assert imports_in(line, "train.fit") == {"sphere"}


def test_imports_run_down_the_layers_and_never_in_a_circle():
    graph = {module: imports_of(module) for module in MODULES}
    assert not [(module, other) for module in graph for other in graph[module] if level(other) > level(module)]
    graphlib.TopologicalSorter(graph).prepare()


def test_a_lesson_imports_no_later_lesson():
    found = (re.search(r"#\| default_exp ([\w.]+)", path.read_text()) for path in sorted(ROOT.glob("nbs/tutorial/*")))
    order = [match[1] for match in found if match]
    assert len(order) > 10
    assert not [module for k, module in enumerate(order) if imports_of(module) & set(order[k:])]


def test_data_knows_nothing_of_models():
    assert {level(other) for module in MODULES if level(module) == 2 for other in imports_of(module)} == {0, 2}


def test_tethergate_needs_nothing_from_geolip():
    half = {module for module in MODULES if "gat" in module and level(module) == 1} | {"controller", "adapters"}
    assert {other for module in half for other in imports_of(module)} <= half | BASE


def test_every_public_name_exists_and_has_a_docstring():
    for name in geolip.__all__:
        value = getattr(geolip, name)
        assert not callable(value) or value.__doc__, name


def test_the_layers_load_no_plotting_or_data_library():
    script = "import sys, geolip; geolip.GeoLIPImageEncoder, geolip.Gated; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"matplotlib", "plotly", "ipywidgets", "torchvision", "PIL", "sklearn", "timm", "nbdev"} & set(loaded)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_works_without_nbdev(source, tmp_path):
    def run(*command, **options):
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    copy, site = tmp_path / "copy", tmp_path / "site"
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    if source == "wheel":
        run(sys.executable, "-m", "build", cwd=copy)  # by way of the source distribution
        (target,) = copy.glob("dist/*.whl")
    else:
        for words in ("init", "add -A", "-c user.name=test -c user.email=test@example.org commit -m copy"):
            run("git", *words.split(), cwd=copy)
        target = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, target)
    (site / "sitecustomize.py").write_text("import sys; sys.modules.update(nbdev=None, execnb=None)")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}

    assert run(sys.executable, "-c", "import geolip; print(geolip.__file__)", **outside).startswith(str(site))
    run(site / "bin" / "geolip", "train", "--out", "run", "--epochs", "1", **outside)
    sample = geolip.load_data()
    Image.fromarray(sample.val.x[sample.val.y == 1][0, ..., 0]).save(tmp_path / "photo.png")
    assert (
        json.loads(run(site / "bin" / "geolip", "predict", "run", "photo.png", "--json", **outside))["label"]
        == "Trouser"
    )
    run(site / "bin" / "geolip", "inspect", "run", "--out", "report.html", **outside)
    assert "Trouser" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_every_requirement_of_users_has_a_floor():
    lines = re.findall(r"^(?:requirements|extra_adapters|extra_onnx) = (.+)", (ROOT / "settings.ini").read_text(), re.M)
    assert len(lines) == 3 and not [name for line in lines for name in line.split() if ">=" not in name]
