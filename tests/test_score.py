"""The score, on arrays: made-up points whose true classes are known."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from cleanlab.count import compute_confident_joint
from made_up import clouds, named_crawl
from scipy.special import softmax
from sklearn.metrics import f1_score, roc_auc_score

from webvision_nb import UserError, score_arrays
from webvision_nb.core.sampling import top_k
from webvision_nb.filter import pixels
from webvision_nb.filter.confusion import confident_joint, confusion_verdict
from webvision_nb.filter.density import density_signal
from webvision_nb.filter.held_out import folds_of, held_out, held_out_probabilities
from webvision_nb.filter.names import make_prompts
from webvision_nb.filter.rank import prototype_signal
from webvision_nb.filter.verdicts import FEATURE_SIGNALS, Evidence, weigh


@pytest.mark.parametrize("seed", range(5))
def test_confident_joint_is_cleanlabs(seed):
    features, given, _ = clouds(seed, 400, classes=3 + 4 * seed, gap=2, noise=0.3)
    chances = softmax(features[:, : 3 + 4 * seed], axis=1).astype(np.float32)
    ours, _ = confident_joint(top_k(chances), given, chances.shape[1])
    assert np.array_equal(ours.toarray(), compute_confident_joint(given, chances, calibrate=False))


@pytest.mark.parametrize(("noise", "classes"), [(0.05, 6), (0.2, 2), (0.45, 6), (0.2, 40)])
def test_the_share_dropped_follows_the_noise(noise, classes):
    features, given, truth = clouds(1, classes=classes, gap=6, noise=noise)
    scores = score_arrays(given, features=features)
    assert f1_score(given != truth, ~scores["keep"]) > 0.95
    assert scores["score"].mean() == pytest.approx((given == truth).mean(), abs=0.02)
    suggested = scores["suggested_label"].notna()
    assert suggested.sum() > 0.8 * (given != truth).sum()
    assert (scores["suggested_label"][suggested] == truth[suggested]).mean() > 0.97
    assert ((scores["reason"] == "") == scores["keep"]).all()


@pytest.mark.parametrize("gap", [0, 1.5, 3, 6])
def test_clean_data_is_left_alone_however_weak_the_features(gap):
    features, given, _ = clouds(2, gap=gap)
    assert score_arrays(given, features=features)["keep"].mean() > 0.97


@pytest.mark.parametrize("classes", [15, 40])
def test_noise_is_found_in_many_large_and_uneven_classes(classes):
    rng, shares = np.random.default_rng(0), np.geomspace(1, 30, classes)
    truth = rng.choice(classes, 8000, p=shares / shares.sum())
    given = np.where(rng.random(8000) < 0.2, rng.permutation(truth), truth)
    chances = softmax(8 * np.eye(classes)[truth] + rng.normal(size=(8000, classes)), axis=1)
    features = rng.normal(size=(classes, 32))[truth] + rng.normal(size=(8000, 32))
    for evidence in ({"features": features}, {"probabilities": chances}):
        assert f1_score(given != truth, ~score_arrays(given, **evidence)["keep"]) > 0.9


def test_many_clean_classes_with_weak_features_are_left_alone():
    features, given, _ = clouds(2, 4000, classes=100, gap=2.5)
    assert score_arrays(given, features=features)["keep"].mean() > 0.95


def test_off_topic_is_told_from_a_wrong_class():
    features, given, truth = clouds(3, gap=8, noise=0.1, off_topic=0.15)
    verdicts = score_arrays(given, features=features)["verdict"]
    assert (verdicts[truth < 0] == "off-topic").mean() > 0.8
    assert (verdicts[(truth >= 0) & (truth != given)] == "wrong class").mean() > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_a_useless_signal_does_no_harm_and_a_good_one_helps(seed):
    features, given, truth = clouds(seed, gap=2, noise=0.25)
    rng, right = np.random.default_rng(seed + 10), given == truth
    useless, good = rng.normal(size=len(right)), 1.5 * right + rng.normal(size=len(right))

    def area(**inputs):
        return roc_auc_score(right, score_arrays(given, **inputs)["score"])

    alone = area(features=features)
    assert area(features=features, signals={"a": useless, "b": -good}) > alone - 0.003
    assert area(features=features, signals={"a": useless, "b": good}) > alone + 0.01
    assert (
        area(features=rng.normal(size=features.shape), signals={"b": good, "a": useless})
        > roc_auc_score(right, good) - 0.01
    )


def test_synonyms_are_reported_and_not_dropped():
    features, _, truth = clouds(4)
    names = np.array(["sofa", "b", "c", "d", "e", "f"], object)[truth]
    names[(truth == 0) & (np.arange(len(names)) % 2 == 0)] = "couch"
    scores = score_arrays(names, features=features)
    assert scores.attrs["synonyms"] == [["couch", "sofa"]] and scores["keep"][truth == 0].mean() > 0.95


def test_rare_classes_are_not_mistaken_for_noise():
    features, given, truth = clouds(5, 3000, noise=0.1)
    rows = np.concatenate(
        [np.flatnonzero(given > 1), *(np.flatnonzero((given == c) & (truth == c))[:n] for c, n in ((0, 1), (1, 15)))]
    )
    rows = rows[(truth[rows] > 1) | (given[rows] <= 1)]
    assert score_arrays(given[rows], features=features[rows])["keep"][given[rows] <= 1].sum() >= 15


def test_probabilities_alone_and_bad_arrays():
    features, given, truth = clouds(6, noise=0.2)
    scores = score_arrays(given, probabilities=softmax(features[:, :6], axis=1))
    assert f1_score(given != truth, ~scores["keep"]) > 0.95
    for inputs, message in (
        ({"features": features[1:]}, "has shape"),
        ({"features": features * np.nan}, "NaN"),
        ({"probabilities": features[:, :6]}, "sum to 1"),
        ({}, "Give features"),
    ):
        with pytest.raises(UserError, match=message):
            score_arrays(given, **inputs)


def test_density_and_prototype_prefer_typical_rows():
    features, given, truth = clouds(7, off_topic=0.25)
    features, right = pixels.centred([features]), truth >= 0
    density, subsets = density_signal(features, given)
    assert (subsets[right] == 0).mean() > 0.5 and (subsets[~right] == 0).mean() < 0.1
    assert np.all(np.diff([density[subsets == n].mean() for n in range(3)]) < 0)
    rank = right + np.random.default_rng(0).normal(size=len(right))
    assert roc_auc_score(right, prototype_signal(features, given, rank)) > 0.95


def test_5000_classes_need_no_dense_table():
    rng, labels = np.random.default_rng(0), np.arange(50_000) // 10
    features = pixels.centred([rng.normal(size=(5000, 16))[labels] + rng.normal(0, 0.2, (50_000, 16))])
    tracemalloc.start()
    predicted = held_out_probabilities(held_out(features, labels, 5000, np.arange(50_000) % 5), labels, 5000)
    passed, _ = confusion_verdict(predicted, labels, 5000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert passed.mean() > 0.95 and peak < 50_000 * 5000 * 4 / 2


def test_approximate_neighbours_are_mostly_the_exact_ones(monkeypatch):
    features = pixels.centred([clouds(8, 5000)[0]])
    exact = pixels.nearest(features, 10)[1]
    monkeypatch.setattr(pixels, "EXACT_UP_TO", 100)
    assert (pixels.nearest(features, 10)[1][:, :, None] == exact[:, None]).any(2).mean() > 0.8


def test_the_model_needs_no_dense_table():
    rng, rows = np.random.default_rng(0), np.arange(40_000)
    features = {"x": rng.normal(size=(2000, 16))[rows % 2000] + rng.normal(0, 0.1, (40_000, 16))}
    tracemalloc.start()
    scores = weigh(Evidence(rows % 2000, list(map(str, range(2000))), rows, rows, ["probe"], features=features))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scores["keep"].mean() > 0.97 and peak < 40_000 * 2000 * 4


@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_rows_changes_nothing(seed):
    features, given, _ = clouds(seed, 600, classes=5, gap=3, noise=0.2, off_topic=0.1)
    signal, groups = np.random.default_rng(seed).normal(size=600), np.arange(600) % 550
    features[550:] = features[:50]
    in_turn = np.lexsort((given, pd.Series(given).groupby(given).cumcount()))
    first, second = (
        score_arrays(given[rows], features=features[rows], signals={"own": signal[rows]}, groups=groups[rows])
        for rows in (np.arange(600), in_turn)
    )
    pd.testing.assert_frame_equal(first.iloc[in_turn].reset_index(drop=True), second, check_exact=True)


def test_folds_follow_content_and_keep_copies_together():
    rng = np.random.default_rng(0)
    labels, groups = rng.integers(4, size=300), np.arange(300) % 280
    order, rows = rng.permutation(280)[groups], rng.permutation(300)
    folds = folds_of(labels, groups, order)
    assert np.array_equal(folds[rows], folds_of(labels[rows], groups[rows], order[rows]))
    assert np.array_equal(folds[:20], folds[280:]) and pd.crosstab(labels, folds).std(axis=1).max() < 2


def test_copies_do_not_vouch_for_each_other():
    features, given, truth = clouds(0, 120, classes=3, gap=7, noise=0.1)
    rows = np.concatenate([np.arange(120), np.repeat(np.flatnonzero(given != truth), 4)])
    scores = score_arrays(given[rows], features=features[rows], groups=rows)
    assert f1_score((given != truth)[rows], ~scores["keep"]) > 0.9


@pytest.mark.parametrize(("gap", "seed"), [(2.5, 0), (3, 1), (3.5, 2)])
def test_scores_are_calibrated(gap, seed):
    features, given, truth = clouds(seed, 6000, gap=gap, noise=0.3)
    score = score_arrays(given, features=features)["score"]
    bins = (
        pd.DataFrame({"score": score, "right": given == truth})
        .groupby(pd.cut(score, [0, 0.3, 0.7, 0.9, 1]), observed=True)
        .mean()
    )
    gaps = (bins["score"] - bins["right"]).abs()
    assert gaps.iloc[2] < 0.1 and gaps @ np.histogram(score, [0, 0.3, 0.7, 0.9, 1])[0] / 6000 < 0.02


@pytest.mark.parametrize("gap", [1.3, 1.8, 2.5])
def test_weak_names_find_no_junk_in_clean_data(gap):
    shown = np.repeat(range(6), [900, 500, 200, 100, 60, 40])
    assert weigh(named_crawl(shown, shown, range(6), gap))["keep"].mean() > 0.96


@pytest.mark.parametrize("seed", range(3))
def test_names_find_junk_between_two_classes(seed):
    shown = np.concatenate([np.arange(90) % 2, 32 + np.arange(24) % 8])
    scores = weigh(named_crawl(shown, np.arange(114) % 2, [0, 1], gap=8, seed=seed))
    assert (scores["verdict"][90:] == "off-topic").sum() >= 22 and scores["keep"][:90].sum() >= 87


@pytest.mark.parametrize("sizes", [[5] * 6, [200, 80, 8, 4]])
@pytest.mark.parametrize("seed", range(3))
def test_tiny_and_uneven_crawls_get_real_scores(sizes, seed):
    shown = np.repeat(np.arange(len(sizes)), sizes)
    given = np.concatenate([[1], shown[1:]])
    scores = weigh(named_crawl(shown, given, range(len(sizes)), gap=7, seed=seed))
    assert scores["suggested_label"][0] == "class 0" and (~scores["keep"][1:]).sum() <= 2
    assert scores["score"].idxmin() == 0 and scores["keep"][shown == shown[-1]].mean() >= 0.75


@pytest.mark.parametrize("names", [[1, 2, 3, 4, 5, 0], range(20, 26)])
def test_shuffled_or_meaningless_names_are_not_used(names):
    _, given, truth = clouds(0, 600, noise=0.2)
    evidence = named_crawl(truth, given, names, gap=3)
    pd.testing.assert_frame_equal(weigh(evidence), weigh(replace(evidence, prompts=None)))


def test_one_misleading_name_harms_no_class():
    _, given, truth = clouds(0, 600, noise=0.2)
    scores = weigh(named_crawl(truth, given, [0, 1, 2, 3, 4, 20]))
    assert (
        f1_score(given != truth, ~scores["keep"]) > 0.95 and scores["keep"][(given == 5) & (truth == 5)].mean() > 0.95
    )
    assert scores.attrs["doubted"] == ["class 5"]


def test_a_useless_encoder_gets_no_weight():
    features, given, truth = clouds(0, noise=0.2)
    scores = score_arrays(given, features={"good": features, "noise": np.random.default_rng(0).normal(size=(1500, 50))})
    assert scores.attrs["experts"]["noise"] < 0.2 and f1_score(given != truth, ~scores["keep"]) > 0.95


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("shown", "names", "expected"),
    [
        ([[0], [1], [2], [3]], [0, 1, 2, 3], []),
        ([[0], [0], [2], [3]], [0, 0, 2, 3], [("synonyms", ["class 0", "class 1"])]),
        ([[0, 1], [0], [2], [3]], [[0, 1], 0, 2, 3], [("nested", ["class 0", "class 1"])]),
        ([[0], [1], [2], range(32, 40)], [0, 1, 2, 20], [("catch_all", ["class 3"])]),
        ([[0], [1], [2], [40]], [0, 1, 2, 3], [("other_sense", ["class 3"])]),
    ],
)
def test_faults_of_the_classes_are_reported_and_cost_no_rows(shown, names, expected, seed):
    concepts = np.concatenate([np.resize(list(some), 60) for some in shown])
    scores = weigh(named_crawl(concepts, np.repeat(range(4), 60), names, gap=8, seed=seed))
    assert [(one["kind"], one["classes"]) for one in scores.attrs["findings"]] == expected
    assert scores["keep"].mean() > 0.96 and all(one["classes"][0] in one["message"] for one in scores.attrs["findings"])


def test_no_picture_is_moved_into_a_catch_all():
    shown = np.concatenate([np.arange(100) % 2, 32 + np.arange(70) % 7])
    given = np.concatenate([np.arange(100) % 2, np.full(56, 2), np.zeros(14, int)])
    scores = weigh(named_crawl(shown, given, [0, 1, 20], gap=8, classes=["dog", "bird", "Other"]))
    assert "Other" not in set(scores["suggested_label"].dropna()) and scores["keep"][:156].mean() > 0.97
    assert (scores["verdict"][156:] == "off-topic").sum() >= 12


def test_a_gloss_overrules_a_class_of_the_wrong_sense():
    shown, given = np.repeat([0, 1, 2, 40, 3], [8, 8, 8, 14, 6]), np.repeat(range(4), [8, 8, 8, 20])
    evidence = named_crawl(shown, given, range(4), gap=8)
    scores = weigh(replace(evidence, prompts=replace(evidence.prompts, defined=np.arange(4) == 3)))
    assert scores.attrs["doubted"] == ["class 3"] and scores["keep"][:24].all()
    assert (scores["verdict"][24:38] == "wrong sense").mean() > 0.8 and scores["keep"][38:].mean() > 0.6


def test_prompts_are_lower_case_and_use_only_a_given_gloss():
    asked = []
    glosses = pd.DataFrame(
        {"name": ["Crane", "dog"], "gloss": ["crane: a bird", "dog: a sausage"], "source": ["classes.csv", "guessed"]}
    )
    prompts = make_prompts(glosses, "x", lambda texts: asked.extend(texts) or np.ones((len(texts), 3)))
    assert (
        prompts.wordings.shape == (4, 2, 3)
        and {"a photo of a crane.", "a bird"} <= set(asked)
        and "a sausage" not in asked
    )


def test_without_pixels_the_share_is_estimated_given_or_unknown():
    rng, rows = np.random.default_rng(0), np.arange(2000)
    right = rng.random(2000) < 0.7
    text, mismatch = right + rng.normal(0, 0.2, 2000), rng.normal(0, 0.2, 2000)
    evidence = Evidence(rows % 4, list("abcd"), rows, rows, ["text"], {"text": text}, {"text": mismatch})
    for changes, source, share in (
        ({}, "text", 0.3),
        ({"wrong_share": 0.4}, "given", 0.4),
        ({"mismatches": {}}, "unknown", 0),
    ):
        scores = weigh(replace(evidence, **changes))
        assert scores.attrs["wrong_share"] == {"value": pytest.approx(share, abs=0.03), "source": source}
        assert (~scores["keep"]).mean() == pytest.approx(share, abs=0.03) and roc_auc_score(
            right, scores["score"]
        ) > 0.99
    with pytest.raises(UserError, match="wrong_share"):
        weigh(replace(evidence, wrong_share=30))


@pytest.mark.parametrize("signal", [*FEATURE_SIGNALS, "siglip"])
def test_each_image_signal_works_alone_on_arrays(signal):
    _, given, truth = clouds(0, 600, noise=0.2)
    evidence = replace(named_crawl(truth, given, range(6)), wanted=[signal], columns={"rank": -np.arange(600.0)})
    scores = weigh(evidence)
    assert min(roc_auc_score(given == truth, scores[name]) for name in ("score", signal)) > 0.9


@pytest.mark.parametrize("labels", [[0], [0, 0, 0], [0, 1], [0, 1, 2, 2]])
@pytest.mark.parametrize("constant", [False, True])
def test_next_to_no_data_is_kept(labels, constant):
    features = np.ones((len(labels), 4)) if constant else np.random.default_rng(0).normal(size=(len(labels), 4))
    scores = score_arrays(labels, features=features)
    assert scores["keep"].all() and scores["score"].between(0.5, 1).all()


def test_ragged_input_is_explained():
    with pytest.raises(UserError, match="one label a row"):
        score_arrays([[0], [0, 1]] * 5, features=np.eye(10))
    with pytest.raises(UserError, match="equally many"):
        score_arrays([0, 1], features=[[1.0], [1.0, 2.0]])
