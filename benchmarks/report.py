"""Time and peak memory of the report on 100,000 labelled embeddings of 384 numbers.

    python benchmarks/report.py

A fresh process imports geolip, reads a generated .npz file and writes the page, and all of that is counted. The results
go to benchmarks/results/report.json. Linux and macOS only.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from record import record

ROWS, DIM, CLASSES = 100_000, 384, 100
PROGRAM = """
import json, sys
from geolip.report.page import inspect
report = inspect(sys.argv[1])
report.save(sys.argv[2])
print(json.dumps({"verdict": report.verdict, "knn_queries": report.measures.knn_queries}))
"""


def generate(path: Path) -> None:
    "Write overlapping Gaussian classes."
    rng = np.random.default_rng(0)
    labels, centres = rng.integers(CLASSES, size=ROWS), 0.4 * rng.standard_normal((CLASSES, DIM), np.float32)
    np.savez(path, embeddings=centres[labels] + rng.standard_normal((ROWS, DIM), np.float32), labels=labels)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, page = Path(folder) / "embeddings.npz", Path(folder) / "report.html"
        generate(source)
        start = time.perf_counter()
        found = json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, source, page]))
        seconds, size = time.perf_counter() - start, page.stat().st_size
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    costs = {"seconds": round(seconds, 1), "peak_memory_mb": round(peak / 1e6), "page_mb": round(size / 1e6, 1)}
    record("report", "python benchmarks/report.py", rows=ROWS, dim=DIM, classes=CLASSES, **costs, **found)


if __name__ == "__main__":
    main()
