import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import CPU
from PIL import Image
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize
from torchvision import transforms

from webvision_nb import UserError, load_classifier, make_ensemble, refit_classifier
from webvision_nb.core.inference import predictions
from webvision_nb.core.model import CLEAR, Model
from webvision_nb.ensemble.ensemble import compare_fusions, write_submission
from webvision_nb.ensemble.fusion import FUSIONS, Fused, by_likelihood, fit_fusion, retrieve
from webvision_nb.ensemble.members import CrawlRows

RNG = np.random.default_rng(0)
TRUTH = RNG.integers(6, size=300)
LOGITS = [RNG.normal(size=(300, 6)) + skill * np.eye(6)[TRUTH] for skill in (2, 1.5, 1, 1, 0, 0, 2, 1, 0.5)]
MEMBERS = [log_softmax(logits, axis=1) for logits in LOGITS]


def test_rules_follow_their_formulas():
    weights = [0.45, 0.35, 0.2]
    averaged = np.average(softmax(LOGITS[:3], axis=2), axis=0, weights=weights)
    assert np.allclose(np.exp(Fused(MEMBERS[:3], "probabilities", weights)[:]), averaged)
    assert np.allclose(
        Fused(MEMBERS[:3], "logits", weights)[:], log_softmax(np.average(LOGITS[:3], 0, weights), axis=1)
    )
    a, b, c = np.argmax(LOGITS[:3], axis=2)
    assert np.array_equal(Fused(MEMBERS[:3], "votes", weights)[:].argmax(1), np.where(b == c, b, a))


@pytest.mark.parametrize("fusion", FUSIONS)
def test_weights_sum_to_one_and_searches_beat_the_average(fusion):
    rule, weights = fit_fusion(fusion, MEMBERS, TRUTH)
    assert min(weights) >= 0 and sum(weights) == pytest.approx(1)
    if fusion in ("weighted", "search", "drop", "drop_search"):
        fitted, plain = (Fused(MEMBERS, rule, w)[:][np.arange(300), TRUTH].mean() for w in (weights, [1 / 9] * 9))
        assert fitted > plain


def test_likelihood_weights_are_the_optimum():
    chances = np.random.default_rng(1).random((2, 200)) ** [[1], [1.3]]
    best = minimize_scalar(lambda w: -np.log([w, 1 - w] @ chances).mean(), bounds=(0, 1), method="bounded").x
    assert by_likelihood(chances)[0] == pytest.approx(best, abs=1e-3)


def test_retrieval_is_scikit_learns_weighted_vote():
    bank, queries = normalize(LOGITS[0]).astype(np.float32), LOGITS[1].astype(np.float32)
    theirs = KNeighborsClassifier(20, weights=lambda d: np.exp(-d / 0.07), metric="cosine").fit(bank, TRUTH)
    assert np.allclose(np.exp(retrieve(queries, bank, TRUTH, 6)), theirs.predict_proba(queries), atol=2e-3)


def test_a_saved_model_predicts_like_a_plain_torchvision_loop(tiny, trained):
    paths = tiny.manifest["file"].iloc[tiny.rows("test")].tolist()
    shape = trained.architecture
    steps = [transforms.Resize(round(32 / shape.crop_share)), transforms.CenterCrop(32), transforms.ToTensor()]
    prepare = transforms.Compose([*steps, transforms.Normalize(shape.mean, shape.std)])
    with torch.no_grad():
        theirs = trained.network(CPU)(torch.stack([prepare(Image.open(p).convert("RGB")) for p in paths])).softmax(1)
    classifier = load_classifier(trained.folder, "cpu")
    assert np.allclose(classifier.probabilities(paths), theirs, atol=0.02)
    assert np.array_equal(classifier.probabilities(paths), classifier.probabilities(map(Image.open, paths)))


def test_lazy_crops_are_two_crops_when_clear_and_ten_otherwise(tiny, trained):
    two, ten, lazy = (
        predictions(tiny, [trained], tiny.rows("val"), v, CPU)[0][:] for v in ("mirror", "ten", "ten_lazy")
    )
    clear = np.diff(np.sort(two)[:, -2:]) >= np.log(CLEAR)
    assert 0 < clear.mean() < 1 and np.allclose(lazy, np.where(clear, two, ten), atol=1e-4)


def test_a_nested_ensemble_moves_with_its_run_and_predicts_as_measured(tiny, trained, tmp_path, monkeypatch):
    refit = refit_classifier(tiny, trained, rows="full", publish=False)
    inner = make_ensemble(tiny, ["base", refit], fusion="vote", snapshots=True, retrieval=True, name="inner")
    outer = make_ensemble(tiny, [inner, refit], fusion="average", views="scales", name="outer")
    assert len(inner.members) == 4
    rows = tiny.rows("test")
    shutil.copytree(tiny.run.folder, tmp_path / "moved", ignore=shutil.ignore_patterns("cache"))
    again = load_classifier(tmp_path / "moved", "cpu").probabilities(tiny.manifest["file"].iloc[rows])
    assert np.allclose(again, np.exp(outer.scores(CrawlRows(tiny, rows, CPU))[:]), atol=1e-4)

    monkeypatch.setattr("safetensors.torch.safe_open", None)  # any use of a network would now fail
    assert compare_fusions(tiny, inner).set_index("name")["gain"]["average"] == 0
    write_submission(tiny, outer, tmp_path / "submission.zip")
    lines = [
        line.split()
        for line in zipfile.ZipFile(tmp_path / "submission.zip").read("predictions.txt").decode().splitlines()
    ]
    assert [line[0] for line in lines] == tiny.manifest["image"].iloc[rows].tolist()
    assert [int(line[1]) for line in lines] == again.argmax(1).tolist() and all(len(set(line)) == 6 for line in lines)


def test_members_with_other_classes_or_rows_are_refused(tiny, trained):
    other = Model(trained.folder)
    other.classes = other.classes[::-1]
    with pytest.raises(UserError, match="other classes"):
        make_ensemble(tiny, [trained, other])
    with pytest.raises(UserError, match="other rows"):
        make_ensemble(replace(tiny, key="another"), [trained])
