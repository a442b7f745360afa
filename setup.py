"""Build the package from settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser(delimiters=["="])
parser.read("settings.ini", encoding="utf-8")
cfg = parser["DEFAULT"]

setup(
    name=cfg["lib_name"],
    version=cfg["version"],
    description=cfg["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    keywords=cfg["keywords"],
    author=cfg["author"],
    license="Apache-2.0",
    license_files=["LICENSE", "NOTICE"],
    python_requires=f">={cfg['min_python']}",
    packages=find_packages(include=["geolip", "geolip.*"]),
    include_package_data=True,
    install_requires=cfg["requirements"].split(),
    extras_require={key.removeprefix("extra_"): cfg[key].split() for key in cfg if key.startswith("extra_")},
    entry_points={"console_scripts": cfg["console_scripts"].split(), "nbdev": ["geolip=geolip._modidx:d"]},
)
