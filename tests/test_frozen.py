"""The 2019 methods on frozen features, and the figure of the findings."""

from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from conftest import QUICK
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from webvision_nb import UserError
from webvision_nb.challenge.findings import (
    NETWORKS_SIDE,
    PRETRAINED_SIDE,
    mean_over_sets,
    network_gains,
    show_findings,
    side_gains,
    stored_findings,
    summarise_frozen,
)
from webvision_nb.challenge.frozen import (
    CONTROL_HEAD,
    FROZEN_METHODS,
    FrozenHeads,
    predicted_classes,
    run_frozen,
    tune_head,
)
from webvision_nb.core.presets import Options
from webvision_nb.core.sampling import TopK


@pytest.fixture(scope="module")
def heads(tiny):
    return FrozenHeads(tiny, "pixels", Options(**QUICK))


@pytest.fixture
def few_methods(monkeypatch):
    names = ["text filter, 53% kept", "coarse-model cleaning", "distillation, fused teacher", "fusion: search"]
    names += ["rank weights", "our recipe"]
    monkeypatch.setattr("webvision_nb.challenge.frozen.FROZEN_METHODS", {name: FROZEN_METHODS[name] for name in names})


def scikit_learn_head(features, labels, weights, penalty, queries):
    """Predictions from the same problem, which is posed on features of mean length 1."""
    centre = features.mean(axis=0)
    scale = np.linalg.norm(features - centre, axis=1).mean()
    model = LogisticRegression(C=1 / penalty, max_iter=1000, tol=1e-6)
    model.fit((features - centre) / scale, labels, weights / weights.mean())
    return model.predict((queries - centre) / scale)


@pytest.mark.parametrize("method", ["control", "natural sampling", "label-free denoising"])
def test_a_head_is_the_logistic_regression_that_its_method_describes(tiny, heads, method):
    rows = np.flatnonzero((tiny.training["use"] == "train") & (tiny.training["fault"] == ""))
    spec, labels, test = FROZEN_METHODS.get(method, CONTROL_HEAD), tiny.labels[rows], tiny.rows("test")
    weights = np.ones(len(rows)) if method == "natural sampling" else 1 / np.bincount(labels)[labels]
    if method == "label-free denoising":
        labels = predicted_classes(heads, CONTROL_HEAD, rows)
    features, queries = heads.features(rows, (0,)), heads.features(test, (0,))
    expected = scikit_learn_head(features, labels, weights, heads.head(spec).penalty, queries)
    assert np.mean(predicted_classes(heads, spec, test) == expected) > 0.98


def test_the_penalty_is_sought_in_both_directions():
    rng, labels = np.random.default_rng(0), np.arange(900) % 3
    noise, signal = rng.normal(size=(900, 100)), np.eye(100)[labels]
    # A signal in features of little spread needs a weak penalty. Among equal features, class means are best.
    hidden, plain = (noise + 3 * signal) * np.linspace(0.1, 2, 100), noise + 2 * signal
    weak, strong = (
        tune_head(points[:150], TopK(labels[:150, None], np.ones((150, 1))), 3, (points[150:], labels[150:])).penalty
        for points in (hidden.astype(np.float32), plain.astype(np.float32))
    )
    assert weak < 0.25 < strong


def test_test_labels_choose_nothing(tiny, heads):
    manifest, test = tiny.manifest.copy(), tiny.rows("test")
    manifest.loc[test, "label"] = np.roll(manifest["label"].to_numpy()[test], 7)
    other = FrozenHeads(replace(tiny, manifest=manifest), "pixels", Options(**QUICK))
    assert np.mean(other.crawl.labels[test] != tiny.labels[test]) > 0.5
    for name in ("distillation, single teacher", "fusion: weighted", "our recipe"):
        spec = FROZEN_METHODS[name]
        assert np.array_equal(predicted_classes(heads, spec, test), predicted_classes(other, spec, test))


def test_the_text_filter_keeps_its_share_of_the_sound_rows(tiny, heads):
    labels, sound, kept = tiny.labels[: len(tiny.training)], heads.signals.sound, heads.signals.rows("text 53%")
    assert not sound.all() and not (kept & ~sound).any()
    assert np.array_equal(np.bincount(labels[kept]), np.ceil(0.53 * np.bincount(labels[sound])))


