"""The final linear layer, on arrays."""

import json
from dataclasses import replace

import numpy as np
import pytest
from made_up import clouds, named_crawl
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from webvision_nb import UserError
from webvision_nb.core.linear import fit_last_layer
from webvision_nb.core.sampling import TopK
from webvision_nb.filter.verdicts import weigh
from webvision_nb.recipe.head import balanced, fit_head, zero_shot_head


def on_new_points(head, gap, classes=6):
    """The accuracy and the mean confidence."""
    truth = np.arange(3000) % classes
    features = named_crawl(truth, truth, range(classes), gap, seed=99).features
    chances = softmax(
        np.hstack([normalize(values) for values in features.values()]) @ head.weight.T + head.bias, axis=1
    )
    return np.mean(chances.argmax(axis=1) == truth), chances.max(axis=1).mean()


def test_a_layer_is_scikit_learns_balanced_logistic_regression():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 400, p=[0.6, 0.3, 0.1])
    points = (np.eye(3, 6)[labels] + rng.normal(3, 1, (400, 6))).astype(np.float32)
    inputs = (points - points.mean(axis=0)) / np.linalg.norm(points - points.mean(axis=0), axis=1).mean()
    chances = balanced(TopK(labels[:, None], np.ones((400, 1))), 3)
    ours = fit_last_layer(points, TopK(labels[:, None], chances), 3, decay=1 / 400)(points)
    theirs = LogisticRegression(C=1, class_weight="balanced", tol=1e-8).fit(inputs, labels)
    assert np.allclose(softmax(ours, axis=1), theirs.predict_proba(inputs), atol=2e-3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("noise", [0, 0.4])
def test_noise_is_cleaned_and_clean_labels_are_believed(noise, seed):
    truth = np.arange(1200) % 6
    given = (truth + (np.random.default_rng(seed).random(1200) < noise)) % 6
    evidence = replace(named_crawl(truth, given, range(6), 3, seed), prompts=None)
    scores = weigh(evidence)
    ours, plain = (on_new_points(fit_head(evidence, scores, clean=clean), 3)[0] for clean in (True, False))
    assert 1 - ours < (1 - plain) / 2 if noise else ours > plain - 0.005


def test_dropped_rows_and_row_order_have_no_effect():
    _, given, truth = clouds(0, 400, noise=0.2, off_topic=0.1)
    evidence = named_crawl(np.where(truth < 0, 40, truth), given, range(6), 4)
    scores = weigh(evidence)
    scores.loc[:9, ["verdict", "relabel"]] = ["duplicate", True]
    head = fit_head(evidence, scores)
    used = head.targets.chances[:, 0] > 0
    assert np.array_equal(used[10:], (scores["keep"] | scores["relabel"])[10:]) and not used[:10].any()
    rows = np.flatnonzero(used)[::-1]
    fewer = replace(
        evidence,
        labels=given[rows],
        groups=rows,
        order=evidence.order[rows],
        features={name: values[rows] for name, values in evidence.features.items()},
    )
    other = fit_head(fewer, scores.iloc[rows])
    assert np.array_equal(head.weight, other.weight) and np.array_equal(head.bias, other.bias)
    assert json.loads(json.dumps(head.about))["rows"] == used.sum()


def test_overrules_stand():
    _, given, truth = clouds(0, 300)
    evidence = named_crawl(truth, given, range(6))
    scores, other = weigh(evidence).assign(overruled=np.arange(300) < 2), (given[0] + 1) % 6
    scores.loc[:1, ["keep", "score"]] = [False, 0.0]
    scores.loc[:1, "verdict"], scores.loc[0, "suggested_label"] = ["wrong class", "dropped"], f"class {other}"
    targets = fit_head(evidence, scores).targets
    assert targets.classes[0, 0] == other and targets.chances[:2, 0].tolist() == [1, 0]


@pytest.mark.parametrize("seed", range(3))
def test_names_help_a_tiny_crawl_and_shuffled_ones_do_no_harm(seed):
    truth = np.arange(30) % 6
    named, shuffled = (named_crawl(truth, truth, names, 3, seed) for names in (range(6), [1, 2, 3, 4, 5, 0]))
    good, bad, none = (
        on_new_points(fit_head(one, weigh(one)), 3)[0] for one in (named, shuffled, replace(named, prompts=None))
    )
    assert good > none + 0.02 and bad > none - 0.005


def test_confidence_is_calibrated_and_rare_classes_count():
    truth = np.repeat(range(6), [900, 500, 200, 100, 60, 40])
    evidence = named_crawl(truth, truth, range(6), 1.8)
    accuracy, confidence = on_new_points(fit_head(evidence, weigh(evidence)), 1.8)
    assert accuracy > 0.75 and confidence == pytest.approx(accuracy, abs=0.06)


def test_zero_shot_needs_names_and_no_labels():
    evidence = named_crawl([0, 1], [3, 3], range(6))
    assert on_new_points(zero_shot_head(evidence), 6)[0] > 0.99
    with pytest.raises(UserError, match="image-text encoder"):
        zero_shot_head(replace(evidence, prompts=None))


def test_one_picture_a_class_is_enough():
    evidence = named_crawl(range(6), range(6), range(6), 8)
    assert on_new_points(fit_head(evidence, weigh(evidence)), 8)[0] > 0.95
