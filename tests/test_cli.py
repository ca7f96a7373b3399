import hashlib
import json
import subprocess
import sys

import pandas as pd
import pytest
from notebook_tools import ALL

from webvision_nb.cli import main


def snapshot(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}


def test_run_then_predict_gives_the_measured_accuracy(tiny_data, tmp_path):
    before, run, out = snapshot(tiny_data), tmp_path / "my run", tmp_path / "out.csv"
    options = ["--phases", "--preset", "demo", "--epochs", "4", "--batch-size", "32"]
    assert main(["run", str(tiny_data), "--run-dir", str(run), *options]) == 0
    assert snapshot(tiny_data) == before
    assert len(list((run / "notebooks").glob("*.ipynb"))) == 5
    scores = pd.read_parquet(run / "scores.parquet")
    assert scores["image"].tolist() == pd.read_csv(tiny_data / "train.csv")["image"].tolist()

    test = pd.read_csv(tiny_data / "test.csv")
    assert main(["predict", str(run), *(str(tiny_data / name) for name in test["image"]), "--out", str(out)]) == 0
    predicted = pd.read_csv(out)
    assert list(predicted) == ["image", "label", "confidence", "known"]
    measured = json.loads((run / "ensembles/seresnext/metrics.json").read_text())["top1"]
    assert (predicted["label"] == test["label"]).mean() == pytest.approx(measured)
    assert measured > 0.3


@pytest.mark.parametrize(("options", "result"), [([], "report.html"), (["--team", "pci"], "leaderboard.csv")])
def test_the_recipe_is_the_default_and_a_team_is_one_option_away(options, result, tiny_data, tmp_path):
    run = tmp_path / "run"
    assert main(["run", str(tiny_data), "--run-dir", str(run), "--preset", "demo", "--epochs", "1", *options]) == 0
    assert (run / result).exists()
    assert main(["predict", str(run), str(tiny_data / "images/0000.png"), "--out", str(tmp_path / "out.csv")]) == 0


def test_one_broken_image_does_not_cost_the_others(trained, tiny_data, tmp_path, capsys):
    (tmp_path / "=broken.jpg").write_text("<html>")
    images = [str(tiny_data / "images/0000.png"), str(tmp_path / "=broken.jpg")]
    assert main(["predict", str(trained.folder), *images, "--out", str(tmp_path / "out.csv")]) == 1
    assert pd.read_csv(tmp_path / "out.csv")["label"].isna().tolist() == [False, True]
    assert "not an image" in capsys.readouterr().err


def test_predict_does_not_overwrite_another_table(trained, tiny_data, tmp_path):
    (tmp_path / "train.csv").write_text("image,label\n")
    assert main(["predict", str(trained.folder), str(tiny_data), "--out", str(tmp_path / "train.csv")]) == 2
    assert (tmp_path / "train.csv").read_text() == "image,label\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "demo", "--epohcs", "3"], "Did you mean '--epochs'"),
        (["run", "demo", "--model", "resnet81"], "'resnet18'"),
        (["run", "demo", "--model", "seresnext", "--pretrained"], "no pretrained weights"),
        (["run", "demo", "--epochs", "0"], "at least 1"),
        (["run", "demo", "--team", "pci", "--minutes", "3"], "does not go with --team"),
        (["run", "demo", "--rows", "53%"], "--rows needs --phases"),
        (["export", "nowhere", "clean"], "no scores"),
        (["run", "nowhere"], "no file or folder"),
        (["predict", "nowhere", "a.jpg"], "no folder"),
    ],
)
def test_mistakes_are_explained(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_notebooks_are_copied_and_edits_are_kept(tmp_path):
    assert main(["notebooks", str(tmp_path)]) == 0
    assert len(list(tmp_path.rglob("*.ipynb"))) == len(ALL)
    (tmp_path / "01_data.ipynb").write_text("mine")
    assert main(["notebooks", str(tmp_path)]) == 2
    assert (tmp_path / "01_data.ipynb").read_text() == "mine"


def test_help_imports_no_heavy_library():
    code = "import sys, webvision_nb.cli as cli; cli.make_parser(); assert not {'torch', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_training_needs_no_notebook_tools_nltk_or_network(tiny_data, tmp_path):
    code = f"""
import os, sys
os.environ["HF_HUB_OFFLINE"] = "1"
sys.modules.update(dict.fromkeys(["nltk", "papermill", "IPython", "nbdev", "fastcore"]))
import webvision_nb as wv
crawl = wv.load_crawl({str(tiny_data)!r}, "run")
wv.train_model(crawl, "resnet", epochs=1, preset="demo", rows="keep", scores=wv.score_crawl(crawl, "tfidf"))
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    assert (tmp_path / "run/models/resnet-keep/metrics.json").exists()
