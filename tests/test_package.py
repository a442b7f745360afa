import ast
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


def modules_in_reading_order():
    found = (re.search(r"#\| default_exp ([\w.]+)", path.read_text()) for path in sorted(ROOT.glob("nbs/*.ipynb")))
    return [match[1] for match in found if match]


def imports_of(module):
    tree = ast.parse((ROOT / "geolip" / f"{module.replace('.', '/')}.py").read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level and node.names[0].name != "__version__":
            yield ".".join([*module.split(".")[: -node.level], node.module or node.names[0].name])


def test_a_module_imports_only_earlier_ones():
    order = modules_in_reading_order()
    assert "rules" in set(imports_of("sphere"))
    assert not [
        (module, other) for k, module in enumerate(order) for other in imports_of(module) if other not in order[:k]
    ]


def test_tethergate_needs_nothing_from_geolip():
    half = {"rules", "tethergate", "gating", "controller"}
    assert {other for module in half for other in imports_of(module)} <= half


def test_every_public_name_exists_and_has_a_docstring():
    for name in geolip.__all__:
        value = getattr(geolip, name)
        assert not callable(value) or value.__doc__, name


def test_the_layers_load_no_plotting_or_data_library():
    script = "import sys, geolip; geolip.GeoLIPImageEncoder, geolip.Gated; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"matplotlib", "plotly", "ipywidgets", "torchvision", "PIL", "nbdev"} & set(loaded)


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
