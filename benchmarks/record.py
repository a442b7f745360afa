"""Write a benchmark's results to benchmarks/results/, with the command and the machine that gave them."""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import geolip

RESULTS = Path(__file__).parent / "results"


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def record(name: str, command: str, **results: Any) -> None:
    about = {
        "command": command,
        "hardware": {"processor": processor(), "cores": os.cpu_count(), "system": platform.system()},
        "versions": {"python": platform.python_version(), "geolip": geolip.__version__}
        | {p: version(p) for p in ("torch", "numpy", "pillow")},
    }
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(about | results, indent=1) + "\n")