def test_the_study_repeats_what_involves_luck_and_carries_on(tiny, heads, few_methods, tmp_path, monkeypatch):
    unranked = replace(tiny, manifest=tiny.manifest.assign(rank=np.nan))
    runs = run_frozen(unranked, seeds=2, results=tmp_path / "frozen.csv", **QUICK)
    summary, test = summarise_frozen(runs).set_index("method"), tiny.rows("test")
    assert summary["seeds"].tolist() == [1, 2, 0, 1, 0, 1]
    assert summary["verdict"][summary["seeds"] == 0].tolist() == ["one encoder", "no rank"]
    assert runs[runs["method"] == "coarse-model cleaning"]["rows"].nunique() == 2
    filtered, control = (
        balanced_accuracy_score(tiny.labels[test], predicted_classes(heads, spec, test))
        for spec in (FROZEN_METHODS["text filter, 53% kept"], CONTROL_HEAD)
    )
    assert summary["gain"]["text filter, 53% kept"] == pytest.approx(filtered - control)

    monkeypatch.setattr("webvision_nb.challenge.frozen.predicted_classes", None)  # nothing may be measured again
    again = run_frozen(unranked, seeds=2, results=tmp_path / "frozen.csv", **QUICK)
    assert np.allclose(again["gain"], runs["gain"], atol=1e-5, equal_nan=True)
    with pytest.raises(UserError, match="other settings"):
        run_frozen(unranked, "scratch", results=tmp_path / "frozen.csv", **QUICK)


def test_from_scratch_each_seed_has_a_network_of_its_own(tiny, monkeypatch):
    monkeypatch.setattr("webvision_nb.challenge.frozen.FROZEN_METHODS", {})
    runs = run_frozen(tiny, "scratch", seeds=2, epochs=1, **QUICK)
    assert runs["seed"].tolist() == [0, 1] and runs["control"].nunique() == 2


def test_an_interval_covers_the_test_pictures_and_the_seeds():
    gains = np.array([0.02, 0.03, 0.04])
    runs = pd.DataFrame({"method": "lucky", "gain": gains, "low": gains - 0.02, "high": gains + 0.01})
    found, seeds = summarise_frozen(runs).iloc[0], stats.t.ppf(0.975, 2) * stats.sem(gains)
    assert [found["low"], found["high"]] == pytest.approx([0.03 - np.hypot(0.02, seeds), 0.03 + np.hypot(0.01, seeds)])
    assert found["verdict"] == "inconclusive" and summarise_frozen(runs[1:2])["verdict"].item() == "helps"


def test_the_mean_over_sets_has_the_interval_of_a_mean():
    rng, errors = np.random.default_rng(0), np.array([0.01, 0.02, 0.04])
    sets = pd.DataFrame({"method": "m", "seeds": 1, "gain": 0.0, "low": -1.96 * errors, "high": 1.96 * errors})
    without_signal = pd.DataFrame([{"method": "m", "seeds": 0, "verdict": "no text"}])
    simulated = np.quantile(rng.normal(0, errors, (100_000, 3)).mean(axis=1), 0.975)
    assert mean_over_sets(pd.concat([without_signal, sets]))["high"].item() == pytest.approx(simulated, rel=0.02)


def network_runs():
    accuracies = {
        "control/plain": [0.50, 0.51, 0.52],
        "control/balanced": [0.60, 0.62, 0.61],
        "square-root sampling": [0.55, 0.58, 0.55],
        "phase 3, CE": [0.70, 0.71, 0.72],
        "phase 3, BCE": [0.71, 0.71],
        "rank weights": [np.nan],
    }
    rows = [(name, seed, value) for name, values in accuracies.items() for seed, value in enumerate(values)]
    runs = pd.DataFrame(rows, columns=["name", "seed", "top1_class"]).assign(gain=0.3)
    return runs.assign(note=np.where(runs["top1_class"].isna(), "the crawl has no rank", None))


def test_whole_networks_are_set_against_the_balanced_control_seed_by_seed():
    gains = network_gains(network_runs()).set_index("method")
    assert gains["gain"].dropna().to_dict() == pytest.approx(
        {"natural sampling": -0.1, "square-root sampling": -0.05, "BCE in place of CE": 0.005}
    )
    assert gains["verdict"].tolist() == ["no rank", "hurts", "hurts", "inconclusive"]


@pytest.mark.parametrize("with_networks", [False, True])
def test_the_figure_draws_what_is_stored_and_names_what_is_not(with_networks, monkeypatch):
    one = pd.DataFrame([{"method": "our recipe", "gain": 0.02, "low": 0.01, "high": 0.03}])
    files = {"frozen_cats10": one, "frozen_food50": one.assign(gain=0.06, low=0.05, high=0.07)}
    files |= {"flickr10_challenge": network_runs()} if with_networks else {}
    findings = stored_findings(lambda name: files.get(name, pd.DataFrame()))
    assert side_gains(findings, PRETRAINED_SIDE)["verdict"].value_counts()["helps"] == 1
    assert (side_gains(findings, NETWORKS_SIDE)["verdict"] == "not measured").all() != with_networks

    monkeypatch.setattr(plt, "show", lambda: None)
    show_findings(findings)
    networks, scratch, pretrained = plt.gcf().axes
    plt.close()

    def dots(axis):
        return [
            line.get_xydata()[0].tolist() for line in axis.lines if line.get_marker() == "o" and len(line.get_xdata())
        ]

    assert dots(pretrained) == [[pytest.approx(4), list(FROZEN_METHODS).index("our recipe")]]
    assert len(dots(networks)) == (3 if with_networks else 0)
    assert [text.get_text() for text in scratch.texts] == ["not measured"]
