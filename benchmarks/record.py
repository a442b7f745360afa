"""Write a benchmark's results to benchmarks/results/, with the command, the commit and the machine that gave them."""

import json
import os
import platform
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results"


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=RESULTS.parents[1], text=True).strip()


# Read as the benchmark starts, since that is when its code is loaded.
EDITED = git("status", "--porcelain", "--", "geolip", "benchmarks/*.py")
COMMIT = git("rev-parse", "--short=7", "HEAD") + " with uncommitted changes" * bool(EDITED)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def record(name: str, command: str, **results: Any) -> None:
    about = {
        "command": command,
        "commit": COMMIT,
        "hardware": {"processor": processor(), "cores": os.cpu_count(), "system": platform.system()},
        "versions": {"python": platform.python_version()} | {p: version(p) for p in ("torch", "numpy", "pillow")},
    }
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(about | results, indent=1) + "\n")
