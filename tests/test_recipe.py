"""The recipe's choices, and what can be taken away from it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from conftest import CPU, QUICK, picture, write_crawl
from PIL import Image
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from webvision_nb import UserError, export_data, load_classifier, load_crawl, run_recipe, score_crawl
from webvision_nb.benchmarks.quality import Peers, compare_classifiers, fine_tuned_hits
from webvision_nb.core.encoders import DINO
from webvision_nb.core.metrics import accuracy_interval
from webvision_nb.core.presets import Options
from webvision_nb.filter.filter import choose_encoders
from webvision_nb.filter.overrules import read_overrules
from webvision_nb.recipe.budget import default_plan, describe_plan, expected_seconds, fit_to_budget
from webvision_nb.recipe.validation import five_folds


@pytest.mark.parametrize("right", [0, 3, 8])
def test_the_interval_of_equal_classes_is_scipys_wilson_interval(right):
    expected = binomtest(right, 8).proportion_ci(method="wilson")
    assert accuracy_interval(np.arange(8) < right, np.arange(8) % 2) == pytest.approx(expected, abs=1e-4)


def test_a_larger_budget_never_plans_less_and_given_settings_stand(tiny):
    def timer(encoder):
        return 0.2 if encoder.siglip_shape else 0.02 * (encoder.image_size / 112) ** 2

    options = Options(preset="small", device="cpu")
    plan = default_plan(tiny, None, None, None, None, options)
    least, short, enough, long = (fit_to_budget(tiny, plan, options, limit, timer) for limit in (20, 150, 400, 18000))
    assert (least.epochs, "siglip" in least.signals, least.image_size) == (0, False, 84)
    assert 8 <= short.siglip_sample < 60 and expected_seconds(tiny, short, options, timer) <= 150
    assert enough == plan and long == replace(plan, epochs=10)
    given = Options(preset="small", epochs=3, image_size=112)
    fixed = fit_to_budget(tiny, default_plan(tiny, None, None, None, None, given), given, 20, timer)
    assert (fixed.epochs, fixed.image_size) == (3, 112)
    assert "over the budget" in describe_plan(fixed, fixed.architecture(tiny, given), 2, 1)


def test_a_large_crawl_on_a_cpu_shows_siglip_a_sample(tiny, monkeypatch):
    monkeypatch.setattr("webvision_nb.filter.pictures.MOST_PICTURES_ON_A_CPU", 300)
    assert default_plan(tiny, None, None, None, None, Options(preset="small", device="cpu")).siglip_sample == 30
    assert default_plan(tiny, None, None, None, "rank", Options(preset="small", device="cpu")).siglip_sample == 0


def test_a_sample_is_kept_to_when_the_names_mean_nothing(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("webvision_nb.recipe.budget.default_sample", lambda _: 6)
    table = tiny.training.query("fault == '' and label in ['bag', 'trousers']")[["image", "label"]][:40]
    table["label"] = np.resize(["0", "1"], 40)
    crawl = load_crawl(
        pd.concat([table[:36].assign(split="train"), table[36:].assign(split="test")]), tmp_path, root=tiny.root
    )
    result = run_recipe(crawl, device="cpu", preset="small")
    scores = pd.read_parquet(tmp_path / "scores.parquet")
    assert scores["sampled"].sum() == 12 and scores["siglip"].isna().all() and result.report.exists()
    encoded = [np.load(file, mmap_mode="r") for file in tmp_path.glob("cache/features-*/*.values.npy")]
    assert sum(len(part) for part in encoded if part.shape[1] == 768) < 25  # the sample and the measured rows


def test_every_distinct_picture_is_measured_once_and_never_by_a_copy_of_itself(tiny, tmp_path):
    crawl = load_crawl(tiny.training[["image", "label"]], tmp_path, root=tiny.root)
    splits, groups = five_folds(crawl), crawl.manifest["group"].to_numpy()
    assert (
        sorted(np.concatenate([one.measured for one in splits])) == crawl.training.query("fault == ''").index.tolist()
    )
    assert all(not set(groups[one.fitted]) & set(groups[one.measured]) for one in splits)


def test_cross_validation_finds_nothing_in_random_labels(tmp_path):
    write_crawl(tmp_path / "data", ["a", "b", "c", "d"] * 20)
    crawl = load_crawl(tmp_path / "data", tmp_path / "run")
    result = run_recipe(crawl, image_size=28, epochs=1, signals="probe", device="cpu")  # fine-tuning cannot win
    assert len(result.tested) == 80 and result.candidates["top1"].max() < 0.42


def test_row_order_and_file_names_change_no_verdict(tiny, tmp_path):
    table = tiny.training.query("fault == ''")[["file", "label", "title", "rank"]]
    other = table.sample(frac=1, random_state=0).assign(file=[str(tmp_path / f"x{n}.png") for n in range(len(table))])
    for source, target in zip(table["file"][other.index], other["file"], strict=True):
        shutil.copy(source, target)
    first, second = (
        score_crawl(load_crawl(one, tmp_path / name), "tfidf,rank,probe,confusion,coarse", preset="demo").set_axis(
            one.index
        )
        for name, one in (("a", table), ("b", other))
    )
    assert 0 < first["keep"].mean() < 1 and first["verdict"].equals(second["verdict"].sort_index())
    assert np.allclose(first["score"], second["score"].sort_index(), atol=1e-3)


SMALL = {"model": "resnet", "epochs": 4, "batch_size": 32, "signals": "tfidf,graph,probe", **QUICK}


@pytest.fixture(scope="module")
def finished(tiny_data, tmp_path_factory):
    crawl = load_crawl(tiny_data, tmp_path_factory.mktemp("finished"))
    return crawl, run_recipe(crawl, **SMALL)


def test_test_labels_steer_nothing(finished, tiny_data, tmp_path):
    shutil.copytree(tiny_data, tmp_path / "data", ignore=shutil.ignore_patterns("gold.csv"))
    test = pd.read_csv(tiny_data / "test.csv")
    test.assign(label=np.roll(test["label"], 1)).to_csv(tmp_path / "data/test.csv", index=False)
    other, (_, result) = run_recipe(load_crawl(tmp_path / "data", tmp_path / "run"), **SMALL), finished
    images = [picture(seed) for seed in range(4)]
    assert np.array_equal(*(load_classifier(one.folder).probabilities(images) for one in (result, other)))
    assert other.candidates["top1"].max() < 0.3 < result.candidates["top1"].max()


def test_a_second_run_makes_nothing(finished):
    crawl, result = finished
    before = set((crawl.run.folder / "outputs").iterdir())
    assert run_recipe(crawl, **SMALL).candidates.equals(result.candidates)
    assert set((crawl.run.folder / "outputs").iterdir()) == before


def write_pets(folder):
    write_crawl(folder, ["cat", "dog"] * 20, split=["train"] * 32 + ["val"] * 4 + ["test"] * 4)


@pytest.mark.parametrize(("model", "fine_tuning_wins"), [(None, False), (f"resnet18,{DINO}", True)])
def test_a_pretrained_model_predicts_as_it_was_measured_and_in_onnx(model, fine_tuning_wins, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)  # no bfloat16, so that the features agree closely
    monkeypatch.setattr("webvision_nb.recipe.validation.interval", lambda *_: (-2, -1) if fine_tuning_wins else (-1, 1))
    write_pets(tmp_path / "data")
    crawl = load_crawl(tmp_path / "data", tmp_path / "run")
    result = run_recipe(crawl, model, image_size=28, epochs=1, signals="probe", device="cpu")
    assert result.candidates.set_index("candidate")["chosen"]["fine-tuned, cleaned"] == fine_tuning_wins
    classifier, files = load_classifier(tmp_path / "run"), crawl.manifest["file"].iloc[crawl.rows("test")].tolist()
    for images in (files, map(Image.open, files)):
        assert np.allclose(classifier.predict(images)["confidence"], result.tested["confidence"], atol=1e-4)
    classifier.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["cat", "dog"]
    for some in (files, files[:1]):
        [found] = session.run(["probabilities"], {"images": classifier.preprocess(some)})
        assert np.allclose(found, classifier.probabilities(some), atol=1e-4)
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


def test_the_peer_fine_tunes_only_on_the_rows_that_it_keeps(tmp_path):
    write_pets(tmp_path / "data")
    crawl, kept = load_crawl(tmp_path / "data", tmp_path / "run"), np.arange(32) < 20
    encoders = choose_encoders(crawl, DINO, ["probe"], 28, CPU)
    assert len(fine_tuned_hits(encoders, kept, 1, Options(device="cpu"))) == 4
    lists = [pd.read_parquet(file)["row"].tolist() for file in tmp_path.glob("run/outputs/model-*/lesson.parquet")]
    assert lists == [list(range(20))]


def test_the_comparison_of_classifiers_scores_each_side_on_the_test_rows(finished):
    crawl, result = finished
    peers = Peers(replace(crawl, simulated=True), CPU)
    table = compare_classifiers(peers, **{name: value for name, value in SMALL.items() if name != "device"})
    table, test = table.set_index("method"), crawl.rows("test")
    predicted = load_classifier(result.folder).predict(crawl.manifest["file"][test])["label"]
    ours = balanced_accuracy_score(crawl.manifest["label"][test], predicted)
    assert table["top1_class"]["webvision_nb"] == pytest.approx(ours)
    assert np.allclose(table["gain"], ours - table["top1_class"])
    vectors, rows = peers.vectors["own"], crawl.rows("train")
    probes = (LogisticRegression(C=c, class_weight="balanced", max_iter=1000) for c in (1, 10, 100))
    guesses = (probe.fit(vectors[rows], crawl.labels[rows]).predict(vectors[test]) for probe in probes)
    assert table["top1_class"]["probe"] == pytest.approx(
        max(balanced_accuracy_score(crawl.labels[test], g) for g in guesses)
    )
    assert table["top1_class"][["cleanlab, then a probe", "probe on the right rows"]].min() > 0.5


def test_overrules_are_obeyed_by_training_and_export(finished, tiny_data, tmp_path):
    shutil.copytree(finished[0].run.folder, tmp_path / "run")
    crawl, before = load_crawl(tiny_data, tmp_path / "run"), finished[1].cleaned
    alone = before[~crawl.training["group"].duplicated(False)]
    doubted, (trusted, moved) = (
        alone.index[alone["action"] == "dropped"][0],
        alone.query("action == 'kept' and label != 'bag'").index[:2],
    )
    rows = [doubted, trusted, moved]
    decisions = before.loc[rows, ["image", "label"]].assign(
        decision=["keep", "drop", "relabel"], new_label=["", "", "bag"]
    )
    decisions.to_csv(tmp_path / "mine.csv", index=False)
    run_recipe(crawl, overrules=tmp_path / "mine.csv", **SMALL)
    result = run_recipe(crawl, **SMALL)
    assert result.cleaned.loc[rows, "action"].tolist() == ["kept", "dropped", "relabelled"]
    taught = pd.read_parquet(tmp_path / "run/models/recipe/lesson.parquet").set_index("row")["class"]
    assert trusted not in taught and taught[[doubted, moved]].tolist() == [
        crawl.labels[doubted],
        crawl.classes.index("bag"),
    ]
    export_data(tmp_path / "run", tmp_path / "clean.csv")
    exported = pd.read_csv(tmp_path / "clean.csv").set_index("image")["label"].reindex(crawl.training["file"][rows])
    assert exported.fillna("").tolist() == [before["label"][doubted], "", "bag"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("My review\n\nImage;Decision;New Label\nimg/1.png;Relabel;CAT\n;;\n", None),
        ("image,label,decision,new_label\nimg/1.png,dog,,cat\nimg/0.png,cat,,\n", None),
        ("image,decision\nimg/1.png,kep\n", "Did you mean 'keep'"),
        ("image,decision,new_label\nimg/1.png,relabel,cow\n", "Unknown new_label"),
        ("image,decision\nimg/1.png,keep\nimg/1.png,drop\n", "two different decisions"),
        ("image,decision\nelsewhere.png,drop\n", "another crawl"),
        ("image,label\nimg/1.png,cat\n", "needs the columns"),
    ],
)
def test_overrules_as_people_type_them(text, problem, tmp_path):
    write_crawl(tmp_path / "data", ["cat", "dog"] * 2)
    crawl = load_crawl(tmp_path / "data", tmp_path / "run")
    (tmp_path / "mine.csv").write_text(text)
    if problem:
        with pytest.raises(UserError, match=problem):
            read_overrules(crawl, tmp_path / "mine.csv")
    else:
        assert read_overrules(crawl, tmp_path / "mine.csv").to_numpy().tolist() == [
            ["img/1.png", "dog", "relabel", "cat", ""]
        ]


def test_class_folders_load_in_timm_and_datasets(tmp_path):
    import datasets
    from timm.data import create_dataset

    table = write_crawl(
        tmp_path / "data", ["train", "../up", "AC/DC"] * 4 + ["train", "AC/DC"], split=["train"] * 12 + ["test"] * 2
    )
    picture(0).save(tmp_path / "data/img/0.png", "WEBP")
    scores = score_crawl(load_crawl(tmp_path / "data", tmp_path / "run"), "probe", preset="demo")
    assert export_data(tmp_path / "run", tmp_path / "clean") == scores["keep"].sum() + 2
    names = pd.read_csv(tmp_path / "clean/class_names.csv").set_index("folder")["label"]
    loaded = datasets.load_dataset(str(tmp_path / "clean"), cache_dir=str(tmp_path / "cache"))
    for split, labels in (("train", scores["label"][scores["keep"]]), ("test", table["label"][12:])):
        theirs = create_dataset("", str(tmp_path / "clean"), split, class_map=str(tmp_path / "clean/class_map.txt"))
        assert sorted(names.sort_index().iloc[[label for _, label in theirs]]) == sorted(labels)
        assert sorted(names[loaded[split].features["label"].int2str(list(loaded[split]["label"]))]) == sorted(labels)
    with pytest.raises(UserError, match="exists"):
        export_data(tmp_path / "run", tmp_path / "data")
