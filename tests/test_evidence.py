"""What the pages show is what the benchmarks recorded, and a recorded trial belongs to its code."""

import importlib
import json
import re
import shutil
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("path", sorted((ROOT / "benchmarks" / "results").glob("*.json")), ids=lambda path: path.stem)
def test_a_result_is_of_committed_code(path):
    assert re.fullmatch("[0-9a-f]{7,}", json.loads(path.read_text())["commit"])


def test_the_readme_shows_the_recorded_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "nbs")
    (cell,) = [cell for cell in nbformat.read(ROOT / "nbs" / "index.ipynb", 4).cells if "#| echo: false" in cell.source]
    *steps, shown = cell.source.splitlines()
    exec("\n".join(steps), names := {})
    assert eval(shown, names).data.replace("](", "](nbs/") in (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("edited", ["benchmarks/accuracy.py", "geolip/sphere.py"])
def test_a_cached_trial_does_not_outlive_its_code(edited, tmp_path, monkeypatch):
    for folder in ("benchmarks", "geolip"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("assets", "results"))
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    trials = importlib.import_module("trials")
    monkeypatch.setattr(trials, "__file__", str(tmp_path / "benchmarks" / "trials.py"))
    monkeypatch.setattr(trials.geolip, "__file__", str(tmp_path / "geolip" / "__init__.py"))

    def answer(value):
        return trials.run_trials(tmp_path / "cache", {"trial": lambda: {"value": value}})[0]["value"]

    assert [answer(1), answer(2)] == [1, 1]
    (tmp_path / edited).write_text("changed = True\n")
    assert answer(3) == 3
