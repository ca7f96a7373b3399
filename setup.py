"""Packaging. The metadata lives in settings.ini."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=f">={settings['min_python']}",
    install_requires=settings["requirements"].split(),
    extras_require={"dev": settings["dev_requirements"].split()},
    entry_points={"console_scripts": settings["console_scripts"].split()},
    # The notebooks ship as a sub-package, because `webvision run` executes them. They show the stored results.
    packages=[*find_packages(include=["webvision_nb*"]), "webvision_nb.nbs", "webvision_nb.results"],
    package_dir={"webvision_nb.nbs": "nbs", "webvision_nb.results": "docs/results"},
    package_data={
        "webvision_nb": ["py.typed", "assets/*"],
        "webvision_nb.nbs": ["*.ipynb", "*/*.ipynb"],
        "webvision_nb.results": ["*.csv"],
    },
    include_package_data=False,
)
