"""Read what the scripts in benchmarks/ recorded, for the pages that show it."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from IPython.display import Markdown


def results(name: str) -> dict[str, Any]:
    return json.loads((Path(__file__).parents[2] / "benchmarks" / "results" / f"{name}.json").read_text())


def origin(source: dict[str, Any]) -> str:
    "The command, the commit and the machine that gave a result."
    machine = "{processor}, {cores} cores".format(**source["hardware"])
    return f"`{source['command']}` at commit {source['commit']}; {machine}, torch {source['versions']['torch']}."


def table(source: dict[str, Any], head: Sequence[str], rows: Iterable[Sequence[Any]]) -> Markdown:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in [head, ["---"] * len(head), *rows]]
    return Markdown("\n".join(lines) + "\n\n" + origin(source))
