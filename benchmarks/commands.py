"""How long each command takes on the bundled sample, start-up included.

    python benchmarks/commands.py

It needs the `onnx` extra. Each command runs once.
"""

import json
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image
from record import record

import geolip

COMMANDS = [
    "--help",
    "train --out sample",
    "evaluate sample",
    "predict sample many/0.png",
    "predict sample many",
    "inspect sample",
    "export sample --out sample.pt2",
    "export sample --out sample.onnx",
]
PROGRAMS = [
    "import torch",
    "import geolip",
    "import geolip; geolip.GeoLIPImageEncoder(n_anchors=2048)",
    'import geolip; geolip.load("sample")',
]


def write_images() -> None:
    Path("many").mkdir()
    for k, pixels in enumerate(geolip.load_data().train.x):
        Image.fromarray(pixels[..., 0]).save(f"many/{k}.png")


def time_python(code: str) -> dict:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True)
    return {"command": f"python -c '{code}'", "seconds": round(time.perf_counter() - start, 2)}


def time_command(words: list[str]) -> dict:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "geolip", *words], check=True, capture_output=True)
    row = {"command": " ".join(["geolip", *words]), "seconds": round(time.perf_counter() - start, 2)}
    if words[0] == "train":
        last = Path(words[words.index("--out") + 1], "metrics.jsonl").read_text().splitlines()[-1]
        row["accuracy"] = json.loads(last)["accuracy"]
    return row


def main() -> None:
    with TemporaryDirectory() as folder, chdir(folder):
        write_images()
        rows = [time_command(command.split()) for command in COMMANDS]
        rows += [time_python(code) for code in PROGRAMS]
    record("commands", "python benchmarks/commands.py", rows=rows)


if __name__ == "__main__":
    main()
