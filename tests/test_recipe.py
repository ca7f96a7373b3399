"""The recipe's choices, and what can be taken away from it."""

import json
import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from conftest import CPU, QUICK, picture, write_crawl
from PIL import Image
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression

from webvision_nb import UserError, export_data, load_classifier, load_crawl, run_recipe, score_arrays, score_crawl
from webvision_nb.benchmarks.quality import fine_tuned_hits
from webvision_nb.core.metrics import accuracy_interval
from webvision_nb.core.networks import size_and_cost
from webvision_nb.core.presets import Options
from webvision_nb.core.sampling import TopK
from webvision_nb.filter.overrules import read_overrules
from webvision_nb.recipe.budget import default_plan, fit_to_budget
from webvision_nb.recipe.head import Heads, TargetMaker, best_trial, try_heads
from webvision_nb.recipe.validation import Mistakes, Validator


def test_a_head_is_scikit_learns_balanced_logistic_regression():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 400, p=[0.6, 0.3, 0.1])
    points = (np.eye(3, 6)[labels] + rng.normal(3, 1, (400, 6))).astype(np.float32)
    heads = Heads(points, 3, CPU)
    ours = heads.logits(heads.fit(TopK(labels[:, None], np.ones((400, 1))), 1 / 400), points)
    theirs = LogisticRegression(C=1, class_weight="balanced", tol=1e-8).fit(heads.inputs, labels)
    assert np.allclose(torch.tensor(ours).softmax(1), theirs.predict_proba(heads.inputs), atol=2e-3)


@pytest.validated.parametrize("seed", range(3))
@pytest.validated.parametrize("noise", [0, 0.4])
def test_noise_is_cleaned_and_clean_labels_are_believed(noise, seed):
    rng = np.random.default_rng(seed)
    truth = np.arange(2400) % 6
    points = (4 * np.eye(6, 48)[truth] + rng.normal(size=(2400, 48))).astype(np.float32)
    labels = np.where(rng.random(2400) < noise, (truth + 1) % 6, truth)
    scores, heads = score_arrays(labels[:1200], features=points[:1200]), Heads(points[:1200], 6, CPU)
    maker = TargetMaker(heads, scores, labels[:1200], scores["suggested_label"].fillna(-1).to_numpy(int))
    validator = Validator(labels[1200:1400], Mistakes(maker.first, labels[:1200], 6))
    trials = try_heads(maker, validator, points[1200:1400])
    best = best_trial(trials, scores, validator)
    ours, plain = (
        (heads.logits(t.head, points[1400:]).argmax(1) == truth[1400:]).mean() for t in (best, trials["all"])
    )
    assert 1 - ours < (1 - plain) / 2 if noise else best.name == "all"


@pytest.validated.parametrize("right", [0, 3, 8])
def test_the_interval_of_equal_classes_is_scipys_wilson_interval(right):
    expected = binomtest(right, 8).proportion_ci(method="wilson")
    assert accuracy_interval(np.arange(8) < right, np.arange(8) % 2) == pytest.approx(expected, abs=1e-4)


def test_a_larger_budget_never_plans_less_and_given_settings_stand(tiny):
    options = Options(preset="small", device="cpu")
    plan = default_plan(tiny, None, None, options)
    speed = 40 * size_and_cost(plan.architecture(tiny, options), 2)[1]
    plans = [fit_to_budget(tiny, plan, options, seconds, speed) for seconds in (20, 300, 3000)]
    assert plan.pretrained and [one.epochs for one in plans] == sorted(one.epochs for one in plans)
    assert (plans[0].epochs, plans[0].siglip, plans[0].image_size) == (0, False, 84)
    assert "over the budget" in plans[0].note
    assert (plans[2].epochs, plans[2].siglip, plans[2].image_size) == (10, True, 112)
    fixed = fit_to_budget(tiny, plan, Options(preset="small", epochs=3, image_size=112), 20, speed)
    assert (fixed.epochs, fixed.image_size) == (3, 112)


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


def test_a_pretrained_model_predicts_as_it_was_measured_and_in_onnx(tmp_path):
    write_crawl(tmp_path / "data", ["cat", "dog"] * 20)
    crawl = load_crawl(tmp_path / "data", tmp_path / "run")
    result = run_recipe(crawl, image_size=28, epochs=1, signals="probe", device="cpu")
    assert any(result.candidates["candidate"].str.startswith("fine-tuned"))
    classifier, files = load_classifier(tmp_path / "run"), crawl.manifest["file"].iloc[crawl.rows("test")].tolist()
    tested = pd.read_parquet(next((tmp_path / "run/outputs").glob("recipe-*")) / "tested.parquet")
    for images in (files, map(Image.open, files)):
        assert np.allclose(classifier.predict(images)["confidence"], tested["confidence"], atol=1e-4)
    classifier.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["cat", "dog"]
    for some in (files, files[:1]):
        [found] = session.run(None, {"images": classifier.preprocess(some)})
        assert np.allclose(found, classifier.probabilities(some), atol=1e-4)
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


def test_the_peer_fine_tunes_only_on_the_rows_that_it_keeps(tmp_path):
    write_crawl(tmp_path / "data", ["cat", "dog"] * 20)
    crawl, options = load_crawl(tmp_path / "data", tmp_path / "run"), Options(image_size=28, epochs=1, device="cpu")
    kept = crawl.rows("train")[:20]
    assert len(fine_tuned_hits(crawl, default_plan(crawl, None, None, options), options, kept)) == 4
    lessons = [pd.read_parquet(file)["row"].tolist() for file in tmp_path.glob("run/outputs/model-*/lesson.parquet")]
    assert lessons == [kept.tolist()] * 2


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


@pytest.validated.parametrize(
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
            ["img/1.png", "dog", "relabel", "cat"]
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
