"""Editing any code that a method reaches changes its fingerprint, and the package keeps to its layout."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import webvision_nb
from webvision_nb.core import augment
from webvision_nb.core.method import fingerprint
from webvision_nb.ensemble.ensemble import save_ensemble
from webvision_nb.ensemble.fusion import Fused
from webvision_nb.train.train import image_setup

PACKAGE = Path(webvision_nb.__file__).parent
MODULES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py") if path.name != "_modidx.py"}


def test_a_special_method_counts(monkeypatch):
    before = fingerprint(save_ensemble)
    monkeypatch.setattr(Fused, "__getitem__", Fused.__len__)
    assert fingerprint(save_ensemble) != before


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (augment.COLOUR_AXES, augment.COLOUR_AXES.T),
        (np.zeros((2, 3)), np.zeros((3, 2))),
        (np.float32(1), np.float32(2)),
        (torch.zeros(2), torch.ones(2)),
        ({"a"}, {"b"}),
        (((1, 2), (3,)), ((1,), (2, 3))),
        (np.mean, np.max),
        (torch.float16, torch.float32),
    ],
)
def test_every_kind_of_constant_counts(first, second, monkeypatch):
    found = []
    for value in (first, second, first):
        monkeypatch.setattr(augment, "COLOUR_AXES", value)
        found.append(fingerprint(image_setup))
    assert found[0] == found[2] != found[1]


def test_a_constant_that_cannot_be_read_is_an_error(monkeypatch):
    monkeypatch.setattr(augment, "COLOUR_AXES", np.random.default_rng(0))
    with pytest.raises(TypeError, match="Generator"):
        fingerprint(image_setup)


def test_a_public_name_has_one_meaning():
    definitions = (node for tree in MODULES.values() for node in tree.body)
    names = Counter(node.name for node in definitions if isinstance(node, ast.FunctionDef | ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_imports_point_one_way():
    # The recipe writes the report, so the review pages come before it. The challenge measures the recipe.
    order = ["core", "data", "filter", "train", "ensemble", "review", "recipe", "challenge", "studies", "benchmarks"]
    for path, tree in MODULES.items():
        for node in ast.walk(tree):
            if path.parent != PACKAGE and isinstance(node, ast.ImportFrom) and node.level == 2:
                assert order.index(node.module.split(".")[0]) < order.index(path.parent.name), (path.name, node.module)


def test_the_package_changes_no_setting_of_the_process(tiny_data, tmp_path):
    code = f"""
import gc, torch, webvision_nb as wv
from webvision_nb.core.params import check_parameters
before = gc.get_threshold(), torch.get_num_threads(), torch.get_rng_state().tolist()
check_parameters({{"In": []}})
wv.score_crawl(wv.load_crawl({str(tiny_data)!r}, "run"), "density", preset="demo")
assert before == (gc.get_threshold(), torch.get_num_threads(), torch.get_rng_state().tolist())
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    assert [path.name for path in MODULES if "mallopt" in path.read_text()] == ["runner.py"]
