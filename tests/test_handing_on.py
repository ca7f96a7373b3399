"""Cleaning alone, the small model, and what other libraries are given."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
from conftest import picture, write_crawl
from PIL import Image

from webvision_nb import UserError, clean_crawl, cleanlab_inputs, load_classifier, load_crawl, run_recipe
from webvision_nb.cli import main
from webvision_nb.core.gold import read_gold
from webvision_nb.core.model import save_model
from webvision_nb.core.networks import Architecture, Network


def example(starting):
    page = (Path(__file__).parent.parent / "docs/predicting.md").read_text()
    return next(code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if code.startswith(starting))


@pytest.fixture(scope="module")
def cleaned(tiny_data, tmp_path_factory):
    run = tmp_path_factory.mktemp("cleaned")
    assert (
        main(["clean", str(tiny_data), "--run-dir", str(run), "--encoder", "pixels", "--signals", "tfidf,probe"]) == 0
    )
    return load_crawl(tiny_data, run)


def test_cleaning_alone_reports_and_trains_nothing(cleaned):
    run, table = cleaned.run.folder, pd.read_parquet(cleaned.run.folder / "cleaned.parquet")
    assert "webvision clean" in (run / "report.html").read_text() and not [*run.glob("outputs/model-*")]
    wrong = read_gold(cleaned).to_numpy() == "wrong"
    assert (table["action"] != "kept")[wrong].mean() > 3 * (table["action"] != "kept")[~wrong].mean()
    assert clean_crawl(cleaned, encoder="pixels", signals="tfidf,probe").cleaned.equals(table)


def test_exported_folders_lead_back_to_the_originals(cleaned, tmp_path):
    assert main(["export", str(cleaned.run.folder), str(tmp_path / "out")]) == 0
    table = pd.read_csv(tmp_path / "out/originals.csv")
    assert sorted(table["exported"]) == sorted(
        p.relative_to(tmp_path / "out").as_posix() for p in tmp_path.glob("out/*/*/*")
    )
    for exported, original in table[["exported", "original"]].to_numpy():
        assert (tmp_path / "out" / exported).read_bytes() == (cleaned.root / original).read_bytes()
    again = load_crawl(tmp_path / "out", tmp_path / "run")
    assert len(again.manifest) == len(table) and again.classes == sorted(cleaned.classes)


def test_datalab_takes_the_export_and_finds_wrong_labels(cleaned, tmp_path, monkeypatch):
    from cleanlab import Datalab

    monkeypatch.chdir(tmp_path)
    assert main(["export", str(cleaned.run.folder), "birds.npz"]) == 0
    names = {"np": np, "Datalab": Datalab}
    exec(example("saved = "), names)
    saved, flagged = names["saved"], names["lab"].get_issues("label")["is_label_issue"]
    assert saved["classes"][saved["labels"]].tolist() == cleaned.training["label"].tolist()
    wrong = read_gold(cleaned).to_numpy() == "wrong"
    assert flagged[wrong].mean() > 3 * flagged[~wrong].mean()


def test_the_probabilities_for_cleanlab_are_held_out(tmp_path):
    write_crawl(tmp_path / "data", ["d", "b", "c", "a"] * 20)  # which the pictures have nothing to do with
    clean_crawl(load_crawl(tmp_path / "data", tmp_path / "run"), encoder="pixels")
    found = cleanlab_inputs(tmp_path / "run")
    assert (found["pred_probs"].argmax(axis=1) == found["labels"]).mean() < 0.42


def test_the_small_model_is_taught_by_the_large_one_and_loads_in_timm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = write_crawl(tmp_path / "data", ["red", "blue"] * 12, split=["train"] * 16 + ["test"] * 8)
    for number, (name, colour) in enumerate(table[["image", "label"]].to_numpy()):
        Image.blend(picture(number), Image.new("RGB", (48, 40), colour), 0.8).save(tmp_path / "data" / name)
    crawl, options = load_crawl("data", "run"), {"image_size": 56, "signals": "probe", "device": "cpu"}
    result = run_recipe(crawl, "resnet18", small=True, **options)
    rows = result.candidates.set_index("candidate")
    assert rows["chosen"]["small head, taught"] and rows["top1"]["small head, taught"] == 1
    size = sum(path.stat().st_size for path in result.folder.glob("*.safetensors")) / 1e6
    assert rows["megabytes"]["small head, taught"] == pytest.approx(size, rel=0.01)
    assert rows["megabytes"]["large head, cleaned"] > 1.5 * size and (rows["per_second"] > 0).all()

    classifier, names = load_classifier("run"), {"timm": timm}
    classifier.export_timm("birds")
    exec(example("model = timm"), names)
    theirs = names["model"](names["transform"](picture(99))[None]).softmax(1).detach()
    assert names["classes"] == classifier.classes and np.allclose(
        theirs, classifier.probabilities(picture(99)), atol=1e-4
    )
    with pytest.raises(UserError, match="needs pretrained weights"):
        run_recipe(crawl, small=True, pretrained=False)


def test_the_documented_preprocessing_is_ours_to_the_byte(tmp_path):
    parts = (
        Architecture("test_resnet", "paper", 48, 1.0, whole=True),
        Architecture("test_resnet", "paper", 33, 0.9, interpolation="bicubic"),
    )
    save_model(tmp_path, Network(Architecture("a+b", "paper", 48, encoders=parts), 2), ["a", "b"], {})
    classifier, names = load_classifier(tmp_path), {"Image": Image}
    classifier.export_onnx(tmp_path / "model.onnx")
    metadata = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map
    exec(example("def cut"), names)
    for size in ((301, 200), (77, 130), (20, 21)):
        by_hand = names["cut"](picture(0, size), json.loads(metadata["preprocessing"]))
        assert np.array_equal(by_hand, classifier.preprocess(picture(0, size))[0])
