"""Run the main job in an environment that has the oldest version that each requirement allows.

python scripts/run_at_floors.py VENV
"""

import subprocess
import sys
import venv
from configparser import ConfigParser
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
PHOTOS = next((ROOT / "nbs").rglob("daisy")).parent
JOB = """
import sys, geolip, numpy
from geolip.cli import main

photos = sys.argv[1]
for words in [
    ["train", photos, "--out", "photos"], ["evaluate", "photos"], ["predict", "photos", photos, "--csv", "answers.csv"],
    ["update", "photos", photos, "--out", "updated"], ["inspect", "photos"], ["export", "photos", "--out", "a.onnx"],
    ["train", "--out", "sample", "--epochs", "1", "--gate", "tether"], ["export", "sample", "--out", "a.pt2"],
    ["train", "answers.csv", "--file-column", "path", "--label-column", "label", "--out", "table", "--size", "small",
     "--epochs", "1"],
]:
    assert main(words) == 0, words
geolip.AnchorClassifier().fit(numpy.eye(8), [0, 1] * 4)
geolip.explore_gate()
"""


def main() -> None:
    settings = ConfigParser(delimiters=["="])
    settings.read(ROOT / "settings.ini", encoding="utf-8")
    wanted = [name for key in ("requirements", "extra_onnx") for name in settings["DEFAULT"][key].split()]
    venv.create(home := Path(sys.argv[1]).resolve(), with_pip=True)
    python, pins = home / "bin" / "python", [name.replace(">=", "==") for name in wanted]
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", "-e", ROOT, *pins], check=True)
    with TemporaryDirectory() as folder:
        subprocess.run([python, "-c", JOB, PHOTOS], cwd=folder, check=True)
    print("The job ran with", *pins)


if __name__ == "__main__":
    main()
