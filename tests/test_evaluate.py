"""Measuring a saved model, against scikit-learn."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import QUICK
from PIL import Image
from sklearn.metrics import accuracy_score, balanced_accuracy_score, confusion_matrix, precision_score

from webvision_nb import UserError, evaluate_model, load_classifier, load_crawl, train_model
from webvision_nb.cli import main


@pytest.fixture(scope="module")
def test_rows(tiny):
    return tiny.manifest.iloc[tiny.rows("test")][["file", "label"]]


def class_folders(rows, root):
    for number, (file, label) in enumerate(rows.to_numpy()):
        (root / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / label / f"{number}.png")
    return root


def test_the_figures_are_scikit_learns(trained, tiny_data, test_rows):
    found, truth = evaluate_model(trained.folder, tiny_data), test_rows["label"]
    guesses = load_classifier(trained.folder).predict(test_rows["file"])["label"]
    assert (found.metrics["split"], found.metrics["copies"], found.metrics["rows"]) == ("test", 0, len(truth))
    assert found.metrics["top1"] == pytest.approx(accuracy_score(truth, guesses)) == trained.metrics["top1"]
    assert found.metrics["top5"] == pytest.approx(trained.metrics["top5"])
    assert found.metrics["top1_class"] == pytest.approx(balanced_accuracy_score(truth, guesses))
    assert found.metrics["top1_low"] < found.metrics["top1"] < found.metrics["top1_high"]
    assert np.array_equal(found.confusion, confusion_matrix(truth, guesses))
    expected = precision_score(truth, guesses, average=None, zero_division=np.nan)
    assert np.allclose(found.by_class.sort_values("label")["precision"], expected, equal_nan=True)
    assert (
        len(found.mistakes) == (truth.to_numpy() != guesses).sum()
        and found.mistakes["confidence"].is_monotonic_decreasing
    )


@pytest.mark.parametrize("form", ["folders", "test folder", "test table", "only a test table", "zip", "DataFrame"])
def test_any_layout_gives_the_same_figure(form, trained, test_rows, tmp_path):
    data = tmp_path / "data"
    class_folders(test_rows, data / "test" if form == "test folder" else data)
    if "table" in form:
        names = [f"{label}/{number}.png" for number, label in enumerate(test_rows["label"])]
        table = pd.DataFrame({"File Name": names, "Class": test_rows["label"].str.upper().to_numpy()})
        table.to_csv(data / "test.csv", sep=";", index=False)
    others = {"test table": data / "test.csv", "DataFrame": test_rows.rename(columns={"file": "image"})}
    data = shutil.make_archive(data, "zip", data) if form == "zip" else others.get(form, data)
    assert evaluate_model(trained.folder, data).metrics["top1"] == pytest.approx(trained.metrics["top1"])


def test_copies_unknown_classes_and_broken_files_are_named_and_left_out(trained, tiny, test_rows, tmp_path):
    data, seen = class_folders(test_rows, tmp_path / "data"), tiny.training.query("fault == ''").iloc[:2]
    shutil.copy(seen["file"].iloc[0], data / "bag/same.png")
    Image.open(seen["file"].iloc[1]).convert("RGB").save(data / "bag/saved-again.bmp")
    (data / "bag/broken.png").write_text("<html>")
    (data / "zebra").mkdir()
    Image.effect_noise((30, 30), 50).save(data / "zebra/1.png")
    found = evaluate_model(trained.folder, data)
    assert found.metrics["top1"] == pytest.approx(trained.metrics["top1"])
    assert sorted(found.predictions.query("copy")["image"]) == ["bag/same.png", "bag/saved-again.bmp"]
    assert all(words in str(found) for words in ("2 are copies", "lacks their classes: zebra", "1 rejected"))

    shutil.copytree(trained.folder, tmp_path / "alone")
    assert "could not be looked for" in str(evaluate_model(tmp_path / "alone", data))
    assert "Every picture is a copy" in str(evaluate_model(trained.folder, seen[["file", "label"]]))
    with pytest.raises(UserError, match="none of the model's classes"):
        evaluate_model(trained.folder, seen[["file"]].assign(label="yak"))


def test_the_runs_merges_apply_to_the_test_labels(tiny_data, test_rows, tmp_path):
    load_crawl(tiny_data, tmp_path)
    (tmp_path / "overrules.csv").write_text("image,label,decision,new_label\n,boot,merge,sneaker\n")
    model = train_model(load_crawl(tiny_data, tmp_path), "resnet", epochs=1, **QUICK)
    found = evaluate_model(model.folder, test_rows)
    assert not found.metrics["lacking"]
    assert found.predictions["label"].tolist() == test_rows["label"].replace("boot", "sneaker").tolist()


@pytest.mark.parametrize("top", ["1", "2"])
def test_predictions_saved_inside_a_crawl_are_not_its_labels(top, trained, test_rows, tmp_path, monkeypatch):
    monkeypatch.chdir(class_folders(test_rows.assign(label=np.resize(["a", "b"], len(test_rows))), tmp_path / "data"))
    for _ in range(2):  # the second time replaces the first one's file
        assert main(["predict", str(trained.folder), ".", "--top", top]) == 0
    assert load_crawl(".", tmp_path / "run").classes == ["a", "b"]


def test_the_command_writes_its_own_folder_and_no_other(trained, tiny, test_rows, tmp_path, monkeypatch, capsys):
    data = class_folders(test_rows, tmp_path / "data")
    monkeypatch.chdir(data)
    before = (tiny.run.folder / "manifest.parquet").read_bytes()
    for _ in range(2):  # the second time, the first one's figures lie among the classes
        assert main(["evaluate", str(trained.folder), "."]) == 0
    [out] = (data / "evaluations").iterdir()
    assert json.loads((out / "evaluation.json").read_text())["rows"] == len(test_rows)
    assert pd.read_csv(out / "confusion.csv")["rows"].sum() == len(test_rows) and (out / "mistakes.png").is_file()
    assert "top-1 by class" in capsys.readouterr().out
    assert main(["evaluate", str(trained.folder), ".", "--out", "bag"]) == 2
    assert (tiny.run.folder / "manifest.parquet").read_bytes() == before
    assert "evaluations" not in load_crawl(data, tmp_path / "run").classes
