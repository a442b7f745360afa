"""What the notebooks store and say about their pictures, for readers on GitHub and for those who cannot see them."""

import json
import re
from pathlib import Path

import pytest

NBS = Path(__file__).parent.parent / "nbs"
NOTEBOOKS = sorted(
    path.relative_to(NBS).as_posix() for path in NBS.rglob("[!.]*.ipynb") if "/." not in str(path.relative_to(NBS))
)
DRAWS = re.compile(r"(?<!plt\.)\b(explore_\w+|plot_sphere|plot_gate_history|show|inspect|Explorer)\(")


def code_cells(name):
    "The source of each code cell, and the pictures that it stores, in base64."
    for cell in json.loads((NBS / name).read_text(encoding="utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            data = [item for output in cell["outputs"] for item in output.get("data", {}).items()]
            yield "".join(cell["source"]), ["".join(value) for kind, value in data if kind.startswith("image/")]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_an_interactive_cell_keeps_a_small_still(name):
    for source, pictures in code_cells(name):
        if "#| exec_doc" in source and DRAWS.search(source):
            assert pictures, f"run `make stills NBS=nbs/{name}` for this cell:\n{source}"
            assert all(len(picture) < 100_000 for picture in pictures)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_picture_has_alt_text(name):
    assert [source for source, pictures in code_cells(name) if pictures and "#| fig-alt:" not in source] == []
